"""Workers with nothing in common but two URLs, and what happens when things around them break."""

import json
import os
import signal
import subprocess
import sys
import time
import uuid
from collections import Counter
from contextlib import suppress

import pandas as pd
import pytest
import sqlalchemy as sa
from filelock import FileLock

from hpo.errors import HpoError, InputError
from hpo.objectives import open_objective
from hpo.runtime.connect import connect
from hpo.settings import Settings
from hpo.storage.records import FORMAT
from hpo.tabular.data.prepare import prepare
from hpo.tabular.spec.load import load_spec
from hpo.tabular.submission import submit_table
from hpo.tracking.publisher import publish
from tests.helpers import PATIENCE, ROOT, children, free_port, until
from tests.servers import missing

STAND_IN = str(ROOT / "tests" / "stand_in")
GRACE = 4


class Cluster:
    """A place whose stores are servers, and whose every process has a home of its own."""

    def __init__(self, place):
        self.place, self.name = place, f"s{uuid.uuid4().hex[:6]}"

    def submit(self, name=None, **settings):
        spec = load_spec(self.place.folder / self.place.sweep_file(name=name or self.name, **settings), {})
        storage = submit_table(connect(self.place.settings), prepare(spec), None)
        publish(self.place.settings, storage.name, storage.sweep.key, open_objective)

    def worker(self, behaviour, *options, named=True, **env):
        home = f"home{len(self.place.started)}"
        arguments = ["worker", *[self.name] * named, "--workers", 1, *options]
        return self.place.start(*arguments, HPO_HOME=home, STAND_IN=str(behaviour), **env)

    def wait_for(self, condition):
        return self.place.wait_for(condition, self.name)

    def check_whole(self, n_trials):
        """Exactly the budget, no repeats, and each trial in MLflow once with all its files."""
        storage, client = self.place.storage(self.name), self.place.mlflow
        counted = storage.trials.having("complete", "pruned")
        assert len(counted) == len({json.dumps(t.params, sort_keys=True) for t in counted}) == n_trials
        assert not storage.trials.count("running")
        assert storage.result.published
        runs = self.place.mlflow_runs(self.name)
        finished = storage.trials.having("complete", "pruned", "failed")
        assert sorted((r.info.run_id, r.data.tags["state"]) for r in runs) == sorted(
            (t.run_id, t.state) for t in finished
        )
        assert "RUNNING" not in {run.info.status for run in runs}
        assert len(self.place.mlflow_runs(self.name, "study")) == len(storage.studies)
        for trial in storage.trials.having("complete"):
            assert len(client.get_metric_history(trial.run_id, "fold0/valid_loss")) == 1
            assert len(client.list_artifacts(trial.run_id, "checkpoint")) == 3 + 1  # the folds, and the label
        return storage


@pytest.fixture
def cluster(bare, postgres, mlflow_server):
    bare.env = {"OPTUNA_STORAGE": postgres.new_database(), "MLFLOW_TRACKING_URI": mlflow_server.url}
    bare.env |= {"PYTHONPATH": STAND_IN, "HPO_GRACE": str(GRACE)}
    return Cluster(bare)


def ended(*processes):
    for process in processes:
        assert process.wait(PATIENCE) == 0, process.said()


def signal_all(process, number):
    for pid in (process.pid, *children(process.pid)):
        with suppress(ProcessLookupError):  # a child ends by itself once its parent is killed
            os.kill(pid, number)


@pytest.mark.parametrize("store", ["sqlite", "postgresql"])
def test_eight_runs_at_once_on_empty_stores_share_exactly_the_budget(bare, store, request):
    bare.env = {"PYTHONPATH": STAND_IN, "STAND_IN": "0", "STAND_IN_MEET": f"8,{bare.folder}"}
    if store == "postgresql":
        postgres = request.getfixturevalue("postgres")
        bare.env |= {"OPTUNA_STORAGE": postgres.new_database(), "MLFLOW_TRACKING_URI": postgres.new_database()}
    cluster = Cluster(bare)
    command = ("run", bare.sweep_file(name=cluster.name, budget={"trials": 40}), "--workers", 1)
    ended(*[bare.start(*command) for _ in range(8)])
    storage = cluster.check_whole(40)
    assert len(storage.trials) == 40
    assert len({trial.worker for trial in storage.trials.values()}) == 8
    assert [trial.number for trial in bare.optuna_trials("lightgbm", cluster.name)] == list(range(40))
    bare.run(*command)
    assert len(bare.storage(cluster.name).trials) == 40


def test_a_killed_workers_trial_is_retried_and_any_machine_predicts(cluster):
    cluster.submit(budget={"trials": 4})
    victim = cluster.worker("hang")
    (lost,) = cluster.wait_for(lambda storage: storage.trials.having("running"))
    cluster.wait_for(lambda storage: storage.workers)
    status = json.loads(cluster.place.call("status", cluster.name, "--json"))
    assert [worker["trials"] for worker in status["workers"]] == [["lightgbm/0"]]
    victim.kill()
    ended(cluster.worker(0))
    storage = cluster.check_whole(4)
    assert storage.trials[lost.id].state == "failed"
    assert lost.params in [trial.params for trial in storage.trials.having("complete")]
    cluster.place.run("predict", cluster.name, "t.csv", "-o", "out.csv", HPO_HOME="elsewhere", STAND_IN="0")
    assert pd.read_csv("out.csv")["y"].corr(pd.read_csv("t.csv")["y"]) > 0.9


