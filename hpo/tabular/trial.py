"""One trial on a table: train a model on each fold, score it, and save its checkpoint and predictions."""

import math
import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
from safetensors.numpy import save

from hpo.runtime.trial import TrialContext, TrialPrunedError
from hpo.storage.layout import CHECKPOINT
from hpo.tabular.data.table import Table
from hpo.tabular.imports import import_lean, own_code_of
from hpo.tabular.metrics import Scorer, function_path
from hpo.tabular.refit import plan_refit
from hpo.trust import Trust
from trainers import find_family, pipeline
from trainers.contract import FitContext, Problem, PrunedError, Shape, encoding_seconds
from trainers.monitor import Array, Fold, FoldMonitor, take
from trainers.selection import Candidates

PREDICTIONS = "predictions.safetensors"  # in a trial's folder
_CURVE_POINTS = 16  # MLflow takes about 0.1 ms for each
_MAX_FOLDS_SHOWN = 10  # in the curves and in the training score
_TRAINING_SHARE = 0.95  # of a trial's time; the rest is for saving its checkpoint
_MAX_TESTING_SHARE = 0.5  # of a trial's time, for predicting the test rows
_COMPARING_SHARE = 0.3  # of the time left for a refit, for each of the two models that choose its rows
_ENCODING_SHARE = 0.4  # of the training time, at most, before rows are dropped
_MIN_ENCODING_SECONDS = 3  # below which no rows are dropped
_MIN_ROWS_KEPT = 20_000  # in each fold


def preload(family: str, trust: Trust) -> None:
    """Import what a family's trials need."""
    import_lean(find_family(family).modules, trust)


@lru_cache(maxsize=3)
def _open(folder: Path) -> tuple[Table, Callable[..., Problem]]:
    """Return a table and its cached `problem`. Trials that share a problem share its bins and encodings."""
    table = Table.load(folder)
    return table, lru_cache(maxsize=2)(table.problem)


@dataclass(frozen=True, kw_only=True)
class TableTrialFunction:
    """The `TrialFunction` of one model family on one table."""

    table: Path
    shape: Shape
    scorer: Scorer
    family: str
    candidates: Candidates
    trust: Trust

    def load(self) -> None:
        """Import the family's libraries, and open the table."""
        self.trust.require([own_code_of(self.family), function_path(self.scorer.name)])
        preload(self.family, self.trust)
        table, _ = _open(self.table)
        self.scorer.check_target(table.y)

    def __call__(self, trial: TrialContext) -> list[float]:
        """Run one trial, and return its validation score."""
        try:
            return [_TableTrial(self, trial).run()]
        except PrunedError as error:
            raise TrialPrunedError(str(error)) from None


