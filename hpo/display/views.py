"""Draw the documents that `--json` prints as text for people."""

import time
from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING, Self

from rich.live import Live
from rich.text import Text

from hpo.display.terminal import duration, errors, plain, say, table
from hpo.scores import number, spell_interval
from hpo.tracking.objective import TrackedObjective
from hpo.tracking.summary import Document, answer, summarise
from trainers.space import identity

if TYPE_CHECKING:
    from hpo.storage.sweep_storage import SweepStorage
    from hpo.tabular.data.prepare import Prepared

# These limits keep a wide table's description to a few lines.
_MAX_LISTED_CLASSES = 12
_MAX_LISTED_COLUMNS = 10
_MAX_NAME_LENGTH = 40

_TERMINAL_REFRESH_SECONDS = 0.5
_PIPE_REFRESH_SECONDS = 5  # in a pipe, each refresh adds a line to a log

# The headings of `_model_row`, after the model's name and its best score.
_MODEL_HEADINGS = [">trial", ">complete", ">pruned", ">failed", ">time", ">in ensemble"]


def introduce(prepared: "Prepared") -> None:
    """Print how the table was understood, before a sweep starts."""
    from hpo.tabular.data.report import describe_table

    description = describe_table(prepared)
    lines = _table_facts(description)
    ignored = []
    for name, column in description["columns"].items():
        if column["kind"] == "ignored":
            ignored.append(f"{name!r} ({column['note']})")
    if ignored:
        lines.append(f"Set aside: {_first_few(ignored, _MAX_LISTED_COLUMNS)}.")
    say("\n".join(lines))


def columns(description: Document) -> str:
    """Return the text of `hpo check`: a row for each column, and then the facts about the table."""
    header = ["column", "kind", ">missing", ">correlation", ""]
    rows = [_column_row(name, column) for name, column in description["columns"].items()]
    return "\n".join([table(header, rows), "", *_table_facts(description)])


def _column_row(name: str, column: Document) -> list[object]:
    missing = f"{column['missing']:,}" if column["missing"] else ""
    correlation = "" if column["correlation"] is None else f"{column['correlation']:.2f}"
    notes = []
    if column["note"]:
        notes.append(column["note"])
    if column["levels"]:
        notes.append(f"{column['levels']:,} levels")
    if column["likely_leak"]:
        notes.append("likely leak")
    return [name[:_MAX_NAME_LENGTH], column["kind"], missing, correlation, ", ".join(notes)]


def _table_facts(description: Document) -> list[str]:
    """Return a line for the task, and one for each thing about the table that the user should know."""
    lines = [
        f"{description['rows']:,} rows; target {description['target']!r}; {description['task']}; "
        f"{description['metric']} on {description['validation']}."
    ]
    if description["classes"]:
        lines.append(_class_counts(description["classes"]))
    if description["rows_without_target"]:
        lines.append(f"Rows left out for having no target: {description['rows_without_target']:,}.")
    n_repeated = description["repeated_rows"]
    if description["repeats_expected"]:
        lines.append(
            f"Rows that repeat another: {n_repeated:,}. The columns have so few combinations that this is "
            "expected, so they count as separate rows."
        )
    elif n_repeated:
        lines.append(f"Rows that are copies of another: {n_repeated:,}. Copies stay in one fold.")
    lines += description["notices"]
    if description["test_rows"]:
        lines.append(f"{description['test_rows']:,} test rows are kept aside, to be scored at the end.")
    for name, column in description["columns"].items():
        if column["likely_leak"]:
            lines.append(
                f"Likely leak: {name!r} alone nearly gives the target. --drop it if it is not known beforehand."
            )
    return lines


def _class_counts(counts: dict[str, int]) -> str:
    classes = [f"{label!r} ({count:,})" for label, count in counts.items()]
    text = f"{len(classes)} classes: {_first_few(classes, _MAX_LISTED_CLASSES)}"
    if len(classes) == 2:
        text += "; the second is the positive one"
    return f"{text}."


