"""Sweeps and trials as plain documents. `--json` prints these, and the tables are drawn from them."""

import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from hpo.errors import InputError, hint
from hpo.metrics import as_loss
from hpo.stores.ledger import Ledger
from hpo.stores.records import Trial

Document = dict[str, Any]


def describe(trial: Trial) -> Document:
    fields = ("model", "number", "state", "score", "params", "run_id", "fold_scores", "seconds", "device", "shrunk")
    return {**{name: getattr(trial, name) for name in fields}, "reason": trial.why or None}


def _count(trials: Sequence[Trial]) -> dict[str, int]:
    counts = Counter(trial.state for trial in trials)
    return {state: counts[state] for state in ("complete", "pruned", "failed", "running")}


def summarise(ledger: Ledger) -> Document:
    sweep, clock, result, ranked = ledger.sweep, ledger.clock, ledger.result, ledger.ranked()
    members = sorted(result.recipe.members.items(), key=lambda member: -member[1]) if result else []
    models: list[Document] = []
    for model in ledger.studies:
        trials = [trial for trial in ledger.trials.values() if trial.model == model]
        best = next((trial for trial in ranked if trial.model == model), None)
        models.append(
            {
                "model": model,
                "trials": _count(trials),
                "seconds": sum(trial.seconds for trial in trials),
                "best": best and describe(best),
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
        "data_hash": sweep.data_hash,
        "trials": _count(list(ledger.trials.values())),
        "best": describe(ranked[0]) if ranked else None,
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
