"""Sweeps and trials as plain documents. `--json` prints these, and the terminal's tables are drawn from them."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from hpo.scores import spell_interval
from hpo.storage.lookup import describe_missing
from hpo.storage.sweep_storage import SweepStorage
from hpo.storage.trials import Trial
from hpo.tracking.objective import TrackedObjective

Document = dict[str, Any]

_SHOWN_FIELDS = (
    "model",
    "number",
    "state",
    "score",
    "params",
    "run_id",
    "fold_scores",
    "train_score",
    "seconds",
    "device",
    "peak_bytes",
    "shrunk",
)


def describe(objective: TrackedObjective, trials: Iterable[Trial]) -> list[Document]:
    """Return the document that `hpo trials --json` prints for each of these trials."""
    best = next(iter(objective.storage.ranked()), None)
    documents = []
    for trial in trials:
        document = {name: getattr(trial, name) for name in _SHOWN_FIELDS}
        document["reason"] = trial.why or None
        document["fit"] = objective.judge(trial, best) if best else None
        documents.append(document)
    return documents


def summarise(objective: TrackedObjective) -> Document:
    """Return the document that `hpo status --json` prints."""
    storage = objective.storage
    clock = storage.clock
    result = storage.result
    leaders = _describe_leaders(objective)
    members = _members(storage)
    seconds_left = None
    if clock.deadline and not clock.stopped:
        seconds_left = max(0.0, clock.deadline - storage.now())
    return {
        "sweep": storage.name,
        "metric": storage.sweep.metric,
        **objective.facts(),
        "trials": _count_states(storage.trials.values()),
        "best": next(iter(leaders.values()), None),
        "estimate": result.estimate.model_dump() if result and result.estimate else None,
        "test": result.test.model_dump() if result and result.test else None,
        "ensemble": [{"trial": trial.name, "weight": weight} for trial, weight in members],
        "models": _describe_models(storage, leaders, members),
        "missing_studies": storage.missing_studies,
        "budget": {"time": clock.seconds, "trials": storage.sweep.spec.budget.trials},
        "seconds_left": seconds_left,
        "stopped": clock.stopped,
        "workers": _describe_workers(storage),
    }


def answer(summary: Document) -> str:
    """Say in a line or two what to expect of a sweep's model, and what the sweep has lost, if anything."""
    lines = []
    if summary["missing_studies"]:
        lines.append(describe_missing(summary["missing_studies"]))
    if summary["estimate"]:
        size = len(summary["ensemble"])
        model = f"the ensemble of {size} trials" if size > 1 else summary["ensemble"][0]["trial"]
        lines.append(f"Expected {summary['metric']} of {model} (95% interval): {spell_interval(summary['estimate'])}")
    if summary["test"]:
        lines.append(f"On the test rows: {spell_interval(summary['test'])}")
    return "\n".join(lines)


def _count_states(trials: Iterable[Trial]) -> dict[str, int]:
    counts = Counter(trial.state for trial in trials)
    return {state: counts[state] for state in ("complete", "pruned", "failed", "running")}


def _members(storage: SweepStorage) -> list[tuple[Trial, float]]:
    """Return the ensemble's trials with their weights, heaviest first."""
    weights = storage.result.ensemble.members if storage.result else {}
    heaviest_first = sorted(weights, key=lambda trial_id: -weights[trial_id])
    return [(storage.trials[trial_id], weights[trial_id]) for trial_id in heaviest_first]


def _describe_leaders(objective: TrackedObjective) -> dict[str, Document]:
    """Return each model's best trial, by model. The best of all comes first."""
    leaders: dict[str, Trial] = {}
    for trial in objective.storage.ranked():
        leaders.setdefault(trial.model, trial)
    return dict(zip(leaders, describe(objective, leaders.values()), strict=True))


def _describe_models(
    storage: SweepStorage, leaders: dict[str, Document], members: Sequence[tuple[Trial, float]]
) -> list[Document]:
    """Return a row for each study: the best first, and last those with no complete trial."""
    goal = storage.goal
    with_score = [model for model in storage.studies if model in leaders]
    with_score.sort(key=lambda model: goal.loss(leaders[model]["score"]))
    without_score = [model for model in storage.studies if model not in leaders]
    rows = []
    for model in with_score + without_score:
        trials = [trial for trial in storage.trials.values() if trial.model == model]
        share = sum(weight for trial, weight in members if trial.model == model)
        row = {
            "model": model,
            "trials": _count_states(trials),
            "seconds": sum(trial.seconds for trial in trials),
            "best": leaders.get(model),
            "weight": share if members else None,
        }
        rows.append(row)
    return rows


def _describe_workers(storage: SweepStorage) -> list[Document]:
    running = storage.trials.having("running")
    return [
        {
            "worker": name,
            "slots": presence.slots,
            "device": presence.device,
            "trials": [trial.name for trial in running if trial.worker == name],
        }
        for name, presence in storage.workers.items()
    ]
