"""Estimate how many trials fit in memory at once."""

import os
from contextlib import suppress
from pathlib import Path

from hpo.errors import InputError
from hpo.tabular.data.prepare import Prepared
from hpo.tabular.spec.spaces import family_of, full_space
from trainers.space import Params, Range, Space, nearest

_GIGABYTE = 2**30
_PROCESS_BYTES = 400 * 2**20  # a training process with its libraries loaded
_TABLE_COPIES = 4  # a fold's rows, their bins and their encoding, in each training process
_HEADROOM = 2  # the estimate is for a space's smallest trial, and most trials are larger


def available_bytes() -> int:
    """Return the machine's memory, or the container's limit if that is lower."""
    limit = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with suppress(OSError, ValueError):  # no container, or one without a limit
        container_limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        limit = min(limit, container_limit)
    return limit


def trials_that_fit(prepared: Prepared, available: int) -> int:
    """Return how many trials fit at once in `available` bytes.

    Each model is judged by the smallest trial that its space allows. Raise InputError if one of those does not fit.
    """
    spec = prepared.spec
    shape = prepared.shape
    table_bytes = _TABLE_COPIES * prepared.table.x.nbytes
    most_needed = 0.0
    for model in spec.models:
        smallest = _smallest_trial(full_space(spec, model, shape))
        needed = table_bytes + family_of(spec, model).memory(smallest, shape)
        if needed > available:
            raise InputError(
                f"One {model} trial needs about {needed / _GIGABYTE:,.1f} GB, "
                f"and there are {available / _GIGABYTE:,.1f} GB. "
                "Use fewer rows, columns or folds, or a smaller model."
            )
        most_needed = max(most_needed, needed)
    bytes_per_trial = _HEADROOM * most_needed + _PROCESS_BYTES
    return max(1, int(available / bytes_per_trial))


def _smallest_trial(space: Space) -> Params:
    params: Params = {}
    for name, domain in space.items():
        params[name] = domain.low if isinstance(domain, Range) else nearest(domain, 0)
    return params
