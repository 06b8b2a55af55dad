"""Keep a sweep's own run and its studies' parent runs in MLflow, whatever people have done to them in the UI."""

from collections.abc import Mapping
from typing import Any

from hpo.errors import InputError
from hpo.storage.artifacts import log_text, repository
from hpo.storage.client import MlflowClient, mlflow
from hpo.storage.layout import INPUTS
from hpo.storage.records import Runs
from hpo.storage.sweep_storage import SweepStorage
from hpo.storage.trial_writer import TrialWriter
from hpo.tracking import experiments
from hpo.tracking.experiments import Experiment, Run
from hpo.tracking.objective import TrackedObjective


def open_runs(client: MlflowClient, objective: TrackedObjective) -> Runs:
    """See that the sweep has an active experiment, its own run with its inputs, and a parent run for each study."""
    storage = objective.storage
    with storage.database.exclusive(f"runs {storage.name}"):
        known = storage.refresh().runs
        sweep = storage.sweep
        experiment = experiments.open_experiment(client, storage)

        def open_run(run_id: str | None, key: str, title: str, kind: str) -> Run:
            return _open_run(client, experiment, run_id, key, title, {"kind": kind, "metric": sweep.metric})

        sweep_run = open_run(known.sweep if known else None, f"{sweep.key}/sweep", "sweep", "sweep")
        if known is None or known.sweep != sweep_run.info.run_id:
            _log_inputs(client, objective, sweep_run)
            _log_settings(client, storage, sweep_run)
        elif known.spec != sweep.digest:
            _log_settings(client, storage, sweep_run)

        parents = dict(known.studies) if known else {}
        study_keys = dict(known.study_keys) if known else {}
        for model, study in storage.studies.items():
            if study_keys.get(model, study.key) != study.key:
                _delete_study_runs(client, experiment, study_keys[model])
                del parents[model]
            parents[model] = open_run(parents.get(model), study.key, model, "study").info.run_id
            study_keys[model] = study.key
        runs = Runs(
            experiment=experiment.experiment_id,
            sweep=sweep_run.info.run_id,
            studies=parents,
            study_keys=study_keys,
            spec=sweep.digest,
            tracking=storage.database.settings.tracking_name,
        )
        if runs != known:
            with storage.locked():
                storage.put("runs", runs)
    return runs


def _open_run(
    client: MlflowClient, experiment: Experiment, run_id: str | None, key: str, title: str, tags: Mapping[str, str]
) -> Run:
    """Return a run, restored if it was deleted and made anew if it was purged."""
    run = experiments.find_run(client, run_id) if run_id else None
    if run and experiments.is_deleted(run.info):
        client.restore_run(run.info.run_id)
    if run:
        return run
    run = experiments.find_keyed_run(client, experiment.experiment_id, key)
    run = run or experiments.create_keyed_run(client, experiment.experiment_id, key, title, tags)
    client.set_terminated(run.info.run_id)  # no process owns this run, so none could end it later
    return run


def _delete_study_runs(client: MlflowClient, experiment: Experiment, study_key: str) -> None:
    """Delete the runs of a study that is gone from Optuna, since its successor's runs take the same names."""
    for run in list(experiments.all_runs(client, experiment, study_key)):
        key = run.data.tags[experiments.RUN_KEY_TAG]
        in_study = key == study_key or key.startswith(f"{study_key}/")
        if in_study and not experiments.is_deleted(run.info):
            client.delete_run(run.info.run_id)


def drop_purged_trials(client: MlflowClient, storage: SweepStorage, experiment: Experiment) -> None:
    """Record that the trials whose runs `mlflow gc` has removed no longer have checkpoints."""
    published = [trial for trial in storage.trials.having("complete") if trial.run_id and not trial.dropped]
    if not published:
        return
    run_ids = {run.info.run_id for run in experiments.all_runs(client, experiment, f"{storage.sweep.key}/")}
    # The search can miss a run while others are being added, so each that it did not find is asked for by its id.
    unlisted = [trial for trial in published if trial.run_id not in run_ids]
    purged = [trial for trial in unlisted if experiments.find_run(client, str(trial.run_id)) is None]
    if purged:
        with storage.locked():
            TrialWriter(storage).drop(trial for trial in purged if trial.id in storage.trials)


def _log_inputs(client: MlflowClient, objective: TrackedObjective, run: Run) -> None:
    storage = objective.storage
    inputs = objective.folder.inputs
    if not inputs.exists():
        raise InputError(f"The data of {storage.name!r} has been purged from MLflow. Run or submit the sweep again.")
    repository(storage, run.info.artifact_uri).log_artifacts(str(inputs), INPUTS)
    params = {"metric": storage.sweep.metric, "seed": storage.sweep.spec.seed, **objective.run_params()}
    client.log_batch(run.info.run_id, params=as_params(params))


def _log_settings(client: MlflowClient, storage: SweepStorage, run: Run) -> None:
    sweep = storage.sweep
    versions = {f"version.{name}": version for name, version in sweep.versions.items()}
    client.log_batch(run.info.run_id, tags=as_tags(versions))
    log_text(storage, run, sweep.model_dump_json(indent=2), "sweep.json")


def as_params(values: Mapping[str, object]) -> list[Any]:
    """Return MLflow's parameters for the values that are not empty."""
    return [mlflow.entities.Param(name, str(value)) for name, value in values.items() if value != ""]


def as_tags(values: Mapping[str, str]) -> list[Any]:
    """Return MLflow's tags for the values that are not empty."""
    return [mlflow.entities.RunTag(name, value) for name, value in values.items() if value]
