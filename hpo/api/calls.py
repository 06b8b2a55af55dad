"""The API's work that is done in another process. Each function imports what it needs only there, when it runs."""

from typing import TYPE_CHECKING

from hpo.report import Request
from hpo.settings import Settings

if TYPE_CHECKING:
    from hpo.tabular.spec.types import TableSpec


def warm_up() -> None:
    """Load what `run_sweep` needs first, while the caller is still reading its arguments."""
    from hpo.api import session  # noqa: F401


def run_sweep(
    spec: "TableSpec", settings: Settings, *, workers: int | None, device: str, started: float, verbose: bool
) -> None:
    """Run a sweep to its end."""
    from hpo.api import session

    session.run(spec, settings, workers=workers, device=device, started=started, verbose=verbose)


def write_report(settings: Settings, name: str, request: Request) -> None:
    """Write a sweep's report."""
    from hpo.report import page

    page.write_report(settings, name, request)
