"""Tell the other workers, from a thread of its own, that this one is alive."""

import threading
from collections.abc import Collection
from contextlib import suppress

from hpo.errors import HpoError
from hpo.runtime.pool import ProcessPool
from hpo.runtime.runner import SweepRunner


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
        """Start beating, once in each interval."""
        self._thread.start()

    def stop(self) -> None:
        """Stop beating."""
        self._stopped.set()
        self._thread.join(1)

    def hold(self, runners: Collection[SweepRunner], unfinished: Collection[SweepRunner]) -> None:
        """From now on, beat for the sweeps that are unfinished or have trials here, and sign off from the others."""
        held = {}
        for runner in runners:
            trial_ids = runner.claimed + [trial.id for trial in runner.folder.unpublished()]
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
