"""What a worker should get ready for trials on tables, before it has opened any sweep."""

from collections.abc import Sequence
from functools import partial

from hpo.runtime.workload import Workload
from hpo.tabular.trial import preload
from hpo.trust import Trust
from trainers import DEFAULT_MODELS, FAMILIES

_GPU_FAMILIES = ("mlp", "xgboost")


def table_workload(models: Sequence[str] | None, trust: Trust) -> Workload:
    """Return the workload of a worker that takes these models' trials, or any if `models` is None."""
    expected = [name for name in FAMILIES if name in (models or DEFAULT_MODELS)]
    return Workload(
        models=models,
        preloads=[partial(preload, name, trust) for name in expected],
        gpu_preload=partial(preload, "mlp", trust),
        could_use_gpu=any(name in _GPU_FAMILIES for name in expected),
        has_cpu_work=models != ["mlp"],
    )
