"""Analyses behind the report: importances, coefficients and the learning curve."""

import math
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from joblib import cpu_count

from hpo.report.data import ReportData
from hpo.storage.database import quieten_optuna
from hpo.storage.trials import Trial
from hpo.tabular.data.schema import Column
from hpo.tabular.imports import import_lean
from hpo.tabular.metrics import as_loss
from trainers import checkpoint, encoding, find_family, linear, pipeline
from trainers.contract import FitContext, Predict, Problem, PrunedError
from trainers.monitor import Array, Fold, take
from trainers.space import distinct, has_lookalikes
from trainers.target_scale import TargetScale

T = TypeVar("T")

# These limits keep a report quick on a large table or a long sweep.
_MAX_PERMUTED_COLUMNS = 1000
_MAX_PERMUTED_FOLDS = 5
_PERMUTED_CELLS = 30_000  # rows times columns, for each fold
_MAX_IMPORTANCE_TRIALS = 500
_MAX_CURVE_FOLDS = 3
_MAX_POOLED_CURVE_FOLDS = 50  # pooled folds are tiny, so a score needs many of them

_MIN_PERMUTED_ROWS = 100  # with fewer, the rise in loss is mostly noise
_PERMUTATIONS_PER_BATCH = 50  # shuffled copies of the rows that are in memory at once
_CURVE_SHARES = (0.1, 0.2, 0.4, 0.7, 1.0)  # of each fold's training rows
_MIN_RETRAINING_SECONDS = 10  # a trial that took longer is given as long again
_MAX_SINGLE_THREAD_ROWS = 25_000  # threads pay off only on larger tables
_LOG_SCALE_RATIO = 30  # the largest value over the smallest, beyond which a linear axis crowds the small ones

MIN_IMPORTANCE_TRIALS = 6
MIN_IMPORTANCE_PARAMETERS = 2
# PED-ANOVA sets the best trials against the rest. The best are this share of all, and at least this many.
_TOP_SHARE = 0.1
_MIN_TOP_TRIALS = 3

# A level is common if it has a tenth of the rows, held between these two counts, and also a hundredth of the rows.
_MIN_LEVEL_ROWS = 5
_ENOUGH_LEVEL_ROWS = 20


@dataclass(frozen=True)
class Importance:
    """How much each column matters to one trial's model."""

    method: str  # gain or permutation
    shares: Array  # by used column; the positive ones sum to 1


def feature_importance(data: ReportData, trial: Trial) -> Importance | None:
    """Return the trees' own gain where there is one, and permutation importance otherwise, averaged over folds.

    Return None if there is no gain and there are too many columns to permute.
    """
    spans = [span for _, span in data.schema.spans]  # the features that each column became
    method = "gain"
    by_fold = _gains(data, trial, spans)
    if not by_fold:
        if len(spans) > _MAX_PERMUTED_COLUMNS:
            return None
        method = "permutation"
        by_fold = _permutation_rises(data, trial, spans)
    means = np.mean(by_fold, axis=0)
    positive_total = means[means > 0].sum()
    return Importance(method, means / (positive_total or 1))


def _gains(data: ReportData, trial: Trial, spans: Sequence[range]) -> list[list[float]]:
    """Return each column's share of the gain in each fold, or nothing if the model stores no gains."""
    by_fold = []
    for part, selected in pipeline.parts(data.stored.checkpoint(trial)):
        for gains in checkpoint.load_importances(part):
            by_feature = np.zeros(len(data.schema.features))
            by_feature[selected] = gains / (gains.sum() or 1)
            by_fold.append([by_feature[span].sum() for span in spans])
    return by_fold


def _fold_models(data: ReportData, trial: Trial) -> Iterator[tuple[int, Predict]]:
    """Yield some folds, each with a model that did not train on its validation rows."""
    folder = data.stored.checkpoint(trial)
    label = pipeline.read_label(folder)
    import_lean(find_family(label.family).loads, data.stored.folder.trust)
    for position, fold in enumerate(data.table.delivered[:_MAX_PERMUTED_FOLDS]):
        if label.refitted:  # the stored model has seen every row, so the fold's own is trained again
            deadline = time.time() + max(trial.seconds, _MIN_RETRAINING_SECONDS)
            folds = [_problem(data, trial).folds[fold]]
            with _retrained(data, trial, folds, deadline) as context:
                predict = pipeline.load(context.folder)
        else:
            with pipeline.one_fold(folder, position) as fold_folder:
                predict = pipeline.load(fold_folder)
        yield fold, predict