@pytest.mark.parametrize("disk_survives", [False, True])
def test_a_kill_between_finishing_and_publishing_loses_nothing(cluster, disk_survives):
    cluster.submit(budget={"trials": 3})
    work = cluster.place.folder / "home0" / "work" / cluster.place.storage(cluster.name).sweep.key
    with FileLock(work / "publish.lock"):  # its publisher waits for this, however fast the trials are
        victim = cluster.worker(0)
        finished = cluster.wait_for(
            lambda storage: storage.trials.count("complete") == 3 and storage.trials.unpublished()
        )
        signal_all(victim, signal.SIGKILL)
        victim.wait(PATIENCE)
    assert len(finished) == 3
    home = "home0" if disk_survives else "new"
    ended(cluster.place.start("worker", cluster.name, "--workers", 1, HPO_HOME=home, STAND_IN="0"))
    storage = cluster.check_whole(3)
    assert {storage.trials[trial.id].state for trial in finished} == {"complete" if disk_survives else "failed"}


def test_a_configuration_that_kills_its_process_is_given_up_after_three_tries(cluster):
    cluster.submit(budget={"trials": 5})
    worker = cluster.worker("die")
    assert worker.wait(PATIENCE) == 1
    assert "killed by signal 9" in worker.said()
    failed = cluster.place.storage(cluster.name).trials.having("failed")
    assert list(Counter(json.dumps(trial.params) for trial in failed).values()) == [3] * 3  # and then the study
    assert [run.info.status for run in cluster.place.mlflow_runs(cluster.name)] == ["FAILED"] * 9


def test_a_paused_worker_publishes_nothing_stale_and_carries_on(cluster):
    cluster.submit(budget={"trials": 3})
    sleeper = cluster.worker(2)
    (stale,) = cluster.wait_for(lambda storage: storage.trials.having("running"))
    signal_all(sleeper, signal.SIGSTOP)
    other = cluster.worker(0, "--models", "mlp")  # it recovers trials, but leaves these to the sleeper
    cluster.wait_for(lambda storage: storage.trials.count("waiting"))
    signal_all(sleeper, signal.SIGCONT)
    ended(sleeper, other)
    storage = cluster.check_whole(3)
    assert (storage.trials[stale.id].state, storage.trials[stale.id].score) == ("failed", None)
    assert not cluster.place.mlflow.list_artifacts(storage.trials[stale.id].run_id)
    assert {trial.worker for trial in storage.trials.having("complete")} == {stale.worker}


def test_workers_wait_out_a_database_restart_longer_than_the_grace_period(cluster, postgres):
    cluster.submit(budget={"trials": 12})
    workers = [cluster.worker(1), cluster.worker(1)]
    cluster.wait_for(lambda storage: storage.trials.count("running") == 2)
    postgres.stop()
    time.sleep(GRACE + 1)
    postgres.start()
    ended(*workers)
    assert len(cluster.check_whole(12).trials) == 12
    assert "Waiting for it" in workers[0].said()


@pytest.mark.parametrize("outage", ["down", "frozen"])
def test_training_goes_on_without_mlflow_and_everything_arrives_once(cluster, mlflow_server, outage):
    cluster.submit(budget={"trials": 14})
    worker = cluster.worker(0.4, MLFLOW_HTTP_REQUEST_TIMEOUT="2")
    cluster.wait_for(lambda storage: any(trial.run_id for trial in storage.trials.having("complete")))
    mlflow_server.stop() if outage == "down" else mlflow_server.signal(signal.SIGSTOP)
    try:
        cluster.wait_for(
            lambda storage: storage.trials.count("complete") == 14 and len(storage.trials.unpublished()) > 3
        )
        until(lambda: "Training goes on" in worker.said())
    finally:
        mlflow_server.start() if outage == "down" else mlflow_server.signal(signal.SIGCONT)
    ended(worker)
    assert len(cluster.check_whole(14).trials) == 14


def test_sigterm_hands_the_trial_back_and_trial_time_ends_a_hung_one(cluster):
    cluster.submit(budget={"trials": 1})
    worker = cluster.worker("hang")
    (trial,) = cluster.wait_for(lambda storage: storage.trials.having("running"))
    worker.terminate()
    ended(worker)
    storage = cluster.place.storage(cluster.name)
    assert ([t.id for t in storage.trials.having("waiting")], storage.workers) == ([trial.id], {})

    cluster.submit(budget={"trials": 1, "trial_time": 0.1})
    worker = cluster.worker("hang")
    (failed,) = cluster.wait_for(lambda storage: storage.trials.having("failed"))
    assert (failed.id, failed.reason) == (trial.id, "it ran past budget.trial_time")


