"""Run small sweeps quickly, and look at what they leave in their stores."""

import json
import time
from contextlib import closing

from hpo.launch.local import run_sweep
from hpo.storage.sqlite_files import connect_read_only
from hpo.tabular.spec.load import load_spec
from tests.helpers import make_frame

MODELS = ("linear", "tree")  # their studies are made in this order


class Runner:
    """Runs sweeps as `hpo run` does, on one pool, so that only the first waits for libraries to be imported."""

    def __init__(self, pool):
        self._pool = pool
        self.said = []

    def __call__(self, place, name="s", trials=4, data_seed=0, models=MODELS, **settings):
        self.said = []
        spec = load_spec(write_sweep(place, name, {"trials": trials}, data_seed, models, **settings), {})
        return run_sweep(spec, place.settings, self._pool, self, time.time(), workers=1).objective.storage

    def say(self, message):
        self.said.append(message)

    def introduce(self, prepared):
        pass

    def update(self, objective):
        pass


def write_sweep(place, name, budget, data_seed=0, models=MODELS, **settings):
    """Write a table and a sweep file. Each `data_seed` gives targets of another size."""
    frame = make_frame(n=80, seed=data_seed)
    frame["y"] += 1000 * data_seed
    frame.to_csv(place.folder / "t.csv", index=False)
    sweep = {
        "name": name,
        "data": {"path": "t.csv", "target": "y"},
        "validation": {"folds": 2},
        "search": {"pruning": False},
        "models": list(models),
        "budget": budget,
    }
    path = place.folder / "s.yaml"
    path.write_text(json.dumps(sweep | settings))
    return path


def contents(place):
    """Return the rows of a home's databases, and the size and time of each of its other files."""
    found = {}
    for path in place.settings.home.rglob("*"):
        if path.suffix == ".db":
            with closing(connect_read_only(path)) as connection:
                tables = connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
                found[path] = {table: connection.execute(f"SELECT * FROM {table}").fetchall() for (table,) in tables}
        elif path.is_file() and path.suffix not in (".db-wal", ".db-shm"):
            found[path] = (path.stat().st_size, path.stat().st_mtime_ns)
    return found


def tables_in(folder):
    """Return the copies of training data under a folder."""
    return list(folder.rglob("x.npy"))


def check_tracked(place, name="s"):
    """Check that each trial has one active run, with its name and its files, and that the result is published."""
    storage = place.storage(name)
    client = place.mlflow
    runs = client.search_runs([storage.runs.experiment], f"tags.`hpo.key` LIKE '{storage.sweep.key}/%'")
    names = [run.info.run_name for run in runs]
    assert sorted(names) == sorted(["sweep", *storage.studies, *(trial.name for trial in storage.trials.values())])
    assert storage.result.published
    assert storage.result.n_complete == storage.trials.count("complete")
