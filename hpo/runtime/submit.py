"""Register a sweep, or check that it may be resumed, and start its clock."""

import shutil
import time
import uuid
from collections.abc import Mapping
from pathlib import Path

from hpo.errors import InputError
from hpo.runtime import lifecycle
from hpo.runtime.libraries import installed_versions
from hpo.runtime.objective import Submission
from hpo.storage.artifact_store import ArtifactStore
from hpo.storage.database import Database
from hpo.storage.folder import SweepFolder
from hpo.storage.layout import INPUTS
from hpo.storage.records import Presence, Sweep
from hpo.storage.studies import create_studies
from hpo.storage.sweep_storage import SweepStorage

_POLL_SECONDS = 0.2
_HEARTBEATS_TO_WAIT = 1.5  # to learn whether a sweep is running, when only its deadline is at stake


def submit(
    database: Database, submission: Submission, started: float | None, worker: str | None = None
) -> SweepStorage:
    """Register or resume a sweep. Its time budget counts from `started`, or else from the first trial.

    `worker` is about to run it. It is recorded at once, so that a second command finds the sweep running.
    """
    storage = SweepStorage(database, submission.spec.name).refresh()
    facts = submission.facts()
    workers_before = storage.workers
    seconds_waited = _wait_for_heartbeat(storage, submission, workers_before)
    if started is not None:
        started += seconds_waited

    with database.exclusive(f"submit {storage.name}"):
        is_new = not storage.refresh().exists
        if not is_new:
            submission.check_resumes(storage)
        sweep = Sweep(
            key=uuid.uuid4().hex[:12] if is_new else storage.sweep.key,
            spec=submission.spec.model_dump(mode="json"),
            versions=installed_versions(),
            **facts,
        )
        folder = SweepFolder(storage, sweep.key)
        try:
            _save_inputs(folder, submission)
            with storage.locked():
                is_running = _has_beaten(storage, workers_before) and not storage.clock.concluded
                if is_running:
                    _refuse_other_settings(storage, submission)
                if not is_running or storage.clock.stopped:
                    _start(folder, sweep, submission, started)
                if worker:
                    storage.put(f"worker.{worker}", Presence(seen=storage.now(), slots=0, device="cpu"))
                folder.save_trust(database.settings.trust)
        except BaseException:
            if is_new:
                shutil.rmtree(folder.root, ignore_errors=True)
            raise
    return storage


def _save_inputs(folder: SweepFolder, submission: Submission) -> None:
    def write(scratch: Path) -> Path:
        inputs = scratch / INPUTS
        inputs.mkdir()
        submission.save_inputs(inputs)
        return inputs

    folder.provide(folder.inputs, write)


def _start(folder: SweepFolder, sweep: Sweep, submission: Submission, started: float | None) -> None:
    """Store a sweep's settings, give it its studies, and start its clock. `started` is by this machine's clock."""
    storage = folder.storage
    storage.put("sweep", sweep)
    member_ids = storage.result.ensemble.members if storage.result else {}
    artifacts = ArtifactStore(folder)
    lost_a_member = any(artifacts.is_purged(storage.trials[member]) for member in member_ids)
    if storage.missing_studies or lost_a_member:
        storage.put("result", None)
    create_studies(storage, submission.goals)
    lifecycle.start(storage, seconds_used=None if started is None else time.time() - started)


def _wait_for_heartbeat(storage: SweepStorage, submission: Submission, workers_before: Mapping[str, Presence]) -> float:
    """Wait until it is clear whether the sweep's workers are alive or were just killed. Return the seconds waited."""
    if not workers_before or storage.clock.concluded:
        return 0.0
    submission.check_resumes(storage)
    settings = storage.database.settings
    if _changed_settings(storage, submission):
        patience = float(settings.grace)
    elif submission.spec.seconds:
        patience = _HEARTBEATS_TO_WAIT * settings.heartbeat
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


def _changed_settings(storage: SweepStorage, submission: Submission) -> list[str]:
    """Return the settings that decide which trials run, and that differ from the stored ones."""
    stored = storage.sweep.spec
    changed = [name for name in ("budget", "search") if getattr(stored, name) != getattr(submission.spec, name)]
    return changed + submission.changed_settings(storage)


def _refuse_other_settings(storage: SweepStorage, submission: Submission) -> None:
    name = storage.name
    if changed := _changed_settings(storage, submission):
        raise InputError(
            f"{name!r} is already running, with other settings for {' and '.join(changed)}. Join it with "
            f"`hpo worker {name}`, end it first with `hpo stop {name}`, or choose another --name."
        )
