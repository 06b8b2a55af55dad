"""Say before training when a table or a network cannot fit in memory."""

import os
from contextlib import suppress
from pathlib import Path

from hpo.data.prepare import Prepared
from hpo.errors import InputError
from hpo.spec.spaces import full_space
from trainers import FAMILIES
from trainers.space import Params, Range

_TABLE_COPIES = 4  # a fold's rows, their bins and their encoding, in each training process


def available_bytes() -> int:
    limit = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with suppress(OSError, ValueError):  # no container, or one without a limit
        limit = min(limit, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return limit


def require_room(prepared: Prepared, available: int) -> None:
    """Judges each model by the smallest trial that its space allows."""
    shape, table_bytes = prepared.shape, _TABLE_COPIES * prepared.table.x.nbytes
    for model in prepared.spec.models:
        smallest: Params = {
            name: domain.low if isinstance(domain, Range) else min(domain) if isinstance(domain, tuple) else domain
            for name, domain in full_space(prepared.spec, model, shape).items()
        }
        if (needed := table_bytes + FAMILIES[model].memory(smallest, shape)) > available:
            raise InputError(
                f"One {model} trial needs about {needed / 2**30:,.1f} GB, and there are {available / 2**30:,.1f} GB. "
                "Use fewer rows, columns or folds, or a smaller model."
            )
