"""Write the report: the answer first, then what lies behind it."""

import math
from pathlib import Path

import numpy as np
import pyarrow as pa
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from hpo.errors import InputError
from hpo.report import Request, analysis, sections
from hpo.report.answer import ADVICE, answer_lines
from hpo.report.data import ReportData
from hpo.settings import Settings
from hpo.storage.database import Database
from hpo.storage.sweep_storage import SweepStorage
from hpo.tabular.data.write import check_output, drafted, write_table
from hpo.tabular.objective import TableObjective
from hpo.tracking.summary import Document, describe, summarise
from trainers.monitor import Array


def write_report(settings: Settings, name: str, request: Request) -> Document:
    """Write a sweep's page and the requested tables. Return what `hpo report --json` prints."""
    objective = TableObjective(SweepStorage.open(Database(settings), name))
    _check_outputs(objective, request)

    data = ReportData(objective, request.model)
    summary = summarise(objective)
    [described_trial] = describe(objective, [data.trial])
    leads = {trial.model: data.lead_over(trial) for trial in data.leaders[1:]}
    importances = _feature_importances(data)

    body = [
        sections.models(data, summary, leads),
        sections.search(data),
        sections.training(data, learning_curve=request.learning_curve),
        sections.predictions(data),
        sections.feature_importance(data, importances),
    ]
    terms: dict[str, Array] = {}
    for trial in data.leaders:  # there is one for each model, so at most one is linear
        if trial.model == "linear" and not trial.dropped:
            terms = analysis.coefficients(data, trial)
            body.append(sections.coefficients(data, trial, terms))
    body.append(sections.parameters(data.trial))

    answer = answer_lines(data, leads, described_trial)
    advice = ADVICE.get(described_trial["fit"], "")
    page = _render(name, _facts(data, summary), answer, advice, body)
    with drafted(request.out) as draft:
        draft.write_text(page, "utf-8")
    if request.predictions:
        write_table(request.predictions, data.out_of_fold())
    if request.importances:
        write_table(request.importances, _importance_table(data, importances))
    return {
        "sweep": name,
        "answer": answer,
        "trial": data.trial.name,
        "fit": described_trial["fit"],
        "leads": {model: lead.model_dump() for model, lead in leads.items() if math.isfinite(lead.score)},
        "coefficients": {term: values.tolist() for term, values in terms.items()},
        "paths": [str(path) for path in (request.out, request.predictions, request.importances) if path],
    }


def _check_outputs(objective: TableObjective, request: Request) -> None:
    """Raise an InputError, before any slow work, if a requested file should not be written."""
    data_spec = objective.stored.sweep.spec.data
    inputs = (data_spec.path, data_spec.test)
    check_output(request.out, inputs, (".html", ".htm"))
    tables = [path for path in (request.predictions, request.importances) if path]
    for path in tables:
        check_output(path, inputs)
    distinct_files = {path.resolve() for path in tables}
    if len(distinct_files) < len(tables):
        raise InputError("The predictions and the importances need a file each.")


def _feature_importances(data: ReportData) -> dict[str, analysis.Importance]:
    """Return the importances by trial name, for each model's best trial that still has its checkpoint."""
    importances = {}
    for trial in data.leaders:
        if trial.dropped:
            continue
        importance = analysis.feature_importance(data, trial)
        if importance is not None:
            importances[trial.name] = importance
    return importances


def _importance_table(data: ReportData, importances: dict[str, analysis.Importance]) -> pa.Table:
    """Return each column's importance to each model, sorted by its importance to the first."""
    column_names = [column.name for column in data.schema.used]
    model_names = [trial_name.partition("/")[0] for trial_name in importances]
    shares = [importance.shares for importance in importances.values()]
    table = pa.table([column_names, *shares], names=["column", *model_names])
    if not shares:
        return table
    return table.take(np.argsort(-shares[0], kind="stable"))


def _facts(data: ReportData, summary: Document) -> str:
    """Return the line under the page's title."""
    sweep = data.stored.sweep
    validation = sweep.spec.validation.describe(sweep.n_folds)
    return f"Target {summary['target']}; {summary['task']}; {summary['rows']:,} rows; {validation}."


def _render(name: str, facts: str, answer: list[str], advice: str, body: list[sections.Section]) -> str:
    """Return the page's HTML, with users' text escaped."""
    templates = Environment(loader=FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=StrictUndefined)
    template = templates.get_template("page.html")
    shown = [section for section in body if section.charts or section.table]
    return template.render(name=name, facts=facts, answer=answer, advice=advice, sections=shown)
