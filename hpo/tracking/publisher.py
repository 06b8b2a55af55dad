"""Bring MLflow up to date with a sweep. `publish` runs in a process of its own, off the training path.

It can be stopped at any point and run again: a run is found by its tag before another is made, a batch is
sent again with its original timestamps, and a trial is linked to its run only once the run is whole.
"""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache

from filelock import FileLock

from hpo import garbage
from hpo.errors import HpoError, InputError
from hpo.settings import Settings
from hpo.storage.artifacts import log_text, repository
from hpo.storage.client import MlflowClient, MlflowException, checkpoint, connected, database, mlflow
from hpo.storage.folder import Files
from hpo.storage.records import Result, Runs, Trial
from hpo.storage.sweep_storage import NoSweepError, SweepStorage
from hpo.tabular.trial import CHECKPOINT, CURVES, PREDICTIONS
from hpo.tracking import experiments, registry
from hpo.tracking.experiments import Run
from hpo.tracking.summary import answer, summarise
from hpo.tracking.sweep_runs import as_params, as_tags, open_runs

Metric = mlflow.entities.Metric
_STATUS = {"complete": "FINISHED", "pruned": "KILLED", "failed": "FAILED"}  # MLflow has no status for pruned
_SERVER_ERROR = 500


def publish_all(settings: Settings, sweeps: Mapping[str, str]) -> dict[str, HpoError]:
    """Publish several sweeps, given as keys by name. Return the errors by name, so that none holds up the others."""
    errors = {}
    for name, key in sweeps.items():
        try:
            publish(settings, name, key)
        except NoSweepError:
            pass  # it was deleted meanwhile
        except HpoError as error:
            errors[name] = error
    return errors


def publish(settings: Settings, name: str, key: str) -> None:
    """Bring MLflow up to date with the sweep, and with the finished trials whose files this home holds."""
    with connected(settings) as client:
        _publisher(client, settings, name, key).publish()


@lru_cache(maxsize=32)
def _publisher(client: MlflowClient, settings: Settings, name: str, key: str) -> "Publisher":
    return Publisher(client, SweepStorage(database(settings), name), key)


class Publisher:
    """Publishes one sweep, again and again as it goes on."""

    def __init__(self, client: MlflowClient, storage: SweepStorage, key: str) -> None:
        self._client = client
        self._storage = storage
        self._key = key
        self._files = Files(storage, key)
        self._verified: Runs | None = None  # these runs were last seen to exist, and not to be deleted

    def publish(self) -> None:
        """Send whatever MLflow lacks."""
        if self._storage.refresh().sweep.key != self._key:
            raise NoSweepError(f"The sweep {self._storage.name!r} has been deleted and made anew.")
        try:
            self._publish()
        except MlflowException as error:
            if error.get_http_status_code() >= _SERVER_ERROR:
                raise
            self._verified = None  # someone may have deleted a run or the experiment in the UI
            self._publish()

    def _publish(self) -> None:
        storage = self._storage
        if storage.runs is None and not self._files.table_folder.exists():
            return  # the machine that has the table will do it
        if storage.runs != self._verified or not storage.runs_are_current:
            self._verified = open_runs(self._client, storage, self._files)
        garbage.resume()
        with FileLock(self._files.root / "publish.lock"):
            storage.refresh()
            for trial in self._files.unpublished():
                self._publish_trial(trial)
        result = storage.refresh().result
        # A member that has no run yet is in the hands of another publisher, which will come here after it.
        if result and not result.published and all(storage.trials[member].run_id for member in result.ensemble.members):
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
        folder = self._files.trial_folder(trial.id)
        folder.mkdir(parents=True, exist_ok=True)
        attempted = (folder / "attempted").exists() or trial.state == "failed"  # perhaps by a worker that died
        (folder / "attempted").touch()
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
            shown = {"mlflow_run": storage.database.settings.run_url(runs.experiment, run_id), "reason": trial.why}
            storage.write(trial.id, trial.model_copy(update={"run_id": run_id}), shown)
        self._files.release(trial)

    def _fill_trial_run(self, run: Run, trial: Trial) -> None:
        folder = self._files.trial_folder(trial.id)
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
            "reason": trial.why[:1000],
            "number": str(trial.number),
            "shrunk": "true" if trial.shrunk else "",
        }
        self._client.log_batch(run.info.run_id, points, as_params(trial.params), as_tags(tags))
        if trial.traceback:
            log_text(self._storage, run, trial.traceback, "traceback.txt")
        if trial.state == "complete":
            files = repository(self._storage, run.info.artifact_uri)
            files.log_artifacts(str(folder / CHECKPOINT), CHECKPOINT)
            files.log_artifact(str(folder / PREDICTIONS))
        self._client.set_terminated(run.info.run_id, _STATUS[trial.state], ended)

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
        summary = summarise(storage)
        client.log_batch(runs.sweep, points, tags=as_tags({"mlflow.note.content": answer(summary)}))
        # Logging copies the code that the model runs. Where that is absent or not allowed, `hpo export` does it later.
        with suppress(InputError), storage.database.exclusive(f"model {storage.name}"):
            registry.log_model(client, storage, self._files, result.ensemble)
        for run_id in (runs.sweep, *parents.values()):
            client.set_terminated(run_id)
        log_text(storage, client.get_run(runs.sweep), json.dumps(summary, indent=2), "summary.json")
        checkpoint(storage.database.settings)
        with storage.locked():
            if storage.result == result:
                storage.put("result", result.model_copy(update={"published": True}))


def _millis(seconds: float) -> int:
    return int(seconds * 1000)
