"""A real one-node Ray cluster. It runs in a network namespace, so it can reach nothing but its own loopback."""

import json
import secrets
import subprocess
import sys
from pathlib import Path

from tests.helpers import PATIENCE, ROOT
from tests.servers import missing

ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-ec"]


def test_a_sweep_runs_on_ray_workers(place):
    if subprocess.run(
        ["sh", "-c", " ".join([*ISOLATED, "'ip link set lo up'"])], capture_output=True, check=False
    ).returncode:
        missing("network namespaces")
    place.sweep_file(budget={"trials": 30})
    script = f"""ip link set lo up
        export PATH={Path(sys.executable).parent}:$PATH RAY_USAGE_STATS_ENABLED=0 RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0
        export RAY_AUTH_MODE=token RAY_AUTH_TOKEN={secrets.token_hex()}
        export PYTHONPATH={ROOT}/tests/stand_in STAND_IN=0 STAND_IN_MEET=2,{place.folder}
        export RAY_TMPDIR=$(mktemp -d); trap 'rm -rf $RAY_TMPDIR' EXIT
        ray start --head --node-ip-address 127.0.0.1 --port 6399 --num-cpus 2 --include-dashboard false \
            --disable-usage-stats --object-store-memory 100000000 >&2
        hpo run s.yaml --ray 127.0.0.1:6399 --workers 2 --json
        hpo run s.yaml --ray 127.0.0.1:6399 --device cuda 2>&1 || true"""
    done = subprocess.run([*ISOLATED, script], capture_output=True, text=True, check=False, timeout=PATIENCE)
    assert done.returncode == 0, done.stderr
    summary = json.loads(done.stdout.splitlines()[0])
    assert summary["trials"]["complete"] + summary["trials"]["pruned"] == len(place.mlflow_runs()) == 30
    assert summary["estimate"]
    assert len({trial.worker for trial in place.storage().trials.values()}) == 2
    assert "has no GPU" in done.stdout
