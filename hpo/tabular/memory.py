"""How many trials fit in memory, if any."""

import os
from contextlib import suppress
from pathlib import Path

from hpo.errors import InputError
from hpo.tabular.data.prepare import Prepared
from hpo.tabular.spec.spaces import family_of, full_space
from trainers.space import Params, Range, nearest

_PROCESS_BYTES = 400 * 2**20  # with its libraries loaded
_TABLE_COPIES = 4  # a fold's rows, their bins and their encoding, in each training process


def available_bytes() -> int:
    limit = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with suppress(OSError, ValueError):  # no container, or one without a limit
        limit = min(limit, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return limit


def trials_that_fit(prepared: Prepared, available: int) -> int:
    """At once. Raises if not even one does, judging each model by the smallest trial that its space allows."""
    most = 0.0
    shape, table_bytes = prepared.shape, _TABLE_COPIES * prepared.table.x.nbytes
    for model in prepared.spec.models:
        smallest: Params = {
            name: domain.low if isinstance(domain, Range) else nearest(domain, 0)
            for name, domain in full_space(prepared.spec, model, shape).items()
        }
        if (needed := table_bytes + family_of(prepared.spec, model).memory(smallest, shape)) > available:
            raise InputError(
                f"One {model} trial needs about {needed / 2**30:,.1f} GB, and there are {available / 2**30:,.1f} GB. "
                "Use fewer rows, columns or folds, or a smaller model."
            )
        most = max(most, needed)
    return max(1, int(available / (2 * most + _PROCESS_BYTES)))
