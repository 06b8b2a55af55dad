"""What a worker keeps going beside its trials: heartbeats, publishing, and word of outages."""

import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress

from hpo.errors import HpoError, InputError
from hpo.processes.child import DiedError, spawn
from hpo.runtime.pool import ProcessPool
from hpo.runtime.runner import SweepRunner
from hpo.settings import Settings

_RETRY_SECONDS = 2
_STALLED_SECONDS = 10


class Troubles:
    """Says when something stops working, and when it works again, but not on every try."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._topics: set[str] = set()

    def __contains__(self, topic: str) -> bool:
        return topic in self._topics

    def tell_once(self, message: str) -> None:
        """Say something that will not change, unless it has been said."""
        self.note(message, message)

    def note(self, topic: str, message: str | None) -> None:
        if message and topic not in self._topics:
            self._topics.add(topic)
            self._say(message)
        elif not message and topic in self._topics:
            self._topics.remove(topic)
            self._say(f"{topic} works again.")


class Heartbeat:
    """Beats for running trials, and for finished ones until MLflow has them: their files die with the worker too."""

    def __init__(self, worker: str, pool: ProcessPool, interval: float) -> None:
        self._worker = worker
        self._pool = pool
        self._interval = interval
        self._lock = threading.Lock()  # so that no beat lands after the worker has signed off
        self._held: dict[SweepRunner, list[int]] = {}
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._keep_beating, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(1)

    def hold(self, runners: Collection[SweepRunner], unfinished: Collection[SweepRunner]) -> None:
        """From now on, beat for the sweeps that are unfinished or have trials here, and sign off from the others."""
        held = {}
        for runner in runners:
            trial_ids = runner.claimed + [trial.id for trial in runner.files.unpublished()]
            if trial_ids or runner in unfinished:
                held[runner] = trial_ids
        joined = held.keys() - self._held.keys()
        left = self._held.keys() - held.keys()
        for runner in joined:
            runner.storage.upgrade()  # format 1 has no place for this worker's presence
        self._held = held
        for runner in left:
            with self._lock:
                runner.storage.sign_off(self._worker)
        if joined:
            self._beat()

    def _beat(self) -> None:
        with self._lock:
            for runner, trial_ids in self._held.items():
                runner.storage.beat(trial_ids, self._worker, slots=len(self._pool.slots), device=self._pool.device)

    def _keep_beating(self) -> None:
        while not self._stopped.wait(self._interval):
            with suppress(HpoError):  # the main loop meets the same trouble, and reports it
                self._beat()


class Publishing:
    """Keeps the crew's publisher at work, however long MLflow is down."""

    def __init__(self, settings: Settings, pool: ProcessPool, troubles: Troubles) -> None:
        self._settings = settings
        self._pool = pool
        self._troubles = troubles
        self._not_before = 0.0
        self._heard = time.time()
        self._left = 0
        self.refusal: InputError | None = None  # why the last try failed, if waiting will not mend it

    def _collect(self) -> None:
        """Take the publisher's answer, and say what went wrong."""
        pool = self._pool
        try:
            error = next(iter((pool.publisher.result() or {}).values()), None)
        except HpoError as raised:
            error = raised
        if isinstance(error, DiedError):
            pool.publisher.kill()
            pool.publisher = spawn()[0]
        self.refusal = error if isinstance(error, InputError) else None
        if error is None:
            self._troubles.note("MLflow", None)
        else:
            self._troubles.note("MLflow", f"{error}\nTraining goes on; trials wait here until MLflow takes them.")
            self._not_before = time.time() + _RETRY_SECONDS

    def advance(self, runners: Collection[SweepRunner]) -> bool:
        """Start the publisher on whatever is left to publish, and return whether there is any."""
        pool = self._pool
        if pool.publisher.ready:
            self._collect()
            for runner in runners:
                if runner.is_current and runner.needs_publishing:
                    runner.storage.refresh()
        runners = [runner for runner in runners if runner.is_current]
        behind = {runner.storage.name: runner.files.key for runner in runners if runner.needs_publishing}
        left = sum(len(runner.files.unpublished()) for runner in runners)
        if left < self._left or not pool.publisher.busy:
            self._heard = time.time()
        self._left = left
        if behind and not pool.publisher.busy and time.time() > self._not_before:
            pool.publisher.call("hpo.tracking.publisher:publish_all", self._settings, behind)
        return bool(behind)

    @property
    def hopeless(self) -> bool:
        """Not worth waiting for: the last try failed, or a server has gone quiet."""
        stalled = bool(self._settings.tracking_server) and time.time() > self._heard + _STALLED_SECONDS
        return stalled or "MLflow" in self._troubles
