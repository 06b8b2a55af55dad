"""Analyses behind the report: importances, coefficients and the learning curve."""

import tempfile
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from joblib import cpu_count

from hpo.metrics import as_loss
from hpo.report.subject import Subject
from hpo.stores.records import Trial
from hpo.work.trial import import_lean
from trainers import checkpoint, encoding, find_family, linear, pipeline
from trainers.contract import PrunedError, Training
from trainers.watch import Array, take

MAX_PERMUTED_COLUMNS = 1000
_PERMUTED_ROWS = 30_000  # rows times columns, for each fold
_N_PERMUTED_FOLDS, _N_REFITTED_FOLDS = 5, 3
_SHARES = (0.1, 0.2, 0.4, 0.7, 1.0)


@dataclass(frozen=True)
class Importance:
    method: str
    shares: Array  # by used column; the positive ones sum to 1


def feature_importance(subject: Subject, trial: Trial) -> Importance | None:
    """Averaged over the folds: the trees' own gain where there is one, and by permutation otherwise."""
    folder, spans, gains = subject.files.checkpoint(trial), [span for _, span in subject.schema.spans], []
    for part, columns in pipeline.parts(folder):
        for own in checkpoint.load_importances(part):
            by_feature = np.zeros(len(subject.schema.features))
            by_feature[columns] = own / (own.sum() or 1)
            gains.append([by_feature[span].sum() for span in spans])
    if not gains and len(spans) > MAX_PERMUTED_COLUMNS:
        return None
    values = np.mean(gains or _permuted(subject, folder, spans), 0)
    return Importance("gain" if gains else "permutation", values / (values[values > 0].sum() or 1))


def _permuted(subject: Subject, folder: Path, spans: Sequence[range]) -> list[list[float]]:
    """The rise in each fold's validation loss when a column is shuffled."""
    table, rng, rises = subject.table, np.random.default_rng(0), []
    import_lean(find_family(pipeline.read_label(folder).family).loads, subject.files.trust)
    for place, fold in enumerate(table.delivered[:_N_PERMUTED_FOLDS]):
        valid = table.validated if table.pooled else table.folds[fold].valid  # one row cannot be shuffled
        valid = rng.permutation(valid)[: max(100, _PERMUTED_ROWS // len(spans))]
        x, rows, order = table.x[valid], table.rows[valid], rng.permutation(len(valid))
        with pipeline.one_fold(folder, place) as alone:
            predict = pipeline.load(alone)
        losses = []
        for first in range(0, len(spans) + 1, 50):
            copies = np.tile(x, (len(batch := [range(0), *spans][first : first + 50]), 1, 1))
            for copy, span in zip(copies, batch, strict=True):
                copy[:, span] = x[:, span][order]
            each = np.split(predict(np.concatenate(copies)), len(batch))
            losses += [subject.scorer.stopping_loss(rows.y, predicted, rows.weights) for predicted in each]
        rises.append([loss - losses[0] for loss in losses[1:]])
    return rises


def coefficients(subject: Subject, trial: Trial) -> dict[str, Array]:
    """By term, the mean over the folds of each output's coefficient. A term that a fold lacks counts as 0 there."""
    features = [(column, name) for column, _ in subject.schema.spans for name in column.feature_names]
    totals: dict[str, Any] = defaultdict(float)
    states = [
        (s, c) for part, c in pipeline.parts(subject.files.checkpoint(trial)) for s in checkpoint.load_folds(part)
    ]
    for state, columns in states:
        used, names = [features[i] for i in np.arange(len(features))[columns]], []
        for feature, level in encoding.sources(state):
            column, name = used[feature]
            said = {encoding.NUMBER: "", encoding.MISSING: " missing", encoding.STATISTIC: " (target statistics)"}
            name += said[level] if level < 0 else f" = {column.levels[level]}"
            names.append(name if feature >= 0 and level != encoding.STATISTIC else "")
        offsets = [column.offset * (column.kind == "numeric") for column, _ in used]
        for term, weights in linear.coefficients(state, offsets).items():
            if all(names[i] for i in term):
                factors = [names[i] + f"^{power}" * (power > 1) for i, power in Counter(term).items()]
                totals[" * ".join(factors) or "(intercept)"] += weights / len(states)
    return dict(totals)


def varying(trials: Sequence[Trial]) -> dict[str, list[Any]]:
    """The parameters that all these trials have, and in which they differ."""
    shared = [name for name in trials[0].params if all(name in trial.params for trial in trials)]
    values = {name: [trial.params[name] for trial in trials] for name in shared}
    return {name: each for name, each in values.items() if len(set(each)) > 1}


def is_numeric(values: Sequence[Any]) -> bool:
    return all(type(value) in (int, float) for value in values)


def spans_decades(values: Sequence[float]) -> bool:
    return min(values) > 0 and max(values) / min(values) > 30


def parameter_importance(trials: Sequence[Trial], metric: str) -> dict[str, float]:
    """By Optuna's PED-ANOVA: how much each parameter sets the best trials apart from the rest."""
    import optuna
    from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution

    if len(values := varying(trials := trials[:: -(-len(trials) // 500)])) < 2 or len(trials) < 6:
        return {}
    distributions: dict[str, BaseDistribution] = {
        name: FloatDistribution(min(each), max(each), log=spans_decades(each))
        if is_numeric(each)
        else CategoricalDistribution(list(dict.fromkeys(each)))
        for name, each in values.items()
    }
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study()
    for trial in trials:
        params, loss = {name: trial.params[name] for name in values}, as_loss(metric, trial.score or 0.0)
        study.add_trial(optuna.create_trial(value=loss, params=params, distributions=distributions))
    evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=max(0.1, 3 / len(trials)))
    return optuna.importance.get_param_importances(study, evaluator=evaluator)


def learning_curve(subject: Subject) -> list[tuple[int, float, float]]:
    """Training rows, training score and validation score of the trial, refitted on growing parts of a few folds."""
    table, schema, scorer, spec = subject.table, subject.schema, subject.scorer, subject.ledger.sweep.spec
    key = pipeline.read_label(subject.files.checkpoint(subject.trial)).family
    shape = table.shape(schema.features, len(schema.labels))
    whole, points = table.problem(shape, scorer, stops_early=find_family(key).stops_early), []
    chosen = (
        range(len(table.folds))[:: -(-len(table.folds) // 50)]
        if table.pooled
        else range(len(table.folds))[-_N_REFITTED_FOLDS:]
    )
    declared = {**find_family(key).params, **pipeline.PARAMS}
    params = {name: value for name, value in subject.trial.params.items() if name in declared or ":" in key}

    def score(rows: Sequence[Array], predictions: Sequence[Array]) -> float:
        every = np.concatenate(rows)
        return scorer.score(table.y[every], np.concatenate(predictions), take(whole.weights, every))

    for share in _SHARES:
        folds = [replace(whole.folds[k], train=table.part_of(whole.folds[k].train, share)) for k in chosen]
        with tempfile.TemporaryDirectory() as folder, suppress(PrunedError, ValueError):  # too few rows to fit
            training = Training(
                replace(whole, folds=folds), params, Path(folder), n_threads=cpu_count() if shape.n_rows > 20_000 else 1
            )
            pipeline.fit(key, training, schema.candidates(spec.selection))
            watches, n_rows = training.watches, round(np.mean([len(fold.train) for fold in folds]))
            train = score([watch.train_rows for watch in watches], [watch.train_predictions for watch in watches])
            points.append((n_rows, train, score([table.folds[k].valid for k in chosen], [w.crossfit for w in watches])))
    return points
