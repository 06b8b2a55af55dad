"""Sweeps and trials as plain documents. `--json` prints these, and the tables are drawn from them."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from hpo.errors import InputError, hint
from hpo.scores import spell_interval
from hpo.storage.records import Trial
from hpo.storage.sweep_storage import SweepStorage
from hpo.tabular.metrics import as_loss
from hpo.tabular.verdict import judge

Document = dict[str, Any]


_SHOWN = ("model", "number", "state", "score", "params", "run_id", "fold_scores", "train_score", "seconds", "device",
          "peak_bytes", "shrunk")  # fmt: skip


def describe(storage: SweepStorage, trials: Sequence[Trial]) -> list[Document]:
    sweep, best = storage.sweep, next(iter(storage.ranked()), None)
    return [
        {name: getattr(trial, name) for name in _SHOWN}
        | {"reason": trial.why or None, "fit": best and judge(trial, best, sweep)}
        for trial in trials
    ]


def list_trials(storage: SweepStorage, model: str | None = None) -> list[Trial]:
    """Best first, then those without a score."""
    return [t for t in (*storage.ranked(), *storage.having("running", "pruned", "failed")) if model in (None, t.model)]


def answer(summary: Document) -> str:
    """Say in a line or two what to expect of a sweep's model, and what the sweep has lost, if anything."""
    lines = [_missing(summary["missing_studies"])] if summary["missing_studies"] else []
    if summary["estimate"]:
        size = len(summary["ensemble"])
        model = f"the ensemble of {size} trials" if size > 1 else summary["ensemble"][0]["trial"]
        lines.append(f"Expected {summary['metric']} of {model} (95% interval): {spell_interval(summary['estimate'])}")
    if summary["test"]:
        lines.append(f"On the test rows: {spell_interval(summary['test'])}")
    return "\n".join(lines)


def _count(trials: Sequence[Trial]) -> dict[str, int]:
    counts = Counter(trial.state for trial in trials)
    return {state: counts[state] for state in ("complete", "pruned", "failed", "running")}


def summarise(storage: SweepStorage) -> Document:
    """Return the document that `hpo status --json` prints."""
    sweep = storage.sweep
    clock = storage.clock
    result = storage.result
    ranked = storage.ranked()
    members = sorted(result.ensemble.members.items(), key=lambda member: -member[1]) if result else []
    models: list[Document] = []
    leaders = {found["model"]: found for found in describe(storage, list({t.model: t for t in ranked[::-1]}.values()))}
    for model in storage.studies:
        trials = [trial for trial in storage.trials.values() if trial.model == model]
        models.append(
            {
                "model": model,
                "trials": _count(trials),
                "seconds": sum(trial.seconds for trial in trials),
                "best": leaders.get(model),
                "weight": sum(w for trial, w in members if storage.trials[trial].model == model) if result else None,
            }
        )
    models.sort(key=lambda row: (not row["best"], as_loss(sweep.metric, row["best"]["score"]) if row["best"] else 0))
    running = storage.having("running")
    return {
        "sweep": storage.name,
        "task": sweep.spec.task,
        "metric": sweep.metric,
        "target": sweep.spec.data.target,
        "rows": sweep.n_rows,
        "baseline": sweep.baseline,
        "data_hash": sweep.data_hash,
        "trials": _count(list(storage.trials.values())),
        "best": leaders[ranked[0].model] if ranked else None,
        "estimate": result.estimate.model_dump() if result and result.estimate else None,
        "test": result.test.model_dump() if result and result.test else None,
        "ensemble": [{"trial": storage.trials[trial].name, "weight": weight} for trial, weight in members],
        "models": models,
        "missing_studies": storage.missing_studies,
        "budget": {"time": clock.seconds, "trials": sweep.spec.budget.trials},
        "seconds_left": max(0.0, clock.deadline - storage.now()) if clock.deadline and not clock.stopped else None,
        "stopped": clock.stopped,
        "workers": [
            {
                "worker": name,
                "slots": found.slots,
                "device": found.device,
                "trials": [t.name for t in running if t.worker == name],
            }
            for name, found in storage.workers.items()
        ],
    }


def describe_missing(storage: SweepStorage) -> str:
    """Return a sentence that names the sweep's deleted studies."""
    return _missing(storage.missing_studies)


def _missing(studies: Sequence[str]) -> str:
    if len(studies) == 1:
        return f"The study {studies[0]} is missing from Optuna, with its trials."
    return f"The studies {', '.join(studies)} are missing from Optuna, with their trials."


def find_trial(storage: SweepStorage, choice: str) -> Trial:
    """Return the complete trial named by `best`, MODEL or MODEL/NUMBER."""
    model, _, number = choice.partition("/")
    if choice != "best":
        require_study(storage, model, ["ensemble", "best"])
    ranked = storage.ranked(None if choice == "best" else model)
    matching = [trial for trial in ranked if number in ("", str(trial.number))]
    if matching:
        return matching[0]
    which = "" if choice == "best" else f" {choice}"
    advice = describe_missing(storage) if storage.missing_studies else f"`hpo trials {storage.name}` lists its trials."
    raise InputError(f"{storage.name!r} has no complete trial{which}. {advice}")


def require_study(storage: SweepStorage, model: str, other_choices: Sequence[str] = ()) -> None:
    """Raise unless the sweep has a study of this model."""
    if f"{storage.name}/{model}" in storage.missing_studies:
        raise InputError(describe_missing(storage))
    if model not in storage.studies:
        raise InputError(f"{storage.name!r} has no model {model!r}. {hint(model, [*other_choices, *storage.studies])}")
