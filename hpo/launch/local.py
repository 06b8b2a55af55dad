"""Run a sweep from this machine: submit it, work on it, and wait for its result. The CLI and the API share this."""

import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Protocol

from hpo.errors import HpoError
from hpo.launch.on_ray import cluster
from hpo.runtime.connect import check_artifacts, connect
from hpo.runtime.pool import ProcessPool
from hpo.runtime.submit import submit
from hpo.runtime.worker import Worker, stop_sweep
from hpo.settings import Settings
from hpo.storage.sweep_storage import SweepStorage
from hpo.tabular.data.prepare import Prepared, prepare
from hpo.tabular.memory import available_bytes, trials_that_fit
from hpo.tabular.spec.types import TableSpec


class Audience(Protocol):
    def say(self, message: str) -> None: ...
    def introduce(self, prepared: Prepared) -> None: ...
    def update(self, storage: SweepStorage) -> None: ...


@contextmanager
def leaving_on_signals(worker: Worker) -> Iterator[list[int]]:
    """Yields a list that gains the signal, if one comes."""
    received: list[int] = []

    def leave(number: int, _: object) -> None:
        received.append(number)
        worker.leaving = True

    before = {number: signal.signal(number, leave) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def require_model(storage: SweepStorage) -> None:
    if not storage.count("complete"):
        ended = storage.having("failed") or storage.having("pruned")
        why = f" The last, {ended[-1].name}, {ended[-1].state}: {ended[-1].why}" if ended else ""
        raise HpoError(f"No trial of {storage.name!r} completed.{why}")


def run_sweep(
    spec: TableSpec,
    settings: Settings,
    pool: ProcessPool,
    audience: Audience,
    started: float,
    *,
    workers: int | None,
    ray: tuple[str, str] | None = None,
) -> tuple[SweepStorage, int | None]:
    """Run a sweep to its end. Return it, and the signal that stopped it if any. `ray` is an address and a device."""
    prepared = prepare(spec, settings.trust)
    n_fitting = trials_that_fit(prepared, available_bytes())
    pool.shrink(workers or n_fitting)
    audience.introduce(prepared)
    pool.find_gpus()
    with ExitStack() as stack:
        launch = stack.enter_context(cluster(ray[0], workers, ray[1])) if ray else None
        database = connect(settings, pool.publisher)
        check_artifacts(settings, spec.name, pool.publisher, for_other_machines=ray is not None)
        worker = Worker(database, pool, spec.name, audience.say)
        storage = submit(database, prepared, started, worker.name)
        del prepared
        check_cluster = launch(settings, spec.name) if launch else lambda: None
        received = stack.enter_context(leaving_on_signals(worker))

        def on_tick() -> None:
            check_cluster()
            audience.update(worker.storage)

        worker.run(on_tick, keeps_time=True)
        if ray and received:  # so that the workers hand back their trials before Ray ends them
            stop_sweep(database, spec.name, audience.say)
    storage.refresh()
    if failed := [trial for trial in storage.having("failed") if trial.id > storage.clock.after_trial]:
        audience.say(f"{len(failed)} trials failed. The last, {failed[-1].name}: {failed[-1].why}")
    if n_left := len(storage.unpublished()):
        audience.say(
            f"{n_left} trials are not in MLflow yet. `hpo stop {storage.name}` or the next run here sends them."
        )
    elif storage.result and not storage.result.published:
        audience.say(f"The model is not in MLflow yet. `hpo worker {storage.name}` sends it.")
    if not received:
        require_model(storage)
    return storage, next(iter(received), None)
