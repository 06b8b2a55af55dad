"""Describe each model's study on a table to the search."""

from hpo.search.plan import StudyPlan
from hpo.tabular.spec.spaces import family_of, first_trials, full_space
from hpo.tabular.spec.types import TableSpec
from trainers import FAMILIES
from trainers.contract import Shape, encoding_seconds
from trainers.space import Params

_MIN_TIME_OVER_ENCODING = 4  # a trial gets this many times what encoding takes, or it would hardly train


def plan_studies(spec: TableSpec, shape: Shape, n_validated: int) -> list[StudyPlan]:
    """Return a plan for each model: the built-in families in their own order, and then the user's."""
    built_in = [model for model in FAMILIES if model in spec.models]
    own = [model for model in spec.models if model not in FAMILIES]
    min_seconds = _MIN_TIME_OVER_ENCODING * encoding_seconds(n_validated, len(shape.features))
    return [_plan(spec, model, shape, min_seconds) for model in built_in + own]


def _plan(spec: TableSpec, model: str, shape: Shape, min_seconds: float) -> StudyPlan:
    family = family_of(spec, model)

    def cost_with_refit(params: Params) -> float:
        return family.cost(params, shape) / (1 - shape.refit_share)

    return StudyPlan(
        model=model,
        space=full_space(spec, model, shape),
        defaults={name: param.default for name, param in family.params.items()},
        first=first_trials(spec, model),
        portfolio=family.portfolio(shape),
        cost=cost_with_refit,
        cost_parameter=family.cost_parameter,
        min_seconds=min_seconds,
        gains_from_gpu=family.gains_from_gpu(shape),
    )