def _permutation_rises(data: ReportData, trial: Trial, spans: Sequence[range]) -> list[list[float]]:
    """Return the rise in each fold's validation loss when each column is shuffled."""
    # scikit-learn's `permutation_importance` shuffles single features, but a column's features must move together.
    table = data.table
    rng = np.random.default_rng(0)
    n_rows = max(_MIN_PERMUTED_ROWS, _PERMUTED_CELLS // len(spans))
    shuffles = [range(0), *spans]  # the first shuffles nothing, which gives the baseline
    by_fold = []
    for fold, predict in _fold_models(data, trial):
        valid = table.validated if table.pooled else table.folds[fold].valid  # one row cannot be shuffled
        sample = rng.permutation(valid)[:n_rows]
        order = rng.permutation(len(sample))
        rows = table.rows[sample]
        predictions = _predict_shuffled(predict, table.x[sample], shuffles, order)
        baseline, *losses = [data.scorer.stopping_loss(rows.y, predicted, rows.weights) for predicted in predictions]
        by_fold.append([loss - baseline for loss in losses])
    return by_fold


def _predict_shuffled(predict: Predict, x: Array, spans: Sequence[range], order: Array) -> Iterator[Array]:
    """Yield, for each span, the predictions for `x` with the rows of that span's features put in `order`."""
    for start in range(0, len(spans), _PERMUTATIONS_PER_BATCH):
        batch = spans[start : start + _PERMUTATIONS_PER_BATCH]
        copies = np.tile(x, (len(batch), 1, 1))  # (spans, rows, features)
        for copy, span in zip(copies, batch, strict=True):
            copy[:, span] = x[:, span][order]
        predictions = predict(np.concatenate(copies))
        yield from np.split(predictions, len(batch))


def _family_key(data: ReportData, trial: Trial) -> str:
    return pipeline.read_label(data.stored.checkpoint(trial)).family


def _problem(data: ReportData, trial: Trial) -> Problem:
    """Return the table and its folds as the trial's trainer takes them."""
    shape = data.table.shape(data.schema.features, len(data.schema.labels))
    stops_early = find_family(_family_key(data, trial)).stops_early
    return data.table.problem(shape, data.scorer, stops_early=stops_early)


@contextmanager
def _retrained(data: ReportData, trial: Trial, folds: list[Fold], deadline: float = math.inf) -> Iterator[FitContext]:
    """Train the trial's configuration on these folds, in a folder that lasts as long as the context."""
    key = _family_key(data, trial)
    declared = find_family(key).params
    params = {name: param.default for name, param in declared.items()}  # a stored trial may lack newer ones
    is_users_own = ":" in key  # such a model declares no parameters, and takes them all
    for name, value in trial.params.items():
        if name in declared or name in pipeline.PARAMS or is_users_own:
            params[name] = value
    problem = replace(_problem(data, trial), folds=folds)
    n_threads = cpu_count() if len(problem.y) > _MAX_SINGLE_THREAD_ROWS else 1
    candidates = data.schema.candidates(data.stored.sweep.spec.selection)
    with tempfile.TemporaryDirectory() as folder:
        context = FitContext(problem, params, Path(folder), n_threads=n_threads, deadline=deadline)
        pipeline.fit(key, context, candidates)
        yield context


def common_levels(codes: Array) -> set[int]:
    """Return the levels that may be printed. A rare one may name a person, and reports are passed around."""
    levels, counts = np.unique(codes[~np.isnan(codes)], return_counts=True)
    enough_rows = np.clip(len(codes) / 10, _MIN_LEVEL_ROWS, _ENOUGH_LEVEL_ROWS)  # a small table's main levels have few
    is_common = counts >= max(enough_rows, len(codes) / 100)
    return set(levels[is_common].astype(int).tolist())


def coefficients(data: ReportData, trial: Trial) -> dict[str, Array]:
    """Return, by term, the mean over the folds of each output's coefficient. Rare levels' terms are left out.

    A term that a fold lacks counts as 0 there.
    """
    folder = data.stored.checkpoint(trial)
    features = [(column, name) for column, _ in data.schema.spans for name in column.feature_names]
    common = {}
    for feature, (column, _) in enumerate(features):
        if column.levels:
            common[feature] = common_levels(data.table.x[:, feature])
    states = []  # each fold's model, with the features that were selected for it
    for part, selected in pipeline.parts(folder):
        states += [(state, selected) for state in checkpoint.load_folds(part)]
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
    for (state, selected), scale in zip(states, scales, strict=True):
        used = np.arange(len(features))[selected]
        names = [name_of(used[feature], level) if feature >= 0 else "" for feature, level in encoding.sources(state)]
        used_columns = [features[feature][0] for feature in used]
        offsets, units = zip(*map(_offset_and_unit, used_columns), strict=True)
        for term, weights in linear.coefficients(state, offsets, units, scale).items():
            if all(names[factor] for factor in term):
                totals[_term_name(term, names)] += weights / len(states)
    return dict(totals)


def _term_name(term: Sequence[int], input_names: Sequence[str]) -> str:
    """Return the name of a product of inputs, such as `a^2 * b`."""
    factors = []
    for factor, power in Counter(term).items():
        name = input_names[factor]
        factors.append(f"{name}^{power}" if power > 1 else name)
    return " * ".join(factors) or "(intercept)"


def _offset_and_unit(column: Column) -> tuple[float, float]:
    """Return what was taken off the column's values to make its features, and what they were then divided by."""
    if column.kind != "numeric":
        return 0.0, 1.0
    return column.offset, 1 / column.scale


def varying(trials: Sequence[Trial]) -> dict[str, list[Any]]:
    """Return the values of each parameter that all these trials have, and in which they differ."""
    shared = [name for name in trials[0].params if all(name in trial.params for trial in trials)]
    values = {name: [trial.params[name] for trial in trials] for name in shared}
    return {name: each for name, each in values.items() if len(distinct(each)) > 1}


def is_numeric(values: Sequence[Any]) -> bool:
    """Return whether the values lie on one axis. Beside 1.0, a 1 means something else."""
    return all(type(value) in (int, float) for value in values) and not has_lookalikes(values)


def spans_decades(values: Sequence[float]) -> bool:
    """Return whether the values are positive and far enough apart for a log scale."""
    return min(values) > 0 and max(values) / min(values) > _LOG_SCALE_RATIO


def thinned(items: Sequence[T], limit: int) -> Sequence[T]:
    """Return at most `limit` of the items, evenly spaced."""
    step = math.ceil(len(items) / limit)
    return items[::step]


def parameter_importance(trials: Sequence[Trial], metric: str) -> dict[str, float]:
    """Return how much each parameter sets the best trials apart from the rest, by Optuna's PED-ANOVA."""
    import optuna
    from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution

    in_every_trial = varying(trials)
    trials = thinned(trials, _MAX_IMPORTANCE_TRIALS)
    values_by_name = {name: values for name, values in varying(trials).items() if name in in_every_trial}
    if len(values_by_name) < MIN_IMPORTANCE_PARAMETERS or len(trials) < MIN_IMPORTANCE_TRIALS:
        return {}
    distributions: dict[str, BaseDistribution] = {}
    for name, values in values_by_name.items():
        if is_numeric(values):
            distributions[name] = FloatDistribution(min(values), max(values), log=spans_decades(values))
        else:  # as text, since Optuna would take 1, 1.0 and True for one choice
            texts = [repr(value) for value in values]
            values_by_name[name] = texts
            distributions[name] = CategoricalDistribution(list(dict.fromkeys(texts)))

    quieten_optuna()
    study = optuna.create_study()
    for i, trial in enumerate(trials):
        params = {name: values[i] for name, values in values_by_name.items()}
        loss = as_loss(metric, trial.score or 0.0)
        study.add_trial(optuna.create_trial(value=loss, params=params, distributions=distributions))
    top_share = max(_TOP_SHARE, _MIN_TOP_TRIALS / len(trials))
    evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=top_share)
    return optuna.importance.get_param_importances(study, evaluator=evaluator)


