"""Small tables, and ways to drive the product, that many tests share."""

import atexit
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import textwrap
import time
from contextlib import chdir, nullcontext
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
import optuna
import pandas as pd
from typer.testing import CliRunner

from hpo.api.sweeps import SweepResult
from hpo.cli import app
from hpo.runtime.pool import ProcessPool
from hpo.runtime.workload import Workload
from hpo.settings import Settings
from hpo.storage.database import Database
from hpo.storage.sweep_storage import SweepStorage
from hpo.tabular.data.prepare import prepare
from hpo.tabular.metrics import Scorer
from hpo.tabular.spec.load import load_spec
from trainers import find_family
from trainers.contract import FitContext

ROOT = Path(__file__).parent.parent
PATIENCE = 300  # seconds; no wait comes near this unless something hangs
QUICK_LIGHTGBM = {"space": {"n_estimators": 20}}
QUICK_MODELS = {
    "lightgbm": QUICK_LIGHTGBM,
    "xgboost": {"space": {"n_estimators": 20}},
    "mlp": {"space": {"epochs": 8, "width": 32}},
}


def make_frame(task="regression", n=300, seed=0):
    """Numbers with gaps, a small category and a large one, and a target that depends on them."""
    rng = np.random.default_rng(seed)
    a, b, colour, shop = rng.normal(size=n), rng.normal(size=n), rng.integers(3, size=n), rng.integers(40, size=n)
    signal = 2 * a + np.sin(2 * b) + (colour == 1) + 0.2 * rng.normal(size=n)
    targets = {
        "regression": 50 + 5 * signal,
        "binary": np.where(signal > 1, "yes", "no"),
        "multiclass": np.array(["low", "mid", "top"])[np.digitize(signal, [-0.7, 1.2])],
    }
    columns = {"a": a.round(4), "b": np.where(rng.random(n) < 0.1, np.nan, b.round(4))}
    columns |= {"colour": np.array(["red", "green", "blue"])[colour], "shop": [f"s{i}" for i in shop]}
    return pd.DataFrame({"id": [f"{i:04}" for i in range(n)], **columns, "y": targets[task]})


def prepared(folder, content, target="y", name="t.csv", **flags):
    """Read a frame, text or bytes as `hpo check` does. In `flags`, __ stands for a dot."""
    path = folder / name
    if isinstance(content, pd.DataFrame):
        content.to_csv(path, index=False)
    elif content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return prepare(load_spec(path, {"data.target": target} | {k.replace("__", "."): v for k, v in flags.items()}))


def make_problem(folder, task="regression", n=300, **flags):
    found = prepared(folder, make_frame(task, n), **flags)
    return found.table.problem(found.shape, Scorer(found.spec.metric, found.schema.transform))


def train(model, problem, folder, params=None, **options):
    family = find_family(model)
    folder.mkdir()
    params = {name: param.default for name, param in family.params.items()} | (params or {})
    family.fit(training := FitContext(problem, params, folder, **options))
    return training


def open_page(playwright):
    path = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    assert path, "install Chromium, or set CHROMIUM to a Chrome or Chromium program"
    flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
    return playwright.chromium.launch(executable_path=path, args=flags).new_page(
        viewport={"width": 1400, "height": 900}
    )


def snippets(page, language):
    """The code blocks of a page of the manual."""
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def until(condition, seconds=PATIENCE):
    give_up = time.time() + seconds
    while not (found := condition()):
        assert time.time() < give_up, "timed out"
        time.sleep(0.1)
    return found


def children(pid):
    """The processes that `pid` started."""
    found = subprocess.run(["pgrep", "-P", str(pid)], capture_output=True, text=True, check=False)
    return [int(line) for line in found.stdout.split()]


def alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True, check=False).stdout
    return bool(state.strip()) and not state.strip().startswith("Z")


@cache
def warm_pool():
    """Return the one pool that tests share, so that only the first sweep waits for libraries to be imported."""
    pool = ProcessPool(1, "cpu", Workload())
    atexit.register(pool.close)
    return pool


