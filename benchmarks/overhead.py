"""The share of a sweep's CPU time that is not training, and its peak memory. Linux only.

    python benchmarks/overhead.py DATA/ames_kaggle/train.csv --target SalePrice --time 60s

Optuna, MLflow and all bookkeeping run in the command's own process and in its publisher, so all of those two
is counted, their imports and reading the table included. The other processes only train.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

HPO = Path(sys.executable).with_name("hpo")


def cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def proportional_bytes(pid):
    """Memory, with shared pages divided between the processes that map them."""
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith("Pss:"))


def family(pid):
    return [pid, *map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())]


def main():
    with tempfile.TemporaryDirectory() as home:
        os.environ["HPO_HOME"] = home
        started, used, publisher, peak = time.time(), {}, None, 0
        command = [HPO, "run", *sys.argv[1:], "--name", "s", "--json"]
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        while process.poll() is None:
            with suppress(OSError):
                pids = family(process.pid)
                used |= {pid: cpu_seconds(pid) for pid in pids}
                peak = max(peak, sum(map(proportional_bytes, pids)))
                publisher = publisher or next(
                    (p for p in pids[1:] if "_sqlite3" in Path(f"/proc/{p}/maps").read_text()), None
                )
            time.sleep(0.25)
        wall, summary, total = time.time() - started, json.load(process.stdout), sum(used.values())
        print(f"{wall:.1f} s, {summary['trials']}, estimate {summary['estimate']}, peak memory {peak / 2**30:.2f} GB")
        print(f"CPU: {total:.1f} s in all; worker {used[process.pid]:.1f} s, publisher {used[publisher]:.1f} s")
        print(f"not training: {(used[process.pid] + used[publisher]) / total:.1%}")


if __name__ == "__main__":
    main()
