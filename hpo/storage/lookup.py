"""Find a sweep's trials and studies by the names that users give, and say what is missing."""

from collections.abc import Sequence

from hpo.errors import InputError, hint
from hpo.storage.sweep_storage import SweepStorage
from hpo.storage.trials import Trial


def list_trials(storage: SweepStorage, model: str | None = None) -> list[Trial]:
    """Return the trials of one model or of all: the best first, and last those without a score."""
    trials = storage.ranked() + storage.trials.having("running", "pruned", "failed")
    return [trial for trial in trials if model in (None, trial.model)]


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
    advice = describe_missing(storage.missing_studies) or f"`hpo trials {storage.name}` lists its trials."
    raise InputError(f"{storage.name!r} has no complete trial{which}. {advice}")


def require_study(storage: SweepStorage, model: str, other_choices: Sequence[str] = ()) -> None:
    """Raise unless the sweep has a study of this model."""
    if f"{storage.name}/{model}" in storage.missing_studies:
        raise InputError(describe_missing(storage.missing_studies))
    if model not in storage.studies:
        advice = hint(model, [*other_choices, *storage.studies])
        raise InputError(f"{storage.name!r} has no model {model!r}. {advice}")


def describe_missing(studies: Sequence[str]) -> str:
    """Return a sentence that names these deleted studies, or nothing if there are none."""
    if not studies:
        return ""
    if len(studies) == 1:
        return f"The study {studies[0]} is missing from Optuna, with its trials."
    return f"The studies {', '.join(studies)} are missing from Optuna, with their trials."
