"""Start ordinary workers on a Ray cluster. Ray only places them; they coordinate through the stores as ever."""

import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hpo.errors import HpoError, InputError
from hpo.objectives import open_objective
from hpo.runtime.cards import warn
from hpo.runtime.pool import ProcessPool
from hpo.runtime.worker import Worker
from hpo.settings import Settings
from hpo.storage.database import Database
from hpo.tabular.workload import table_workload


@dataclass(frozen=True)
class RayOptions:
    """Where to start workers. Each reserves one CPU, and with `on_gpus` one GPU."""

    address: str
    n_workers: int | None  # None fills the cluster
    on_gpus: bool


class Cluster:
    """The workers of one sweep on a Ray cluster."""

    def __init__(self, n_workers: int, *, on_gpus: bool) -> None:
        self._n_workers = n_workers
        self._on_gpus = on_gpus
        self._tasks: list[Any] = []

    @classmethod
    @contextmanager
    def joined(cls, options: RayOptions) -> Iterator["Cluster"]:
        """Connect to a cluster. On leaving, Ray ends the workers that were started on it."""
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        try:
            import ray
        except ImportError:
            raise InputError("--ray needs Ray. Install this package with its extra: pip install '.[ray]'") from None
        try:
            ray.init(options.address, logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, ValueError) as error:
            raise HpoError(f"Cannot reach Ray at {options.address}: {error}") from None

        try:
            resource = "GPU" if options.on_gpus else "CPU"
            capacity = int(ray.cluster_resources().get(resource, 0))
            if capacity == 0:
                raise InputError(f"The Ray cluster at {options.address} has no {resource}.")
            yield cls(options.n_workers or capacity, on_gpus=options.on_gpus)
        finally:
            ray.shutdown()

    def start_workers(self, settings: Settings, name: str) -> None:
        """Start the workers on a sweep. Ray starts again any whose process dies."""
        import ray

        task = ray.remote(num_cpus=1, num_gpus=int(self._on_gpus), max_retries=-1)(_serve)
        device = "cuda" if self._on_gpus else "cpu"
        self._tasks = [task.remote(settings, name, device) for _ in range(self._n_workers)]

    def check(self) -> None:
        """Raise if every worker has ended, and any of them with an error."""
        import ray

        ended, _ = ray.wait(self._tasks, num_returns=len(self._tasks), timeout=0)
        if len(ended) < len(self._tasks):
            return
        try:
            ray.get(ended)
        except ray.exceptions.RayError as error:
            raise HpoError(f"The workers on Ray failed: {getattr(error, 'cause', error)}") from None


def _serve(settings: Settings, name: str, device: str) -> None:
    workload = table_workload(None, settings.trust)
    with tempfile.TemporaryDirectory() as scratch, ProcessPool(None, device, workload, n_cores=1) as pool:
        pool.find_gpus()
        # Without an MLflow server the artifacts are files in the home, so the nodes must share it.
        if settings.tracking_server:
            settings = replace(settings, home=Path(scratch))
        Worker(Database(settings), pool, open_objective, name, warn).run()