def learning_curve(data: ReportData) -> list[tuple[int, float, float]]:
    """Return training rows, training score and validation score, for the trial on growing parts of a few folds."""
    # scikit-learn's `learning_curve` fits estimators, whereas a trainer takes all folds and stops early on them.
    table = data.table
    problem = _problem(data, data.trial)
    every_fold = range(len(table.folds))
    chosen = thinned(every_fold, _MAX_POOLED_CURVE_FOLDS) if table.pooled else every_fold[-_MAX_CURVE_FOLDS:]
    whole_folds = [problem.folds[fold] for fold in chosen]
    valid_rows = [table.folds[fold].valid for fold in chosen]

    def score(rows_by_fold: Sequence[Array], predictions_by_fold: Sequence[Array]) -> float:
        rows = np.concatenate(rows_by_fold)
        predictions = np.concatenate(predictions_by_fold)
        return data.scorer.score(table.y[rows], predictions, take(problem.weights, rows))

    points = []
    for share in _CURVE_SHARES:
        folds = [replace(fold, train=table.part_of(fold.train, share)) for fold in whole_folds]
        # A part may have too few rows to fit.
        with suppress(PrunedError, ValueError), _retrained(data, data.trial, folds) as context:
            n_rows = round(np.mean([len(fold.train) for fold in folds]))
            train_rows = [monitor.train_rows for monitor in context.monitors]
            train_score = score(train_rows, [monitor.train_predictions for monitor in context.monitors])
            valid_score = score(valid_rows, [monitor.crossfit for monitor in context.monitors])
            points.append((n_rows, train_score, valid_score))
    return points
