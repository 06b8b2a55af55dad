"""Sweeps and trials as plain documents. `--json` prints these, and the tables are drawn from them."""

import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from hpo.errors import InputError, hint
from hpo.metrics import as_loss
from hpo.results.interval import spell_interval
from hpo.results.verdict import judge
from hpo.stores.ledger import Ledger
from hpo.stores.records import Trial

Document = dict[str, Any]


_SHOWN = ("model", "number", "state", "score", "params", "run_id", "fold_scores", "train_score", "seconds", "device",
          "peak_bytes", "shrunk")  # fmt: skip


def describe(ledger: Ledger, trials: Sequence[Trial]) -> list[Document]:
    sweep, best = ledger.sweep, next(iter(ledger.ranked()), None)
    return [
        {name: getattr(trial, name) for name in _SHOWN}
        | {"reason": trial.why or None, "fit": best and judge(trial, best, sweep)}
        for trial in trials
    ]


def list_trials(ledger: Ledger, model: str | None = None) -> list[Trial]:
    """Best first, then those without a score."""
    return [t for t in (*ledger.ranked(), *ledger.having("running", "pruned", "failed")) if model in (None, t.model)]


def answer(summary: Document) -> str:
    """What to expect of a sweep's model, in a line or two. Empty until it has its result."""
    lines = []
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


def summarise(ledger: Ledger) -> Document:
    sweep, clock, result, ranked = ledger.sweep, ledger.clock, ledger.result, ledger.ranked()
    members = sorted(result.recipe.members.items(), key=lambda member: -member[1]) if result else []
    models: list[Document] = []
    leaders = {found["model"]: found for found in describe(ledger, list({t.model: t for t in ranked[::-1]}.values()))}
    for model in ledger.studies:
        trials = [trial for trial in ledger.trials.values() if trial.model == model]
        models.append(
            {
                "model": model,
                "trials": _count(trials),
                "seconds": sum(trial.seconds for trial in trials),
                "best": leaders.get(model),
                "weight": sum(w for trial, w in members if ledger.trials[trial].model == model) if result else None,
            }
        )
    models.sort(key=lambda row: (not row["best"], as_loss(sweep.metric, row["best"]["score"]) if row["best"] else 0))
    running = ledger.having("running")
    return {
        "sweep": ledger.name,
        "task": sweep.spec.task,
        "metric": sweep.metric,
        "target": sweep.spec.data.target,
        "rows": sweep.n_rows,
        "baseline": sweep.baseline,
        "data_hash": sweep.data_hash,
        "trials": _count(list(ledger.trials.values())),
        "best": leaders[ranked[0].model] if ranked else None,
        "estimate": result.estimate.model_dump() if result and result.estimate else None,
        "test": result.test.model_dump() if result and result.test else None,
        "ensemble": [{"trial": ledger.trials[trial].name, "weight": weight} for trial, weight in members],
        "models": models,
        "budget": {"time": clock.seconds, "trials": sweep.spec.budget.trials},
        "seconds_left": max(0.0, clock.deadline - time.time()) if clock.deadline and not clock.stopped else None,
        "stopped": clock.stopped,
        "workers": [
            {
                "worker": name,
                "slots": found.slots,
                "device": found.device,
                "trials": [t.name for t in running if t.worker == name],
            }
            for name, found in ledger.workers.items()
        ],
    }


def find_trial(ledger: Ledger, choice: str) -> Trial:
    model, _, number = choice.partition("/")
    if choice != "best" and model not in ledger.studies:
        raise InputError(
            f"{ledger.name!r} has no model {model!r}. {hint(model, ['ensemble', 'best', *ledger.studies])}"
        )
    ranked = [t for t in ledger.ranked(None if choice == "best" else model) if number in ("", str(t.number))]
    if not ranked:
        which = "" if choice == "best" else f" {choice}"
        raise InputError(f"{ledger.name!r} has no complete trial{which}. `hpo trials {ledger.name}` lists its trials.")
    return ranked[0]
