"""Run each Compose service's own command and environment as a local process, in a folder of its own.

Only addresses and mount points are changed. test_compose_engine.py builds the image and runs the containers.
"""

import getpass
import json
import os
import shutil
import signal
import subprocess
import sys
import tomllib
from contextlib import ExitStack
from pathlib import Path

import psycopg
import pytest
import requests

from hpo.errors import InputError
from hpo.servers.dashboard import is_own_host
from hpo.servers.initialise import settle_password
from hpo.tabular.data.write import check_output
from tests.compose import SECRETS, SHARED, compose_program, without_settings
from tests.helpers import PATIENCE, ROOT, Place, free_port, until
from tests.servers import Postgres, missing, postgres_bin


def compose_config(shared, env):
    program = compose_program() or missing("Docker Compose, though no engine")
    files = ["-f", "docker-compose.yml"]
    if shared:
        files += ["-f", "docker-compose.shared.yml"]
    command = [*program, *files, "--env-file", os.devnull, "--profile", "*", "config", "--format", "json"]
    return subprocess.run(command, cwd=ROOT, env=without_settings() | env, capture_output=True, text=True, check=False)


def services(shared, **env):
    done = compose_config(shared, {"HPO_MLFLOW_WORKERS": "1"} | (SHARED if shared else {}) | env)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["services"]


def published(found):
    return {
        name: [(port.get("host_ip"), port["published"]) for port in service["ports"]]
        for name, service in found.items()
        if "ports" in service
    }


def test_by_default_only_the_two_uis_are_published_on_loopback():
    found = services(shared=False)
    assert published(found) == {"mlflow": [("127.0.0.1", "5000")], "dashboard": [("127.0.0.1", "8080")]}
    for name in set(found) - {"initialise", "gpu-check", "cli-image", "cli"}:
        assert found[name]["restart"] == "unless-stopped"
        assert found[name]["healthcheck"]["test"]


@pytest.mark.parametrize("address", [None, "10.1.2.3"])
def test_the_ports_and_the_shared_address_are_variables(address):
    ports = {"HPO_DB_PORT": "1", "HPO_MLFLOW_PORT": "2", "HPO_DASHBOARD_PORT": "3"}
    found = services(shared=True, HPO_BIND=address or "", **ports)
    assert published(found) == {"postgres": [(address, "1")], "mlflow": [(address, "2")], "dashboard": [(address, "3")]}
    assert found["worker"]["environment"]["HPO_MLFLOW_UI"] == "http://tuner.example:2"