class _TableTrial:
    """The steps of one running trial."""

    def __init__(self, function: TableTrialFunction, trial: TrialContext) -> None:
        self._function = function
        self._trial = trial
        self._table, make_problem = _open(function.table)
        stops_early = find_family(function.family).stops_early
        problem = make_problem(function.shape, function.scorer, stops_early=stops_early)

        test_size = min(1, 2 * len(self._table.test_y) / len(self._table.y))
        seconds = trial.seconds_allowed * (_TRAINING_SHARE - _MAX_TESTING_SHARE * test_size)
        self._deadline = trial.started + seconds
        seconds_for_folds = seconds * (1 - function.shape.refit_share)
        self._folds = self._new_context(problem, trial.started + seconds_for_folds)
        self._scores_seen: dict[tuple[int, int], float | None] = {}  # by fold and step

    def run(self) -> float:
        """Train and save the trial, and return its score."""
        table = self._table
        try:
            score = self._validate()
            if self._function.shape.n_refit_rows:
                self._refit()
            elif len(table.delivered) < len(table.folds):
                pipeline.keep_folds(self._folds.folder, table.delivered)
            self._save_predictions()
        finally:
            self._report_training()
        return score

    def _new_context(self, problem: Problem, deadline: float, refit_steps: int | None = None) -> FitContext:
        """Empty the checkpoint's folder, and drop training rows if encoding them all would take too long."""
        job = self._trial.job
        share = _affordable_share(problem, deadline - time.time())
        if share < 1:
            problem.forget()
            folds = [replace(fold, train=self._table.thinned(fold.train, share)) for fold in problem.folds]
            problem = replace(problem, folds=folds)
        folder = job.folder / CHECKPOINT
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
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

    def _fit(self, context: FitContext) -> None:
        with np.errstate(over="ignore", invalid="ignore"):  # a model that diverges is pruned, not warned about
            pipeline.fit(self._function.family, context, self._function.candidates)

    def _validate(self) -> float:
        """Train the folds, and return their score."""
        table = self._table
        if not table.pooled:
            self._folds.on_stage = self._on_stage
        self._fit(self._folds)

        monitors = self._folds.monitors
        score = None
        if all(monitor.best_step for monitor in monitors):
            if table.pooled:
                score = self._score(table.validated, table.out_of_fold([monitor.predictions for monitor in monitors]))
            else:
                score = self._score_folds()
        if score is None:
            raise ValueError(f"{self._function.scorer.name} is undefined on these folds")

        shown = monitors[:_MAX_FOLDS_SHOWN]
        train_score = _mean([self._score(monitor.train_rows, monitor.train_predictions) for monitor in shown])
        self._trial.measurements = replace(self._trial.measurements, train_score=train_score)
        return score

    def _on_stage(self, prunable: bool) -> None:
        self._trial.report(self._score_folds())
        if prunable and self._trial.should_prune():
            raise PrunedError  # the service words the reason

    def _score(self, rows: Array, predictions: Array) -> float | None:
        """Return the metric on these rows, or None where it is undefined, as on a fold that holds one class."""
        weights = take(self._folds.problem.weights, rows)
        with np.errstate(over="ignore", invalid="ignore"):
            score = self._function.scorer.score(self._table.y[rows], predictions, weights)
        return score if math.isfinite(score) else None

    def _score_folds(self) -> float | None:
        """Record the score of each fold that has begun, and return their mean."""
        scores = []
        for k, monitor in enumerate(self._folds.monitors):
            if not monitor.best_step:
                continue
            key = (k, monitor.best_step)
            if key not in self._scores_seen:
                self._scores_seen[key] = self._score(self._table.folds[k].valid, monitor.predictions)
            scores.append(self._scores_seen[key])
        self._trial.measurements = replace(self._trial.measurements, fold_scores=scores)
        return _mean(scores)

    def _refit(self) -> None:
        """Replace the folds' checkpoint with one model that trained on the newest rows too. Scores stay the folds'."""

        def try_fold(fold: Fold) -> FoldMonitor:
            now = time.time()
            return self._train_alone(fold, now + (self._deadline - now) * _COMPARING_SHARE)

        refit = plan_refit(self._table, self._folds, try_fold)
        self._train_alone(refit.fold, self._deadline, refit.n_steps)
        if len(refit.rows) < len(self._table.y):
            remark = f"refitted on the newest {len(refit.rows):,} rows only, after a break in the target"
            self._trial.measurements = replace(self._trial.measurements, reason=remark)

    def _train_alone(self, fold: Fold, deadline: float, n_steps: int | None = None) -> FoldMonitor:
        problem = self._folds.problem
        with_one_fold = partial(replace, problem, folds=[fold])
        # Every trial refits on all rows alike, so they share that problem, and with it their bins and encodings.
        has_all_rows = len(fold.train) == len(self._table.y)
        alone = problem.remember("refit", None, 0, with_one_fold) if has_all_rows else with_one_fold()
        context = self._new_context(alone, deadline, n_steps)
        try:
            self._fit(context)
        finally:
            self._folds.take_report(context)
        return context.monitors[0]

    def _save_predictions(self) -> None:
        table = self._table
        monitors = self._folds.monitors
        predictions = {
            "out_of_fold": table.out_of_fold([monitor.predictions for monitor in monitors]),
            "crossfit": table.out_of_fold([monitor.crossfit for monitor in monitors]),
        }
        if len(table.test_y):
            predictions["test"] = pipeline.load(self._folds.folder)(table.test_x)
        dtype = np.float32 if self._function.shape.n_classes else np.float64
        arrays: dict[str, Array] = {name: np.ascontiguousarray(values, dtype) for name, values in predictions.items()}
        curves = {name: np.array(curve, np.float64) for name, curve in _loss_curves(monitors).items()}
        (self._trial.job.folder / PREDICTIONS).write_bytes(save(arrays | curves))

    def _report_training(self) -> None:
        trial = self._trial
        folds = self._folds
        for name, curve in _loss_curves(folds.monitors).items():
            trial.log_curve(name, curve)
        trial.measurements = replace(
            trial.measurements, device=folds.device, shrunk=folds.shrunk, peak_bytes=folds.peak_bytes
        )


def _affordable_share(problem: Problem, seconds: float) -> float:
    """Return the share of each fold's training rows to keep, so that encoding leaves most of the time for training."""
    n_features = len(problem.features)
    train_sizes = [len(fold.train) for fold in problem.folds]
    train_seconds = encoding_seconds(sum(train_sizes), n_features)
    if train_seconds < _MIN_ENCODING_SECONDS:
        return 1
    valid_seconds = encoding_seconds(sum(len(fold.valid) for fold in problem.folds), n_features)
    affordable = (seconds * _ENCODING_SHARE - valid_seconds) / train_seconds
    return max(affordable, _MIN_ROWS_KEPT / min(train_sizes))


def _mean(scores: Sequence[float | None]) -> float | None:
    defined = [score for score in scores if score is not None]
    with np.errstate(over="ignore", invalid="ignore"):
        return float(np.mean(defined)) if defined else None


def _loss_curves(monitors: Sequence[FoldMonitor]) -> dict[str, list[tuple[int, float]]]:
    """Return each fold's training and validation loss, at evenly spaced steps and at its best step."""
    curves = {}
    for k, monitor in enumerate(monitors[:_MAX_FOLDS_SHOWN]):
        for name, curve in (("train", monitor.train_curve), ("valid", monitor.valid_curve)):
            steps = list(curve)
            places = np.linspace(0, len(steps) - 1, min(len(steps), _CURVE_POINTS)).round().astype(int)
            kept = {steps[place] for place in places} | {monitor.best_step}
            curves[f"fold{k}/{name}_loss"] = [(step, curve[step]) for step in steps if step in kept]
    return curves
