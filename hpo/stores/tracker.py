"""Bring MLflow up to date with a sweep. `publish` runs in a process of its own, off the training path.

It can be stopped at any point and run again: a run is found by its tag before another is made, a batch is
sent again with its original timestamps, and a trial is linked to its run only once the run is whole.
"""

import json
import math
import shutil
import sqlite3
from collections.abc import Mapping
from contextlib import closing, suppress
from functools import cache, lru_cache
from typing import Any

from filelock import FileLock

from hpo import garbage
from hpo.errors import HpoError, InputError
from hpo.redaction import redact
from hpo.results.summary import answer, summarise
from hpo.settings import Settings, sqlite_path
from hpo.stores import registry
from hpo.stores.client import MlflowClient, MlflowException, connected, database, mlflow
from hpo.stores.files import Files
from hpo.stores.ledger import Ledger
from hpo.stores.records import Runs, Trial
from hpo.work.trial import CHECKPOINT, CURVES, PREDICTIONS

Metric, Param, RunTag = mlflow.entities.Metric, mlflow.entities.Param, mlflow.entities.RunTag
_STATUS = {"complete": "FINISHED", "pruned": "KILLED", "failed": "FAILED"}  # MLflow has no status for pruned


@lru_cache(maxsize=32)
def _ledger(settings: Settings, name: str, key: str) -> Ledger:
    return Ledger(database(settings), name)


def publish_all(settings: Settings, sweeps: Mapping[str, str]) -> None:
    """`sweeps` maps names to keys. One sweep's trouble does not hold up the others."""
    errors = []
    for name, key in sweeps.items():
        try:
            publish(settings, name, key)
        except HpoError as error:
            errors.append(error)
    if errors:
        raise errors[0]


def publish(settings: Settings, name: str, key: str) -> None:
    """Bring MLflow up to date with the sweep, and with the finished trials whose files this home holds."""
    ledger = _ledger(settings, name, key).refresh()
    files = Files(ledger)
    with connected(settings) as client:
        if (runs := _open_sweep(client, ledger, files)) is None:
            return
        garbage.resume()
        with FileLock(files.root / "publish.lock"):
            for trial in ledger.refresh().unpublished(files.owner):
                if trial.model in runs.studies:
                    _publish_trial(client, ledger, files, runs, trial)
        _publish_result(client, ledger, files, runs)


@cache
def _verify(client: MlflowClient, ledger: Ledger, run_id: str) -> None:
    """Once per process: in another MLflow, the sweep's experiment id would be some other experiment's."""
    try:
        client.get_run(run_id)
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        tracking = redact(ledger.database.settings.tracking)
        raise HpoError(f"The sweep {ledger.name!r} is tracked in another MLflow than {tracking}.") from None
    _experiment(client, ledger)


def _open_sweep(client: MlflowClient, ledger: Ledger, files: Files) -> Runs | None:
    if ledger.runs:
        _verify(client, ledger, ledger.runs.sweep)
    if ledger.runs and ledger.runs.spec == ledger.sweep.digest:
        return ledger.runs
    if not ledger.runs and not files.table_folder.exists():
        return None  # the machine that has the table will do it
    with ledger.database.exclusive(f"runs {ledger.name}"):
        known, sweep = ledger.refresh().runs, ledger.sweep
        if known and known.spec == sweep.digest:
            return known
        experiment = _experiment(client, ledger)
        made = {}
        for title in ("sweep", *ledger.studies):
            tags = {"kind": "sweep" if title == "sweep" else "study", "metric": sweep.metric}
            made[title] = _run(client, experiment, f"{sweep.key}/{title}", title, tags, look=True)
            client.set_terminated(made[title])  # no process owns these, so none could end them later
        run = made.pop("sweep")
        if not known:
            client.log_artifacts(run, str(files.table_folder), "table")
            facts = {"target": sweep.spec.data.target, "task": sweep.spec.task, "metric": sweep.metric}
            facts |= {"seed": str(sweep.spec.seed), "folds": str(sweep.n_folds), "data_hash": sweep.data_hash}
            client.log_batch(run, params=_params(facts))
        client.log_batch(run, tags=[RunTag(f"version.{name}", version) for name, version in sweep.versions.items()])
        client.log_text(run, sweep.model_dump_json(indent=2), "sweep.json")
        runs = Runs(experiment=experiment, sweep=run, studies=made, spec=sweep.digest)
        with ledger.locked():
            ledger.put("runs", runs)
        return runs


def _experiment(client: MlflowClient, ledger: Ledger) -> str:
    settings = ledger.database.settings
    if (found := client.get_experiment_by_name(ledger.name)) is None:
        location = None if settings.tracking_server else (settings.home / "artifacts" / ledger.name).as_uri()
        return client.create_experiment(ledger.name, location, {"mlflow.experimentKind": "custom_model_development"})
    if found.lifecycle_stage == "deleted":  # it would block the name
        client.restore_experiment(found.experiment_id)
    return str(found.experiment_id)


