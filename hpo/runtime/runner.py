"""A worker's part in one sweep: claiming and recording trials, recovering others', and concluding."""

import math
import shutil
import time
from dataclasses import asdict
from typing import Any

from hpo.runtime.libraries import missing_library
from hpo.runtime.pool import Claim, ProcessPool, Slot
from hpo.search.scheduler import Scheduler
from hpo.search.searcher import Proposal, trial_seed
from hpo.storage.folder import Files
from hpo.storage.records import Lease, Record, Trial
from hpo.storage.sweep_storage import SweepStorage
from hpo.tabular.finalize import finalize
from hpo.tabular.trial import Job, Outcome

_OVERRUN = 2.0  # a trial that should fit may take this many times its allowance before it is cut short
_LOADING_SECONDS = 5  # beyond budget.trial_time, in case the trial had to import its library


class SweepRunner:
    def __init__(self, storage: SweepStorage, worker: str, pool: ProcessPool) -> None:
        self.storage = storage
        self.files = Files(storage)
        self._worker = worker
        self._pool = pool
        self._missing_libraries: dict[str, str | None] = {}  # by family
        self._planner: Scheduler | None = None
        self.seconds_served = 0.0

    @property
    def planner(self) -> Scheduler:
        """The planner, up to date with the ledger. The first use fetches the table if this machine lacks it."""
        if self._planner is None or self._planner.is_outdated:
            self._planner = Scheduler(self.storage, self.files)
        self._planner.observe()
        return self._planner

    @property
    def is_current(self) -> bool:
        """Whether the ledger's sweep is still this one, and has not been deleted or made anew."""
        return self.storage.exists and self.storage.sweep.key == self.files.key

    @property
    def has_table(self) -> bool:
        return self.files.table_folder.exists() or self.storage.runs is not None

    @property
    def refused(self) -> dict[str, str]:
        """The models whose code this worker may not import, with their paths."""
        return {
            name: str(m.path)
            for name, m in self.storage.sweep.spec.models.items()
            if not self.files.trust.allows(m.path)
        }

    @property
    def unloadable(self) -> dict[str, str]:
        """The allowed models that cannot be loaded on this machine, each with the package that it lacks."""
        spec = self.storage.sweep.spec
        refused = self.refused
        found = {}
        for model, given in spec.models.items():
            if model in refused:
                continue
            family = spec.family_key(model)
            if family not in self._missing_libraries:
                self.files.trust.require([given.path])  # which puts its folder on the import path
                self._missing_libraries[family] = missing_library(family)
            if package := self._missing_libraries[family]:
                found[model] = package
        return found

    def _models_for(self, slot: Slot) -> set[str]:
        """Return the models whose trials this slot may take now."""
        planner = self.planner
        pool = self._pool
        skipped = {*self.refused, *self.unloadable}
        wanted = set(pool.models or planner.studies) - skipped
        studies = [study for study in planner.open_studies() if study.model in wanted]
        models = {study.model for study in studies}
        gaining = {study.model for study in studies if study.family.gains_from_gpu(planner.shape)}
        if not slot.has_core:
            return gaining
        beside_a_gpu = slot.host.device == "cpu" and pool.device != "cpu"
        return models - gaining if beside_a_gpu else models

    def claim(self, slot: Slot) -> tuple[Claim, Job] | None:
        """Start a trial in a free slot, if there is one for it to run."""
        storage = self.storage
        pool = self._pool
        owner = self.files.owner
        if not (self.is_current and pool.count_threads(slot, storage.sweep.n_rows) and self._models_for(slot)):
            return None
        with storage.locked():
            if not self.is_current:
                return None
            planner = self.planner
            now = time.time()
            # Alone, a GPU's core must take every model. Beside CPU workers, it leaves them the rest.
            devices = [other.device for other in storage.workers.values() if other.slots]
            devices += [host.device for host in pool.hosts]
            prefer_gpu = slot.host.device != "cpu" and "cpu" in devices
            chosen = planner.choose(self._models_for(slot), prefer_gpu)
            if chosen is None:
                return None
            study = planner.studies[chosen.model]
            allowance = planner.allowance(chosen.model)
            clock = storage.clock
            if clock.seconds and not clock.deadline:
                storage.put("clock", clock.model_copy(update={"deadline": storage.now() + clock.seconds}))
            claim: dict[str, Any] = {"worker": self._worker, "owner": owner, "started": now}
            if isinstance(chosen, Proposal):
                record = Record(params=chosen.params, cost=chosen.cost, start=chosen.start, **claim)
                trial_id = storage.add_trial(chosen.model, record, study.searched(chosen.params))
            else:
                storage.reset(chosen, "running", **claim)
                trial_id = chosen.id
        if trial_id not in storage.trials:
            return None  # its study was deleted the moment that the lock was released
        trial_time = planner.spec.budget.trial_time or math.inf
        should_fit = chosen.cost * study.pace <= allowance
        max_seconds = min(trial_time * 0.9, allowance * _OVERRUN if should_fit else allowance)
        job = self._job(planner, storage.trials[trial_id], max_seconds, slot)
        return Claim(storage.name, trial_id, now, now + trial_time + _LOADING_SECONDS), job

    def _job(self, planner: Scheduler, trial: Trial, max_seconds: float, slot: Slot) -> Job:
        study = planner.studies[trial.model]
        return Job(
            table=self.files.table_folder,
            shape=planner.shape,
            scorer=planner.scorer,
            folder=self.files.trial_folder(trial.id),
            family=planner.spec.family_key(trial.model),
            params=study.completed(trial.params),
            candidates=planner.candidates,
            trust=self.files.trust,
            seed=trial_seed(planner.spec.seed, trial.model, trial.number),
            device=slot.host.device if study.family.gains_from_gpu(planner.shape) else "cpu",
            n_threads=self._pool.count_threads(slot, self.storage.sweep.n_rows),
            deadline=time.time() + planner.seconds_left(),
            max_seconds=max_seconds,
            limits=study.limits(trial.start),
            sample_limit=study.sample_limit(trial.start),
        )

    def _holds(self, claim: Claim) -> Trial | None:
        """The claimed trial, unless it was taken for dead meanwhile."""
        trial = self.storage.trials.get(claim.trial_id)
        mine = trial and trial.state == "running" and (trial.worker, trial.started) == (self._worker, claim.started)
        return trial if mine else None

    def record(self, claim: Claim, outcome: Outcome) -> None:
        """Store how a claimed trial ended, unless it is no longer this worker's."""
        if outcome.state == "waiting":
            self.hand_back(claim)
            return
        storage = self.storage
        with storage.locked():
            trial = self._holds(claim)
            if trial:
                record = trial.model_copy(update=asdict(outcome) | {"ended": time.time()})
                storage.finish(trial.id, outcome.state, record)
                if outcome.fault in ("context", "death"):
                    storage.retry(trial)
        self.seconds_served += outcome.seconds
        stored = storage.trials.get(claim.trial_id)
        if trial is None and (stored is None or stored.state == "failed"):  # nothing stale may be published
            shutil.rmtree(self.files.trial_folder(claim.trial_id), ignore_errors=True)

    def hand_back(self, claim: Claim) -> None:
        with self.storage.locked():
            if trial := self._holds(claim):
                self.storage.reset(trial, "waiting")

    @property
    def claimed(self) -> list[int]:
        """The ids of the sweep's trials that are in this worker's slots."""
        claims = (slot.claim for slot in self._pool.slots)
        return [claim.trial_id for claim in claims if claim and claim.sweep == self.storage.name]

    def recover(self) -> None:
        """Deal with the trials of workers that died: those running, and those finished but not published."""
        storage = self.storage
        if not self._others_trials():
            return
        with storage.locked():
            for trial in storage.stale(self._others_trials()):
                if trial.state == "failed":
                    storage.adopt(trial, self.files.owner)
                    continue
                storage.fail_and_retry(trial)
                if trial.finished:  # its files died with its worker
                    storage.reopen()

    def _others_trials(self) -> list[Trial]:
        """Return the trials that are running, or waiting for MLflow, anywhere but here."""
        claimed = self.claimed
        running = [trial for trial in self.storage.having("running") if trial.id not in claimed]
        return running + [trial for trial in self.storage.unpublished() if not self.files.holds(trial)]

    @property
    def settled(self) -> bool:
        """No trial is running or will start, and every complete one's files can be had."""
        if self._awaits_others:
            return False
        planner = self.planner
        if not (studies := planner.open_studies()):
            return True
        return (
            planner.seconds_left() < 1.5
            and self.storage.count("complete") > 0
            and planner.choose([s.model for s in studies], False) is None
        )

    def finalize(self, *, wait_for_others: bool) -> bool:
        """Store the result, unless a living worker is already at it. Return whether there is nothing left to do."""
        storage = self.storage
        clock = storage.clock
        result = None
        if storage.count("complete") and not storage.result:
            with storage.locked():
                lease = storage.get("concluding", Lease)
                if wait_for_others and lease and lease.worker != self._worker and lease.worker in storage.workers:
                    return False
                storage.put("concluding", Lease(worker=self._worker))
            result = None if storage.result else finalize(storage, self.files)
        if result is None and clock.concluded:
            return True
        with storage.locked():
            if not self.is_current or (result and not storage.has_members(result)):
                return False  # something was deleted while the ensemble was being built
            if result and not storage.result:
                storage.put("result", result)
            storage.put("concluding", None)
            if storage.clock == clock:  # it was not submitted again meanwhile
                storage.put("clock", clock.model_copy(update={"concluded": True}))
        return True

    @property
    def concluded(self) -> bool:
        """A worker that kept to the deadline may have left other workers' last trials out."""
        storage = self.storage
        current = storage.result is not None or not storage.count("complete")
        return storage.clock.concluded and current and not self._awaits_others

    @property
    def _awaits_others(self) -> bool:
        """A trial is running, or its files are only on another machine, where they may yet be lost."""
        return self.storage.count("running") > 0 or not all(map(self.files.holds, self.storage.unpublished()))

    @property
    def needs_publishing(self) -> bool:
        """Whether this home can give MLflow something that it lacks."""
        storage = self.storage
        result = storage.result
        runs_outdated = self.has_table and not storage.runs_are_current
        return runs_outdated or bool(self.files.unpublished()) or bool(result and not result.published)
