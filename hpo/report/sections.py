"""The sections of the report, each made by one function."""

from dataclasses import dataclass, field

import numpy as np

from hpo.report import analysis, charts
from hpo.report.data import ReportData
from hpo.scores import Interval, number
from hpo.storage.trials import Trial
from hpo.tracking.summary import Document, describe
from trainers import pipeline
from trainers.monitor import Array

# These limits keep a section to about a screen.
_MAX_TERMS = 40
_MAX_COEFFICIENT_CLASSES = 10
_MAX_VALIDATION_CURVES = 2

_BOOSTED_MODELS = ("lightgbm", "xgboost", "gbdt")  # these train in rounds, and the others in epochs


@dataclass(frozen=True)
class Section:
    """A heading and a note, above a table or some charts. The page leaves out a section that has neither."""

    title: str
    note: str
    charts: list[str] = field(default_factory=list)  # SVG text
    table: list[list[str]] = field(default_factory=list)  # the first row is the header


def models(data: ReportData, summary: Document, leads: dict[str, Interval]) -> Section:
    """Return the section that compares each model's best trial."""
    header = [
        "trial",
        data.scorer.name,
        "training",
        "fit",
        "behind the first by",
        "seconds",
        "trials",
        "seconds in all",
        "in ensemble",
    ]
    totals_by_model = {totals["model"]: totals for totals in summary["models"]}
    rows = []
    for trial, described in zip(data.leaders, describe(data.objective, data.leaders), strict=True):
        totals = totals_by_model[trial.model]
        n_trials = sum(totals["trials"].values())
        row = [
            trial.name,
            number(trial.score),
            number(trial.train_score),
            described["fit"] or "",
            _spell_lead(leads.get(trial.model)),
            f"{trial.seconds:.2f}",
            f"{n_trials:,}",
            f"{totals['seconds']:,.1f}",
            f"{_weight_in_ensemble(data, trial.model):.0%}",
        ]
        rows.append(row)
    note = (
        f"Each model's best trial. A constant scores {number(summary['baseline'])}. Differences are paired on the same "
        "rows, with early stopping chosen on other rows, and ± is a 95% interval. More trials mean more luck."
    )
    return Section("Models", note, table=[header, *rows])


def _weight_in_ensemble(data: ReportData, model: str) -> float:
    members = data.result.ensemble.members
    return sum(weight for member, weight in members.items() if data.storage.trials[member].model == model)


def _spell_lead(lead: Interval | None) -> str:
    if lead is None:
        return ""
    if lead.high is None:
        return f"{number(lead.score)} (no interval)"
    return f"{number(lead.score)} ± {number(lead.high - lead.score)}"


def search(data: ReportData) -> Section:
    """Return the section on the search's progress, and on which parameters mattered."""
    metric = data.scorer.name
    by_model = {trial.model: data.storage.ranked(trial.model) for trial in data.leaders}
    figures = [charts.progress("Search progress", by_model, metric)]
    for model, trials in by_model.items():
        shares = analysis.parameter_importance(trials, metric)
        if shares:
            figures.append(charts.bars(f"Parameter importance: {model}", shares, "share"))
    note = (
        f"Importance needs {analysis.MIN_IMPORTANCE_TRIALS} complete trials that differ in "
        f"{analysis.MIN_IMPORTANCE_PARAMETERS} parameters, and is rough below 30."
    )
    return Section("Search", note, figures)


def training(data: ReportData, *, learning_curve: bool) -> Section:
    """Return the section with the loss curves, the validation curves and, if asked for, the learning curve."""
    metric = data.scorer.name
    figures = _loss_charts(data)

    trials = data.storage.ranked(data.trial.model)
    values_by_name = analysis.varying(trials)
    most_important_first = list(analysis.parameter_importance(trials, metric) or values_by_name)
    only_one_varies = len(values_by_name) == 1
    for name in most_important_first[:_MAX_VALIDATION_CURVES]:
        values = values_by_name[name]
        points = [(value, trial.train_score, trial.score) for value, trial in zip(values, trials, strict=True)]
        title = f"Validation curve: {data.trial.model}"
        figures.append(charts.train_and_validation(title, points, name, metric, joined=only_one_varies))

    scores_by_size = analysis.learning_curve(data) if learning_curve else []
    if scores_by_size:
        title = f"Learning curve: {data.trial.name}"
        figures.append(charts.train_and_validation(title, scores_by_size, "training rows", metric, joined=True))

    note = "Training scores are on up to 1,000 rows of each fold."
    if len(values_by_name) > 1:
        note += " Other parameters vary too along a validation curve."
    return Section("Training", note, figures)


