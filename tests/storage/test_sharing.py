"""Several commands on one sweep: second runs, standing workers, wrong clocks and other libraries."""

import json
import time
import uuid

import pytest

from hpo.errors import InputError
from hpo.objectives import open_objective
from hpo.runtime.connect import connect
from hpo.storage.records import Presence
from hpo.storage.trial_writer import TrialWriter
from hpo.tabular.data.prepare import prepare
from hpo.tabular.spec.load import load_spec
from hpo.tabular.submission import submit_table
from hpo.tracking.publisher import publish
from tests.helpers import ROOT, until
from tests.servers import edit_in_dashboard
from tests.storage.tools import check_tracked, tables_in, write_sweep

STAND_IN = str(ROOT / "tests" / "stand_in")


def submit_sweep(place, name, budget, started=None, **settings):
    prepared = prepare(load_spec(write_sweep(place, name, budget, **settings), {}))
    storage = submit_table(connect(place.settings), prepared, started)
    publish(place.settings, name, storage.sweep.key, open_objective)
    return storage


def test_a_worker_an_hour_behind_counts_as_alive_and_its_sweep_cannot_be_rewritten(on_servers, monkeypatch):
    place = on_servers
    name = f"s{uuid.uuid4().hex[:6]}"
    monkeypatch.setenv("HPO_GRACE", "12")
    sweep = {"name": name, "budget": {"time": "30m"}, "models": ["lightgbm"]}
    submit_sweep(place, **sweep)
    (place.folder / "behind.py").write_text(
        "import time\nreal = time.time\ntime.time = lambda: real() - 3600\nfrom hpo.cli import main\nmain()"
    )
    place.start("worker", name, "--workers", 1, program=["behind.py"], PYTHONPATH=STAND_IN, STAND_IN="hang")
    clock = place.wait_for(lambda storage: storage.trials.count("running") and storage.workers and storage.clock, name)
    assert 0 < json.loads(place.call("status", name, "--json"))["seconds_left"] <= 1800
    with pytest.raises(InputError, match="Workers are running"):
        place.call("delete", name, "--yes")
    with pytest.raises(InputError, match="already running, with other settings for budget"):
        submit_sweep(place, **sweep | {"budget": {"trials": 3}}, started=time.time())
    assert place.storage(name).clock == clock


def test_a_sweep_whose_worker_was_killed_takes_new_settings_once_its_grace_is_over(home, run, monkeypatch):
    monkeypatch.setenv("HPO_GRACE", "2")
    storage = submit_sweep(home, "s", {"trials": 5})
    with storage.locked():
        storage.put("worker.killed", Presence(seen=storage.now(), slots=1, device="cpu"))
    assert run(home, trials=6).trials.count("complete") == 6


def test_a_reader_that_knows_the_sweep_sees_what_gc_dropped(home, run):
    storage = run(home, trials=8)
    n_dropped = json.loads(home.call("gc", "s", "--keep", 1, "--json"))["checkpoints"]
    assert sum(trial.dropped for trial in storage.refresh().ranked()) == n_dropped > 0


def test_a_standing_worker_follows_edits_says_what_it_lacks_and_forgets_a_deleted_sweep(on_servers, monkeypatch):
    place = on_servers
    name = f"s{uuid.uuid4().hex[:6]}"
    monkeypatch.setenv("HPO_GRACE", "12")
    models = ["linear", "tree", "xgboost"]
    storage = submit_sweep(place, name, {"trials": 10_000}, models=models)
    with storage.locked():
        storage.put("sweep", storage.sweep.model_copy(update={"versions": {"numpy": "1.0"}}))
    (place.folder / "lacking.py").write_text(
        "import sys\nsys.modules['xgboost'] = None\nfrom hpo.cli import main\nmain()"
    )
    worker = place.start("worker", "--workers", 1, program=["lacking.py"], HPO_HOME="far")
    place.wait_for(lambda storage: storage.ranked("linear") and storage.ranked("tree"), name)
    assert "xgboost needs xgboost, which is not installed here" in worker.said()
    assert "(the sweep has 1.0)" in worker.said()

    # The dashboard does not lock a study as it copies or deletes it, so the worker is held off meanwhile.
    with place.storage(name).database.locked(f"sweep {name}"):
        edit_in_dashboard(place, f"{name}/tree", rename_to=f"{name}-renamed")
        edit_in_dashboard(place, f"{name}/linear")
    n_before = len(place.storage(name).ranked())
    place.wait_for(lambda storage: storage.trials.count("complete") > n_before, name)
    until(lambda: f"{name}/linear is missing" in worker.said())
    with storage.locked():
        storage.put("clock", storage.clock.model_copy(update={"stopped": True}))
    place.wait_for(lambda storage: storage.result and storage.result.published and not storage.workers, name)
    assert {trial.model for trial in place.storage(name).trials.values()} == {"tree"}

    assert tables_in(place.folder / "far")
    until(lambda: not place.storage(name).workers)
    place.call("delete", name, "--yes")
    until(lambda: not tables_in(place.folder))
    assert worker.poll() is None


def test_trials_whose_files_were_deleted_before_mlflow_had_them_run_again(home, run, monkeypatch):
    monkeypatch.setenv("HPO_GRACE", "2")
    storage = home.storage()
    lost = storage.ranked()[0]
    with storage.locked():
        TrialWriter(storage).link(lost, run_id=None, url="")
    for path in home.settings.home.glob(f"work/*/trials/{lost.id}/*"):
        path.unlink()
    storage = run(home)
    assert storage.trials[lost.id].state == "failed"
    assert lost.params in [trial.params for trial in storage.ranked()]
    check_tracked(home)
