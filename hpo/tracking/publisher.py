"""Bring MLflow up to date with a sweep. `publish` runs in a process of its own, off the training path.

It can be stopped at any point and run again: a run is found by its tag before another is made, a batch is
sent again with its original timestamps, and a trial is linked to its run only once the run is whole.
"""

import json
import math
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from filelock import FileLock

from hpo import garbage
from hpo.errors import InputError
from hpo.settings import Settings
from hpo.storage.artifacts import log_text, repository
from hpo.storage.client import MlflowClient, MlflowException, checkpoint, connected, database, mlflow
from hpo.storage.layout import CURVES
from hpo.storage.records import Result, Runs
from hpo.storage.sweep_storage import NoSweepError, SweepStorage
from hpo.storage.trial_writer import TrialWriter
from hpo.storage.trials import Trial
from hpo.tracking import experiments, registry
from hpo.tracking.experiments import Run
from hpo.tracking.objective import OpenTracked, TrackedObjective
from hpo.tracking.summary import answer, summarise
from hpo.tracking.sweep_runs import as_params, as_tags, open_runs

Metric = mlflow.entities.Metric
_STATUS = {"complete": "FINISHED", "pruned": "KILLED", "failed": "FAILED"}  # MLflow has no status for pruned
_SERVER_ERROR = 500
_ATTEMPTED = "attempted"  # in a trial's folder, once a run may have been created for it
_MAX_TAG_LENGTH = 1000


def publish(settings: Settings, name: str, key: str, open_objective: OpenTracked) -> None:
    """Bring MLflow up to date with the sweep, and with the finished trials whose files this home holds."""
    with connected(settings) as client:
        _publisher(client, settings, name, key, open_objective).publish()


@lru_cache(maxsize=32)
def _publisher(
    client: MlflowClient, settings: Settings, name: str, key: str, open_objective: OpenTracked
) -> "Publisher":
    storage = SweepStorage(database(settings), name).refresh()
    _require_key(storage, key)
    return Publisher(client, open_objective(storage))


def _require_key(storage: SweepStorage, key: str) -> None:
    if storage.sweep.key != key:
        raise NoSweepError(f"The sweep {storage.name!r} has been deleted and made anew.")