def _loss_charts(data: ReportData) -> list[str]:
    """Return a chart of loss curves for each model that trains in steps."""
    figures = []
    for trial in data.leaders:
        arrays = data.stored.predictions(trial)
        curves = {name: arrays[name] for name in sorted(arrays) if name.endswith("_loss")}
        if any(len(curve) > 1 for curve in curves.values()):
            step_name = "round" if trial.model in _BOOSTED_MODELS else "epoch"
            figures.append(charts.loss_curves(f"Loss curves: {trial.name}", curves, step_name))
    return figures


def predictions(data: ReportData) -> Section:
    """Return the section that sets the out-of-fold predictions against the target."""
    predictor = "the ensemble" if data.choice == "ensemble" else data.trial.name
    note = f"Of {predictor}, each row by models that did not train on it."
    if not data.schema.labels:
        return Section("Predictions", note, _regression_charts(data))
    if data.ensemble.why_no_labels:
        note += " It gives no labels, so Confusion takes the likeliest class."
    if len(data.schema.labels) > charts.MAX_CLASSES:
        note += f" Confusion shows the {charts.MAX_CLASSES} commonest classes."
    return Section("Predictions", note, _classification_charts(data))


def _regression_charts(data: ReportData) -> list[str]:
    actual = data.scorer.to_original(data.rows.y)
    predicted = data.scorer.to_original(data.predictions)
    residuals = actual - predicted
    return [
        charts.scatter("Predicted against actual", actual, predicted, x_label="actual", y_label="predicted", slope=1),
        charts.scatter("Residuals", predicted, residuals, x_label="predicted", y_label="actual - predicted", slope=0),
    ]


def _classification_charts(data: ReportData) -> list[str]:
    labels = data.schema.labels
    predicted_classes = data.ensemble.decided(data.predictions).argmax(axis=1)
    return [
        charts.confusion("Confusion", data.rows.y, predicted_classes, labels),
        charts.roc("ROC", data.rows, data.predictions, labels),
        charts.calibration("Calibration", data.rows, data.predictions),
    ]


def feature_importance(data: ReportData, importances: dict[str, analysis.Importance]) -> Section:
    """Return the section with a chart for each of the importances, which are keyed by trial name."""
    column_names = [column.name for column in data.schema.used]
    figures = []
    for trial_name, importance in importances.items():
        shares = dict(zip(column_names, importance.shares, strict=True))
        figures.append(charts.bars(f"{trial_name}, by {importance.method}", shares, "share"))
    note = (
        "Averaged over the folds. Gain is the training loss that a column's splits removed. Permutation is the rise in "
        "validation loss when the column is shuffled. Columns that carry the same information share their importance."
    )
    if data.table.time_ordered:
        note += " In time, permutation uses the last fold's model, which did not train on the newest period."
    return Section("Feature importance", note, figures)


def coefficients(data: ReportData, trial: Trial, terms: dict[str, Array]) -> Section:
    """Return the section with a linear trial's coefficients: a row for each term, and a column for each output."""
    labels = data.schema.labels
    if not labels:
        outputs = ["coefficient"]
    elif len(labels) == 2:
        outputs = [labels[1]]  # the positive class
    else:
        outputs = list(labels[:_MAX_COEFFICIENT_CLASSES])

    note = _coefficients_note(data, trial)
    shown = list(terms)
    if len(terms) > _MAX_TERMS:
        largest_first = sorted(terms, key=lambda term: -np.abs(terms[term]).max())
        shown = largest_first[:_MAX_TERMS]
        note += f" These are the {_MAX_TERMS} largest of {len(terms):,}."
    rows = [["term", *outputs]]
    for term in shown:
        values = terms[term][: len(outputs)]
        rows.append([term, *map(number, values)])
    return Section(f"Coefficients of {trial.name}", note, table=rows)


def _coefficients_note(data: ReportData, trial: Trial) -> str:
    """Return which model the coefficients come from, and their units."""
    checkpoint_label = pipeline.read_label(data.stored.checkpoint(trial))
    source = "Of the refitted model" if checkpoint_label.refitted else "The mean over the folds"
    if data.schema.labels:
        output = "log odds"
    elif data.schema.transform != "none" or checkpoint_label.transform != "none":
        output = "the log of the target"
    else:
        output = "the target"
    unit = "robust standard deviation" if trial.params["scaling"] == "robust" else "unit of each column"
    note = f"{source}, as changes in {output} per {unit}."
    if any(column.levels for column in data.schema.used):
        note += " Rare levels are left out, since they may name people."
    return note


def parameters(trial: Trial) -> Section:
    """Return the section that lists a trial's parameters."""
    rows = [["parameter", "value"]]
    for name, value in trial.params.items():
        if isinstance(value, float) and not value.is_integer():  # 1.0 keeps its point, since 1 may mean something else
            rows.append([name, number(value)])
        elif value != "":
            rows.append([name, str(value)])
    return Section(f"Parameters of {trial.name}", "", table=rows)
