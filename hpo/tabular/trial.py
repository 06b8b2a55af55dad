"""Run one trial and decide its outcome. This runs in a training process, which knows neither store."""

import errno
import importlib
import json
import math
import shutil
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Literal

import numpy as np
from safetensors.numpy import save

from hpo import garbage
from hpo.errors import HpoError
from hpo.tabular.data.table import Table
from hpo.tabular.metrics import Scorer, as_loss, function_path
from hpo.tabular.refit import plan_refit
from hpo.trust import Trust
from trainers import devices, find_family, pipeline
from trainers.contract import FitContext, Problem, PrunedError, Shape, encoding_seconds
from trainers.monitor import Array, Fold, FoldMonitor, take
from trainers.selection import Candidates
from trainers.space import Params

CHECKPOINT, CURVES, PREDICTIONS = "checkpoint", "curves.json", "predictions.safetensors"
_CURVE_POINTS = 16  # MLflow takes about 0.1 ms for each
_MAX_CURVES = 10  # folds
_SCREENING_SHARE = 0.3  # of a trial's time, at most
_COMPARING_SHARE = 0.3  # of the time left for a refit, for each of the two models that choose its rows
_ENCODING_SHARE, _MIN_ENCODING_SECONDS, _MIN_ROWS = 0.4, 3, 20_000
_importing = threading.Lock()


@dataclass(frozen=True)
class Job:
    table: Path
    shape: Shape
    scorer: Scorer
    folder: Path
    family: str
    params: Params
    candidates: Candidates
    trust: Trust
    seed: int
    device: str
    n_threads: int
    deadline: float  # Unix time
    max_seconds: float
    limits: list[float]  # by stage, the loss above which the trial is pruned
    sample_limit: float | None  # the same on a sample of the rows, which then comes first


@dataclass
class Outcome:
    state: Literal[
        "complete", "pruned", "failed", "waiting"
    ]  # waiting: it should run again, through no fault of its own
    reason: str = ""
    traceback: str = ""
    seconds: float = 0.0
    score: float | None = None
    fold_scores: list[float | None] = field(default_factory=list)
    stages: list[float | None] = field(default_factory=list)
    sample_loss: float | None = None
    train_score: float | None = None
    device: str = ""
    peak_bytes: int | None = None
    shrunk: bool = False
    fault: Literal["memory", "context", "death"] | None = None  # what befell its card or its process


def import_lean(modules: Sequence[str], trust: Trust) -> None:
    """The boosters import scikit-learn and pandas if they can, for wrappers that only users' own models use.
    That takes over a second, so where there are none, those two are hidden meanwhile unless they are loaded already.
    """
    with _importing:
        for module in modules:
            lean = module in ("lightgbm", "xgboost") and not trust.modules
            hidden = [name for name in ("sklearn", "pandas") if lean and name not in sys.modules]
            sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
            try:
                importlib.import_module(module)
            finally:
                for name in hidden:
                    del sys.modules[name]


@lru_cache(maxsize=3)
def _open(folder: Path) -> tuple[Table, Callable[..., Problem]]:
    table = Table.load(folder)
    return table, lru_cache(maxsize=2)(table.problem)


def run_trial(job: Job) -> Outcome:
    outcome = Outcome("complete")
    training = None
    started = time.time()
    try:
        job.trust.require([job.family.partition(":")[2], function_path(job.scorer.name)])
        import_lean(find_family(job.family).modules, job.trust)
        garbage.resume()
        devices.reset_peak()
        table, _ = _open(job.table)
        job.scorer.check_target(table.y)
        started = time.time()
        # Some time is kept back to save the checkpoint, and to predict the test rows.
        training_share = 0.95 - 0.5 * min(1, 2 * len(table.test_y) / len(table.y))
        seconds = min(job.deadline - started, job.max_seconds) * training_share
        fold_seconds = seconds * (1 - job.shape.refit_share)
        try:
            training = _begin(job, started + fold_seconds)
            _validate(job, table, training, outcome)
            if job.shape.n_refit_rows:
                _refit(job, table, training, outcome, started + seconds)
            elif len(table.delivered) < len(table.folds):
                pipeline.keep_folds(training.folder, table.delivered)
            _save_predictions(job, table, training)
        finally:
            if training:
                (job.folder / CURVES).write_text(json.dumps(_curves(training.monitors)))
    except PrunedError as error:
        outcome.state = "pruned"
        outcome.reason = str(error)
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            shutil.rmtree(job.folder, ignore_errors=True)
            raise HpoError(f"The disk that holds {job.folder} is full. Free some space and run again.") from None
        outcome.state = "failed"
        outcome.reason = f"{type(error).__name__}: {error}"[:500]
        outcome.traceback = traceback.format_exc()[-20_000:]
        outcome.fault = None if job.device == "cpu" else devices.fault(error)
    if outcome.state != "complete":
        outcome.score = outcome.train_score = None
    if training:
        outcome.device = training.device
        outcome.shrunk = training.shrunk
        outcome.peak_bytes = devices.peak_bytes() if training.device == "cpu" else training.peak_bytes
    outcome.seconds = time.time() - started
    return outcome


def _begin(job: Job, deadline: float) -> FitContext:
    table, make_problem = _open(job.table)
    problem = make_problem(job.shape, job.scorer, stops_early=find_family(job.family).stops_early)
    return _prepare_training(job, table, problem, deadline)


