"""The worker's loop: keep every slot training, keep both stores informed, and ride out their outages."""

import os
import shutil
import socket
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress

from hpo import garbage
from hpo.errors import HpoError, InputError
from hpo.runtime.heartbeat import Heartbeat
from hpo.runtime.libraries import version_differences
from hpo.runtime.lifecycle import Phase, mlflow_is_behind
from hpo.runtime.objective import Objective, OpenObjective
from hpo.runtime.pool import ProcessPool
from hpo.runtime.publishing import Publishing
from hpo.runtime.runner import SweepRunner
from hpo.runtime.slots import Slot
from hpo.runtime.troubles import Troubles
from hpo.storage.database import Database, OutageError
from hpo.storage.lookup import describe_missing
from hpo.storage.sweep_storage import SweepStorage, sweep_names
from hpo.storage.trials import Outcome

_TICK_SECONDS = 0.5  # between looks at the database when nothing happens
_LEAVING_SECONDS = 5  # for MLflow; Docker kills after 10
_MAX_LEAD_SECONDS = 60  # by which a sweep counts as having been served less than another


class Worker:
    """Serves the sweep `only` until it is finished, or else every sweep, for ever. `say` gets messages for people."""

    def __init__(
        self,
        database: Database,
        pool: ProcessPool,
        open_objective: OpenObjective,
        only: str | None,
        say: Callable[[str], None],
    ) -> None:
        self.name = f"{socket.gethostname()[:40]}-{os.getpid()}-{uuid.uuid4().hex[:8]}"
        self.runners: dict[str, SweepRunner] = {}  # by sweep name
        self.leaving = False  # set from a signal handler
        self._database = database
        self._pool = pool
        self._open_objective = open_objective
        self._only = only
        self._say = say
        self._troubles = Troubles(say)
        self._heartbeat = Heartbeat(self.name, pool, database.settings.heartbeat)
        self._publishing = Publishing(database.settings, pool, open_objective, self._troubles)
        self._next_survey = 0.0  # Unix time at which to look for new sweeps and dead workers

    @property
    def objective(self) -> Objective:
        """The objective of the sweep `only`."""
        return self.runners[str(self._only)].objective

    def run(self, on_tick: Callable[[], None] = lambda: None, *, keeps_time: bool = False) -> None:
        """Work until done or told to leave, calling `on_tick` about twice a second.

        With `keeps_time`, end at the sweep's deadline whatever other workers and MLflow are doing.
        """
        garbage.resume()
        self._heartbeat.start()
        try:
            while not self.leaving:
                try:
                    is_done = self._tick(keeps_time)
                except OutageError as error:
                    self._wait_out(error)
                else:
                    self._troubles.clear("database")
                    if is_done:
                        break
                on_tick()
                self._pool.wait(_TICK_SECONDS)
        finally:
            self._leave()

    def _wait_out(self, error: OutageError) -> None:
        self._troubles.report("database", f"{error}. Waiting for it.")
        # Everyone's heartbeats are old now. They get time to come back before any is taken for dead.
        self._next_survey = time.time() + self._database.settings.grace
        time.sleep(_TICK_SECONDS)

    def _tick(self, keeps_time: bool) -> bool:
        """Do whatever can be done now. Return whether the worker's job is over."""
        for slot in self._pool.slots:
            self._collect(slot)
        surveying = time.time() > self._next_survey
        if surveying:
            self._next_survey = time.time() + self._database.settings.heartbeat
        self._refresh_sweeps(surveying)
        self._open_new_sweeps(surveying)

        runners = list(self.runners.values())
        unfinished = [runner for runner in runners if not self._tend(runner, surveying, keeps_time)]
        self._fill_slots([runner for runner in unfinished if self._can_serve(runner)])
        self._publishing.advance(runners)
        self._heartbeat.hold(runners, unfinished)

        if self._only is None or unfinished:
            return False
        if not mlflow_is_behind(self.objective.folder):
            return True
        if self._publishing.refusal and not keeps_time:
            raise self._publishing.refusal
        return keeps_time and self._publishing.hopeless

    # Which sweeps there are

    def _refresh_sweeps(self, surveying: bool) -> None:
        """Read what has changed. A sweep with its result is read only in a survey, so an idle worker costs little."""
        for name, runner in list(self.runners.items()):
            try:
                if surveying or not runner.is_current or not runner.phase.has_result:
                    runner.storage.refresh()
                if not runner.is_current:
                    self._abandon(self.runners.pop(name))
            except InputError:  # it can no longer be read; opening it again says why
                self.runners.pop(name, None)

    def _open_new_sweeps(self, surveying: bool) -> None:
        names = []
        if self._only:
            names = [self._only]
        elif surveying:
            names = sweep_names(self._database)
        for name in names:
            if name in self.runners:
                continue
            try:
                objective = self._open_objective(SweepStorage.open(self._database, name))
                self.runners[name] = SweepRunner(objective, self.name, self._pool)
            except InputError as error:
                if self._only:
                    raise
                self._troubles.report(name, str(error))

    def _abandon(self, runner: SweepRunner) -> None:
        """Drop the trials of a sweep that has been deleted, and this machine's copy of its inputs."""
        self._interrupt(runner, hand_back=True)
        shutil.rmtree(runner.folder.root, ignore_errors=True)

    # One sweep

    def _tend(self, runner: SweepRunner, surveying: bool, keeps_time: bool) -> bool:
        """Move a sweep on through its phases. Return whether it has its result."""
        name = runner.storage.name
        try:
            if surveying:
                self._check_models(runner)
                runner.recover()
            has_result = self._finalize_if_over(runner, keeps_time)
        except HpoError as error:  # its files cannot be fetched just now
            waiting_is_no_use = self._only and isinstance(error, InputError)
            if keeps_time or waiting_is_no_use or isinstance(error, OutageError):
                raise
            self._troubles.report(name, f"{error}. Trying again.")
            return False
        self._troubles.clear(name)
        return has_result

    def _check_models(self, runner: SweepRunner) -> None:
        """Say which of a sweep's models this worker cannot serve. Raise if it has nothing else to do."""
        if not self._pool.processes or runner.phase.has_result:
            return
        storage = runner.storage
        skipped = runner.objective.skipped_models()
        reasons = list(dict.fromkeys(skipped.values()))
        if self._only and len(skipped) == len(storage.sweep.spec.models):
            raise InputError(" ".join(reasons))

        messages = [f"{reason} This worker skips those trials." for reason in reasons]
        if differences := version_differences(storage.sweep.versions):
            messages.append(f"this worker has other library versions: {', '.join(differences)}.")
        if storage.missing_studies:
            messages.append(describe_missing(storage.missing_studies))
        for message in messages:
            self._troubles.tell_once(f"{storage.name}: {message}")

    def _finalize_if_over(self, runner: SweepRunner, keeps_time: bool) -> bool:
        """End the sweep's trials if it is over, and store its result. Return whether that is done."""
        phase = runner.phase
        if phase.has_result:
            return True
        if not phase.takes_trials:
            self._interrupt(runner, hand_back=phase is Phase.STOPPING)
        if not runner.folder.can_get_inputs:
            return False
        if phase is Phase.OVERDUE and keeps_time:
            return runner.storage.clock.concluded or runner.finalize(wait_for_others=False)
        return runner.is_out_of_trials() and runner.finalize(wait_for_others=True)

    def _can_serve(self, runner: SweepRunner) -> bool:
        return runner.is_current and runner.folder.can_get_inputs and runner.storage.name not in self._troubles

    # The slots

    def _collect(self, slot: Slot) -> None:
        """Store the outcome of a slot's trial, if it has one."""
        slot.poll(self._say)
        if slot.assignment and slot.outcome:
            if runner := self.runners.get(slot.assignment.sweep):
                runner.record(slot.assignment, slot.outcome)
            slot.clear()

    def _interrupt(self, runner: SweepRunner, *, hand_back: bool) -> None:
        """End a sweep's trials here. They wait for another worker if `hand_back`, and are otherwise pruned."""
        for slot in self._pool.slots:
            assignment = slot.assignment
            if assignment is None or assignment.sweep != runner.storage.name:
                continue
            if slot.child.busy and self.leaving:
                slot.process.kill()
            elif slot.child.busy:
                slot.process.restart(Outcome("waiting"))
            if hand_back:
                runner.hand_back(assignment)
            else:
                outcome = Outcome("pruned", reason="it missed the deadline", seconds=assignment.seconds)
                runner.record(assignment, outcome)
            slot.clear()

    def _fill_slots(self, runners: Sequence[SweepRunner]) -> None:
        """Give each free slot to the sweep that has had least of this worker."""
        slots = self._pool.slots

        def share_so_far(runner: SweepRunner) -> tuple[int, float]:
            n_slots = sum(slot.serves(runner.storage.name) for slot in slots)
            return n_slots, runner.seconds_served

        # A sweep that has nothing for one slot is not asked again for others of the same kind.
        candidates_by_kind: dict[tuple[bool, bool], list[SweepRunner]] = {}
        for slot in slots:
            kind = (slot.process.on_cpu, slot.has_core)
            candidates = candidates_by_kind.setdefault(kind, list(runners))
            while candidates and slot.free:
                runner = min(candidates, key=share_so_far)
                if claimed := runner.claim(slot):
                    slot.start(*claimed)
                else:
                    candidates.remove(runner)

        # A sweep that joins late starts nearly level, rather than owning the worker until it catches up.
        most_served = max((runner.seconds_served for runner in runners), default=0)
        for runner in runners:
            runner.seconds_served = max(runner.seconds_served, most_served - _MAX_LEAD_SECONDS)

    def _leave(self) -> None:
        """Record what finished, hand back what did not, and give MLflow a few seconds for the rest."""
        self.leaving = True
        give_up = time.time() + _LEAVING_SECONDS
        with suppress(HpoError):  # whatever is left undone, the other workers recover
            for slot in self._pool.slots:
                with suppress(HpoError):
                    self._collect(slot)
            for runner in self.runners.values():
                self._interrupt(runner, hand_back=True)
            while time.time() < give_up and not self._publishing.hopeless:
                if not self._publishing.advance(self.runners.values()):
                    break
                self._pool.wait(0.1)
            self._heartbeat.stop()
            for runner in self.runners.values():
                if self.name in runner.storage.refresh().workers:
                    runner.storage.sign_off(self.name)
        self._heartbeat.stop()
