"""Turn a sweep's complete trials into the model that it delivers."""

from hpo.errors import InputError
from hpo.metrics import Scorer
from hpo.results.blend import combine, tune
from hpo.results.estimate import build_ensemble, decided, interval
from hpo.results.summary import find_trial
from hpo.stores.files import Files
from hpo.stores.ledger import Ledger
from hpo.stores.records import Recipe, Result

_MAX_CANDIDATES = 100  # of each model


def conclude(ledger: Ledger, files: Files) -> Result:
    """Needs at least one complete trial. Those whose files are still on another machine are left out."""
    table, scorer = files.table, Scorer(ledger.sweep.metric, files.schema.transform)
    at_hand = [trial for trial in ledger.ranked() if trial.run_id or trial.owner == files.owner]
    if not at_hand:
        raise InputError(f"No complete trial of {ledger.name!r} has reached MLflow yet.")
    candidates = [t.id for model in ledger.studies for t in [t for t in at_hand if t.model == model][:_MAX_CANDIDATES]]
    recipe, estimate = build_ensemble(
        scorer, table.y[table.validated], candidates, lambda trial: files.predictions(ledger.trials[trial])["crossfit"]
    )
    test = None
    if len(table.test_y):
        blend = combine(recipe, {trial: files.predictions(ledger.trials[trial])["test"] for trial in recipe.members})
        test = interval(scorer, table.test_y, decided(recipe, blend))
    return Result(n_complete=len(at_hand), recipe=recipe, estimate=estimate, test=test)


def choose_recipe(ledger: Ledger, files: Files, choice: str) -> Recipe:
    """`choice` is `ensemble`, `best`, a model's name, or MODEL/NUMBER."""
    if choice == "ensemble":
        find_trial(ledger, "best")
        return (ledger.result or conclude(ledger, files)).recipe
    trial, scorer = find_trial(ledger, choice), Scorer(ledger.sweep.metric, files.schema.transform)
    if not scorer.metric.weigh:
        return Recipe(members={trial.id: 1.0})
    return tune(scorer, {trial.id: 1.0}, files.table.y[files.table.validated], files.predictions(trial)["crossfit"])
