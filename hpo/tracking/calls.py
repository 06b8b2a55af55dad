"""The tracking functions that are called in another process.

Importing MLflow takes seconds, and changes a process's logging and environment. So these import it only when they
run, and a process can name them without paying for that.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from hpo.errors import HpoError
from hpo.settings import Settings

if TYPE_CHECKING:
    from hpo.tracking.objective import OpenTracked


def warm_up() -> None:
    """Prepare a process that does nothing but publish."""
    from hpo.storage import client

    client.warm_up()


def check_tracking(settings: Settings) -> None:
    """Raise unless MLflow can be used."""
    from hpo.tracking import checks

    checks.check_tracking(settings)


def check_artifacts(settings: Settings, name: str, for_other_machines: bool) -> None:
    """Raise unless a tracking server can take this sweep's files and give them back."""
    from hpo.tracking import checks

    checks.check_artifacts(settings, name, for_other_machines)


def publish_all(settings: Settings, sweeps: Mapping[str, str], open_objective: "OpenTracked") -> dict[str, HpoError]:
    """Publish several sweeps, given as keys by name. Return the errors by name, so that none holds up the others."""
    from hpo.storage.sweep_storage import NoSweepError
    from hpo.tracking.publisher import publish

    errors = {}
    for name, key in sweeps.items():
        try:
            publish(settings, name, key, open_objective)
        except NoSweepError:
            pass  # it was deleted meanwhile
        except HpoError as error:
            errors[name] = error
    return errors


def export(
    settings: Settings, name: str, open_objective: "OpenTracked", *, choice: str, folder: Path, register: str | None
) -> str | None:
    """Save a sweep's model in `folder`. Return the registered version's URI, if one was asked for."""
    from hpo.storage.database import Database
    from hpo.storage.sweep_storage import SweepStorage
    from hpo.tracking import registry

    storage = SweepStorage.open(Database(settings), name)
    return registry.export(open_objective(storage), choice, folder, register)
