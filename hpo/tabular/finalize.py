"""Turn a sweep's complete trials into the model that it delivers."""

from collections import Counter
from itertools import islice
from typing import TYPE_CHECKING

from hpo.errors import InputError, MissingFileError
from hpo.storage.lookup import describe_missing, find_trial
from hpo.storage.records import Result, StoredEnsemble
from hpo.storage.trials import Trial
from hpo.tabular.results.blend import tune
from hpo.tabular.results.ensemble import Ensemble
from hpo.tabular.results.estimate import build_ensemble, interval
from hpo.tabular.stored import StoredTable
from trainers.monitor import Array

if TYPE_CHECKING:
    from hpo.tabular.results.model import Model

_MAX_CANDIDATES = 100  # of each model
_MAX_CANDIDATES_FOR_OWN_METRIC = 3  # a user's function may be slow


def to_stored(ensemble: Ensemble) -> StoredEnsemble:
    """Return an ensemble in the form that the service stores."""
    return StoredEnsemble.model_validate(ensemble.model_dump())


def from_stored(ensemble: StoredEnsemble) -> Ensemble:
    """Return the ensemble that `to_stored` was given."""
    return Ensemble.model_validate(ensemble.model_dump())


def build_result(stored: StoredTable) -> Result:
    """Build the ensemble of a sweep that has a complete trial. Trials that are only on another machine are left out."""
    storage = stored.storage
    table = stored.table
    scorer = stored.scorer
    at_hand = [trial for trial in storage.ranked() if trial.run_id or stored.folder.holds(trial)]
    if not at_hand:
        raise InputError(f"No complete trial of {storage.name!r} has reached MLflow yet.")

    n_of_each = _MAX_CANDIDATES_FOR_OWN_METRIC if scorer.custom else _MAX_CANDIDATES
    candidates: list[int] = []
    for model in storage.studies:
        usable = (trial.id for trial in at_hand if trial.model == model and _has_files(stored, trial))
        candidates += islice(usable, n_of_each)
    if not candidates:
        raise InputError(
            f"No complete trial of {storage.name!r} still has its files. Check --home and --tracking-uri, "
            "or run more trials."
        )

    def crossfit(trial_id: int) -> Array:
        return stored.predictions(storage.trials[trial_id])["crossfit"]

    ensemble, estimate = build_ensemble(scorer, table.validated_rows, candidates, crossfit, table.judged)
    test = None
    if len(table.test_y):
        test_predictions = ensemble.decided(stored_blend(stored, ensemble, "test"))
        test = interval(scorer, table.test_rows, test_predictions)
    counts = Counter(trial.study for trial in at_hand)
    return Result(n_complete=len(at_hand), counts=counts, ensemble=to_stored(ensemble), estimate=estimate, test=test)


def _has_files(stored: StoredTable, trial: Trial) -> bool:
    """Return whether a trial can join an ensemble: neither `hpo gc` nor `mlflow gc` has removed its files."""
    if trial.dropped or stored.artifacts.is_purged(trial):
        return False
    try:
        stored.predictions_path(trial)
    except MissingFileError:
        return False
    return True


def stored_blend(stored: StoredTable, ensemble: Ensemble, name: str) -> Array:
    """Return the blend of the members' `crossfit` or `test` predictions."""
    trials = stored.storage.trials
    return ensemble.combine({member: stored.predictions(trials[member])[name] for member in ensemble.members})


def choose_ensemble(stored: StoredTable, choice: str) -> Ensemble:
    """Return the sweep's `ensemble`, or as an ensemble of one its `best` trial, a model's best, or MODEL/NUMBER."""
    storage = stored.storage
    if choice == "ensemble":
        if storage.result_lost_members and storage.missing_studies:
            raise InputError(
                f"The ensemble of {storage.name!r} is incomplete. {describe_missing(storage.missing_studies)} "
                f"`hpo stop {storage.name}` builds a new one from the other trials, and running the sweep again "
                "replaces what is missing."
            )
        find_trial(storage, "best")  # which raises if no trial is complete
        result = storage.result or build_result(stored)
        return from_stored(result.ensemble)

    trial = find_trial(storage, choice)
    members = {trial.id: 1.0}
    if stored.sweep.spec.task == "regression":
        return Ensemble(members=members)
    return tune(stored.scorer, members, stored.table.validated_rows, stored.predictions(trial)["crossfit"])


def open_model(stored: StoredTable, ensemble: Ensemble) -> "Model":
    """Return the model that predicts new rows with this ensemble."""
    from hpo.tabular.data.decoding import is_unicode
    from hpo.tabular.results.model import Model

    schema = stored.schema
    encoding = stored.sweep.spec.data.encoding
    if schema.in_format_1 and encoding and not is_unicode(encoding):  # that format kept it in the spec alone
        schema = schema.model_copy(update={"encoding": encoding})
    trials = stored.storage.trials
    return Model(schema, ensemble, {member: stored.checkpoint(trials[member]) for member in ensemble.members})
