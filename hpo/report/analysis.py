"""Analyses behind the report: importances, coefficients and the learning curve."""

import math
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from joblib import cpu_count

from hpo.report.data import ReportData
from hpo.storage.trials import Trial
from hpo.tabular.data.schema import Column
from hpo.tabular.imports import import_lean
from hpo.tabular.metrics import as_loss
from trainers import checkpoint, encoding, find_family, linear, pipeline
from trainers.contract import FitContext, Predict, Problem, PrunedError
from trainers.monitor import Array, Fold, take
from trainers.space import distinct, has_lookalikes
from trainers.target_scale import TargetScale

MAX_PERMUTED_COLUMNS = 1000
_PERMUTED_ROWS = 30_000  # rows times columns, for each fold
_N_PERMUTED_FOLDS, _N_REFITTED_FOLDS = 5, 3
_SHARES = (0.1, 0.2, 0.4, 0.7, 1.0)
_MIN_RETRAINING_SECONDS = 10  # a trial that took longer is given as long again


@dataclass(frozen=True)
class Importance:
    method: str
    shares: Array  # by used column; the positive ones sum to 1


def feature_importance(subject: ReportData, trial: Trial) -> Importance | None:
    """Return the trees' own gain where there is one, and permutation importance otherwise, averaged over folds."""
    spans = [span for _, span in subject.schema.spans]
    gains = []
    for part, columns in pipeline.parts(subject.stored.checkpoint(trial)):
        for own in checkpoint.load_importances(part):
            by_feature = np.zeros(len(subject.schema.features))
            by_feature[columns] = own / (own.sum() or 1)
            gains.append([by_feature[span].sum() for span in spans])
    if not gains and len(spans) > MAX_PERMUTED_COLUMNS:
        return None
    values = np.mean(gains or _permuted(subject, trial, spans), 0)
    return Importance("gain" if gains else "permutation", values / (values[values > 0].sum() or 1))


def _fold_models(subject: ReportData, trial: Trial) -> Iterator[tuple[int, Predict]]:
    """Yield some folds, each with a model that did not train on its validation rows."""
    folder = subject.stored.checkpoint(trial)
    label = pipeline.read_label(folder)
    import_lean(find_family(label.family).loads, subject.stored.folder.trust)
    for place, fold in enumerate(subject.table.delivered[:_N_PERMUTED_FOLDS]):
        if label.refitted:  # the stored model has seen every row, so the fold's own is trained again
            deadline = time.time() + max(trial.seconds, _MIN_RETRAINING_SECONDS)
            with _retrained(subject, trial, [_problem(subject, trial).folds[fold]], deadline) as training:
                predict = pipeline.load(training.folder)
        else:
            with pipeline.one_fold(folder, place) as alone:
                predict = pipeline.load(alone)
        yield fold, predict


