"""What happens after people use the delete and rename buttons of the Optuna dashboard and the MLflow UI."""

import json
import shutil
import subprocess
import sys
import uuid

import optuna
import pytest

from hpo.errors import InputError
from tests.helpers import PATIENCE
from tests.servers import edit_in_dashboard
from tests.storage.tools import check_tracked, tables_in


@pytest.fixture(params=["files", "servers"])
def swept(request, run):
    """A place with a finished sweep, whose name is `swept.name`."""
    if request.param == "files":
        place = request.getfixturevalue("home")
        place.name = "s"
    else:
        place = request.getfixturevalue("on_servers")
        place.name = f"s{uuid.uuid4().hex[:6]}"
        run(place, place.name)
    return place


def study_names(place):
    return sorted(optuna.get_all_study_names(place.settings.storage))


def test_deleting_the_oldest_study_is_reported_and_other_data_is_still_refused(swept, run):
    name = swept.name
    tree = swept.predict(name, "tree")
    old_ids = set(swept.storage(name).trials)
    edit_in_dashboard(swept, f"{name}/linear")
    assert f"{name}/linear is missing" in swept.call("status", name)
    for model in ("ensemble", "linear"):
        with pytest.raises(InputError, match=f"{name}/linear is missing"):
            swept.predict(name, model)
    assert swept.predict(name, "tree") == tree
    with pytest.raises(InputError, match="the data differs"):
        run(swept, name, data_seed=1)

    storage = run(swept, name)
    assert not {trial.id for trial in storage.ranked("linear")} & old_ids
    assert (storage.trials.count("complete"), storage.missing_studies, run.said) == (4, [], [])
    check_tracked(swept, name)


def test_the_rows_of_a_deleted_study_are_reused_but_its_trials_ids_are_not(home, run):
    old = home.storage()
    for model in old.studies:
        edit_in_dashboard(home, f"s/{model}")
    assert json.loads(home.call("list", "--json"))[0]["missing_studies"] == ["s/linear", "s/tree"]
    storage = run(home)
    assert min(storage.trials) > max(old.trials)
    assert set(storage.result.ensemble.members) <= set(storage.trials)
    check_tracked(home)


def test_stop_builds_an_ensemble_from_the_studies_that_are_left(home):
    edit_in_dashboard(home, "s/linear")
    ensemble = json.loads(home.call("stop", "s", "--json"))["ensemble"]
    assert {member["trial"].split("/")[0] for member in ensemble} == {"tree"}
    assert home.predict()


def test_a_renamed_study_stays_in_its_sweep_and_joins_no_other(swept, run):
    name = swept.name
    predictions = swept.predict(name)
    trials = swept.storage(name).trials
    edit_in_dashboard(swept, f"{name}/linear", rename_to="other/linear")
    edit_in_dashboard(swept, f"{name}/tree", rename_to=f"{name}/linear")
    assert swept.storage(name).trials == trials
    assert swept.predict(name) == predictions
    with pytest.raises(InputError, match="already has a study 'other/linear'"):
        run(swept, "other", data_seed=1)
    assert [found["sweep"] for found in json.loads(swept.call("list", "--json"))] == [name]

    assert run(swept, name, trials=6).trials.count("complete") == 6
    check_tracked(swept, name)
    swept.call("delete", name, "--yes")
    assert study_names(swept) == []


def test_a_copy_of_a_study_is_not_counted_and_not_deleted(home):
    trials = home.storage().trials
    storage = home.settings.storage
    optuna.copy_study(from_study_name="s/tree", from_storage=storage, to_storage=storage, to_study_name="s/mine")
    assert home.storage().trials == trials
    home.call("delete", "s", "--yes")
    assert study_names(home) == ["s/mine"]


def test_delete_leaves_nothing_after_every_study_was_deleted(home):
    for model in ("linear", "tree"):
        edit_in_dashboard(home, f"s/{model}")
    home.call("delete", "s", "--yes")
    assert not tables_in(home.folder)