def _run(
    client: MlflowClient,
    experiment: str,
    key: str,
    title: str,
    tags: Mapping[str, str],
    *,
    look: bool,
    start: int | None = None,
) -> str:
    """The run with this key. With `look`, an earlier attempt may have made it, even twice."""
    found = client.search_runs([experiment], f"tags.`hpo.key` = '{key}'", order_by=["end_time DESC"]) if look else []
    for extra in found[1:]:
        client.set_terminated(extra.info.run_id, "KILLED")
        client.delete_run(extra.info.run_id)
    run = found[0] if found else client.create_run(experiment, start, {**tags, "hpo.key": key}, title)
    return str(run.info.run_id)


def _params(values: Mapping[str, object]) -> list[Any]:
    return [Param(name, str(value)) for name, value in values.items()]


def _publish_trial(client: MlflowClient, ledger: Ledger, files: Files, runs: Runs, trial: Trial) -> None:
    folder, ended = files.trial_folder(trial.id), int((trial.ended or trial.started) * 1000)
    folder.mkdir(parents=True, exist_ok=True)
    attempted = (folder / "attempted").exists() or trial.state == "failed"  # perhaps by a worker that died
    (folder / "attempted").touch()
    tags = {"mlflow.parentRunId": runs.studies[trial.model], "kind": "trial", "model": trial.model}
    key = f"{ledger.sweep.key}/{trial.name}"
    run = _run(client, runs.experiment, key, trial.name, tags, look=attempted, start=int(trial.started * 1000))

    values = {"score": trial.score, "train_score": trial.train_score, "seconds": trial.seconds}
    values["sample_loss"] = trial.sample_loss
    values["peak_megabytes"] = trial.peak_bytes and trial.peak_bytes / 2**20
    values |= {f"fold{k}/score": score for k, score in enumerate(trial.fold_scores)}
    points = [Metric(name, value, ended, 0) for name, value in values.items() if value is not None]
    if trial.ended and (folder / CURVES).exists():
        for name, curve in json.loads((folder / CURVES).read_text()).items():
            points += [Metric(name, value, ended, step) for step, value in curve if math.isfinite(value)]
    tags = {"state": trial.state, "device": trial.device, "worker": trial.worker, "reason": trial.why[:1000]}
    tags |= {"number": str(trial.number), "shrunk": "true" * trial.shrunk}
    params = {name: value for name, value in trial.params.items() if value != ""}
    client.log_batch(run, points, _params(params), [RunTag(name, value) for name, value in tags.items() if value])
    if trial.traceback:
        client.log_text(run, trial.traceback, "traceback.txt")
    if trial.state == "complete":
        client.log_artifacts(run, str(folder / CHECKPOINT), CHECKPOINT)
        client.log_artifact(run, str(folder / PREDICTIONS))
    client.set_terminated(run, _STATUS[trial.state], ended)
    if attempted:  # a server that thaws may still carry out a request that had timed out; the ended run is kept
        run = _run(client, runs.experiment, key, trial.name, tags, look=True)

    with ledger.locked():
        if ledger.trials[trial.id] != trial:
            return  # given up as lost meanwhile; its new owner finds this run and marks it failed
        url = ledger.database.settings.run_url(runs.experiment, run)
        ledger.write(trial.id, trial.model_copy(update={"run_id": run}), {"mlflow_run": url, "reason": trial.why})
    shutil.rmtree(folder / CHECKPOINT if trial.state == "complete" else folder, ignore_errors=True)


def _publish_result(client: MlflowClient, ledger: Ledger, files: Files, runs: Runs) -> None:
    if (result := ledger.refresh().result) is None or result.published:
        return
    step, ended = result.n_complete, int(max(trial.ended or 0 for trial in ledger.ranked()) * 1000)
    for model, run in runs.studies.items():
        if ranked := ledger.ranked(model):
            best = Metric("best_score", ranked[0].score or 0.0, ended, step)
            client.log_batch(run, [best], tags=[RunTag("best_trial", ranked[0].name)])
    intervals = {"estimate": result.estimate, "test": result.test}
    points = [
        Metric(f"{name}/{part}", value, ended, step)
        for name, interval in intervals.items()
        for part, value in interval or ()
    ]
    summary = summarise(ledger)
    client.log_batch(runs.sweep, points, tags=[RunTag("mlflow.note.content", answer(summary))])
    # Logging copies the code that the model runs. Where that is absent or not allowed, `hpo export` can do it later.
    with suppress(InputError), ledger.database.exclusive(f"model {ledger.name}"):
        registry.log_model(client, ledger, files, result.recipe)
    for run in (runs.sweep, *runs.studies.values()):
        client.set_terminated(run)
    client.log_text(runs.sweep, json.dumps(summary, indent=2), "summary.json")
    if path := sqlite_path(ledger.database.settings.tracking):  # so that a copy of the one file is whole
        with closing(sqlite3.connect(path)) as connection:
            connection.execute("PRAGMA wal_checkpoint")
    with ledger.locked():
        if ledger.result == result:
            ledger.put("result", result.model_copy(update={"published": True}))