def _prepare_training(
    job: Job, table: Table, problem: Problem, deadline: float, refit_steps: int | None = None
) -> FitContext:
    """Empty the trial's folder, and drop training rows if encoding them all would take too long."""
    share = _affordable_share(problem, deadline - time.time())
    if share < 1:
        problem.forget()
        problem = replace(problem, folds=[replace(f, train=table.thinned(f.train, share)) for f in problem.folds])
    shutil.rmtree(job.folder, ignore_errors=True)
    folder = job.folder / CHECKPOINT
    folder.mkdir(parents=True)
    return FitContext(
        problem,
        job.params,
        folder,
        job.seed,
        job.device,
        job.n_threads,
        deadline,
        shrunk=share < 1,
        refit_steps=refit_steps,
    )


def _affordable_share(problem: Problem, seconds: float) -> float:
    """Of each fold's training rows, so that encoding a large table leaves most of the time for training."""
    n_train, n_valid = zip(*((len(fold.train), len(fold.valid)) for fold in problem.folds), strict=True)
    train, valid = (encoding_seconds(sum(n_rows), len(problem.features)) for n_rows in (n_train, n_valid))
    if train < _MIN_ENCODING_SECONDS:
        return 1
    return max((seconds * _ENCODING_SHARE - valid) / train, _MIN_ROWS / min(n_train))


def _screen(job: Job, training: FitContext) -> float:
    with np.errstate(over="ignore", invalid="ignore"):
        pipeline.fit(job.family, training, job.candidates)
    return training.monitors[0].best_loss


def _mean(scores: Sequence[float | None]) -> float | None:
    defined = [score for score in scores if score is not None]  # a fold may hold one class only
    return float(np.mean(defined)) if defined else None


def _validate(job: Job, table: Table, training: FitContext, outcome: Outcome) -> None:
    """Train the folds, and put their scores in `outcome`."""
    monitors = training.monitors
    fold_scores: dict[tuple[int, int], float | None] = {}

    def score(rows: Array, predictions: Array) -> float | None:
        found = job.scorer.score(table.y[rows], predictions, take(training.problem.weights, rows))
        return found if math.isfinite(found) else None

    def measure() -> float | None:
        begun = [(k, monitor.best_step) for k, monitor in enumerate(monitors) if monitor.best_step]
        for k, step in set(begun) - fold_scores.keys():
            fold_scores[k, step] = score(table.folds[k].valid, monitors[k].predictions)
        outcome.fold_scores = [fold_scores[key] for key in begun]
        return _mean(outcome.fold_scores)

    def on_stage(prunable: bool) -> None:
        stage = len(outcome.stages)
        now = measure()
        outcome.stages.append(now)
        has_limit = prunable and stage < len(job.limits)
        if has_limit and now is not None and as_loss(job.scorer.name, now) > job.limits[stage]:
            raise PrunedError(f"behind the leaders at stage {stage}")

    if not table.pooled:
        training.on_stage = on_stage
    with np.errstate(over="ignore", invalid="ignore"):
        pipeline.fit(job.family, training, job.candidates)
        if all(monitor.best_step for monitor in monitors):
            out_of_fold = table.out_of_fold([monitor.predictions for monitor in monitors])
            outcome.score = score(table.validated, out_of_fold) if table.pooled else measure()
            outcome.train_score = _mean([score(w.train_rows, w.train_predictions) for w in monitors[:_MAX_CURVES]])
    if outcome.score is None:
        raise ValueError(f"{job.scorer.name} is undefined on these folds")


def _refit(job: Job, table: Table, validated: FitContext, outcome: Outcome, deadline: float) -> None:
    """Replace the folds' checkpoint with one model that trained on the newest rows too. Scores stay the folds'."""
    problem = validated.problem

    def train(fold: Fold, ends: float, n_steps: int | None) -> FoldMonitor:
        alone = replace(problem, folds=[fold])
        if len(fold.train) == len(table.y):  # trials share this one, and with it their bins and encodings
            alone = problem.remember("refit", None, 0, partial(replace, problem, folds=[fold]))
        training = _prepare_training(job, table, alone, ends, n_steps)
        try:
            with np.errstate(over="ignore", invalid="ignore"):
                pipeline.fit(job.family, training, job.candidates)
        finally:
            validated.take_report(training)
        return training.monitors[0]

    def try_fold(fold: Fold) -> FoldMonitor:
        now = time.time()
        return train(fold, now + (deadline - now) * _COMPARING_SHARE, None)

    refit = plan_refit(table, validated, try_fold)
    train(refit.fold, deadline, refit.n_steps)
    if len(refit.rows) < len(table.y):
        outcome.reason = f"refitted on the newest {len(refit.rows):,} rows only, after a break in the target"


def _save_predictions(job: Job, table: Table, training: FitContext) -> None:
    monitors = training.monitors
    predictions = {
        "out_of_fold": table.out_of_fold([monitor.predictions for monitor in monitors]),
        "crossfit": table.out_of_fold([monitor.crossfit for monitor in monitors]),
    }
    if len(table.test_y):
        predictions["test"] = pipeline.load(training.folder)(table.test_x)
    dtype = np.float32 if job.shape.n_classes else np.float64
    arrays: dict[str, Array] = {name: np.ascontiguousarray(values, dtype) for name, values in predictions.items()}
    curves = {name: np.array(curve, np.float64) for name, curve in _curves(monitors).items()}
    (job.folder / PREDICTIONS).write_bytes(save(arrays | curves))


def _curves(monitors: list[FoldMonitor]) -> dict[str, list[tuple[int, float]]]:
    curves = {}
    for k, monitor in enumerate(monitors[:_MAX_CURVES]):
        for name, curve in (("train", monitor.train_curve), ("valid", monitor.valid_curve)):
            steps = list(curve)
            kept = {
                steps[i] for i in np.linspace(0, len(steps) - 1, min(len(steps), _CURVE_POINTS)).round().astype(int)
            }
            curves[f"fold{k}/{name}_loss"] = [(s, curve[s]) for s in steps if s in kept or s == monitor.best_step]
    return curves
