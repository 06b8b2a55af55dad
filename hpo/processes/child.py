"""A process that runs one call at a time, and can be killed in the middle of one.

`multiprocessing` would import the caller's main module again, or fork, which hangs PyTorch and LightGBM.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, ParamSpec

from hpo import garbage
from hpo.errors import HpoError

P = ParamSpec("P")

# Each process is one trial on one core; a trainer asks for more threads itself.
_ENVIRONMENT = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


class DiedError(HpoError):
    """The process ended without an answer."""


def spawn(n_lanes: int = 1, *, path: Sequence[str] = (), visible_gpus: str | None = None) -> list["Child"]:
    """Start one process. Each lane is a thread in it that runs its own calls, and all of them end together.

    `visible_gpus` is its CUDA_VISIBLE_DEVICES. By default it sees the cards that this process sees.
    """
    environment = os.environ | _ENVIRONMENT
    if path:
        environment["PYTHONPATH"] = os.pathsep.join(path)
    if visible_gpus is not None:
        environment["CUDA_VISIBLE_DEVICES"] = visible_gpus
    pipes = [Pipe() for _ in range(n_lanes)]
    numbers = [theirs.fileno() for _, theirs in pipes]
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, *map(str, numbers)],
        stdin=subprocess.PIPE,  # it closes when this process ends, however that happens
        stdout=subprocess.DEVNULL,
        pass_fds=numbers,
        env=environment,
        start_new_session=True,  # Ctrl-C is the parent's to handle
    )
    for _, theirs in pipes:
        theirs.close()
    return [Child(ours, process) for ours, _ in pipes]


def spawn_without_gpu() -> "Child":
    """Start a process that sees no card. XGBoost takes about 400 MiB of any that it sees, even to work on the CPU."""
    return spawn(visible_gpus="")[0]


class Child:
    """One lane of a process."""

    def __init__(self, connection: "Connection[Any, Any]", process: "subprocess.Popen[bytes]") -> None:
        self.connection = connection
        self.process = process
        self.busy = False

    def call(self, function: Callable[P, object], *args: P.args, **kwargs: P.kwargs) -> None:
        """Start a function there. It and its arguments are pickled, so it must be importable by its name."""
        self.busy = True
        try:
            self.connection.send((function, args, kwargs))
        except BrokenPipeError:
            return  # `result` reports the death

    @property
    def ready(self) -> bool:
        """Whether a call has ended, so that `result` will not wait."""
        return self.busy and self.connection.poll()

    def result(self) -> Any:
        """Wait for the call to end, and return what it returned or raise what it raised."""
        self.busy = False
        try:
            answer = self.connection.recv()
        except (EOFError, ConnectionResetError):
            raise DiedError(_describe_death(self.process.wait())) from None
        if isinstance(answer, HpoError):
            raise answer
        return answer

    @property
    def alive(self) -> bool:
        """Whether the process is still running."""
        return self.process.poll() is None

    def interrupt(self) -> None:
        """Send the process what Ctrl-C sends."""
        self.process.send_signal(signal.SIGINT)

    def kill(self) -> None:
        """End the process, with all its lanes, and wait for it."""
        self.busy = False
        with self.process:
            self.process.kill()
        self.connection.close()


def _describe_death(code: int) -> str:
    if code == -signal.SIGKILL:
        return f"its process was killed by signal {-code}, perhaps for lack of memory"
    if code < 0:
        return f"its process was killed by signal {-code}"
    return f"its process exited with status {code}"


def _exit_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


def _serve(number: str) -> None:
    connection: Connection[Any, Any] = Connection(int(number))
    with suppress(EOFError, ConnectionError, KeyboardInterrupt):
        while True:
            message = connection.recv_bytes()
            try:
                function, args, kwargs = pickle.loads(message)  # this imports the function's module, which may fail
                answer = function(*args, **kwargs)
            except HpoError as error:
                answer = error
            except Exception:
                answer = HpoError(traceback.format_exc())
            connection.send(answer)


def _lane(number: str) -> None:
    try:
        _serve(number)
    finally:
        os._exit(1)  # also if a user's code calls exit in a thread


if __name__ == "__main__":
    garbage.defer()
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    for other in sys.argv[2:]:
        threading.Thread(target=_lane, args=[other], daemon=True).start()
    _lane(sys.argv[1])