def _permuted(subject: ReportData, trial: Trial, spans: Sequence[range]) -> list[list[float]]:
    """Return the rise in each fold's validation loss when a column is shuffled."""
    table = subject.table
    rng = np.random.default_rng(0)
    rises = []
    for fold, predict in _fold_models(subject, trial):
        valid = table.validated if table.pooled else table.folds[fold].valid  # one row cannot be shuffled
        valid = rng.permutation(valid)[: max(100, _PERMUTED_ROWS // len(spans))]
        x = table.x[valid]
        rows = table.rows[valid]
        order = rng.permutation(len(valid))
        losses = []
        for first in range(0, len(spans) + 1, 50):
            batch = [range(0), *spans][first : first + 50]
            copies = np.tile(x, (len(batch), 1, 1))
            for copy, span in zip(copies, batch, strict=True):
                copy[:, span] = x[:, span][order]
            each = np.split(predict(np.concatenate(copies)), len(batch))
            losses += [subject.scorer.stopping_loss(rows.y, predicted, rows.weights) for predicted in each]
        rises.append([loss - losses[0] for loss in losses[1:]])
    return rises


def _family_key(subject: ReportData, trial: Trial) -> str:
    return pipeline.read_label(subject.stored.checkpoint(trial)).family


def _problem(subject: ReportData, trial: Trial) -> Problem:
    shape = subject.table.shape(subject.schema.features, len(subject.schema.labels))
    stops_early = find_family(_family_key(subject, trial)).stops_early
    return subject.table.problem(shape, subject.scorer, stops_early=stops_early)


@contextmanager
def _retrained(
    subject: ReportData, trial: Trial, folds: list[Fold], deadline: float = math.inf
) -> Iterator[FitContext]:
    """Train the trial's configuration on these folds, in a folder that lasts as long as the context."""
    key = _family_key(subject, trial)
    declared = find_family(key).params
    params = {name: param.default for name, param in declared.items()}  # a stored trial may lack newer ones
    for name, value in trial.params.items():
        if name in declared or name in pipeline.PARAMS or ":" in key:
            params[name] = value
    problem = replace(_problem(subject, trial), folds=folds)
    n_threads = cpu_count() if len(problem.y) > 25_000 else 1
    with tempfile.TemporaryDirectory() as folder:
        training = FitContext(problem, params, Path(folder), n_threads=n_threads, deadline=deadline)
        pipeline.fit(key, training, subject.schema.candidates(subject.stored.sweep.spec.selection))
        yield training


def common_levels(codes: Array) -> set[int]:
    """Return the levels that may be printed. A rare one may name a person, and reports are passed around."""
    levels, counts = np.unique(codes[~np.isnan(codes)], return_counts=True)
    enough = np.clip(len(codes) / 10, 5, 20)  # rows; a small table's main levels have few
    return set(levels[counts >= max(enough, len(codes) / 100)].astype(int).tolist())


def coefficients(subject: ReportData, trial: Trial) -> dict[str, Array]:
    """Return, by term, the mean over the folds of each output's coefficient. Rare levels' terms are left out.

    A term that a fold lacks counts as 0 there.
    """
    folder = subject.stored.checkpoint(trial)
    features = [(column, name) for column, _ in subject.schema.spans for name in column.feature_names]
    common = {i: common_levels(subject.table.x[:, i]) for i, (column, _) in enumerate(features) if column.levels}
    states = [(state, columns) for part, columns in pipeline.parts(folder) for state in checkpoint.load_folds(part)]
    scales = pipeline.read_label(folder).scales or (TargetScale(),) * len(states)

    def name_of(feature: int, level: int) -> str:
        """Return an input's name, or nothing if it is not shown."""
        column, name = features[feature]
        if level == encoding.NUMBER:
            return name
        if level == encoding.MISSING:
            return f"{name} missing"
        return f"{name} = {column.levels[level]}" if level in common.get(feature, ()) else ""

    totals: dict[str, Any] = defaultdict(float)
    for (state, columns), scale in zip(states, scales, strict=True):
        used = np.arange(len(features))[columns]
        names = [name_of(used[feature], level) if feature >= 0 else "" for feature, level in encoding.sources(state)]
        offsets, units = zip(*(_offset_and_unit(features[i][0]) for i in used), strict=True)
        for term, weights in linear.coefficients(state, offsets, units, scale).items():
            if all(names[i] for i in term):
                factors = [f"{names[i]}^{power}" if power > 1 else names[i] for i, power in Counter(term).items()]
                totals[" * ".join(factors) or "(intercept)"] += weights / len(states)
    return dict(totals)


def _offset_and_unit(column: Column) -> tuple[float, float]:
    """Return what was taken off the column's values to make its features, and what they were then divided by."""
    if column.kind != "numeric":
        return 0.0, 1.0
    return column.offset, 1 / column.scale


def varying(trials: Sequence[Trial]) -> dict[str, list[Any]]:
    """The parameters that all these trials have, and in which they differ."""
    shared = [name for name in trials[0].params if all(name in trial.params for trial in trials)]
    values = {name: [trial.params[name] for trial in trials] for name in shared}
    return {name: each for name, each in values.items() if len(distinct(each)) > 1}


def is_numeric(values: Sequence[Any]) -> bool:
    """Return whether the values lie on one axis. Beside 1.0, a 1 means something else."""
    return all(type(value) in (int, float) for value in values) and not has_lookalikes(values)


def spans_decades(values: Sequence[float]) -> bool:
    return min(values) > 0 and max(values) / min(values) > 30


def parameter_importance(trials: Sequence[Trial], metric: str) -> dict[str, float]:
    """By Optuna's PED-ANOVA: how much each parameter sets the best trials apart from the rest."""
    import optuna
    from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution

    trials = trials[:: math.ceil(len(trials) / 500)]
    values = varying(trials)
    if len(values) < 2 or len(trials) < 6:
        return {}
    distributions: dict[str, BaseDistribution] = {}
    for name, each in values.items():
        if is_numeric(each):
            distributions[name] = FloatDistribution(min(each), max(each), log=spans_decades(each))
        else:  # as text, since Optuna would take 1, 1.0 and True for one choice
            values[name] = [repr(value) for value in each]
            distributions[name] = CategoricalDistribution(list(dict.fromkeys(values[name])))
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study()
    for i, trial in enumerate(trials):
        params = {name: each[i] for name, each in values.items()}
        loss = as_loss(metric, trial.score or 0.0)
        study.add_trial(optuna.create_trial(value=loss, params=params, distributions=distributions))
    evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=max(0.1, 3 / len(trials)))
    return optuna.importance.get_param_importances(study, evaluator=evaluator)


def learning_curve(subject: ReportData) -> list[tuple[int, float, float]]:
    """Return training rows, training score and validation score, for the trial on growing parts of a few folds."""
    table = subject.table
    whole = _problem(subject, subject.trial)
    every_fold = range(len(table.folds))
    chosen = every_fold[:: math.ceil(len(every_fold) / 50)] if table.pooled else every_fold[-_N_REFITTED_FOLDS:]

    def score(rows: Sequence[Array], predictions: Sequence[Array]) -> float:
        every = np.concatenate(rows)
        return subject.scorer.score(table.y[every], np.concatenate(predictions), take(whole.weights, every))

    points = []
    for share in _SHARES:
        folds = [replace(whole.folds[k], train=table.part_of(whole.folds[k].train, share)) for k in chosen]
        # A part may have too few rows to fit.
        with suppress(PrunedError, ValueError), _retrained(subject, subject.trial, folds) as training:
            monitors = training.monitors
            n_rows = round(np.mean([len(fold.train) for fold in folds]))
            train = score(
                [monitor.train_rows for monitor in monitors], [monitor.train_predictions for monitor in monitors]
            )
            valid = score([table.folds[k].valid for k in chosen], [monitor.crossfit for monitor in monitors])
            points.append((n_rows, train, valid))
    return points
