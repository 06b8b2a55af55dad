"""Write the report: the answer first, then what lies behind it."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from hpo.errors import InputError
from hpo.report import Request, analysis, charts
from hpo.report.data import ReportData
from hpo.scores import Interval, number, spell_interval
from hpo.settings import Settings
from hpo.storage.database import Database
from hpo.storage.sweep_storage import SweepStorage
from hpo.tabular.data.write import check_output, drafted, write_table
from hpo.tabular.finalize import from_stored
from hpo.tabular.objective import TableObjective
from hpo.tracking.summary import Document, describe, summarise
from trainers import pipeline

_MAX_TERMS = 40
_ADVICE = {
    "underfit": "It does little better on its own training rows. Try a more flexible model (a higher degree, deeper "
    "trees, a wider network), less regularisation, longer training, or new features.",
    "overfit": "Much of what it learned does not carry over to new rows. Try more rows, a simpler model (a lower "
    "degree, larger leaves), more regularisation (a penalty, dropout), or fewer features with `selection`.",
    "good fit": "What it learned carries over to new rows, and no trial of this sweep does clearly better. "
    "Further gains are likelier to come from new features, more rows or other models than from more tuning.",
}


@dataclass(frozen=True)
class Section:
    title: str
    note: str
    charts: list[str] = field(default_factory=list)
    table: list[list[str]] = field(default_factory=list)  # the first row is the header


def write_report(settings: Settings, name: str, request: Request) -> Document:
    objective = TableObjective(SweepStorage.open(Database(settings), name))
    sweep = objective.stored.sweep
    inputs, tables = (
        (sweep.spec.data.path, sweep.spec.data.test),
        (request.predictions, request.importances),
    )
    check_output(request.out, inputs, (".html", ".htm"))
    for path in filter(None, tables):
        check_output(path, inputs)
    if request.predictions and request.importances and request.predictions.resolve() == request.importances.resolve():
        raise InputError("The predictions and the importances need a file each.")
    subject = ReportData(objective, request.model)
    summary, leads = summarise(objective), {trial.model: subject.lead_over(trial) for trial in subject.leaders[1:]}
    loadable = [trial for trial in subject.leaders if not trial.dropped]
    importances = {trial.name: found for trial in loadable if (found := analysis.feature_importance(subject, trial))}
    terms = {t.name: analysis.coefficients(subject, t) for t in loadable if t.model == "linear"}
    shown = describe(objective, [subject.trial])[0]
    sections = [_models(subject, summary, leads), _search(subject), _training(subject, request), _predictions(subject)]
    sections += [_importance(subject, importances), *(_coefficients(subject, *item) for item in terms.items())]
    sections.append(Section(f"Parameters of {subject.trial.name}", "", table=_parameters(subject)))
    answer = _answer(subject, leads, shown)
    templates = Environment(loader=FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=StrictUndefined)
    folds = sweep.spec.validation.describe(sweep.n_folds)
    facts = f"Target {summary['target']}; {summary['task']}; {summary['rows']:,} rows; {folds}."
    page = templates.get_template("page.html").render(
        name=name,
        facts=facts,
        answer=answer,
        advice=_ADVICE.get(shown["fit"], ""),
        sections=[s for s in sections if s.charts or s.table],
    )
    with drafted(request.out) as draft:
        draft.write_text(page, "utf-8")
    if request.predictions:
        write_table(request.predictions, subject.out_of_fold())
    if request.importances:
        write_table(request.importances, _importance_table(subject, importances))
    return {
        "sweep": name,
        "answer": answer,
        "trial": subject.trial.name,
        "fit": shown["fit"],
        "leads": {model: lead.model_dump() for model, lead in leads.items() if math.isfinite(lead.score)},
        "coefficients": {term: values.tolist() for found in terms.values() for term, values in found.items()},
        "paths": [str(path) for path in (request.out, *tables) if path],
    }


def _answer(subject: ReportData, leads: dict[str, Interval], shown: Document) -> list[str]:
    result = subject.result
    members = [subject.storage.trials[trial] for trial in result.ensemble.members]
    models = ", ".join(dict.fromkeys(trial.model for trial in members))
    use = f"Use the ensemble of {len(members)} trials ({models})." if len(members) > 1 else f"Use {members[0].name}."
    if result.estimate:
        use += f" Expect {subject.scorer.name} {spell_interval(result.estimate.model_dump())} on new rows"
        use += "." if result.estimate.reason else ", as a 95% interval."
    if result.test:
        use += f" On the test rows it scored {spell_interval(result.test.model_dump())}."
    if from_stored(result.ensemble).why_no_labels:
        use += f" It gives probabilities only: {from_stored(result.ensemble).why_no_labels}."

    first = subject.leaders[0]
    best = f"The best single model is {first.model} ({first.name}: {number(first.score)})."
    by_judgement: dict[str, list[str]] = {}
    for model, lead in leads.items():
        by_judgement.setdefault(_judge_lead(lead), []).append(model)
    for judgement, others in sorted(by_judgement.items()):
        best += f" Its lead over {', '.join(others)} {judgement}."
    scores = f"{number(shown['train_score'])} on its training rows, {number(shown['score'])} on validation rows"
    return [use, best, f"Verdict on {subject.trial.name}: {shown['fit'] or 'none'} ({scores})."]


def _judge_lead(lead: Interval) -> str:
    if lead.low is None:
        return f"cannot be told from noise: {lead.reason}"
    return "is more than noise" if lead.low > 0 else "is within noise"


def _spell_lead(lead: Interval | None) -> str:
    if lead is None:
        return ""
    if lead.high is None:
        return f"{number(lead.score)} (no interval)"
    return f"{number(lead.score)} ± {number(lead.high - lead.score)}"


def _models(subject: ReportData, summary: Document, leads: dict[str, Interval]) -> Section:
    totals = {model["model"]: model for model in summary["models"]}
    header = [
        "trial",
        subject.scorer.name,
        "training",
        "fit",
        "behind the first by",
        "seconds",
        "trials",
        "seconds in all",
        "in ensemble",
    ]
    rows = [header]
    members = subject.result.ensemble.members
    for trial, found in zip(subject.leaders, describe(subject.objective, subject.leaders), strict=True):
        model = totals[trial.model]
        weight = sum(w for member, w in members.items() if subject.storage.trials[member].model == trial.model)
        rows.append(
            [
                trial.name,
                number(trial.score),
                number(trial.train_score),
                found["fit"] or "",
                _spell_lead(leads.get(trial.model)),
                f"{trial.seconds:.2f}",
                f"{sum(model['trials'].values()):,}",
                f"{model['seconds']:,.1f}",
                f"{weight:.0%}",
            ]
        )
    note = (
        f"Each model's best trial. A constant scores {number(summary['baseline'])}. Differences are paired on the same "
        "rows, with early stopping chosen on other rows, and ± is a 95% interval. More trials mean more luck."
    )
    return Section("Models", note, table=rows)


def _search(subject: ReportData) -> Section:
    metric = subject.scorer.name
    by_model = {trial.model: subject.storage.ranked(trial.model) for trial in subject.leaders}
    drawn = [charts.progress("Search progress", by_model, metric)]
    for model, trials in by_model.items():
        if found := analysis.parameter_importance(trials, metric):
            drawn.append(charts.bars(f"Parameter importance: {model}", found, "share"))
    return Section(
        "Search", "Importance needs 6 complete trials that differ in 2 parameters, and is rough below 30.", drawn
    )


def _training(subject: ReportData, request: Request) -> Section:
    drawn, metric, trials = [], subject.scorer.name, subject.storage.ranked(subject.trial.model)
    for trial in subject.leaders:
        curves = {
            name: curve for name, curve in sorted(subject.stored.predictions(trial).items()) if name.endswith("_loss")
        }
        if any(len(curve) > 1 for curve in curves.values()):
            step = "round" if trial.model in ("lightgbm", "xgboost", "gbdt") else "epoch"
            drawn.append(charts.loss_curves(f"Loss curves: {trial.name}", curves, step))
    values = analysis.varying(trials)
    for name in list(analysis.parameter_importance(trials, metric) or values)[:2]:
        points = [(value, trial.train_score, trial.score) for value, trial in zip(values[name], trials, strict=True)]
        drawn.append(
            charts.train_and_validation(
                f"Validation curve: {subject.trial.model}", points, name, metric, len(values) == 1
            )
        )
    if request.learning_curve and (sizes := analysis.learning_curve(subject)):
        drawn.append(
            charts.train_and_validation(f"Learning curve: {subject.trial.name}", sizes, "training rows", metric, True)
        )
    note = "Training scores are on up to 1,000 rows of each fold."
    return Section("Training", note + " Other parameters vary too along a validation curve." * (len(values) > 1), drawn)


def _predictions(subject: ReportData) -> Section:
    rows = subject.rows
    predicted = subject.predictions
    labels = subject.schema.labels
    whose = "the ensemble" if subject.choice == "ensemble" else subject.trial.name
    note = f"Of {whose}, each row by models that did not train on it."
    if labels:
        drawn = [charts.confusion("Confusion", rows.y, subject.ensemble.decided(predicted).argmax(1), labels)]
        drawn += [charts.roc("ROC", rows, predicted, labels), charts.calibration("Calibration", rows, predicted)]
        if subject.ensemble.why_no_labels:
            note += " It gives no labels, so Confusion takes the likeliest class."
        if len(labels) > charts.MAX_CLASSES:
            note += f" Confusion shows the {charts.MAX_CLASSES} commonest classes."
    else:
        actual = subject.scorer.to_original(rows.y)
        predicted = subject.scorer.to_original(predicted)
        drawn = [charts.scatter("Predicted against actual", actual, predicted, ("actual", "predicted"), 1)]
        drawn.append(charts.scatter("Residuals", predicted, actual - predicted, ("predicted", "actual - predicted"), 0))
    return Section("Predictions", note, drawn)


def _importance(subject: ReportData, importances: dict[str, analysis.Importance]) -> Section:
    names = [column.name for column in subject.schema.used]
    drawn = [
        charts.bars(f"{trial}, by {found.method}", dict(zip(names, found.shares, strict=True)), "share")
        for trial, found in importances.items()
    ]
    note = (
        "Averaged over the folds. Gain is the training loss that a column's splits removed. Permutation is the rise in "
        "validation loss when the column is shuffled. Columns that carry the same information share their importance."
    )
    if subject.table.time_ordered:
        note += " In time, permutation uses the last fold's model, which did not train on the newest period."
    return Section("Feature importance", note, drawn)


def _importance_table(subject: ReportData, importances: dict[str, analysis.Importance]) -> pa.Table:
    shares = [found.shares for found in importances.values()]
    table = pa.table(
        [[column.name for column in subject.schema.used], *shares], ["column", *(t.split("/")[0] for t in importances)]
    )
    return table.take(np.argsort(-shares[0], kind="stable")) if shares else table


def _coefficients(subject: ReportData, name: str, terms: dict[str, Any]) -> Section:
    trial = next(trial for trial in subject.leaders if trial.name == name)
    labels = subject.schema.labels
    outputs = list(labels[-1:] if len(labels) == 2 else labels[:10]) or ["coefficient"]
    label = pipeline.read_label(subject.stored.checkpoint(trial))
    logged = subject.schema.transform != "none" or label.transform != "none"
    unit = "the log of the target" if logged else "the target"
    note = "Of the refitted model" if label.refitted else "The mean over the folds"
    note += f", as changes in {'log odds' if labels else unit}"
    note += " per robust standard deviation." if trial.params["scaling"] == "robust" else " per unit of each column."
    if any(column.levels for column in subject.schema.used):
        note += " Rare levels are left out, since they may name people."
    shown = list(terms)
    if len(terms) > _MAX_TERMS:
        shown = sorted(terms, key=lambda term: -np.abs(terms[term]).max())[:_MAX_TERMS]
        note += f" These are the {_MAX_TERMS} largest of {len(terms):,}."
    rows = [[term, *map(number, terms[term][: len(outputs)])] for term in shown]
    return Section(f"Coefficients of {name}", note, table=[["term", *outputs], *rows])


def _parameters(subject: ReportData) -> list[list[str]]:
    rows = [["parameter", "value"]]
    for name, value in subject.trial.params.items():
        if isinstance(value, float) and not value.is_integer():  # 1.0 keeps its point, since 1 may mean something else
            rows.append([name, number(value)])
        elif value != "":
            rows.append([name, str(value)])
    return rows
