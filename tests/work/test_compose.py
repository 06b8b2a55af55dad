"""Run each Compose service's own command and environment as a local process, in a folder of its own.

Only addresses and mount points are changed. The images are not built.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import psycopg
import pytest
import requests

from tests.helpers import ROOT, Place, free_port, until
from tests.servers import Postgres, missing, postgres_bin

SECRETS = {
    "HPO_DB_PASSWORD": "db p@ss/w'rd{1}",
    "HPO_MLFLOW_PASSWORD": "mlflow-password-2",
    "HPO_DASHBOARD_PASSWORD": "dashboard-password-3",
    "HPO_SECRET_KEY": "secret-key-4",
}
SHARED = {**SECRETS, "HPO_HOST": "tuner.example"}


def compose_config(shared, env):
    program = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
    if (
        not shutil.which(program[0])
        or subprocess.run([*program, "version"], capture_output=True, check=False).returncode
    ):
        missing("Docker Compose, though no engine")
    files = ["-f", "docker-compose.yml", *["-f", "docker-compose.shared.yml"] * shared]
    command = [*program, *files, "--env-file", os.devnull, "--profile", "*", "config", "--format", "json"]
    return subprocess.run(command, cwd=ROOT, env=os.environ | env, capture_output=True, text=True, check=False)


def services(shared):
    done = compose_config(shared, {"HPO_MLFLOW_WORKERS": "1"} | (SHARED if shared else {}))
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["services"]


def test_by_default_only_the_two_uis_are_published_on_loopback():
    found = services(shared=False)
    ports = {name: [(p["host_ip"], p["published"]) for p in s["ports"]] for name, s in found.items() if "ports" in s}
    assert ports == {"mlflow": [("127.0.0.1", "5000")], "dashboard": [("127.0.0.1", "8080")]}
    lasting = set(found) - {"initialise", "cli"}
    assert all(found[name]["restart"] == "unless-stopped" and found[name]["healthcheck"]["test"] for name in lasting)
    assert found["gpu-worker"]["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]


@pytest.mark.parametrize("absent", SHARED)
def test_the_shared_stack_refuses_to_start_without_each_setting(absent):
    done = compose_config(True, SHARED | {absent: ""})
    assert done.returncode
    assert absent in done.stderr


class Stack:
    def __init__(self, folder, shared, cleanup):
        self.folder, self.services, self._cleanup = folder, services(shared), cleanup
        self.postgres, self.mlflow, self.dashboard = Postgres(), free_port(), free_port()
        cleanup.callback(self.postgres.close)
        shutil.copytree(ROOT / "deploy", self.postgres.folder / "deploy")
        self._swaps = {
            "postgres:5432": f"127.0.0.1:{self.postgres.port}",
            "0.0.0.0": "127.0.0.1",
            "127.0.0.1:5000": f"127.0.0.1:{self.mlflow}",
            "8080": str(self.dashboard),
            "/var/run/postgresql": str(self.postgres.folder),
            "/etc/hpo": str(self.postgres.folder / "deploy"),
            "/artifacts": str(folder / "volume"),
            "/tmp/hpo": "home",
        }
        self._whole = {"5000": str(self.mlflow), "5432": str(self.postgres.port)}
        self.postgres.options = [self.local(part) for part in self.services["postgres"]["command"][1:]]
        self.postgres.start()

    def local(self, text):
        for inside, here in self._swaps.items():
            text = text.replace(inside, here)
        return self._whole.get(text, text)

    def start(self, name, command=None, folder=None):
        service, folder = self.services[name], self.folder / (folder or name)
        folder.mkdir(exist_ok=True)
        env = {key: self.local(value) for key, value in service["environment"].items()}
        env |= {"PATH": f"{Path(sys.executable).parent}:{postgres_bin()}:{os.defpath}", "HOME": str(folder)}
        env |= {"PGPORT": str(self.postgres.port), "PYTHONPATH": str(ROOT / "tests" / "stand_in")}
        env["STAND_IN_HOSTS"] = f"mlflow:5000={self.mlflow}"  # so requests carry the header Host: mlflow:5000
        command = [self.local(part) for part in command or service["command"]]
        with (folder / "log").open("a") as log:
            out = subprocess.PIPE if name == "cli" else log
            process = subprocess.Popen(
                command, cwd=folder, env=env, stdout=out, stderr=log, text=True, start_new_session=True
            )
        self._cleanup.callback(lambda: process.poll() is None and os.killpg(process.pid, signal.SIGKILL))
        return process

    def wait_healthy(self, name):
        until(lambda: self.start(name, self.services[name]["healthcheck"]["test"][1:], "health").wait(30) == 0)

    def cli(self, *arguments):
        process = self.start("cli", [*self.services["cli"]["entrypoint"], *arguments])
        out = process.communicate(timeout=90)[0]
        assert process.returncode == 0, (self.folder / "cli" / "log").read_text()
        return out


@pytest.mark.parametrize("shared", [False, True], ids=["private", "shared"])
def test_the_stack_runs_a_sweep(tmp_path, shared):
    with ExitStack() as cleanup:
        stack = Stack(tmp_path, shared, cleanup)
        stack.wait_healthy("postgres")
        for _ in range(2):  # it runs at every `up`
            assert stack.start("initialise").wait(60) == 0, (tmp_path / "initialise" / "log").read_text()
        for step in (stack.start, stack.wait_healthy):
            step("mlflow")
            step("dashboard")
        stack.start("worker", folder="worker1")
        stack.start("worker", folder="worker2")
        (tmp_path / "cli").mkdir()
        stack.cli("submit", Place(tmp_path / "cli").sweep_file(budget={"trials": 6}))
        status = json.loads(stack.cli("status", "s", "--watch", "--json"))
        assert status["trials"]["complete"] + status["trials"]["pruned"] == 6
        stack.wait_healthy("worker")
        assert "Wrote 300 rows" in stack.cli("predict", "s", "t.csv", "-o", "out.csv")
        assert len(list((tmp_path / "volume").rglob("fold0.txt"))) >= 1

        studies, login = f"http://127.0.0.1:{stack.dashboard}/api/studies", ("hpo", SECRETS["HPO_DASHBOARD_PASSWORD"])
        assert not requests.delete(f"{studies}/1", auth=login, json={}, timeout=20).ok
        assert len(requests.get(f"{studies}/1", auth=login, timeout=20).json()["trials"]) == 6
        with pytest.raises(psycopg.OperationalError, match="pg_hba"):
            psycopg.connect(host="127.0.0.1", port=stack.postgres.port, user="postgres")
        if shared:
            assert requests.get(studies, timeout=20).status_code == 401
            experiment = f"http://127.0.0.1:{stack.mlflow}/api/2.0/mlflow/experiments/get?experiment_id=1"
            assert requests.get(experiment, timeout=20).status_code == 401
            with pytest.raises(psycopg.OperationalError, match="password"):
                psycopg.connect(host="127.0.0.1", port=stack.postgres.port, user="optuna", dbname="optuna")
            kept = [*tmp_path.glob("*/log"), *(tmp_path / "volume").rglob("*.json"), stack.postgres.folder / "log"]
            assert not [path for path in kept for secret in SECRETS.values() if secret in path.read_text()]
