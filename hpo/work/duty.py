"""A worker's part in one sweep: claiming and recording trials, recovering others', and concluding."""

import math
import shutil
import time
from dataclasses import asdict
from typing import Any

from hpo.results.conclude import conclude
from hpo.search.planner import Planner
from hpo.search.study import Proposal, trial_seed
from hpo.stores.files import Files
from hpo.stores.ledger import Ledger
from hpo.stores.records import Lease, Record, Trial
from hpo.work.crew import Claim, Crew, Slot
from hpo.work.libraries import missing_library
from hpo.work.trial import Job, Outcome

_OVERRUN = 2.0  # a trial that should fit may take this many times its allowance before it is cut short
_LOADING_SECONDS = 5  # beyond budget.trial_time, in case the trial had to import its library


class Duty:
    def __init__(self, ledger: Ledger, worker: str, crew: Crew) -> None:
        self.ledger = ledger
        self.files = Files(ledger)
        self._worker = worker
        self._crew = crew
        self._missing_libraries: dict[str, str | None] = {}  # by family
        self._planner: Planner | None = None
        self.seconds_served = 0.0

    @property
    def planner(self) -> Planner:
        """The planner, up to date with the ledger. The first use fetches the table if this machine lacks it."""
        if self._planner is None or self._planner.is_outdated:
            self._planner = Planner(self.ledger, self.files)
        self._planner.observe()
        return self._planner

    @property
    def is_current(self) -> bool:
        """Whether the ledger's sweep is still this one, and has not been deleted or made anew."""
        return self.ledger.exists and self.ledger.sweep.key == self.files.key

    @property
    def has_table(self) -> bool:
        return self.files.table_folder.exists() or self.ledger.runs is not None

    @property
    def refused(self) -> dict[str, str]:
        """The models whose code this worker may not import, with their paths."""
        return {
            name: str(m.path)
            for name, m in self.ledger.sweep.spec.models.items()
            if not self.files.trust.allows(m.path)
        }

    @property
    def unloadable(self) -> dict[str, str]:
        """The allowed models that cannot be loaded on this machine, each with the package that it lacks."""
        spec = self.ledger.sweep.spec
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
        crew = self._crew
        skipped = {*self.refused, *self.unloadable}
        wanted = set(crew.models or planner.studies) - skipped
        studies = [study for study in planner.open_studies() if study.model in wanted]
        models = {study.model for study in studies}
        gaining = {study.model for study in studies if study.family.gains_from_gpu(planner.shape)}
        if not slot.has_core:
            return gaining
        beside_a_gpu = slot.host.device == "cpu" and crew.device != "cpu"
        return models - gaining if beside_a_gpu else models

    def claim(self, slot: Slot) -> tuple[Claim, Job] | None:
        """Start a trial in a free slot, if there is one for it to run."""
        ledger = self.ledger
        crew = self._crew
        owner = self.files.owner
        if not (self.is_current and crew.count_threads(slot, ledger.sweep.n_rows) and self._models_for(slot)):
            return None
        with ledger.locked():
            if not self.is_current:
                return None
            planner = self.planner
            now = time.time()
            # Alone, a GPU's core must take every model. Beside CPU workers, it leaves them the rest.
            devices = [other.device for other in ledger.workers.values() if other.slots]
            devices += [host.device for host in crew.hosts]
            prefer_gpu = slot.host.device != "cpu" and "cpu" in devices
            chosen = planner.choose(self._models_for(slot), prefer_gpu)
            if chosen is None:
                return None
            study = planner.studies[chosen.model]
            allowance = planner.allowance(chosen.model)
            clock = ledger.clock
            if clock.seconds and not clock.deadline:
                ledger.put("clock", clock.model_copy(update={"deadline": ledger.now() + clock.seconds}))
            claim: dict[str, Any] = {"worker": self._worker, "owner": owner, "started": now}
            if isinstance(chosen, Proposal):
                record = Record(params=chosen.params, cost=chosen.cost, start=chosen.start, **claim)
                trial_id = ledger.add_trial(chosen.model, record, study.searched(chosen.params))
            else:
                ledger.reset(chosen, "running", **claim)
                trial_id = chosen.id
        if trial_id not in ledger.trials:
            return None  # its study was deleted the moment that the lock was released
        trial_time = planner.spec.budget.trial_time or math.inf
        should_fit = chosen.cost * study.pace <= allowance
        max_seconds = min(trial_time * 0.9, allowance * _OVERRUN if should_fit else allowance)
        job = self._job(planner, ledger.trials[trial_id], max_seconds, slot)
        return Claim(ledger.name, trial_id, now, now + trial_time + _LOADING_SECONDS), job

    def _job(self, planner: Planner, trial: Trial, max_seconds: float, slot: Slot) -> Job:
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
            n_threads=self._crew.count_threads(slot, self.ledger.sweep.n_rows),
            deadline=time.time() + planner.seconds_left(),
            max_seconds=max_seconds,
            limits=study.limits(trial.start),
            sample_limit=study.sample_limit(trial.start),
        )

    def _holds(self, claim: Claim) -> Trial | None:
        """The claimed trial, unless it was taken for dead meanwhile."""
        trial = self.ledger.trials.get(claim.trial_id)
        mine = trial and trial.state == "running" and (trial.worker, trial.started) == (self._worker, claim.started)
        return trial if mine else None

    def record(self, claim: Claim, outcome: Outcome) -> None:
        """Store how a claimed trial ended, unless it is no longer this worker's."""
        if outcome.state == "waiting":
            self.hand_back(claim)
            return
        ledger = self.ledger
        with ledger.locked():
            trial = self._holds(claim)
            if trial:
                record = trial.model_copy(update=asdict(outcome) | {"ended": time.time()})
                ledger.finish(trial.id, outcome.state, record)
                if outcome.fault in ("context", "death"):
                    ledger.retry(trial)
        self.seconds_served += outcome.seconds
        stored = ledger.trials.get(claim.trial_id)
        if trial is None and (stored is None or stored.state == "failed"):  # nothing stale may be published
            shutil.rmtree(self.files.trial_folder(claim.trial_id), ignore_errors=True)

    def hand_back(self, claim: Claim) -> None:
        with self.ledger.locked():
            if trial := self._holds(claim):
                self.ledger.reset(trial, "waiting")

    @property
    def claimed(self) -> list[int]:
        """The ids of the sweep's trials that are in this worker's slots."""
        claims = (slot.claim for slot in self._crew.slots)
        return [claim.trial_id for claim in claims if claim and claim.sweep == self.ledger.name]

    def recover(self) -> None:
        """Deal with the trials of workers that died: those running, and those finished but not published."""
        ledger = self.ledger
        if not self._others_trials():
            return
        with ledger.locked():
            for trial in ledger.stale(self._others_trials()):
                if trial.state == "failed":
                    ledger.adopt(trial, self.files.owner)
                    continue
                ledger.fail_and_retry(trial)
                if trial.finished:  # its files died with its worker
                    ledger.reopen()

    def _others_trials(self) -> list[Trial]:
        """Return the trials that are running, or waiting for MLflow, anywhere but here."""
        claimed = self.claimed
        running = [trial for trial in self.ledger.having("running") if trial.id not in claimed]
        return running + [trial for trial in self.ledger.unpublished() if not self.files.holds(trial)]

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
            and self.ledger.count("complete") > 0
            and planner.choose([s.model for s in studies], False) is None
        )

    def conclude(self, *, wait_for_others: bool) -> bool:
        """Store the result, unless a living worker is already at it. Return whether there is nothing left to do."""
        ledger = self.ledger
        clock = ledger.clock
        result = None
        if ledger.count("complete") and not ledger.result:
            with ledger.locked():
                lease = ledger.get("concluding", Lease)
                if wait_for_others and lease and lease.worker != self._worker and lease.worker in ledger.workers:
                    return False
                ledger.put("concluding", Lease(worker=self._worker))
            result = None if ledger.result else conclude(ledger, self.files)
        if result is None and clock.concluded:
            return True
        with ledger.locked():
            if not self.is_current or (result and not ledger.has_members(result)):
                return False  # something was deleted while the ensemble was being built
            if result and not ledger.result:
                ledger.put("result", result)
            ledger.put("concluding", None)
            if ledger.clock == clock:  # it was not submitted again meanwhile
                ledger.put("clock", clock.model_copy(update={"concluded": True}))
        return True

    @property
    def concluded(self) -> bool:
        """A worker that kept to the deadline may have left other workers' last trials out."""
        ledger = self.ledger
        current = ledger.result is not None or not ledger.count("complete")
        return ledger.clock.concluded and current and not self._awaits_others

    @property
    def _awaits_others(self) -> bool:
        """A trial is running, or its files are only on another machine, where they may yet be lost."""
        return self.ledger.count("running") > 0 or not all(map(self.files.holds, self.ledger.unpublished()))

    @property
    def needs_publishing(self) -> bool:
        """Whether this home can give MLflow something that it lacks."""
        ledger = self.ledger
        result = ledger.result
        runs_outdated = self.has_table and not ledger.runs_are_current
        return runs_outdated or bool(self.files.unpublished()) or bool(result and not result.published)
