"""Keep a worker's publisher process at work, however long MLflow is down."""

import time
from collections.abc import Collection

from hpo.errors import HpoError, InputError
from hpo.processes.child import DiedError, spawn
from hpo.runtime.lifecycle import mlflow_is_behind
from hpo.runtime.objective import OpenObjective
from hpo.runtime.pool import ProcessPool
from hpo.runtime.runner import SweepRunner
from hpo.runtime.troubles import Troubles
from hpo.settings import Settings
from hpo.tracking import calls

_RETRY_SECONDS = 2
_STALLED_SECONDS = 10


class Publishing:
    """Tells the pool's publisher which sweeps to publish, and tries again when it fails."""

    def __init__(
        self, settings: Settings, pool: ProcessPool, open_objective: OpenObjective, troubles: Troubles
    ) -> None:
        self.refusal: InputError | None = None  # why the last try failed, if waiting will not mend it
        self._settings = settings
        self._pool = pool
        self._open_objective = open_objective
        self._troubles = troubles
        self._next_try = 0.0  # Unix time
        self._last_progress = time.time()
        self._n_unpublished = 0

    @property
    def hopeless(self) -> bool:
        """Whether MLflow is not worth waiting for: the last try failed, or a server has gone quiet."""
        is_quiet = time.time() > self._last_progress + _STALLED_SECONDS
        has_stalled = bool(self._settings.tracking_server) and is_quiet
        return has_stalled or "MLflow" in self._troubles

    def advance(self, runners: Collection[SweepRunner]) -> bool:
        """Start the publisher on whatever is left to publish, and return whether there is any."""
        pool = self._pool
        if pool.publisher.ready:
            self._take_answer()
            for runner in runners:
                if runner.is_current and mlflow_is_behind(runner.folder):
                    runner.storage.refresh()

        folders = [runner.folder for runner in runners if runner.is_current]
        n_unpublished = sum(len(folder.unpublished()) for folder in folders)
        if n_unpublished < self._n_unpublished or not pool.publisher.busy:
            self._last_progress = time.time()
        self._n_unpublished = n_unpublished

        behind = {folder.storage.name: folder.key for folder in folders if mlflow_is_behind(folder)}
        if behind and not pool.publisher.busy and time.time() > self._next_try:
            pool.publisher.call(calls.publish_all, self._settings, behind, self._open_objective)
        return bool(behind)

    def _take_answer(self) -> None:
        """Take the publisher's answer, and say what went wrong."""
        pool = self._pool
        try:
            errors = pool.publisher.result() or {}  # warming up returns nothing
            error = next(iter(errors.values()), None)
        except HpoError as raised:
            error = raised
        if isinstance(error, DiedError):
            pool.publisher.kill()
            pool.publisher = spawn()[0]
        self.refusal = error if isinstance(error, InputError) else None
        if error is None:
            self._troubles.clear("MLflow")
        else:
            self._troubles.report("MLflow", f"{error}\nTraining goes on; trials wait here until MLflow takes them.")
            self._next_try = time.time() + _RETRY_SECONDS