def test_each_image_has_one_builder_and_only_the_gpu_profile_has_cuda():
    found = services(shared=False, HPO_TORCH="cu126")
    builders = {name: service["image"] for name, service in found.items() if service.get("pull_policy") == "build"}
    assert builders == {"worker": "hpo-sweeps:cpu", "gpu-check": "hpo-sweeps:gpu"}
    assert "args" not in found["worker"]["build"]
    assert found["gpu-check"]["build"]["args"] == {"TORCH": "cu126"}
    for name in ("gpu-check", "gpu-worker"):
        assert found[name]["image"] == "hpo-sweeps:gpu"
        assert found[name]["profiles"] == ["gpu"]
        assert found[name]["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    assert found["gpu-worker"]["depends_on"]["gpu-check"]["condition"] == "service_completed_successfully"


def test_the_cpu_image_has_the_tested_version_of_xgboost():
    project = tomllib.loads((ROOT / "deploy/xgboost-cpu/pyproject.toml").read_text())["project"]
    assert f"xgboost=={project['version']}" in (ROOT / "constraints.txt").read_text().split()
    assert project["dependencies"] == [f"xgboost-cpu=={project['version']}"]


def test_a_password_is_generated_once_and_a_given_one_replaces_it(tmp_path, monkeypatch):
    monkeypatch.delenv("HPO_DB_PASSWORD", raising=False)
    generated = settle_password("HPO_DB_PASSWORD", tmp_path / "a.conf")
    assert settle_password("HPO_DB_PASSWORD", tmp_path / "a.conf") == generated
    assert settle_password("HPO_DB_PASSWORD", tmp_path / "b.conf") != generated
    monkeypatch.setenv("HPO_DB_PASSWORD", "given")
    assert settle_password("HPO_DB_PASSWORD", tmp_path / "a.conf") == "given"
    monkeypatch.setenv("HPO_DB_PASSWORD", "libpq would drop this space ")
    with pytest.raises(SystemExit, match="HPO_DB_PASSWORD cannot end in a space"):
        settle_password("HPO_DB_PASSWORD", tmp_path / "a.conf")


def test_the_dashboard_answers_to_addresses_and_its_own_names_only():
    own = ["localhost", "LocalHost:8080", "127.0.0.1:8080", "[::1]:8080", "10.1.2.3"]
    others = ["", "other.example:8080", "localhost.other.example", "127.0.0.1.other.example", "[::1"]
    assert [header for header in own + others if is_own_host(header, {"localhost"})] == own


@pytest.mark.parametrize("absent", SHARED)
def test_the_shared_stack_refuses_to_start_without_each_setting(absent):
    done = compose_config(True, SHARED | {absent: ""})
    assert done.returncode
    assert absent in done.stderr


class Stack:
    def __init__(self, folder, shared, cleanup):
        self.folder = folder
        self.services = services(shared)
        self._cleanup = cleanup
        self.postgres = Postgres()
        self.mlflow = free_port()
        self.dashboard = free_port()
        cleanup.callback(self.postgres.close)
        shutil.copytree(ROOT / "deploy", self.postgres.folder / "deploy")
        with (self.postgres.folder / "deploy/pg_ident.conf").open("a") as users:
            print("administrators", getpass.getuser(), "postgres", file=users)  # stands for the container's root
        for role in ("optuna", "mlflow", "dashboard"):
            (folder / "logins" / role).mkdir(parents=True)
        self._swaps = {
            "/run/logins": str(folder / "logins"),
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
        service = self.services[name]
        folder = self.folder / (folder or name)
        folder.mkdir(exist_ok=True)
        env = {key: self.local(value) for key, value in service["environment"].items()}
        for volume in service["volumes"]:
            if volume["target"] == "/run/login":
                login = self.folder / "logins" / volume["source"].removesuffix("-login")
                env["PGSERVICEFILE"] = env["PGSERVICEFILE"].replace(volume["target"], str(login))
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
        until(lambda: self.start(name, self.services[name]["healthcheck"]["test"][1:], "health").wait(PATIENCE) == 0)

    def cli(self, *arguments):
        process = self.start("cli", ["hpo", *arguments])
        out = process.communicate(timeout=PATIENCE)[0]
        assert process.returncode == 0, (self.folder / "cli" / "log").read_text()
        return out


@pytest.mark.parametrize("shared", [False, True], ids=["private", "shared"])
def test_the_stack_runs_a_sweep(tmp_path, shared):
    with ExitStack() as cleanup:
        stack = Stack(tmp_path, shared, cleanup)
        stack.wait_healthy("postgres")
        for _ in range(2):  # it runs at every `up`
            assert stack.start("initialise").wait(PATIENCE) == 0, (tmp_path / "initialise" / "log").read_text()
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
        assert not requests.delete(f"{studies}/1", auth=login, json={}, timeout=PATIENCE).ok
        assert len(requests.get(f"{studies}/1", auth=login, timeout=PATIENCE).json()["trials"]) == 6
        with pytest.raises(psycopg.OperationalError, match="pg_hba"):
            psycopg.connect(host="127.0.0.1", port=stack.postgres.port, user="postgres")
        for role, database in (("optuna", "optuna"), ("mlflow", "mlflow"), ("dashboard", "optuna")):
            with pytest.raises(psycopg.OperationalError, match="password"):
                psycopg.connect(host="127.0.0.1", port=stack.postgres.port, user=role, dbname=database)
        if shared:
            assert requests.get(studies, timeout=PATIENCE).status_code == 401
            experiment = f"http://127.0.0.1:{stack.mlflow}/api/2.0/mlflow/experiments/get?experiment_id=1"
            assert requests.get(experiment, timeout=PATIENCE).status_code == 401
            kept = [*tmp_path.glob("*/log"), *(tmp_path / "volume").rglob("*.json"), stack.postgres.folder / "log"]
            assert not [path for path in kept for secret in SECRETS.values() if secret in path.read_text()]


def test_an_output_folder_that_cannot_be_written_is_named_with_its_owner(tmp_path, monkeypatch):
    if os.geteuid() == 0:  # root can write anywhere
        monkeypatch.setattr(os, "access", lambda *_: False)
    folder = tmp_path / "theirs"
    folder.mkdir(0o555)
    with pytest.raises(InputError, match=f"cannot write to .*theirs, which belongs to user {os.geteuid()}"):
        check_output(folder / "out.csv", [])