def _first_few(items: list[str], limit: int) -> str:
    """Return the first `limit` items with commas between them, and how many more there are."""
    text = ", ".join(items[:limit])
    if len(items) > limit:
        text += f" and {len(items) - limit} more"
    return text


def summary(sweep: Document) -> str:
    """Return the text of `hpo status`: the trial counts, the models, the workers and the result."""
    header = ["model", f">best {sweep['metric']}", *_MODEL_HEADINGS]
    rows = [_model_row(model) for model in sweep["models"]]
    paragraphs = [_trial_counts(sweep), table(header, rows)]
    if sweep["workers"]:
        paragraphs.append(_worker_table(sweep["workers"]))
    paragraphs.append(answer(sweep))
    return "\n\n".join(paragraphs).rstrip()


def _trial_counts(sweep: Document) -> str:
    """Return a line with the number of trials in each state, and what is left of the budget."""
    counts = ", ".join(f"{count} {state}" for state, count in sweep["trials"].items() if count)
    line = f"{sweep['sweep']}: {counts or 'no trials yet'}"
    if sweep["budget"]["trials"]:
        line += f" of {sweep['budget']['trials']}"
    if sweep["workers"] and sweep["seconds_left"] is not None:
        line += f"; {duration(sweep['seconds_left'])} left"
    return line


def _model_row(model: Document) -> list[object]:
    best = model["best"]
    best_score = number(best["score"]) if best else "-"
    best_trial = best["number"] if best else "-"
    counts = [model["trials"][state] for state in ("complete", "pruned", "failed")]
    weight = "" if model["weight"] is None else f"{model['weight']:.0%}"
    return [model["model"], best_score, best_trial, *counts, duration(model["seconds"]), weight]


def _worker_table(workers: list[Document]) -> str:
    rows = [[worker["worker"], worker["slots"], worker["device"], " ".join(worker["trials"])] for worker in workers]
    return table(["worker", ">slots", "device", "running"], rows)


def sweeps(summaries: list[Document]) -> str:
    """Return the text of `hpo list`: a row for each sweep."""
    if not summaries:
        return "No sweeps yet. Start one with: hpo run FILE --target COLUMN"
    header = ["sweep", "task", ">trials", "metric", ">best", "trial", "estimate"]
    return table(header, [_sweep_row(sweep) for sweep in summaries])


def _sweep_row(sweep: Document) -> list[object]:
    n_trials = sum(sweep["trials"].values())
    best = sweep["best"]
    best_score = number(best["score"]) if best else "-"
    best_trial = _trial_name(best) if best else "-"
    estimate = spell_interval(sweep["estimate"])
    return [sweep["sweep"], sweep["task"], n_trials, sweep["metric"], best_score, best_trial, estimate]


def comparison(summaries: list[Document]) -> str:
    """Return the text of `hpo compare`: a row for each model of each sweep, and then a row for each sweep."""
    header = ["sweep", "metric", "model", ">best", *_MODEL_HEADINGS]
    rows = []
    for sweep in summaries:
        for model in sweep["models"]:
            rows.append([sweep["sweep"], sweep["metric"], *_model_row(model)])
    return f"{table(header, rows)}\n\n{sweeps(summaries)}"


def trials(documents: list[Document]) -> str:
    """Return the text of `hpo trials`. It shows only the parameters that differ between a model's trials."""
    varying = _varying_parameters(documents)
    header = ["trial", "state", ">score", ">time", "fit", "parameters"]
    return table(header, [_trial_row(document, varying) for document in documents])


def _varying_parameters(documents: list[Document]) -> set[tuple[str, str]]:
    """Return the pairs of a model and a parameter that have more than one value among these trials."""
    values: dict[tuple[str, str], set[object]] = defaultdict(set)
    for document in documents:
        for name, value in document["params"].items():
            values[document["model"], name].add(identity(value))
    return {pair for pair, distinct in values.items() if len(distinct) > 1}


