"""Runs the API's sweeps, in a process beside the caller's. Its crew stays up, so the next sweep starts at once."""

from hpo.runtime.pool import ProcessPool
from hpo.settings import Settings, sqlite_path
from hpo.tabular.spec.types import TableSpec

_idle: dict[object, ProcessPool] = {}


def _key(settings: Settings, spec: TableSpec, workers: int | None, device: str) -> object:
    """A publisher keeps its databases open, so it is no use once their files have been replaced."""
    paths = [sqlite_path(url) for url in (settings.storage, settings.tracking)]
    files = tuple(path.stat().st_ino if path and path.exists() else None for path in paths)
    return settings, files, tuple(spec.models), workers, device


def run(spec: TableSpec, settings: Settings, workers: int | None, device: str, started: float, verbose: bool) -> None:
    pool = _idle.pop(_key(settings, spec, workers, device), None)
    while _idle:
        _idle.popitem()[1].close()
    pool = pool or ProcessPool(workers, device, list(spec.models), settings.trust, all_cores=True)
    n_slots, reusable = len(pool.slots), False
    try:
        from hpo.display import terminal, views
        from hpo.launch.local import run_sweep

        terminal.errors.quiet = not verbose
        with views.Progress() as progress:
            _, received = run_sweep(spec, settings, pool, progress, started, workers=workers)
        # The user's own code may be edited before the next call, and a process imports it only once.
        reusable = (
            not received and not spec.paths and len(pool.slots) >= n_slots and all(c.alive for c in pool.children)
        )
    finally:
        if reusable:
            _idle[_key(settings, spec, workers, device)] = pool
        else:
            pool.close()
