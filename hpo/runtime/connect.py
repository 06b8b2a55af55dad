"""Open both stores for a command that writes to them. A wrong address is refused now; a later outage is waited out."""

from collections.abc import Callable
from functools import partial

from hpo.processes.child import Child
from hpo.settings import Settings, sqlite_path
from hpo.storage import relocation, sqlite_files
from hpo.storage.database import Database, read_only_error
from hpo.tracking import calls


def connect(settings: Settings, publisher: Child | None = None) -> Database:
    """Check both stores, and return Optuna's. MLflow is checked in the `publisher` process, or else in this one."""
    if not sqlite_files.is_writable(settings.home):
        raise read_only_error(settings.home)
    path = sqlite_path(settings.tracking)
    if path is None:
        _run_check(partial(calls.check_tracking, settings), publisher)
    elif sqlite_files.is_read_only(path):
        raise read_only_error(path)
    else:
        relocation.follow_home(settings)  # it opens the file, and does not wait seconds for MLflow to be imported
    return Database(settings, create=True)


def check_artifacts(settings: Settings, name: str, publisher: Child | None = None, *, for_other_machines: bool) -> None:
    """Raise unless a tracking server can take this sweep's files and give them back."""
    if settings.tracking_server:
        _run_check(partial(calls.check_artifacts, settings, name, for_other_machines), publisher)


def _run_check(check: Callable[[], None], publisher: Child | None) -> None:
    if publisher is None:
        check()
        return
    if publisher.busy:
        publisher.result()  # it is still importing MLflow
    publisher.call(check)
    publisher.result()
