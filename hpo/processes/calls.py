"""Run one call in another process, so that the caller's logging, signals and libraries stay as they are."""

import atexit
import os
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import ParamSpec, TypeVar

from hpo.errors import InputError
from hpo.processes.child import Child, spawn

P = ParamSpec("P")
T = TypeVar("T")
_IDLE_SECONDS = 30


@dataclass(frozen=True)
class _Surroundings:
    """What a child inherits. It can be used again only while the caller's are the same."""

    folder: Path
    environment: dict[str, str]
    import_path: list[str]

    @classmethod
    def now(cls) -> "_Surroundings":
        return cls(Path.cwd(), dict(os.environ), [str(Path(entry).resolve()) for entry in sys.path])


class _Spare:
    """Keeps one idle child for a while, so that the next call finds its libraries loaded."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kept: tuple[_Surroundings, Child] | None = None

    def _swap(self, new: tuple[_Surroundings, Child] | None) -> tuple[_Surroundings, Child] | None:
        with self._lock:
            old = self._kept
            self._kept = new
        return old

    def take(self, surroundings: _Surroundings) -> Child:
        """Return the idle child if it suits these surroundings, or else a new one."""
        if kept := self._swap(None):
            its_surroundings, child = kept
            if its_surroundings == surroundings and child.alive:
                return child
            child.kill()
        return spawn(path=surroundings.import_path)[0]

    def put(self, surroundings: _Surroundings, child: Child) -> None:
        """Keep a child until the next call, or until it has been idle too long."""
        kept = (surroundings, child)
        if replaced := self._swap(kept):
            replaced[1].kill()

        def release_if_unused() -> None:
            if self._kept is kept:
                self.release()

        timer = threading.Timer(_IDLE_SECONDS, release_if_unused)
        timer.daemon = True
        timer.start()

    def release(self) -> None:
        """End the idle child, if there is one."""
        if kept := self._swap(None):
            kept[1].kill()


_spares: dict[int, _Spare] = {}  # by process, since a fork must not use its parent's


def _spare() -> _Spare:
    return _spares.setdefault(os.getpid(), _Spare())


@atexit.register
def release_spare() -> None:
    """End the process that was kept for the next call."""
    _spare().release()


def warm_spare(preload: Callable[[], object]) -> None:
    """Have the next call's process run `preload` meanwhile."""
    surroundings = _Surroundings.now()
    child = _spare().take(surroundings)
    if not child.busy:
        child.call(preload)
    _spare().put(surroundings, child)


def run_in_subprocess(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Run a function in another process, which sees this one's folder, environment and import path.

    On Ctrl-C the call is interrupted too, and given time to tidy up.
    """
    surroundings = _Surroundings.now()
    child = _spare().take(surroundings)
    try:
        if child.busy:
            child.result()  # it is still preloading
        child.call(function, *args, **kwargs)
        answer: T = child.result()
    except InputError:
        _spare().put(surroundings, child)
        raise
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt):
            child.interrupt()
            child.connection.poll(_IDLE_SECONDS)
        child.kill()
        raise
    _spare().put(surroundings, child)
    return answer