def test_another_worker_concludes_when_the_first_dies_doing_it(cluster):
    cluster.submit(budget={"trials": 2})
    first = cluster.worker(0.5, STAND_IN_CONCLUDE="concluding")
    until((cluster.place.folder / "concluding").exists)
    first.kill()
    ended(cluster.worker(0))
    assert cluster.check_whole(2).result.estimate


def test_one_worker_serves_all_sweeps_in_turn_from_their_first_trial_until_stopped(cluster):
    names = [cluster.name, f"{cluster.name}-b"]
    for name in names:
        cluster.submit(name, budget={"time": "1h"})
    assert cluster.place.storage(cluster.name).clock.deadline is None
    worker = cluster.worker(0.2, named=False)
    first = cluster.wait_for(lambda storage: storage.trials.count("complete") >= 6 and storage)
    sixth = sorted(first.trials)[5]  # ids count up over all sweeps
    assert any(trial_id < sixth for trial_id in cluster.place.storage(names[1]).trials)
    assert first.clock.deadline == pytest.approx(first.trials[min(first.trials)].started + 3600)
    watcher = cluster.place.start("status", cluster.name, "--watch")
    stopped = cluster.place.json("stop", cluster.name, HPO_HOME="elsewhere")
    assert (stopped["trials"]["running"], bool(stopped["estimate"])) == (0, True)
    ended(watcher)
    n_before = cluster.place.storage(names[1]).trials.count("complete")
    cluster.place.wait_for(lambda storage: storage.trials.count("complete") > n_before + 1, names[1])
    assert cluster.place.storage(cluster.name).trials.count("complete") == stopped["trials"]["complete"]
    assert worker.poll() is None


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"lightgbm"', '"os.system"', "unknown model"),
        ('"key":"', '"key":"../', "not valid"),
        (f'"format":{FORMAT}', f'"format":{FORMAT + 1}', "newer"),
    ],
)
def test_a_stored_sweep_that_names_code_a_path_or_a_newer_format_is_refused(cluster, old, new, message):
    cluster.submit(budget={"trials": 1})
    with connect(cluster.place.settings).transaction() as connection:
        query = "UPDATE hpo_sweep_attributes SET value_json = replace(value_json, :old, :new)"
        connection.execute(sa.text(query), {"old": old, "new": new})
    with pytest.raises(InputError, match=message):
        cluster.place.call("status", cluster.name)


def test_one_database_for_both_tools_is_refused(tmp_path, empty_mlflow):
    with pytest.raises(InputError, match="same database"):
        Settings.resolve(tmp_path, "postgres://a:x@localhost/db", "postgresql+psycopg://b@127.0.0.1:5432/db")
    (tmp_path / "theirs.db").write_bytes(empty_mlflow.read_bytes())
    with pytest.raises(InputError, match="a database that MLflow uses"):
        connect(Settings.resolve(tmp_path, f"sqlite:///{tmp_path}/theirs.db"))


@pytest.mark.parametrize(
    ("storage", "tracking"), [("postgres://me:s3{cr}et@{}/db", None), (None, "http://me:s3cret@{}")]
)
def test_an_unreachable_store_is_refused_without_showing_its_password(tmp_path, storage, tracking):
    address = f"127.0.0.1:{free_port()}"
    urls = (url and url.replace("{}", address) for url in (storage, tracking))
    with pytest.raises(HpoError, match=rf"Cannot .*{address}.*(refused|failed)") as raised:
        connect(Settings.resolve(tmp_path, *urls))
    assert "s3" not in str(raised.value)


def test_a_full_disk_gives_a_clear_error_and_the_sweep_resumes_once_there_is_room(bare):
    if subprocess.run(["sh", "-c", "unshare -rm true"], capture_output=True, check=False).returncode:
        missing("a mount namespace, for a small disk")
    bare.sweep_file(models={"mlp": {"space": {"layers": "512-512", "epochs": 1, "optimizer": "sgd"}}})
    script = f"""mkdir disk && mount -t tmpfs -o size=20m none disk; export HPO_HOME=disk
        hpo() {{ {sys.executable} -m hpo "$@"; }}
        hpo run s.yaml --trials 30 --workers 1 2>full.txt; echo $?
        hpo status s --json
        mount -o remount,size=200m disk && hpo run s.yaml --trials 8 --json"""
    done = subprocess.run(
        ["unshare", "-rm", "sh", "-c", script], capture_output=True, text=True, check=False, timeout=PATIENCE
    )
    code, full, resumed = map(json.loads, done.stdout.splitlines())
    said = (bare.folder / "full.txt").read_text()
    assert (code, "Traceback" in said) == (1, False)
    assert "is full" in said.splitlines()[-1]
    assert full["trials"]["complete"] > 0
    assert resumed["trials"]["complete"] + resumed["trials"]["pruned"] == 8
    assert "not in MLflow" not in done.stderr
