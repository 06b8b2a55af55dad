"""Register a sweep, or check that it may be resumed, and start its clock."""

import math
import shutil
import time
import uuid
from collections.abc import Mapping

import numpy as np

from hpo.errors import InputError
from hpo.runtime.connect import connect
from hpo.runtime.libraries import installed_versions
from hpo.storage.database import Database
from hpo.storage.folder import Files, data_hash
from hpo.storage.records import Clock, Presence, Sweep
from hpo.storage.sweep_storage import SweepStorage
from hpo.tabular.data.prepare import Prepared, prepare
from hpo.tabular.metrics import Scorer
from hpo.tabular.spec.types import TableSpec

__all__ = ["connect", "submit"]
_POLL_SECONDS = 0.2
_MAX_SHARE_OF_COPIES = 0.02  # of the rows; real tables often have a few copies, which barely move a score


def submit(database: Database, prepared: Prepared, started: float | None, worker: str | None = None) -> SweepStorage:
    """Register or resume a sweep. Its time budget counts from `started`, or else from the first trial.

    `worker` is about to run it. It is recorded at once, so that a second command finds the sweep running.
    """
    spec = prepared.spec
    storage = SweepStorage(database, spec.name).refresh()
    if storage.exists:
        prepared = _as_stored(prepared, storage)
    sweep = Sweep(
        key=uuid.uuid4().hex[:12],
        spec=spec,
        data_hash=data_hash(prepared.table, prepared.schema),
        n_rows=len(prepared.table.y),
        n_folds=len(prepared.table.folds),
        baseline=_baseline(prepared),
        versions=installed_versions(),
    )
    workers_before = storage.workers
    seconds_waited = _wait_for_heartbeat(storage, sweep, workers_before)
    with database.exclusive(f"submit {spec.name}"):
        stored = storage.refresh().get("sweep", Sweep)
        if stored:
            _refuse_changes(stored, sweep)
            sweep = sweep.model_copy(update={"key": stored.key})
        files = Files(storage, sweep.key)
        try:
            files.save_table(prepared.table, prepared.schema)
            with storage.locked():
                is_running = _has_beaten(storage, workers_before) and not storage.clock.concluded
                if is_running:
                    _refuse_other_settings(storage, spec)
                if not is_running or storage.clock.stopped:
                    _start(storage, files, sweep, started + seconds_waited if started else None)
                if worker:
                    storage.put(f"worker.{worker}", Presence(seen=storage.now(), slots=0, device="cpu"))
                files.save_trust(database.settings.trust)
        except BaseException:
            if not stored:
                shutil.rmtree(files.root, ignore_errors=True)
            raise
    return storage


def _as_stored(prepared: Prepared, storage: SweepStorage) -> Prepared:
    """Return the table as format 1 prepared it, if that is how the stored sweep has this same data."""
    stored = storage.sweep
    if data_hash(prepared.table, prepared.schema) == stored.data_hash:
        return prepared
    roles = {"drop", "categorical", "features", "id"}
    if stored.spec.data.model_dump(include=roles) != prepared.spec.data.model_dump(include=roles):
        return prepared
    schema = Files(storage).schema
    if not schema.in_format_1 or set(schema.header) != set(prepared.schema.header):
        return prepared
    try:
        as_stored = prepare(prepared.spec, format_1=schema)
    except InputError:
        return prepared
    if data_hash(as_stored.table, as_stored.schema) != stored.data_hash:
        return prepared
    copies = prepared.copies
    if not copies.expected and copies.count > _MAX_SHARE_OF_COPIES * stored.n_rows:
        raise InputError(
            f"Cannot resume {storage.name!r}: {copies.count:,} rows are copies of others, and its folds put copies on "
            "both sides, which flatters its scores. Start a new sweep with another --name."
        )
    return as_stored


def _start(storage: SweepStorage, files: Files, sweep: Sweep, started: float | None) -> None:
    """Store a sweep's settings, give it its studies, and start its clock. `started` is by this machine's clock."""
    storage.put("sweep", sweep)
    members = [storage.trials[member] for member in storage.result.ensemble.members] if storage.result else []
    if storage.missing_studies or any(map(files.is_purged, members)):
        storage.put("result", None)
    storage.create_studies()
    seconds = sweep.spec.seconds
    deadline = None
    if started and seconds:
        deadline = storage.now() + seconds - (time.time() - started)
    storage.put("clock", Clock(seconds=seconds, deadline=deadline, after_trial=max(storage.trials, default=0)))


def _wait_for_heartbeat(storage: SweepStorage, sweep: Sweep, workers_before: Mapping[str, Presence]) -> float:
    """Wait until it is clear whether the sweep's workers are alive or were just killed. Return the seconds waited."""
    if not workers_before or storage.clock.concluded:
        return 0.0
    _refuse_changes(storage.sweep, sweep)
    settings = storage.database.settings
    if _changed_settings(storage.sweep.spec, sweep.spec):
        patience = float(settings.grace)
    elif sweep.spec.seconds:
        patience = 1.5 * settings.heartbeat  # only the deadline is at stake
    else:
        return 0.0
    began = time.monotonic()
    while time.monotonic() < began + patience and storage.workers and not _has_beaten(storage, workers_before):
        time.sleep(_POLL_SECONDS)
        storage.refresh()
    return time.monotonic() - began


def _has_beaten(storage: SweepStorage, workers_before: Mapping[str, Presence]) -> bool:
    """Return whether any worker has been heard from since `workers_before` was read."""
    return any(presence != workers_before.get(name) for name, presence in storage.workers.items())


def _changed_settings(stored: TableSpec, new: TableSpec) -> list[str]:
    """Return the sections that decide which trials run, and that differ. The data is compared by its hash."""
    sections = ("budget", "search", "models", "selection")
    changed = [section for section in sections if getattr(stored, section) != getattr(new, section)]
    if stored.data.target_transform != new.data.target_transform:
        changed.append("data.target_transform")
    return changed


def _refuse_other_settings(storage: SweepStorage, spec: TableSpec) -> None:
    if changed := _changed_settings(storage.sweep.spec, spec):
        raise InputError(
            f"{spec.name!r} is already running, with other settings for {' and '.join(changed)}. Join it with "
            f"`hpo worker {spec.name}`, end it first with `hpo stop {spec.name}`, or choose another --name."
        )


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


def _identity(spec: TableSpec) -> dict[str, object]:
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
