"""A worker's part in one sweep: claim and record trials, recover those of dead workers, and finalize."""

import math
import shutil
import time
from dataclasses import replace

from hpo.runtime import lifecycle
from hpo.runtime.lifecycle import Phase
from hpo.runtime.objective import Objective
from hpo.runtime.pool import ProcessPool
from hpo.runtime.slots import Assignment, Slot
from hpo.runtime.trial import Job
from hpo.search.scheduler import Decision, Scheduler, TimeLeft
from hpo.search.searcher import trial_seed
from hpo.storage.records import Lease
from hpo.storage.trial_writer import TrialWriter
from hpo.storage.trials import Claim, Measurements, Outcome, Trial, fields_of

_LOADING_SECONDS = 5  # beyond budget.trial_time, in case the trial had to import its library
_EXIT_SECONDS = 0.6  # of any time budget, for the last uploads and the exit
_UPLOAD_SHARE = 0.002  # of the budget, besides: longer sweeps end with larger checkpoints
_MAX_UPLOAD_SECONDS = 2
_LEASE = "concluding"  # the key of the document that names the worker that is finalizing


class SweepRunner:
    """Runs one sweep's trials in a worker's slots. Any number of workers may do so at once."""

    def __init__(self, objective: Objective, worker: str, pool: ProcessPool) -> None:
        self.objective = objective
        self.storage = objective.storage
        self.folder = objective.folder
        self.seconds_served = 0.0
        self._worker = worker
        self._pool = pool
        self._writer = TrialWriter(self.storage)
        self._scheduler: Scheduler | None = None
        self._scheduled_for: object = None

    @property
    def is_current(self) -> bool:
        """Whether the sweep is still there, and has not been deleted or made anew."""
        return self.storage.exists and self.storage.sweep.key == self.folder.key

    @property
    def phase(self) -> Phase:
        """Where the sweep stands."""
        return lifecycle.phase_of(self.folder)

    @property
    def claimed(self) -> list[int]:
        """The ids of the sweep's trials that are in this worker's slots."""
        assignments = [slot.assignment for slot in self._pool.slots if slot.serves(self.storage.name)]
        return [assignment.trial_id for assignment in assignments if assignment]

    # Starting trials

    @property
    def scheduler(self) -> Scheduler:
        """The scheduler for the sweep's present settings. Its first use may fetch the objective's inputs."""
        storage = self.storage
        after_trial = storage.clock.after_trial
        settings = (storage.sweep.digest, after_trial, set(storage.studies))
        if self._scheduler is None or self._scheduled_for != settings:
            objective = self.objective
            plans = [plan for plan in objective.plans() if plan.model in storage.studies]
            self._scheduler = Scheduler(storage.sweep.spec, objective.goals[0], plans, objective.weigh, after_trial)
            self._scheduled_for = settings
        return self._scheduler

    def time_left(self) -> TimeLeft:
        """Return the time left for trials. The rest is kept for the result, the last uploads and the exit."""
        clock = self.storage.clock
        if clock.seconds is None:
            return TimeLeft()
        upload_seconds = min(_UPLOAD_SHARE * clock.seconds, _MAX_UPLOAD_SECONDS)
        reserve = _EXIT_SECONDS + upload_seconds + self.objective.finalize_seconds
        until_deadline = clock.deadline - self.storage.now() if clock.deadline else clock.seconds
        return TimeLeft(budget=clock.seconds, seconds=until_deadline - reserve)

    def claim(self, slot: Slot) -> tuple[Assignment, Job] | None:
        """Claim a trial for a free slot to start, or return None if there is none for it to run."""
        storage = self.storage
        if not self._models_for(slot):  # known without the lock, which an idle worker should not keep taking
            return None
        owner = self.folder.owner
        with storage.locked():
            decision = self._decide(slot)
            if decision is None:
                return None
            claim = Claim(worker=self._worker, owner=owner, started=time.time())
            trial_id = self._store_claim(decision, claim)
        if trial_id not in storage.trials:
            return None  # its study was deleted the moment that the lock was released

        trial_time = storage.sweep.spec.budget.trial_time or math.inf
        overdue = claim.started + trial_time + _LOADING_SECONDS
        job = self._job(storage.trials[trial_id], decision, slot)
        return Assignment(storage.name, trial_id, claim.started, overdue), job

    def _models_for(self, slot: Slot) -> set[str]:
        """Return the models whose trials this slot may take now."""
        pool = self._pool
        if not self.is_current or not self.phase.takes_trials:
            return set()
        if pool.count_threads(slot, self.objective.resources) == 0:
            return set()
        scheduler = self.scheduler
        models = set(scheduler.open_models(self.storage.trials, self.time_left()))
        models -= self.objective.skipped_models().keys()
        if pool.workload.models:
            models &= set(pool.workload.models)
        gpu_models = {model for model in models if scheduler.plans[model].gains_from_gpu}
        if not slot.has_core:
            return gpu_models
        is_beside_a_gpu = slot.process.on_cpu and pool.device != "cpu"
        return models - gpu_models if is_beside_a_gpu else models

    def _decide(self, slot: Slot) -> Decision | None:
        models = self._models_for(slot)
        if not models:
            return None
        # Alone, a GPU's core must take every model. Beside CPU workers, it leaves them the rest.
        devices = [worker.device for worker in self.storage.workers.values() if worker.slots]
        devices += [process.device for process in self._pool.processes]
        prefer_gpu = not slot.process.on_cpu and "cpu" in devices
        return self.scheduler.choose(self.storage.trials, self.time_left(), models, prefer_gpu=prefer_gpu)

    def _store_claim(self, decision: Decision, claim: Claim) -> int:
        """Store the trial as running under this claim, and return its id."""
        if self.phase is Phase.WAITING:
            lifecycle.start_clock(self.storage)
        configuration = decision.configuration
        if isinstance(configuration, Trial):
            self._writer.restart(configuration, claim)
            return configuration.id
        return self._writer.start(decision.plan.model, configuration, claim, decision.searched)

    def _job(self, trial: Trial, decision: Decision, slot: Slot) -> Job:
        return Job(
            function=self.objective.trial_function(trial.model),
            goals=self.objective.goals,
            params=decision.plan.completed(trial.params),
            folder=self.folder.trial_folder(trial.id),
            seed=trial_seed(self.storage.sweep.spec.seed, trial.model, trial.number),
            device=slot.process.device if decision.plan.gains_from_gpu else "cpu",
            n_threads=self._pool.count_threads(slot, self.objective.resources),
            deadline=time.time() + self.time_left().seconds,
            max_seconds=decision.max_seconds,
            limits=decision.limits,
        )

    # Ending trials

    def record(self, assignment: Assignment, outcome: Outcome) -> None:
        """Store how a trial ended, unless it is no longer this worker's."""
        if outcome.state == "waiting":
            self.hand_back(assignment)
            return
        with self.storage.locked():
            trial = self._still_claimed(assignment)
            if trial:
                record = replace(trial, ended=time.time(), **fields_of(Measurements, outcome))
                self._writer.finish(trial, outcome.state, record)
                if outcome.fault in ("context", "death"):
                    self._writer.retry(trial)
        self.seconds_served += outcome.seconds
        if trial is None:
            self._discard_files(assignment.trial_id)

    def hand_back(self, assignment: Assignment) -> None:
        """Let any worker run a trial again, unless it is no longer this worker's."""
        with self.storage.locked():
            if trial := self._still_claimed(assignment):
                self._writer.hand_back(trial)

    def _still_claimed(self, assignment: Assignment) -> Trial | None:
        """Return the assigned trial, unless its worker was taken for dead meanwhile."""
        trial = self.storage.trials.get(assignment.trial_id)
        if trial is None or trial.state != "running":
            return None
        is_ours = trial.worker == self._worker and trial.started == assignment.started
        return trial if is_ours else None

    def _discard_files(self, trial_id: int) -> None:
        """Remove what a trial wrote after it was given up, so that nothing stale is published."""
        stored = self.storage.trials.get(trial_id)
        if stored is None or stored.state == "failed":
            shutil.rmtree(self.folder.trial_folder(trial_id), ignore_errors=True)

    def recover(self) -> None:
        """Deal with the trials of workers that died: those running, and those finished but not published."""
        storage = self.storage
        if not self._trials_elsewhere():
            return
        with storage.locked():
            for trial in storage.stale(self._trials_elsewhere()):
                if trial.state == "failed":
                    self._writer.adopt(trial, self.folder.owner)
                    continue
                self._writer.fail_and_retry(trial)
                if trial.finished:  # its files died with its worker
                    lifecycle.reopen(storage)

    def _trials_elsewhere(self) -> list[Trial]:
        """Return the trials that are running, or waiting for MLflow, anywhere but here."""
        trials = self.storage.trials
        claimed = self.claimed
        running = [trial for trial in trials.having("running") if trial.id not in claimed]
        return running + [trial for trial in trials.unpublished() if not self.folder.holds(trial)]

    # Ending the sweep

    def is_out_of_trials(self) -> bool:
        """Return whether no trial is running or will start, and every complete one's files can be had."""
        if lifecycle.has_trials_in_flight(self.folder):
            return False
        if not self.phase.takes_trials:
            return True
        scheduler = self.scheduler
        return scheduler.choose(self.storage.trials, self.time_left(), scheduler.plans) is None

    def finalize(self, *, wait_for_others: bool) -> bool:
        """Store the result, unless a living worker is already at it. Return whether there is nothing left to do."""
        storage = self.storage
        clock = storage.clock
        result = None
        if storage.trials.count("complete") and not storage.result:
            if not self._take_lease(wait_for_others=wait_for_others):
                return False
            if not storage.result:
                result = self.objective.finalize()
        if result is None and clock.concluded:
            return True
        with storage.locked():
            if not self.is_current or (result and not storage.has_members(result)):
                return False  # something was deleted while the result was being built
            storage.put(_LEASE, None)
            lifecycle.finish(storage, result, clock)
        return True

    def _take_lease(self, *, wait_for_others: bool) -> bool:
        storage = self.storage
        with storage.locked():
            lease = storage.get(_LEASE, Lease)
            is_taken = lease is not None and lease.worker != self._worker and lease.worker in storage.workers
            if is_taken and wait_for_others:
                return False
            storage.put(_LEASE, Lease(worker=self._worker))
        return True
