"""Give a stored sweep its objective. This is the one place that knows which kinds there are."""

from hpo.runtime.objective import Objective
from hpo.storage.sweep_storage import SweepStorage
from hpo.tabular.objective import TableObjective


def open_objective(storage: SweepStorage) -> Objective:
    """Return the objective of a stored sweep. So far every sweep is on a table."""
    return TableObjective(storage)
