"""Draw the documents that `--json` prints as text for people."""

import time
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


def _headline(found: Document) -> list[str]:
    folds = found["validation"]
    lines = [f"{found['rows']:,} rows; target {found['target']!r}; {found['task']}; {found['metric']} on {folds}."]
    if classes := found["classes"]:
        listed = ", ".join(f"{label!r} ({count:,})" for label, count in list(classes.items())[:12])
        ending = (
            f" and {len(classes) - 12} more"
            if len(classes) > 12
            else "; the second is the positive one"
            if len(classes) == 2
            else ""
        )
        lines.append(f"{len(classes)} classes: {listed}{ending}.")
    if found["rows_without_target"]:
        lines.append(f"Rows left out for having no target: {found['rows_without_target']:,}.")
    if found["repeats_expected"]:
        lines.append(
            f"Rows that repeat another: {found['repeated_rows']:,}. The columns have so few combinations that this is "
            "expected, so they count as separate rows."
        )
    elif found["repeated_rows"]:
        lines.append(f"Rows that are copies of another: {found['repeated_rows']:,}. Copies stay in one fold.")
    lines += found["notices"]
    if found["test_rows"]:
        lines.append(f"{found['test_rows']:,} test rows are kept aside, to be scored at the end.")
    for name, column in found["columns"].items():
        if column["likely_leak"]:
            lines.append(
                f"Likely leak: {name!r} alone nearly gives the target. --drop it if it is not known beforehand."
            )
    return lines


def introduce(prepared: "Prepared") -> None:
    from hpo.tabular.data.report import describe_table

    found = describe_table(prepared)
    aside = [f"{name!r} ({column['note']})" for name, column in found["columns"].items() if column["kind"] == "ignored"]
    listed = [f"Set aside: {', '.join(aside[:10])}{f' and {len(aside) - 10} more' * (len(aside) > 10)}."] * bool(aside)
    say("\n".join(_headline(found) + listed))


def columns(found: Document) -> str:
    def row(name: str, column: Document) -> list[object]:
        correlation = "" if column["correlation"] is None else f"{column['correlation']:.2f}"
        notes = [
            column["note"],
            column["levels"] and f"{column['levels']:,} levels",
            column["likely_leak"] and "likely leak",
        ]
        return [
            name[:40],
            column["kind"],
            f"{column['missing']:,}" if column["missing"] else "",
            correlation,
            ", ".join(filter(None, notes)),
        ]

    rows = [row(name, column) for name, column in found["columns"].items()]
    return "\n".join([table(["column", "kind", ">missing", ">correlation", ""], rows), "", *_headline(found)])


def _model_row(model: Document) -> list[object]:
    best, weight = model["best"], model["weight"]
    leader = [number(best["score"]), best["number"]] if best else ["-", "-"]
    counts = [model["trials"][state] for state in ("complete", "pruned", "failed")]
    return [model["model"], *leader, *counts, duration(model["seconds"]), "" if weight is None else f"{weight:.0%}"]


_MODEL_COLUMNS = [">trial", ">complete", ">pruned", ">failed", ">time", ">in ensemble"]


def _counts(found: Document) -> str:
    counts = ", ".join(f"{count} {state}" for state, count in found["trials"].items() if count) or "no trials yet"
    active = found["workers"] and found["seconds_left"] is not None
    limit = f" of {found['budget']['trials']}" if found["budget"]["trials"] else ""
    return f"{found['sweep']}: {counts}{limit}" + (f"; {duration(found['seconds_left'])} left" if active else "")


def summary(found: Document) -> str:
    metric = found["metric"]
    lines = [_counts(found), "", table(["model", f">best {metric}", *_MODEL_COLUMNS], map(_model_row, found["models"]))]
    if found["workers"]:
        rows = ([w["worker"], w["slots"], w["device"], " ".join(w["trials"])] for w in found["workers"])
        lines += ["", table(["worker", ">slots", "device", "running"], rows)]
    return "\n".join([*lines, "", answer(found)]).rstrip()


