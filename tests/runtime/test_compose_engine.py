"""The commands of docs/compose.md, on the Docker engine that DOCKER_HOST names. Without one, these tests skip.

Each runs in a copy of the project, under a project name and on ports of its own, so it shares no container, volume
or image name with a real stack.
"""

import json
import os
import shlex
import shutil
import subprocess
import uuid

import pandas as pd
import psycopg
import pytest
import requests

from tests.compose import SHARED, compose_program, succeeds, without_settings
from tests.helpers import ROOT, free_port, make_frame, snippets, until

PROJECT_FILES = ["Dockerfile", ".dockerignore", "docker-compose.yml", "docker-compose.shared.yml"]
PROJECT_FILES += ["pyproject.toml", "constraints.txt", "README.md"]
PROJECT_FOLDERS = ["deploy", "hpo", "trainers", "sweeps"]
COMMAND_SECONDS = 1800  # the first command downloads and builds the image
PROGRESS_SECONDS = 600


def documented(word):
    """Return the arguments of the manual's first Compose command that holds `word`."""
    for block in snippets("docs/compose.md", "sh"):
        for line in block.splitlines():
            words = shlex.split(line, comments=True)
            if words[:2] == ["docker", "compose"] and word in words:
                return words[2:]
    raise AssertionError(f"docs/compose.md has no command with {word!r}")


class Stack:
    def __init__(self, folder):
        self.folder = folder
        self.name = f"hpo-test-{uuid.uuid4().hex[:8]}"
        self.ports = {service: free_port() for service in ("DB", "MLFLOW", "DASHBOARD")}
        self.env = without_settings() | {"COMPOSE_PROJECT_NAME": self.name, "HPO_BIND": "127.0.0.1"}
        self.env |= {f"HPO_{service}_PORT": str(port) for service, port in self.ports.items()}

    def run(self, *command):
        done = subprocess.run(
            command,
            cwd=self.folder,
            env=self.env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            check=False,
            timeout=COMMAND_SECONDS,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def compose(self, *arguments):
        return self.run(*compose_program(), *arguments)

    def cli(self, *arguments):
        return self.compose("run", "--rm", "cli", *arguments)

    def trials(self):
        return json.loads(self.cli("status", "house-prices", "--json"))["trials"]

    def wait_for_progress(self):
        """Wait until a trial that had not started yet has ended."""
        before = self.trials()
        n_started = before["complete"] + before["pruned"] + before["running"]

        def has_progressed():
            now = self.trials()
            return now["complete"] + now["pruned"] > n_started

        until(has_progressed, PROGRESS_SECONDS)

    def status_code(self, service, path, **options):
        return requests.get(f"http://127.0.0.1:{self.ports[service]}{path}", timeout=60, **options).status_code


@pytest.fixture
def stack(tmp_path):
    # A build of gigabytes is not started unasked, so the default socket is not tried.
    if not (os.environ.get("DOCKER_HOST") and compose_program() and succeeds("docker", "info")):
        pytest.skip("needs DOCKER_HOST to name a Docker engine")
    for name in PROJECT_FILES:
        shutil.copy(ROOT / name, tmp_path)
    for name in PROJECT_FOLDERS:
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    houses = make_frame().rename(columns={"id": "Id", "y": "SalePrice"})
    houses.to_csv(tmp_path / "train.csv", index=False)
    houses.drop(columns="SalePrice").to_csv(tmp_path / "test.csv", index=False)
    if os.geteuid() == 0:
        os.chown(tmp_path, 4321, 4321)  # a user that the image does not know

    stack = Stack(tmp_path)
    yield stack
    stack.compose("down", "--volumes", "--remove-orphans")
    succeeds("docker", "image", "rm", f"{stack.name}-sweeps:cpu")


def test_a_sweep_survives_a_killed_worker_a_restart_of_postgresql_and_down_and_up(stack):
    stack.compose(*documented("up"))
    assert json.loads(stack.cli("list", "--json")) == []
    stack.compose(*documented("submit"), "--folds", "2", "--trials", "100000", "--time", "2h")  # until it is stopped
    stack.wait_for_progress()

    worker = stack.compose("ps", "--quiet", "worker").split()[0]
    stack.run("docker", "kill", worker)
    stack.wait_for_progress()
    stack.compose("restart", "postgres")
    stack.wait_for_progress()
    stack.compose(*documented("down"))
    stack.compose(*documented("up"))
    stack.wait_for_progress()

    stack.cli("stop", "house-prices")
    stack.compose(*documented("status"))
    assert stack.trials()["running"] == 0
    stack.compose(*documented("predict"))
    predicted = pd.read_csv(stack.folder / "out.csv").SalePrice
    assert predicted.corr(pd.read_csv(stack.folder / "train.csv").SalePrice) > 0.9
    assert (stack.folder / "out.csv").stat().st_uid == stack.folder.stat().st_uid

    # The image may have XGBoost's build without CUDA, but a model may be served anywhere.
    stack.cli("export", "house-prices", "model", "--model", "xgboost")
    assert "xgboost==" in (stack.folder / "model/requirements.txt").read_text()
    assert "nvidia" not in stack.compose("exec", "-T", "mlflow", "pip", "list")

    assert stack.status_code("MLFLOW", "/health") == 200
    assert stack.status_code("DASHBOARD", "/api/studies") == 200
    assert stack.status_code("DASHBOARD", "/api/studies", headers={"Host": "other.example"}) == 403
    as_optuna = "import psycopg; psycopg.connect(host='postgres', user='optuna', dbname='optuna')"
    with pytest.raises(AssertionError, match="password authentication failed"):
        stack.compose("exec", "-T", "dashboard", "python", "-c", as_optuna)


def test_a_private_stack_is_opened_to_other_machines(stack):
    stack.compose(*documented("up"))
    stack.compose(*documented("submit"), "--folds", "2", "--trials", "3")
    stack.compose(*documented("status"))

    (stack.folder / ".env").write_text("".join(f'{name}="{value}"\n' for name, value in SHARED.items()))
    stack.compose(*documented("docker-compose.shared.yml"))
    stack.env["COMPOSE_FILE"] = "docker-compose.yml:docker-compose.shared.yml"
    stack.compose(*documented("predict"))
    assert len(pd.read_csv(stack.folder / "out.csv")) == 300

    database = {"host": "127.0.0.1", "port": stack.ports["DB"], "user": "optuna", "dbname": "optuna"}
    psycopg.connect(**database, password=SHARED["HPO_DB_PASSWORD"]).close()
    with pytest.raises(psycopg.OperationalError, match="password"):
        psycopg.connect(**database)
    pages = [
        ("MLFLOW", "/api/2.0/mlflow/experiments/get?experiment_id=1", ("admin", SHARED["HPO_MLFLOW_PASSWORD"])),
        ("DASHBOARD", "/api/studies", ("hpo", SHARED["HPO_DASHBOARD_PASSWORD"])),
    ]
    for service, path, login in pages:
        own_name = {"Host": f"{SHARED['HPO_HOST']}:{stack.ports[service]}"}
        assert stack.status_code(service, path, headers=own_name, auth=login) == 200
        assert stack.status_code(service, path, headers=own_name) == 401
        assert stack.status_code(service, path, headers={"Host": "other.example"}, auth=login) == 403
