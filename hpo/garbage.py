"""When Python's cycle collector runs in our own processes."""

import gc

_DEFERRED = 100_000


def defer() -> None:
    """Collecting in the middle of big imports slows them by a fifth."""
    gc.set_threshold(_DEFERRED)


def resume() -> None:
    """Once the libraries are loaded, so that a long sweep's memory stays level. They are not looked at again."""
    if gc.get_threshold()[0] == _DEFERRED:
        gc.freeze()
        gc.set_threshold(5000, 2, 2)
