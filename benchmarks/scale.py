"""How far coordination scales on PostgreSQL, with a stand-in trainer that only sleeps.

    python benchmarks/scale.py [--workers 32]

It starts PostgreSQL and an MLflow server on loopback, so they share the machine's cores with the workers.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

sys.path.insert(0, str(Path(__file__).parent.parent))

from hpo.objectives import open_objective
from hpo.runtime.connect import connect
from hpo.runtime.pool import ProcessPool
from hpo.runtime.runner import SweepRunner
from hpo.runtime.workload import Workload
from hpo.storage.layout import CURVES
from hpo.storage.trial_writer import TrialWriter
from hpo.storage.trials import Outcome
from hpo.tabular.data.prepare import prepare
from hpo.tabular.spec.load import load_spec
from hpo.tabular.submission import submit_table
from hpo.tabular.trial import PREDICTIONS
from tests.helpers import ROOT, Place, until
from tests.servers import MlflowServer, Postgres

SLEEP = 5


def throughput(place, n_workers, seconds=40):
    """Separate `hpo worker` commands with separate homes, timed once all of them are training."""
    place.run("submit", place.sweep_file(budget={"time": "1h"}))
    storage, stand_in = place.storage(), {"PYTHONPATH": str(ROOT / "tests" / "stand_in"), "STAND_IN": str(SLEEP)}
    for i in range(n_workers):
        place.start("worker", "s", "--workers", 1, HPO_HOME=f"home{i}", **stand_in)

    def all_publishing():
        time.sleep(2)
        return len({t.worker for t in storage.refresh().trials.having("complete") if t.run_id}) == n_workers

    until(all_publishing, 400)
    started, backlog = time.time(), len(storage.trials.unpublished())
    time.sleep(seconds + 2 * SLEEP)
    spans = [(t.started, t.ended) for t in storage.refresh().trials.having("complete")]
    done = sum(max(0, min(end, started + seconds) - max(start, started)) / (end - start) for start, end in spans)
    print(
        f"{n_workers} workers: {done / seconds:.2f} trials a second, {done * SLEEP / seconds / n_workers:.1%} of ideal"
    )
    n_failed = storage.trials.count("failed")
    print(f"failed: {n_failed}; waiting for MLflow: {backlog} before, {len(storage.trials.unpublished())} after")


def cost_per_trial(place, marks=(100, 500, 1000, 2500, 5000)):
    """Sampling, claiming, recording and linking a trial, by the worker's own code, with no training or MLflow."""
    spec = load_spec(place.folder / place.sweep_file(name="long", budget={"trials": max(marks)}), {})
    storage, rng, times = submit_table(connect(place.settings), prepare(spec), None), np.random.default_rng(0), []
    with ProcessPool(1, "cpu", Workload()) as pool:
        runner, slot = SweepRunner(open_objective(storage), "benchmark", pool), pool.slots[0]
        for n in range(1, max(marks) + 1):
            started = time.perf_counter()
            claim, job = runner.claim(slot)
            job.folder.mkdir(parents=True)
            save_file({"crossfit": rng.normal(size=300)}, job.folder / PREDICTIONS)
            (job.folder / CURVES).write_text("{}")
            score = 1 + abs(job.params["feature_fraction"] - 0.5) + rng.random() / 10
            runner.record(claim, Outcome("complete", score=score, seconds=SLEEP, stages=[score] * 3))
            with storage.locked():
                TrialWriter(storage).link(storage.trials[claim.trial_id], run_id="none", url="")
            times.append(time.perf_counter() - started)
            if n in marks:
                print(f"at trial {n}: {statistics.mean(times[-100:]) * 1000:.1f} ms a trial", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--workers", type=int, default=32)
    arguments = parser.parse_args()
    with ExitStack() as stack:
        os.chdir(folder := Path(stack.enter_context(tempfile.TemporaryDirectory())))
        stack.callback((postgres := Postgres().start()).close)
        backend = postgres.new_database().replace("postgresql", "postgresql+psycopg")
        stack.callback((mlflow := MlflowServer(folder, backend).start()).stop)
        place = Place(folder, {"OPTUNA_STORAGE": postgres.new_database(), "MLFLOW_TRACKING_URI": mlflow.url})
        cost_per_trial(place)
        stack.callback(place.close)
        throughput(place, arguments.workers)