@pytest.mark.parametrize("rename_to", [None, "mine"])
def test_a_sweep_in_format_1_that_lost_its_first_study_is_not_adopted_and_can_be_deleted(format_1, run, rename_to):
    edit_in_dashboard(format_1, "s/lightgbm", rename_to)
    with pytest.raises(InputError, match="lost its settings"):
        format_1.predict()
    with pytest.raises(InputError, match="already has a study 's/linear'"):
        run(format_1, data_seed=1)
    format_1.call("delete", "s", "--yes")
    assert not tables_in(format_1.folder)
    assert study_names(format_1) == ([rename_to] if rename_to else [])


def test_a_sweep_in_format_1_keeps_its_ensemble_only_while_it_has_its_members(format_1):
    predictions = format_1.predict()
    edit_in_dashboard(format_1, "s/gbdt")
    assert format_1.predict() == predictions
    edit_in_dashboard(format_1, "s/linear")
    with pytest.raises(InputError, match="s/linear, s/gbdt are missing"):
        format_1.predict()


def test_deleted_runs_do_not_stop_publishing_and_delete_removes_their_files(swept, run):
    name = swept.name
    client = swept.mlflow
    predictions = swept.predict(name)
    storage = swept.storage(name)
    deleted = [storage.runs.sweep, storage.runs.studies["linear"], storage.ranked()[0].run_id]
    for run_id in deleted:
        client.delete_run(run_id)
    assert swept.predict(name) == predictions
    assert run(swept, name, trials=5).result.published
    assert run.said == []
    client.delete_run(storage.runs.sweep)
    swept.call("delete", name, "--yes")
    assert [client.list_artifacts(run_id) for run_id in deleted] == [[], [], []]
    assert not tables_in(swept.folder)


def test_a_renamed_and_deleted_experiment_comes_back_without_other_peoples_runs(swept, run):
    name = swept.name
    client = swept.mlflow
    experiment = swept.storage(name).runs.experiment
    theirs = client.create_run(experiment).info.run_id
    client.rename_experiment(experiment, f"{name}-renamed")
    client.delete_experiment(experiment)
    run(swept, name, trials=5)
    check_tracked(swept, name)
    assert client.get_run(theirs).info.lifecycle_stage == "deleted"
    assert client.get_experiment_by_name(name) is None


@pytest.mark.parametrize("stage", ["active", "deleted"])
def test_someone_elses_experiment_with_the_sweeps_name_is_left_alone(home, run, stage):
    client = home.mlflow
    theirs = client.create_experiment("t", str(home.folder / "theirs"))
    run_id = client.create_run(theirs).info.run_id
    if stage == "deleted":
        client.delete_experiment(theirs)
    before = vars(client.get_experiment(theirs))
    storage = run(home, "t", trials=1)
    assert client.get_experiment(storage.runs.experiment).name == "t (2)"
    home.call("delete", "t", "--yes")
    assert vars(client.get_experiment(theirs)) == before
    assert client.get_run(run_id).info.lifecycle_stage == stage


def test_a_purged_trial_is_named_and_left_out_of_the_next_ensemble(swept, run, request):
    name = swept.name
    storage = swept.storage(name)
    member = storage.trials[next(iter(storage.result.ensemble.members))]
    swept.mlflow.delete_run(member.run_id)
    for fetched in swept.settings.home.glob("work/*/fetched"):
        shutil.rmtree(fetched)
    tracking = swept.settings.tracking
    backend = request.getfixturevalue("mlflow_server").backend if swept.settings.tracking_server else tracking
    purge = ["--backend-store-uri", backend, "--tracking-uri", tracking, "--run-ids", member.run_id]
    subprocess.run([sys.executable, "-m", "mlflow", "gc", *purge], check=True, timeout=PATIENCE)
    with pytest.raises(InputError, match=f"Cannot find the checkpoint of {member.name}"):
        swept.predict(name)
    assert member.id not in run(swept, name).result.ensemble.members
    assert swept.predict(name)
