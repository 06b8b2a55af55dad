"""Turn a sweep's complete trials into the model that it delivers."""

from typing import TYPE_CHECKING

from hpo.errors import InputError
from hpo.metrics import find_metric
from hpo.results.blend import tune
from hpo.results.estimate import build_ensemble, interval
from hpo.results.recipe import Recipe
from hpo.results.summary import find_trial
from hpo.stores.files import Files
from hpo.stores.ledger import Ledger
from hpo.stores.records import Result
from trainers.watch import Array

if TYPE_CHECKING:
    from hpo.results.model import Model

_MAX_CANDIDATES, _MAX_CUSTOM_CANDIDATES = 100, 3  # of each model


def conclude(ledger: Ledger, files: Files) -> Result:
    """Needs at least one complete trial. Those whose files are still on another machine are left out."""
    table, scorer = files.table, files.scorer
    at_hand = [trial for trial in ledger.ranked() if trial.run_id or trial.owner == files.owner]
    if not at_hand:
        raise InputError(f"No complete trial of {ledger.name!r} has reached MLflow yet.")
    most, usable = _MAX_CUSTOM_CANDIDATES if scorer.custom else _MAX_CANDIDATES, [t for t in at_hand if not t.dropped]
    candidates = [t.id for model in ledger.studies for t in [t for t in usable if t.model == model][:most]]

    def crossfit(trial: int) -> Array:
        return files.predictions(ledger.trials[trial])["crossfit"]

    recipe, estimate = build_ensemble(scorer, table.rows[table.validated], candidates, crossfit, table.judged)
    test = None
    if len(table.test_y):
        test = interval(scorer, table.test_rows, recipe.decided(stored_blend(ledger, files, recipe, "test")))
    return Result(n_complete=len(at_hand), recipe=recipe, estimate=estimate, test=test)


def stored_blend(ledger: Ledger, files: Files, recipe: Recipe, name: str) -> Array:
    """The members' `crossfit` or `test` predictions, combined."""
    return recipe.combine({trial: files.predictions(ledger.trials[trial])[name] for trial in recipe.members})


def choose_recipe(ledger: Ledger, files: Files, choice: str) -> Recipe:
    """`choice` is `ensemble`, `best`, a model's name, or MODEL/NUMBER."""
    if choice == "ensemble":
        find_trial(ledger, "best")
        return (ledger.result or conclude(ledger, files)).recipe
    trial = find_trial(ledger, choice)
    if not find_metric(ledger.sweep.metric).weigh:
        return Recipe(members={trial.id: 1.0})
    rows = files.table.rows[files.table.validated]
    return tune(files.scorer, {trial.id: 1.0}, rows, files.predictions(trial)["crossfit"])


def open_model(ledger: Ledger, files: Files, recipe: Recipe) -> "Model":
    from hpo.results.model import Model

    return Model(files.schema, recipe, {trial: files.checkpoint(ledger.trials[trial]) for trial in recipe.members})
