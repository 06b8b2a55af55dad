"""A worker's part in one sweep: claiming and recording trials, recovering others', and concluding."""

import math
import time
from dataclasses import asdict

from pydantic import BaseModel

from hpo.results.conclude import conclude
from hpo.search.planner import Planner
from hpo.search.study import Proposal, trial_seed
from hpo.stores.files import Files
from hpo.stores.ledger import Ledger
from hpo.stores.records import Record, Trial
from hpo.work.crew import Claim, Crew
from hpo.work.trial import Job, Outcome

_OVERRUN = 2.0  # a trial that should fit may take this many times its allowance before it is cut short
_MIN_ROWS_FOR_THREADS = 20_000


class Lease(BaseModel):
    worker: str


class Duty:
    def __init__(self, ledger: Ledger, worker: str, crew: Crew) -> None:
        self.ledger, self.files, self._worker, self._crew = ledger, Files(ledger), worker, crew
        self._planner: Planner | None = None
        self._clock = ledger.clock
        self.seconds_served = 0.0

    @property
    def planner(self) -> Planner:
        """Up to date with the ledger. The first use fetches the table if this machine lacks it."""
        clock = self.ledger.clock
        resubmitted = clock.after_trial != self._clock.after_trial
        if self._planner is None or self._planner.spec != self.ledger.sweep.spec or resubmitted:
            self._planner, self._clock = Planner(self.ledger, self.files), clock
        self._planner.observe()
        return self._planner

    @property
    def has_table(self) -> bool:
        return self.files.table_folder.exists() or self.ledger.runs is not None

    def claim(self) -> tuple[Claim, Job] | None:
        ledger, crew, owner = self.ledger, self._crew, self.files.owner
        if not any(study.model in crew.models for study in self.planner.open_studies()):
            return None
        with ledger.locked():
            planner, now = self.planner, time.time()
            if (chosen := planner.choose(crew.models, prefer_gpu=crew.device == "cuda")) is None:
                return None
            study, seconds_left, allowance = (
                planner.studies[chosen.model],
                planner.seconds_left(),
                planner.allowance(chosen.model),
            )
            if (clock := ledger.clock).seconds and not clock.deadline:
                ledger.put("clock", clock.model_copy(update={"deadline": now + clock.seconds}))
            if isinstance(chosen, Proposal):
                record = Record(
                    params=chosen.params,
                    worker=self._worker,
                    owner=owner,
                    started=now,
                    cost=chosen.cost,
                    start=chosen.start,
                )
                trial_id = ledger.add_trial(chosen.model, record, study.searched(chosen.params))
            else:
                ledger.reset(chosen, "running", worker=self._worker, owner=owner, started=now)
                trial_id = chosen.id
        spec, trial_time = planner.spec, planner.spec.budget.trial_time or math.inf
        fits = chosen.cost * study.pace <= allowance
        large = planner.shape.n_rows >= _MIN_ROWS_FOR_THREADS
        job = Job(
            table=self.files.table_folder,
            shape=planner.shape,
            scorer=planner.scorer,
            folder=self.files.trial_folder(trial_id),
            model=chosen.model,
            params=chosen.params,
            seed=trial_seed(spec.seed, chosen.model, ledger.trials[trial_id].number),
            device=crew.device,
            n_threads=max(1, crew.n_cores // len(crew.slots)) if large else 1,
            deadline=now + seconds_left,
            max_seconds=min(trial_time * 0.9, allowance * (_OVERRUN if fits else 1)),
            limits=study.limits(chosen.start),
        )
        # Past its own limit, a trial gets a few seconds more, in case it was loading its library.
        return Claim(ledger.name, trial_id, now, now + trial_time + 5), job

    def _holds(self, claim: Claim) -> Trial | None:
        """The claimed trial, unless it was taken for dead meanwhile."""
        trial = self.ledger.trials.get(claim.trial_id)
        mine = trial and trial.state == "running" and (trial.worker, trial.started) == (self._worker, claim.started)
        return trial if mine else None

    def record(self, claim: Claim, outcome: Outcome, *, retry: bool) -> None:
        details = asdict(outcome)
        with self.ledger.locked():
            if trial := self._holds(claim):
                record = trial.model_copy(update=details | {"ended": time.time()})
                retry &= self.ledger.finish(trial.id, outcome.state, record)
        self.seconds_served += outcome.seconds
        if trial and retry:
            self.ledger.retry(trial)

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
            models = {trial.model for trial in lost if trial.state != "failed"}
        if models:
            with ledger.database.exclusive(f"recover {ledger.name}"):  # or two workers might both queue a retry
                for model in models:
                    ledger.fail_stale(model)
            ledger.refresh()

    @property
    def settled(self) -> bool:
        """No trial is running or will start, and every complete one's files can be had."""
        if self.ledger.having("running") or any(t.owner != self.files.owner for t in self.ledger.unpublished()):
            return False
        planner = self.planner
        if not (studies := planner.open_studies()):
            return True
        return (
            planner.seconds_left() < 1.5
            and bool(self.ledger.having("complete"))
            and planner.choose([s.model for s in studies], False) is None
        )

    def conclude(self, *, wait_for_others: bool) -> bool:
        """Store the result, unless a living worker is already at it. Return whether there is nothing left to do."""
        ledger = self.ledger
        if ledger.result or not ledger.having("complete"):
            return True
        with ledger.locked():
            lease = ledger.get("concluding", Lease)
            if wait_for_others and lease and lease.worker != self._worker and lease.worker in ledger.workers:
                return False
            ledger.put("concluding", Lease(worker=self._worker))
        result = ledger.result or conclude(ledger, self.files)
        with ledger.locked():
            ledger.put("result", result)
            ledger.put("concluding", None)
        return True

    @property
    def needs_publishing(self) -> bool:
        ledger = self.ledger
        unopened = ledger.runs is None and self.files.table_folder.exists()
        return (
            unopened
            or bool(ledger.unpublished(self.files.owner))
            or bool(ledger.result and not ledger.result.published)
        )