@dataclass
class Place:
    """A folder and an environment in which to run `hpo` as a user would."""

    folder: Path
    env: dict = field(default_factory=dict)
    started: list = field(default_factory=list)

    @property
    def settings(self):
        home = self.folder / self.env.get("HPO_HOME", "mlruns")
        return Settings.resolve(home, self.env.get("OPTUNA_STORAGE"), self.env.get("MLFLOW_TRACKING_URI"))

    def start(self, *arguments, program=("-m", "hpo"), **env):
        log = self.folder / f"stderr-{len(self.started)}.txt"
        with log.open("w") as file:
            process = subprocess.Popen(
                [sys.executable, *program, *map(str, arguments)], cwd=self.folder, text=True,
                env=os.environ | self.env | env, stdout=subprocess.PIPE, stderr=file,
            )  # fmt: skip
        process.said = log.read_text
        self.started.append(process)
        return process

    def run(self, *arguments, code=0, **env):
        process = self.start(*arguments, **env)
        out = process.communicate(timeout=PATIENCE)[0]
        assert process.returncode == code, process.said()
        assert "Traceback" not in process.said()
        return subprocess.CompletedProcess(arguments, code, out, process.said())

    def json(self, *arguments, **env):
        return json.loads(self.run(*arguments, "--json", **env).stdout)

    def call(self, *arguments):
        """Run a command in this process, to save the start-up. Errors are raised."""
        settings = self.settings
        stores = ["--home", settings.home, "--storage", settings.storage, "--tracking-uri", settings.tracking]
        result = CliRunner().invoke(app, [str(part) for part in (*arguments, *stores)], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    def sweep(self, *arguments):
        """Do `hpo run` in this process on the warm pool, and return its summary. This saves seconds of start-up.

        It suits a sweep that a test needs but is not about, and that has none of the user's own code.
        """
        pool = warm_pool()
        with (
            patch("hpo.runtime.pool.ProcessPool", lambda *_, **__: nullcontext(pool)),
            patch("hpo.cli.run.STARTED", time.time()),
            chdir(self.folder),
        ):
            return json.loads(self.call("run", *arguments, "--json"))

    def script(self, code, python=sys.executable, **env):
        """Run a Python file that has no `__main__` guard, and return what it prints."""
        (self.folder / "script.py").write_text(textwrap.dedent(code))
        done = subprocess.run(
            [python, "script.py"],
            cwd=self.folder,
            env=os.environ | self.env | env,
            capture_output=True,
            text=True,
            check=False,
            timeout=PATIENCE,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def sweep_file(self, task="regression", n=300, data=None, **settings):
        make_frame(task, n).to_csv(self.folder / "t.csv", index=False)
        sweep = {"name": "s", "data": {"path": "t.csv", "target": "y", **(data or {})}, "validation": {"folds": 3}}
        (self.folder / "s.yaml").write_text(json.dumps(sweep | {"models": {"lightgbm": QUICK_LIGHTGBM}} | settings))
        return "s.yaml"

    def copy(self, folder):
        """Copy the whole place, as `cp -a` does."""
        subprocess.run(["cp", "-a", self.folder, folder], check=True)
        return Place(folder, dict(self.env))

    def move(self, folder):
        return Place(self.folder.rename(folder), dict(self.env))

    def predict(self, name="s", model="ensemble"):
        """Return a stored sweep's predictions for rows that it has not seen, through the Python API."""
        return SweepResult(self.settings, name).predict(make_frame(n=20, seed=99), model).tolist()

    def storage(self, name="s"):
        return SweepStorage(Database(self.settings), name).refresh()

    def wait_for(self, condition, name="s"):
        def look():
            return condition(self.storage(name))

        return until(look)

    def optuna_trials(self, model, name="s"):
        storage = optuna.storages.RDBStorage(self.settings.storage)
        trials = optuna.load_study(study_name=f"{name}/{model}", storage=storage).trials
        storage.engine.dispose()
        return trials

    @property
    def mlflow(self):
        from mlflow import MlflowClient

        return MlflowClient(self.settings.tracking)

    def mlflow_runs(self, name="s", kind="trial"):
        client = self.mlflow
        return client.search_runs([client.get_experiment_by_name(name).experiment_id], f"tags.kind = '{kind}'")

    def close(self):
        for process in self.started:
            process.kill()
            process.communicate()
