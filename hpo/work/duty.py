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
from hpo.work.trial import Job, Outcome

_OVERRUN = 2.0  # a trial that should fit may take this many times its allowance before it is cut short
_LOADING_SECONDS = 5  # beyond budget.trial_time, in case the trial had to import its library


class Duty:
    def __init__(self, ledger: Ledger, worker: str, crew: Crew) -> None:
        self.ledger, self.files, self._worker, self._crew = ledger, Files(ledger), worker, crew
        self._planner: Planner | None = None
        self.seconds_served = 0.0

    @property
    def planner(self) -> Planner:
        """Up to date with the ledger. The first use fetches the table if this machine lacks it."""
        current = self.ledger.sweep.spec, self.ledger.clock.after_trial
        if self._planner is None or (self._planner.spec, self._planner.after_trial) != current:
            self._planner = Planner(self.ledger, self.files)
        self._planner.observe()
        return self._planner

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

    def _models_for(self, slot: Slot) -> set[str]:
        planner, crew = self.planner, self._crew
        studies = [
            s for s in planner.open_studies() if s.model in (crew.models or [s.model]) and s.model not in self.refused
        ]
        gaining = {study.model for study in studies if study.family.gains_from_gpu(planner.shape)}
        if not slot.has_core:
            return gaining
        return {study.model for study in studies} - (gaining if slot.host.device == "cpu" != crew.device else set())

    def claim(self, slot: Slot) -> tuple[Claim, Job] | None:
        ledger, crew, owner = self.ledger, self._crew, self.files.owner
        if not (crew.count_threads(slot, ledger.sweep.n_rows) and self._models_for(slot)):
            return None
        with ledger.locked():
            planner, now = self.planner, time.time()
            # Alone, a GPU's core must take every model. Beside CPU workers, it leaves them the rest.
            devices = [*(other.device for other in ledger.workers.values()), *(host.device for host in crew.hosts)]
            if (
                chosen := planner.choose(self._models_for(slot), slot.host.device != "cpu" and "cpu" in devices)
            ) is None:
                return None
            study, allowance = planner.studies[chosen.model], planner.allowance(chosen.model)
            if (clock := ledger.clock).seconds and not clock.deadline:
                ledger.put("clock", clock.model_copy(update={"deadline": now + clock.seconds}))
            claim: dict[str, Any] = {"worker": self._worker, "owner": owner, "started": now}
            if isinstance(chosen, Proposal):
                record = Record(params=chosen.params, cost=chosen.cost, start=chosen.start, **claim)
                trial_id = ledger.add_trial(chosen.model, record, study.searched(chosen.params))
            else:
                ledger.reset(chosen, "running", **claim)
                trial_id = chosen.id
        trial_time = planner.spec.budget.trial_time or math.inf
        max_seconds = min(trial_time * 0.9, allowance * (_OVERRUN if chosen.cost * study.pace <= allowance else 1))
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
        if outcome.state == "waiting":
            self.hand_back(claim)
            return
        details = asdict(outcome)
        retry = outcome.fault in ("context", "death")
        with self.ledger.locked():
            if trial := self._holds(claim):
                record = trial.model_copy(update=details | {"ended": time.time()})
                retry &= self.ledger.finish(trial.id, outcome.state, record)
        self.seconds_served += outcome.seconds
        if trial and retry:
            self.ledger.retry(trial)
        elif not trial and self.ledger.trials[claim.trial_id].state == "failed":  # nothing stale may be published
            shutil.rmtree(self.files.trial_folder(claim.trial_id), ignore_errors=True)

    def hand_back(self, claim: Claim) -> None:
        with self.ledger.locked():
            if trial := self._holds(claim):
                self.ledger.reset(trial, "waiting")

    def recover(self) -> None:
        """Deal with the trials of workers that died: those running, and those finished but not published."""
        ledger, owner = self.ledger, self.files.owner

        def suspects() -> list[Trial]:
            running = [trial for trial in ledger.having("running") if trial.worker != self._worker]
            return running + [trial for trial in ledger.unpublished() if trial.owner != owner]

        if not suspects():
            return
        with ledger.locked():
            stale = ledger.stale([trial.id for trial in suspects()])
            lost = [trial for trial in suspects() if trial.id in stale]
            for trial in lost:
                if trial.state == "failed":
                    ledger.adopt(trial, owner)
                elif trial.finished:  # its files died with its worker, so it has to run again
                    ledger.reset(trial, "running")
                    ledger.put("result", None)
                    ledger.put("clock", ledger.clock.model_copy(update={"concluded": False}))
            models = {trial.model for trial in lost if trial.state != "failed"}
        if models:
            with ledger.database.exclusive(f"recover {ledger.name}"):  # or two workers might both queue a retry
                for model in models:
                    ledger.fail_stale(model)
            ledger.refresh()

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
        ledger, clock, result = self.ledger, self.ledger.clock, None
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
        ledger = self.ledger
        return ledger.count("running") > 0 or any(trial.owner != self.files.owner for trial in ledger.unpublished())

    @property
    def needs_publishing(self) -> bool:
        ledger = self.ledger
        unopened = ledger.runs is None and self.files.table_folder.exists()
        return (
            unopened
            or bool(ledger.runs and ledger.runs.spec != ledger.sweep.digest)
            or bool(ledger.unpublished(self.files.owner))
            or bool(ledger.result and not ledger.result.published)
        )
