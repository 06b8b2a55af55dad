"""Run a command that cannot outlive its parent: `python -m hpo.processes.tether COMMAND...`.

The parent starts this as the leader of a new process group, with a pipe as its standard input. The pipe closes when
the parent ends, even by SIGKILL, and this then kills the whole group.
"""

import os
import signal
import subprocess
import sys
import threading


def _kill_group_when_parent_ends() -> None:
    os.read(sys.stdin.fileno(), 1)  # nothing is ever written, so this returns when the pipe closes
    os.killpg(os.getpid(), signal.SIGKILL)


def main(command: list[str]) -> int:
    """Run `command`, and return its exit status."""
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    # The command gets the group's SIGTERM too. Waiting for it lets the parent see when it has shut down.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=_kill_group_when_parent_ends, daemon=True).start()
    return process.wait()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
