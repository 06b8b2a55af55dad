"""An objective with no table: walk down a bowl whose centre is in a file."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

from hpo.errors import InputError
from hpo.runtime.connect import connect
from hpo.runtime.pool import ProcessPool
from hpo.runtime.submit import submit
from hpo.runtime.trial import TrialPrunedError
from hpo.runtime.worker import Worker
from hpo.runtime.workload import Resources, Workload
from hpo.search.plan import StudyPlan
from hpo.settings import Settings
from hpo.spec.types import Spec
from hpo.storage.artifact_store import ArtifactStore
from hpo.storage.folder import SweepFolder
from hpo.storage.records import Result, StoredEnsemble
from hpo.storage.trials import Goal
from hpo.tracking.summary import summarise
from trainers.space import Range

CENTRE = 0.3
N_STEPS = 3
GOALS = [Goal("distance"), Goal("x", maximise=True)]


def table_modules():
    return [name for name in sys.modules if name.startswith("hpo.tabular")]


class BowlSubmission:
    spec = Spec(name="bowl", metric="distance", budget={"trials": 16}, models={"walk": {}})
    goals = GOALS

    def facts(self):
        return {"shape": "round"}

    def save_inputs(self, folder):
        (folder / "centre.txt").write_text(str(CENTRE))

    def check_resumes(self, stored):
        pass

    def changed_settings(self, stored):
        return []


@dataclass
class Walk:
    inputs: Path

    def load(self):
        self.centre = float((self.inputs / "centre.txt").read_text())

    def __call__(self, trial):
        x = trial.job.params["x"]
        if x == 1:
            raise ValueError("fell off the rim")
        for step in range(1, N_STEPS + 1):
            distance = abs(x - self.centre) * N_STEPS / step
            trial.log_curve("path", [(step, distance)])
            trial.report(distance)
            if trial.should_prune():
                raise TrialPrunedError
        (trial.job.folder / "modules.json").write_text(json.dumps(table_modules()))
        return [distance, x]


class Bowl:
    goals = GOALS
    resources = Resources()
    finalize_seconds = 0

    def __init__(self, storage):
        self.storage = storage
        self.folder = SweepFolder(storage)

    def plans(self):
        return [StudyPlan(model="walk", space={"x": Range(0.0, 1.0)}, defaults={"x": 0.5}, first=[{"x": 1.0}])]

    def skipped_models(self):
        return {}

    def trial_function(self, model):
        return Walk(ArtifactStore(self.folder).inputs("the bowl"))

    def weigh(self, leaders):
        return {}

    def finalize(self):
        ranked = self.storage.ranked()
        return Result(n_complete=len(ranked), counts={ranked[0].study: len(ranked)}, ensemble=self.choose_model("best"))

    def choose_model(self, choice):
        return StoredEnsemble(members={self.storage.ranked()[0].id: 1.0})

    def save_model(self, ensemble, folder):
        raise InputError("A walk has no model.")

    def facts(self):
        return {"shape": self.storage.sweep.shape}

    def run_params(self):
        return self.facts()

    def judge(self, trial, best):
        return None


def main(home):
    settings = Settings.resolve(Path(home))
    with ProcessPool(1, "cpu", Workload()) as pool:
        database = connect(settings, pool.publisher)
        submit(database, BowlSubmission(), started=None)
        worker = Worker(database, pool, Bowl, "bowl", lambda message: print(message, file=sys.stderr))
        worker.run()
    print(json.dumps({"summary": summarise(worker.objective), "table_modules": table_modules()}))
