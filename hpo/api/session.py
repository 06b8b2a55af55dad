"""Run the API's sweeps, in a process beside the caller's. Its pool stays up, so the next sweep starts at once."""

from collections.abc import Hashable

from hpo.runtime.pool import ProcessPool
from hpo.settings import Settings, sqlite_path
from hpo.tabular.spec.types import TableSpec
from hpo.tabular.workload import table_workload

_idle_pools: dict[Hashable, ProcessPool] = {}  # holds at most one pool, under its `_pool_key`


def run(
    spec: TableSpec, settings: Settings, *, workers: int | None, device: str, started: float, verbose: bool
) -> None:
    """Run a sweep to its end, on the last sweep's pool if that suits it."""
    pool = _take_idle_pool(_pool_key(spec, settings, workers, device))
    if pool is None:
        workload = table_workload(list(spec.models), settings.trust)
        pool = ProcessPool(workers, device, workload, all_cores=True)
    n_slots = len(pool.slots)
    is_reusable = False
    try:
        # These imports are slow, so they run while the pool's processes start.
        from hpo.display import terminal, views
        from hpo.launch.local import run_sweep

        terminal.errors.quiet = not verbose
        with views.Progress() as progress:
            ending = run_sweep(spec, settings, pool, progress, started, workers=workers)
        is_intact = len(pool.slots) >= n_slots and all(child.alive for child in pool.children)
        # The user's own code may be edited before the next call, and a process imports it only once.
        ran_user_code = bool(spec.paths)
        is_reusable = is_intact and not ending.signal and not ran_user_code
    finally:
        if is_reusable:
            _idle_pools[_pool_key(spec, settings, workers, device)] = pool
        else:
            pool.close()


def _take_idle_pool(key: Hashable) -> ProcessPool | None:
    """Return the idle pool if it has this key. Otherwise close it."""
    pool = _idle_pools.pop(key, None)
    for other in _idle_pools.values():
        other.close()
    _idle_pools.clear()
    return pool


def _pool_key(spec: TableSpec, settings: Settings, workers: int | None, device: str) -> Hashable:
    """Return what two sweeps must have in common to share a pool."""
    # A publisher keeps its databases open, so it is no use once their files have been replaced.
    paths = [sqlite_path(url) for url in (settings.storage, settings.tracking)]
    inodes = tuple(path.stat().st_ino if path and path.exists() else None for path in paths)
    return settings, inodes, tuple(spec.models), workers, device
