"""Turn a sweep's complete trials into the model that it delivers."""

from collections import Counter
from itertools import islice
from typing import TYPE_CHECKING

from hpo.errors import InputError
from hpo.storage.folder import Files, MissingFileError
from hpo.storage.records import Result, Trial
from hpo.storage.sweep_storage import SweepStorage
from hpo.tabular.results.blend import tune
from hpo.tabular.results.ensemble import Ensemble
from hpo.tabular.results.estimate import build_ensemble, interval
from hpo.tracking.summary import describe_missing, find_trial
from trainers.monitor import Array

if TYPE_CHECKING:
    from hpo.tabular.results.model import Model

_MAX_CANDIDATES, _MAX_CUSTOM_CANDIDATES = 100, 3  # of each model


def finalize(storage: SweepStorage, files: Files) -> Result:
    """Build the ensemble of a sweep that has a complete trial. Trials that are only on another machine are left out."""
    table = files.table
    scorer = files.scorer
    at_hand = [trial for trial in storage.ranked() if trial.run_id or files.holds(trial)]
    if not at_hand:
        raise InputError(f"No complete trial of {storage.name!r} has reached MLflow yet.")
    n_of_each = _MAX_CUSTOM_CANDIDATES if scorer.custom else _MAX_CANDIDATES
    candidates: list[int] = []
    for model in storage.studies:
        usable = (trial.id for trial in at_hand if trial.model == model and _has_files(files, trial))
        candidates += islice(usable, n_of_each)
    if not candidates:
        raise InputError(
            f"No complete trial of {storage.name!r} still has its files. Check --home and --tracking-uri, "
            "or run more trials."
        )

    def crossfit(trial: int) -> Array:
        return files.predictions(storage.trials[trial])["crossfit"]

    ensemble, estimate = build_ensemble(scorer, table.validated_rows, candidates, crossfit, table.judged)
    test = None
    if len(table.test_y):
        test = interval(scorer, table.test_rows, ensemble.decided(stored_blend(storage, files, ensemble, "test")))
    counts = Counter(trial.study for trial in at_hand)
    return Result(n_complete=len(at_hand), counts=counts, ensemble=ensemble, estimate=estimate, test=test)


def _has_files(files: Files, trial: Trial) -> bool:
    """Return whether a trial can join an ensemble: neither `hpo gc` nor `mlflow gc` has removed its files."""
    if trial.dropped or files.is_purged(trial):
        return False
    try:
        files.predictions_path(trial)
    except MissingFileError:
        return False
    return True


def stored_blend(storage: SweepStorage, files: Files, ensemble: Ensemble, name: str) -> Array:
    """The members' `crossfit` or `test` predictions, combined."""
    return ensemble.combine({trial: files.predictions(storage.trials[trial])[name] for trial in ensemble.members})


def choose_ensemble(storage: SweepStorage, files: Files, choice: str) -> Ensemble:
    """Return the recipe of `ensemble`, `best`, a model's best trial, or the trial MODEL/NUMBER."""
    if choice == "ensemble":
        if storage.result_lost_members and storage.missing_studies:
            raise InputError(
                f"The ensemble of {storage.name!r} is incomplete. {describe_missing(storage)} "
                f"`hpo stop {storage.name}` builds a new one from the other trials, and running the sweep again "
                "replaces what is missing."
            )
        find_trial(storage, "best")
        return (storage.result or finalize(storage, files)).ensemble
    trial = find_trial(storage, choice)
    if storage.sweep.spec.task == "regression":
        return Ensemble(members={trial.id: 1.0})
    rows = files.table.validated_rows
    return tune(files.scorer, {trial.id: 1.0}, rows, files.predictions(trial)["crossfit"])


def open_model(storage: SweepStorage, files: Files, ensemble: Ensemble) -> "Model":
    from hpo.tabular.data.decoding import is_unicode
    from hpo.tabular.results.model import Model

    schema = files.schema
    encoding = storage.sweep.spec.data.encoding
    if schema.in_format_1 and encoding and not is_unicode(encoding):  # that format kept it in the spec alone
        schema = schema.model_copy(update={"encoding": encoding})
    return Model(schema, ensemble, {trial: files.checkpoint(storage.trials[trial]) for trial in ensemble.members})