class Publisher:
    """Publishes one sweep, again and again as it goes on."""

    def __init__(self, client: MlflowClient, objective: TrackedObjective) -> None:
        self._client = client
        self._objective = objective
        self._storage = objective.storage
        self._folder = objective.folder
        self._verified: Runs | None = None  # these runs were last seen to exist, and not to be deleted

    def publish(self) -> None:
        """Send whatever MLflow lacks."""
        _require_key(self._storage.refresh(), self._folder.key)
        try:
            self._publish()
        except MlflowException as error:
            if error.get_http_status_code() >= _SERVER_ERROR:
                raise
            self._verified = None  # someone may have deleted a run or the experiment in the UI
            self._publish()

    def _publish(self) -> None:
        storage = self._storage
        if not self._folder.can_get_inputs:
            return  # the machine that has them will do it
        if storage.runs != self._verified or not storage.runs_are_current:
            self._verified = open_runs(self._client, self._objective)
        garbage.resume()
        with FileLock(self._folder.root / "publish.lock"):
            storage.refresh()
            for trial in self._folder.unpublished():
                self._publish_trial(trial)
        result = storage.refresh().result
        if result is None or result.published:
            return
        # A member that has no run yet is in the hands of another publisher, which will come here after it.
        if all(storage.trials[member].run_id for member in result.ensemble.members):
            self._publish_result(result)

    @property
    def _runs(self) -> Runs:
        assert self._verified is not None, "open_runs comes first"
        return self._verified

    def _publish_trial(self, trial: Trial) -> None:
        client = self._client
        storage = self._storage
        runs = self._runs
        if runs.study_keys.get(trial.model) != trial.study:
            return  # its study is newer than these runs, and the next round opens its parent
        folder = self._folder.trial_folder(trial.id)
        folder.mkdir(parents=True, exist_ok=True)
        attempted = (folder / _ATTEMPTED).exists() or trial.state == "failed"  # perhaps by a worker that died
        (folder / _ATTEMPTED).touch()
        key = f"{trial.study}/{trial.number}"
        run = experiments.find_keyed_run(client, runs.experiment, key) if attempted else None
        if run is None:
            tags = {"mlflow.parentRunId": runs.studies[trial.model], "kind": "trial", "model": trial.model}
            run = experiments.create_keyed_run(client, runs.experiment, key, trial.name, tags, _millis(trial.started))
        self._fill_trial_run(run, trial)
        if attempted:  # a server that thaws may still carry out a request that had timed out; the ended run is kept
            run = experiments.find_keyed_run(client, runs.experiment, key) or run

        run_id = run.info.run_id
        with storage.locked():
            if storage.trials.get(trial.id) != trial:
                return  # given up as lost meanwhile; its new owner finds this run and marks it failed
            url = storage.database.settings.run_url(runs.experiment, run_id)
            TrialWriter(storage).link(trial, run_id, url)
        self._folder.release(trial)

    def _fill_trial_run(self, run: Run, trial: Trial) -> None:
        folder = self._folder.trial_folder(trial.id)
        ended = _millis(trial.ended or trial.started)
        values = {
            "score": trial.score,
            "train_score": trial.train_score,
            "seconds": trial.seconds,
            "sample_loss": trial.sample_loss,
            "peak_megabytes": trial.peak_bytes and trial.peak_bytes / 2**20,
        }
        values |= {f"fold{k}/score": score for k, score in enumerate(trial.fold_scores)}
        points = [Metric(name, value, ended, 0) for name, value in values.items() if value is not None]
        if trial.ended and (folder / CURVES).exists():
            for name, curve in json.loads((folder / CURVES).read_text()).items():
                points += [Metric(name, value, ended, step) for step, value in curve if math.isfinite(value)]
        tags = {
            "state": trial.state,
            "device": trial.device,
            "worker": trial.worker,
            "reason": trial.why[:_MAX_TAG_LENGTH],
            "number": str(trial.number),
            "shrunk": "true" if trial.shrunk else "",
        }
        self._client.log_batch(run.info.run_id, points, as_params(trial.params), as_tags(tags))
        if trial.traceback:
            log_text(self._storage, run, trial.traceback, "traceback.txt")
        if trial.state == "complete":
            self._upload(folder, run)
        self._client.set_terminated(run.info.run_id, _STATUS[trial.state], ended)

    def _upload(self, folder: Path, run: Run) -> None:
        """Send whatever a trial wrote, apart from the curves, which have become metrics."""
        artifacts = repository(self._storage, run.info.artifact_uri)
        for path in sorted(folder.iterdir()):
            if path.is_dir():
                artifacts.log_artifacts(str(path), path.name)
            elif path.name not in (CURVES, _ATTEMPTED):
                artifacts.log_artifact(str(path))

    def _publish_result(self, result: Result) -> None:
        client = self._client
        storage = self._storage
        runs = self._runs
        step = result.n_complete
        ended = _millis(max(trial.ended or 0 for trial in storage.ranked()))
        parents = {model: runs.studies[model] for model in storage.studies if model in runs.studies}
        for model, parent in parents.items():
            if ranked := storage.ranked(model):
                best = Metric("best_score", ranked[0].score or 0.0, ended, step)
                client.log_batch(parent, [best], tags=as_tags({"best_trial": ranked[0].name}))
        points = [
            Metric(f"{name}/{part}", value, ended, step)
            for name, interval in (("estimate", result.estimate), ("test", result.test))
            for part, value in interval or ()
            if isinstance(value, float)
        ]
        summary = summarise(self._objective)
        client.log_batch(runs.sweep, points, tags=as_tags({"mlflow.note.content": answer(summary)}))
        # Logging copies the code that the model runs. Where that is absent or not allowed, `hpo export` does it later.
        with suppress(InputError), storage.database.exclusive(f"model {storage.name}"):
            registry.log_model(client, self._objective, result.ensemble)
        for run_id in (runs.sweep, *parents.values()):
            client.set_terminated(run_id)
        log_text(storage, client.get_run(runs.sweep), json.dumps(summary, indent=2), "summary.json")
        checkpoint(storage.database.settings)
        with storage.locked():
            if storage.result == result:
                storage.put("result", result.model_copy(update={"published": True}))


def _millis(seconds: float) -> int:
    return int(seconds * 1000)
