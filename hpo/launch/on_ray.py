"""Start ordinary workers on a Ray cluster. Ray only places them; they coordinate through the stores as ever."""

import logging
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from hpo.errors import HpoError, InputError
from hpo.runtime.pool import ProcessPool
from hpo.runtime.worker import Worker
from hpo.settings import Settings
from hpo.storage.database import Database

# The returned check raises if every worker has failed.
Launch = Callable[[Settings, str], Callable[[], None]]


def _serve(settings: Settings, name: str, device: str) -> None:
    with tempfile.TemporaryDirectory() as scratch, ProcessPool(None, device, None, settings.trust, n_cores=1) as pool:
        pool.find_gpus()
        # Without an MLflow server the artifacts are files in the home, so the nodes must share it.
        settings = replace(settings, home=Path(scratch)) if settings.tracking_server else settings
        Worker(Database(settings), pool, name, lambda message: print(message, file=sys.stderr)).run()


@contextmanager
def cluster(address: str, n_workers: int | None, device: str) -> Iterator[Launch]:
    """Each worker reserves one CPU, and one GPU with `--device cuda`. By default they fill the cluster."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    try:
        import ray
    except ImportError:
        raise InputError("--ray needs Ray. Install this package with its extra: pip install '.[ray]'") from None
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError) as error:
        raise HpoError(f"Cannot reach Ray at {address}: {error}") from None

    def launch(settings: Settings, name: str) -> Callable[[], None]:
        task = ray.remote(num_cpus=1, num_gpus=int(device == "cuda"), max_retries=-1)(_serve)
        tasks = [
            task.remote(settings, name, "cuda" if device == "cuda" else "cpu") for _ in range(n_workers or capacity)
        ]

        def check() -> None:
            ended, _ = ray.wait(tasks, num_returns=len(tasks), timeout=0)
            if len(ended) == len(tasks):
                try:
                    ray.get(ended)
                except ray.exceptions.RayError as error:
                    raise HpoError(f"The workers on Ray failed: {getattr(error, 'cause', error)}") from None

        return check

    try:
        resource = "GPU" if device == "cuda" else "CPU"
        if not (capacity := int(ray.cluster_resources().get(resource, 0))):
            raise InputError(f"The Ray cluster at {address} has no {resource}.")
        yield launch
    finally:
        ray.shutdown()
