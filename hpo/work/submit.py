"""Register a sweep, or check that it may be resumed, and start its clock."""

import math
import shutil
import urllib.error
import urllib.request
import uuid
from importlib.metadata import distributions

import numpy as np

from hpo import __version__
from hpo.data.prepare import Prepared
from hpo.errors import HpoError, InputError
from hpo.metrics import Scorer
from hpo.settings import Settings
from hpo.spec.types import Spec
from hpo.stores.database import Database
from hpo.stores.files import Files, data_hash
from hpo.stores.ledger import Ledger
from hpo.stores.records import Clock, Sweep

_LIBRARIES = ("numpy", "torch", "lightgbm", "xgboost", "scikit-learn", "optuna", "mlflow")


def connect(settings: Settings) -> Database:
    """Open both stores for writing. A wrong address is refused now, though a later outage is waited out."""
    if server := settings.tracking_server:
        try:
            urllib.request.urlopen(f"{server}/health", timeout=5).close()
        except urllib.error.HTTPError:
            pass  # it answers; it may want a password first
        except (OSError, ValueError) as error:
            raise HpoError(f"Cannot reach MLflow at {server}: {getattr(error, 'reason', error)}") from None
    return Database(settings, create=True)


def submit(database: Database, prepared: Prepared, started: float | None) -> Ledger:
    """The time budget counts from `started`, or else from the first trial."""
    spec, table = prepared.spec, prepared.table
    sweep = Sweep(
        key=uuid.uuid4().hex[:12],
        spec=spec,
        data_hash=data_hash(table, prepared.schema),
        n_rows=len(table.y),
        n_folds=len(table.folds),
        baseline=_baseline(prepared),
        versions={"hpo": __version__} | {name: d.version for name in _LIBRARIES for d in distributions(name=name)},
    )
    with database.exclusive(f"submit {spec.name}"):
        ledger = Ledger(database, spec.name).refresh()
        if stored := ledger.get("sweep", Sweep):
            _refuse_changes(stored, sweep)
            sweep = sweep.model_copy(update={"key": stored.key})
        files = Files(ledger, sweep.key)
        try:
            files.save_table(table, prepared.schema)
            files.save_trust(database.settings.trust)
            ledger.create_studies(sweep)
        except BaseException:
            if not stored:
                shutil.rmtree(files.root, ignore_errors=True)
            raise
        with ledger.locked():
            deadline = started + spec.seconds if started and spec.seconds else None
            ledger.put("sweep", sweep)
            ledger.put(
                "clock", Clock(seconds=spec.seconds, deadline=deadline, after_trial=max(ledger.trials, default=0))
            )
    return ledger


def _baseline(prepared: Prepared) -> float | None:
    rows, n_classes = prepared.table.rows, len(prepared.schema.labels)
    rows = rows[:: -(-len(rows.y) // 100_000)]
    scorer = Scorer(str(prepared.spec.metric), prepared.schema.transform)
    if n_classes:
        constant = (counts := np.bincount(rows.y, rows.weights, n_classes)) / counts.sum()
    else:
        constant = np.median(rows.y) if scorer.name == "mae" else np.average(rows.y, weights=rows.weights)
    try:
        score = scorer.score(rows.y, np.repeat([constant], len(rows.y), 0), rows.weights)
    except Exception as error:  # only a user's own function raises
        raise InputError(f"The metric {scorer.name} fails on this target: {type(error).__name__}: {error}") from None
    return score if math.isfinite(score) else None


def _identity(spec: Spec) -> dict[str, object]:
    return {
        "validation": spec.validation.model_dump(include={"repeats", "fraction", "column"}, exclude_none=True),
        "weight": spec.data.weight,
        "class_weight": spec.data.class_weight,
        "target": spec.data.target,
        "task": spec.task,
        "metric": spec.metric,
        "target_transform": spec.data.target_transform.replace("search", "none"),  # each trial records its own
        "holdout": spec.validation.holdout,
        "seed (which deals the folds)": spec.seed,
    }


def _refuse_changes(stored: Sweep, new: Sweep) -> None:
    """Trials are comparable only on the same rows, folds and metric."""
    before, after = (_identity(sweep.spec) | {"folds": sweep.n_folds} for sweep in (stored, new))
    changes = [f"{name} was {before[name]} and is now {after[name]}" for name in before if before[name] != after[name]]
    changes += [
        f"the model {model} was {stored.spec.family_key(model)} and is now {new.spec.family_key(model)}"
        for model in stored.spec.models
        if model in new.spec.models and stored.spec.family_key(model) != new.spec.family_key(model)
    ]
    old, now = (s.spec.selection for s in (stored, new))
    if old and now and (old.keep, old.among) != (now.keep, now.among):
        changes.append("selection.keep or selection.among differs")
    if not changes and stored.data_hash != new.data_hash:
        what = (
            f"{stored.n_rows:,} rows then, {new.n_rows:,} now"
            if stored.n_rows != new.n_rows
            else "other values, columns or folds"
        )
        changes = [f"the data differs from {stored.spec.data.path} as it was ({what})"]
    if changes:
        raise InputError(
            f"Cannot resume {new.spec.name!r}: {'; '.join(changes)}. Start a new sweep with another --name."
        )
