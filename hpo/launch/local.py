"""Run a sweep from this machine: submit it, work on it, and wait for its result. The CLI and the API share this."""

import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Protocol

from hpo.errors import HpoError
from hpo.launch.on_ray import Cluster, RayOptions
from hpo.launch.stop import stop_sweep
from hpo.objectives import open_objective
from hpo.runtime.connect import check_artifacts, connect
from hpo.runtime.objective import Objective
from hpo.runtime.pool import ProcessPool
from hpo.runtime.worker import Worker
from hpo.settings import Settings
from hpo.storage.sweep_storage import SweepStorage
from hpo.tabular.data.prepare import Prepared, prepare
from hpo.tabular.memory import available_bytes, trials_that_fit
from hpo.tabular.spec.types import TableSpec
from hpo.tabular.submission import submit_table


class Progress(Protocol):
    """Shows people how a sweep is going."""

    def say(self, message: str) -> None:
        """Show a message."""

    def introduce(self, prepared: Prepared) -> None:
        """Describe the table, before the first trial."""

    def update(self, objective: Objective) -> None:
        """Show where the sweep stands. This is called about twice a second."""


@dataclass(frozen=True)
class Ending:
    """How a run ended."""

    objective: Objective
    signal: int | None  # the one that stopped it, if any


def run_sweep(
    spec: TableSpec,
    settings: Settings,
    pool: ProcessPool,
    progress: Progress,
    started: float,
    *,
    workers: int | None,
    ray: RayOptions | None = None,
) -> Ending:
    """Run a sweep to its end. Its time budget counts from the Unix time `started`."""
    prepared = prepare(spec, settings.trust)
    n_fitting = trials_that_fit(prepared, available_bytes())
    pool.shrink(workers or n_fitting)
    progress.introduce(prepared)
    pool.find_gpus()
    with ExitStack() as stack:
        cluster = stack.enter_context(Cluster.joined(ray)) if ray else None
        database = connect(settings, pool.publisher)
        check_artifacts(settings, spec.name, pool.publisher, for_other_machines=cluster is not None)
        worker = Worker(database, pool, open_objective, spec.name, progress.say)
        storage = submit_table(database, prepared, started, worker.name)
        del prepared  # the trials map the table from disk
        if cluster:
            cluster.start_workers(settings, spec.name)
        signals = stack.enter_context(leaving_on_signals(worker))

        def on_tick() -> None:
            if cluster:
                cluster.check()
            progress.update(worker.objective)

        worker.run(on_tick, keeps_time=True)
        if cluster and signals:  # so that the workers hand back their trials before Ray ends them
            stop_sweep(database, spec.name, progress.say)

    _report_loose_ends(storage.refresh(), progress.say)
    if not signals:
        require_complete_trial(storage)
    return Ending(open_objective(storage), signals[0] if signals else None)


def _report_loose_ends(storage: SweepStorage, say: Callable[[str], None]) -> None:
    failed = [trial for trial in storage.trials.having("failed") if trial.id > storage.clock.after_trial]
    if failed:
        say(f"{len(failed)} trials failed. The last, {failed[-1].name}: {failed[-1].why}")
    n_unpublished = len(storage.trials.unpublished())
    if n_unpublished:
        say(f"{n_unpublished} trials are not in MLflow yet. `hpo stop {storage.name}` or the next run here sends them.")
    elif storage.result and not storage.result.published:
        say(f"The model is not in MLflow yet. `hpo worker {storage.name}` sends it.")


def require_complete_trial(storage: SweepStorage) -> None:
    """Raise, with the last trial's reason, if no trial of the sweep has completed."""
    if storage.trials.count("complete"):
        return
    message = f"No trial of {storage.name!r} completed."
    ended = storage.trials.having("failed") or storage.trials.having("pruned")
    if ended:
        last = ended[-1]
        message += f" The last, {last.name}, {last.state}: {last.why}"
    raise HpoError(message)


@contextmanager
def leaving_on_signals(worker: Worker) -> Iterator[list[int]]:
    """Make Ctrl-C and SIGTERM ask a worker to leave. Yield a list that gains each such signal."""
    signals: list[int] = []

    def leave(number: int, _: object) -> None:
        signals.append(number)
        worker.leaving = True

    earlier_handlers = {number: signal.signal(number, leave) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield signals
    finally:
        for number, handler in earlier_handlers.items():
            signal.signal(number, handler)