def _trial_row(document: Document, varying: set[tuple[str, str]]) -> list[object]:
    details = []
    if document["reason"]:
        details.append(f"({document['reason']})")
    elif document["shrunk"]:
        details.append("(cut short)")
    for name, value in document["params"].items():
        if (document["model"], name) in varying:
            details.append(f"{name}={_parameter_value(value)}")
    return [
        _trial_name(document),
        document["state"],
        number(document["score"]),
        duration(document["seconds"]),
        document["fit"] or "",
        " ".join(details),
    ]


def _trial_name(document: Document) -> str:
    return f"{document['model']}/{document['number']}"


def _parameter_value(value: object) -> str:
    """Return a parameter's value as short text, in which 1, 1.0 and true differ."""
    if not isinstance(value, float):
        return str(value).lower()
    text = f"{value:.3g}"
    looks_like_int = value.is_integer() and text.lstrip("-").isdigit()
    return f"{text}.0" if looks_like_int else text


def trial(document: Document) -> str:
    """Return the text of `hpo best`: one trial's scores and parameters."""
    validation = f"{_trial_name(document)}: {document['metric']} {number(document['score'])}"
    if document["fold_scores"]:
        fold_scores = ", ".join(number(score) for score in document["fold_scores"])
        validation += f" (folds: {fold_scores})"
    training = f"On its training rows: {number(document['train_score'])} ({document['fit']})"
    rows = [(name, value) for name, value in document["params"].items() if value != ""]
    return "\n".join([validation, training, "", table(["parameter", "value"], rows)])


def _progress_line(sweep: Document) -> str:
    """Return a sweep's progress in one line, for a log."""
    parts = [_trial_counts(sweep)]
    if len(sweep["workers"]) > 1:
        parts.append(f"{len(sweep['workers'])} workers")
    best_scores = [f"{model['model']} {number(model['best']['score'])}" for model in sweep["models"] if model["best"]]
    if best_scores:
        parts.append(f"best {sweep['metric']}: {', '.join(best_scores)}")
    return "; ".join(parts)


class Progress:
    """Shows a running sweep: as a live table in a terminal, and as a plain line every few seconds in a pipe."""

    def __init__(self) -> None:
        self._live = Live(console=errors, auto_refresh=False, transient=True, redirect_stdout=False)
        self._next_refresh_time = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def say(self, message: str) -> None:
        """Print a message to stderr."""
        say(message)

    def introduce(self, prepared: "Prepared") -> None:
        """Print how the table was understood."""
        introduce(prepared)

    def update(self, objective: TrackedObjective) -> None:
        """Show where the sweep stands, unless that was shown a moment ago."""
        if time.time() < self._next_refresh_time:
            return
        sweep = summarise(objective)
        interval = _TERMINAL_REFRESH_SECONDS if errors.is_terminal else _PIPE_REFRESH_SECONDS
        self._next_refresh_time = time.time() + interval
        if errors.is_terminal:
            text = plain(summary(sweep), keep_lines=True)
            self._live.start()
            self._live.update(Text(text), refresh=True)
        else:
            say(_progress_line(sweep))


class TrialLog:
    """Prints a line for each trial that one worker finishes."""

    def __init__(self, worker: str) -> None:
        self._worker = worker
        self._printed_ids: set[int] = set()

    def update(self, storages: Iterable["SweepStorage"]) -> None:
        """Print the worker's finished trials that have not been printed yet."""
        for storage in storages:
            for finished in storage.trials.unpublished():
                if finished.worker != self._worker or finished.id in self._printed_ids:
                    continue
                self._printed_ids.add(finished.id)
                outcome = finished.why or number(finished.score)
                say(f"{storage.name}/{finished.name} {finished.state} in {duration(finished.seconds)}: {outcome}")
