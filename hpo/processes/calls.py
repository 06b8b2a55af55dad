"""Run one call in another process, so that the caller's logging, signals and libraries stay as they are."""

import atexit
import os
import sys
import threading
from pathlib import Path
from typing import Any

from hpo.errors import InputError
from hpo.processes.child import Child, spawn

_IDLE_SECONDS = 30


class _Spare:
    """Keeps one idle child for a while, so that the next call finds its libraries loaded."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kept: tuple[object, Child] | None = None

    def take(self, key: object) -> Child | None:
        with self._lock:
            kept, self._kept = self._kept, None
        if kept and kept[0] == key and kept[1].alive:
            return kept[1]
        if kept:
            kept[1].kill()
        return None

    def put(self, key: object, child: Child) -> None:
        with self._lock:
            before, self._kept = self._kept, (kept := (key, child))
        if before:
            before[1].kill()
        timer = threading.Timer(_IDLE_SECONDS, lambda: self._kept is kept and self.take(None))
        timer.daemon = True
        timer.start()


_spares: dict[int, _Spare] = {}  # by process, since a fork must not use its parent's


@atexit.register
def release_spare() -> None:
    if spare := _spares.get(os.getpid()):
        spare.take(None)


def _take() -> tuple[_Spare, object, Child]:
    path = [str(Path(entry).resolve()) for entry in sys.path]
    key, spare = (Path.cwd(), dict(os.environ), path), _spares.setdefault(os.getpid(), _Spare())
    return spare, key, spare.take(key) or spawn(path=path)[0]


def warm_spare(module: str) -> None:
    """Have the next call's process import `module` meanwhile."""
    spare, key, child = _take()
    if not child.busy:
        child.call("hpo.processes.child:preload", module)
    spare.put(key, child)


def run_in_subprocess(function: str, *arguments: object) -> Any:
    """Run `module:function` in another process, which sees this one's folder, environment and import path.

    On Ctrl-C the call is interrupted too, and given time to tidy up.
    """
    spare, key, child = _take()
    try:
        if child.busy:
            child.result()
        child.call(function, *arguments)
        answer = child.result()
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt):
            child.interrupt()
            child.connection.poll(_IDLE_SECONDS)
        if isinstance(error, InputError):
            spare.put(key, child)
        else:
            child.kill()
        raise
    spare.put(key, child)
    return answer
