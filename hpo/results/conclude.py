"""Turn a sweep's complete trials into the model that it delivers."""

from collections import Counter
from itertools import islice
from typing import TYPE_CHECKING

from hpo.errors import InputError
from hpo.results.blend import tune
from hpo.results.estimate import build_ensemble, interval
from hpo.results.recipe import Recipe
from hpo.results.summary import describe_missing, find_trial
from hpo.stores.files import Files, MissingFileError
from hpo.stores.ledger import Ledger
from hpo.stores.records import Result, Trial
from trainers.watch import Array

if TYPE_CHECKING:
    from hpo.results.model import Model

_MAX_CANDIDATES, _MAX_CUSTOM_CANDIDATES = 100, 3  # of each model


def conclude(ledger: Ledger, files: Files) -> Result:
    """Build the ensemble of a sweep that has a complete trial. Trials that are only on another machine are left out."""
    table = files.table
    scorer = files.scorer
    at_hand = [trial for trial in ledger.ranked() if trial.run_id or files.holds(trial)]
    if not at_hand:
        raise InputError(f"No complete trial of {ledger.name!r} has reached MLflow yet.")
    n_of_each = _MAX_CUSTOM_CANDIDATES if scorer.custom else _MAX_CANDIDATES
    candidates: list[int] = []
    for model in ledger.studies:
        usable = (trial.id for trial in at_hand if trial.model == model and _has_files(files, trial))
        candidates += islice(usable, n_of_each)
    if not candidates:
        raise InputError(
            f"No complete trial of {ledger.name!r} still has its files. Check --home and --tracking-uri, "
            "or run more trials."
        )

    def crossfit(trial: int) -> Array:
        return files.predictions(ledger.trials[trial])["crossfit"]

    recipe, estimate = build_ensemble(scorer, table.validated_rows, candidates, crossfit, table.judged)
    test = None
    if len(table.test_y):
        test = interval(scorer, table.test_rows, recipe.decided(stored_blend(ledger, files, recipe, "test")))
    counts = Counter(trial.study for trial in at_hand)
    return Result(n_complete=len(at_hand), counts=counts, recipe=recipe, estimate=estimate, test=test)


def _has_files(files: Files, trial: Trial) -> bool:
    """Return whether a trial can join an ensemble: neither `hpo gc` nor `mlflow gc` has removed its files."""
    if trial.dropped or files.is_purged(trial):
        return False
    try:
        files.predictions_path(trial)
    except MissingFileError:
        return False
    return True


def stored_blend(ledger: Ledger, files: Files, recipe: Recipe, name: str) -> Array:
    """The members' `crossfit` or `test` predictions, combined."""
    return recipe.combine({trial: files.predictions(ledger.trials[trial])[name] for trial in recipe.members})


def choose_recipe(ledger: Ledger, files: Files, choice: str) -> Recipe:
    """Return the recipe of `ensemble`, `best`, a model's best trial, or the trial MODEL/NUMBER."""
    if choice == "ensemble":
        if ledger.result_lost_members and ledger.missing_studies:
            raise InputError(
                f"The ensemble of {ledger.name!r} is incomplete. {describe_missing(ledger)} "
                f"`hpo stop {ledger.name}` builds a new one from the other trials, and running the sweep again "
                "replaces what is missing."
            )
        find_trial(ledger, "best")
        return (ledger.result or conclude(ledger, files)).recipe
    trial = find_trial(ledger, choice)
    if ledger.sweep.spec.task == "regression":
        return Recipe(members={trial.id: 1.0})
    rows = files.table.validated_rows
    return tune(files.scorer, {trial.id: 1.0}, rows, files.predictions(trial)["crossfit"])


def open_model(ledger: Ledger, files: Files, recipe: Recipe) -> "Model":
    from hpo.data.decoding import is_unicode
    from hpo.results.model import Model

    schema = files.schema
    encoding = ledger.sweep.spec.data.encoding
    if schema.in_format_1 and encoding and not is_unicode(encoding):  # that format kept it in the spec alone
        schema = schema.model_copy(update={"encoding": encoding})
    return Model(schema, recipe, {trial: files.checkpoint(ledger.trials[trial]) for trial in recipe.members})