def sweeps(found: list[Document]) -> str:
    def row(sweep: Document) -> list[object]:
        best = sweep["best"]
        leader = [number(best["score"]), f"{best['model']}/{best['number']}"] if best else ["-", "-"]
        return [
            sweep["sweep"],
            sweep["task"],
            sum(sweep["trials"].values()),
            sweep["metric"],
            *leader,
            spell_interval(sweep["estimate"]),
        ]

    header = ["sweep", "task", ">trials", "metric", ">best", "trial", "estimate"]
    return table(header, map(row, found)) if found else "No sweeps yet. Start one with: hpo run FILE --target COLUMN"


def comparison(found: list[Document]) -> str:
    rows = ([sweep["sweep"], sweep["metric"], *_model_row(model)] for sweep in found for model in sweep["models"])
    return table(["sweep", "metric", "model", ">best", *_MODEL_COLUMNS], rows) + "\n\n" + sweeps(found)


def _value(value: object) -> str:
    """Return a parameter's value as short text, in which 1, 1.0 and true differ."""
    if not isinstance(value, float):
        return str(value).lower()
    text = f"{value:.3g}"
    return f"{text}.0" if value.is_integer() and text.lstrip("-").isdigit() else text


def trials(found: list[Document]) -> str:
    """Of the parameters, only those that differ between a model's trials are shown."""
    values: dict[tuple[str, str], set[object]] = {}
    for each in found:
        for name, value in each["params"].items():
            values.setdefault((each["model"], name), set()).add(identity(value))

    def row(each: Document) -> list[object]:
        params = " ".join(f"{k}={_value(v)}" for k, v in each["params"].items() if len(values[each["model"], k]) > 1)
        note = f"({each['reason']}) " if each["reason"] else "(cut short) " * each["shrunk"]
        return [
            f"{each['model']}/{each['number']}",
            each["state"],
            number(each["score"]),
            duration(each["seconds"]),
            each["fit"] or "",
            note + params,
        ]

    return table(["trial", "state", ">score", ">time", "fit", "parameters"], map(row, found))


def trial(found: Document) -> str:
    folds = f" (folds: {', '.join(map(number, found['fold_scores']))})" * bool(found["fold_scores"])
    lines = [f"{found['model']}/{found['number']}: {found['metric']} {number(found['score'])}{folds}"]
    lines += [f"On its training rows: {number(found['train_score'])} ({found['fit']})", ""]
    return "\n".join([*lines, table(["parameter", "value"], ((k, v) for k, v in found["params"].items() if v != ""))])


class Progress:
    """A live table in a terminal, and a plain line every few seconds in a pipe."""

    say, introduce = staticmethod(say), staticmethod(introduce)

    def __init__(self) -> None:
        self._live = Live(console=errors, auto_refresh=False, transient=True, redirect_stdout=False)
        self._due = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def update(self, objective: TrackedObjective) -> None:
        if time.time() < self._due:
            return
        found, self._due = summarise(objective), time.time() + (0.5 if errors.is_terminal else 5)
        if errors.is_terminal:
            self._live.start()
            self._live.update(Text(plain(summary(found), keep_lines=True)), refresh=True)
        else:
            leaders = [f"{m['model']} {number(m['best']['score'])}" for m in found["models"] if m["best"]]
            workers = f"; {len(found['workers'])} workers" * (len(found["workers"]) > 1)
            say(_counts(found) + workers + (f"; best {found['metric']}: {', '.join(leaders)}" if leaders else ""))


class TrialLog:
    """A line for each trial that one worker ends."""

    def __init__(self, worker: str) -> None:
        self._worker = worker
        self._said: set[int] = set()

    def update(self, storages: Iterable["SweepStorage"]) -> None:
        for storage in storages:
            for each in storage.trials.unpublished():
                if each.worker == self._worker and each.id not in self._said:
                    self._said.add(each.id)
                    outcome = each.why or number(each.score)
                    say(f"{storage.name}/{each.name} {each.state} in {duration(each.seconds)}: {outcome}")
