"""Stop a sweep from any machine."""

from collections.abc import Callable

from hpo.objectives import open_objective
from hpo.runtime import lifecycle
from hpo.runtime.objective import Objective
from hpo.runtime.pool import ProcessPool
from hpo.runtime.worker import Worker
from hpo.runtime.workload import Workload
from hpo.storage.database import Database
from hpo.storage.sweep_storage import SweepStorage


def stop_sweep(database: Database, name: str, say: Callable[[str], None]) -> Objective:
    """Have every worker hand back its trials, and wait for the result."""
    storage = SweepStorage.open(database, name)
    with storage.locked():
        lifecycle.stop(storage)
    with ProcessPool(0, "cpu", Workload()) as pool:  # in case no worker is left to finalize it
        Worker(database, pool, open_objective, name, say).run(keeps_time=True)
    return open_objective(storage.refresh())
