"""Runs the API's sweeps, in a process beside the caller's. Its crew stays up, so the next sweep starts at once."""

from hpo.settings import Settings, sqlite_path
from hpo.spec.types import Spec
from hpo.work.crew import Crew

_idle: dict[object, Crew] = {}


def _key(settings: Settings, spec: Spec, workers: int | None, device: str) -> object:
    """A publisher keeps its databases open, so it is no use once their files have been replaced."""
    paths = [sqlite_path(url) for url in (settings.storage, settings.tracking)]
    files = tuple(path.stat().st_ino if path and path.exists() else None for path in paths)
    return settings, files, tuple(spec.models), workers, device


def run(spec: Spec, settings: Settings, workers: int | None, device: str, started: float, verbose: bool) -> None:
    crew = _idle.pop(_key(settings, spec, workers, device), None)
    while _idle:
        _idle.popitem()[1].close()
    crew = crew or Crew(workers, device, list(spec.models), settings.trust, all_cores=True)
    n_slots, reusable = len(crew.slots), False
    try:
        from hpo.cli import display, views
        from hpo.work.local import run_sweep

        display.errors.quiet = not verbose
        with views.Progress() as progress:
            _, received = run_sweep(spec, settings, crew, progress, started, workers=workers)
        # The user's own code may be edited before the next call, and a process imports it only once.
        reusable = (
            not received and not spec.paths and len(crew.slots) >= n_slots and all(c.alive for c in crew.children)
        )
    finally:
        if reusable:
            _idle[_key(settings, spec, workers, device)] = crew
        else:
            crew.close()
