"""The worker's loop: keep every slot training, keep both stores informed, and ride out their outages."""

import os
import shutil
import socket
import time
import uuid
from collections.abc import Callable
from contextlib import suppress

from hpo import garbage
from hpo.errors import HpoError, InputError
from hpo.processes.child import DiedError
from hpo.runtime.heartbeat import Heartbeat, Publishing, Troubles
from hpo.runtime.libraries import version_differences
from hpo.runtime.pool import ProcessPool, Slot
from hpo.runtime.runner import SweepRunner
from hpo.storage.database import Database, OutageError
from hpo.storage.sweep_storage import SweepStorage, sweep_names
from hpo.tabular.trial import Outcome
from hpo.tracking.summary import describe_missing
from hpo.trust import NotAllowedError

_TICK = 0.5  # seconds between looks at the database when nothing happens
_LEAVING_SECONDS = 5  # for MLflow; Docker kills after 10


class Worker:
    """Serves the sweep `only` until it is done, or else every sweep, for ever."""

    def __init__(self, database: Database, pool: ProcessPool, only: str | None, say: Callable[[str], None]) -> None:
        self.name = f"{socket.gethostname()[:40]}-{os.getpid()}-{uuid.uuid4().hex[:8]}"
        self._database, self._pool, self._only, self._say = database, pool, only, say
        self.runners: dict[str, SweepRunner] = {}
        self.leaving = False  # set from a signal handler
        self._troubles = Troubles(say)
        self._heartbeat = Heartbeat(self.name, pool, database.settings.heartbeat)
        self._publishing = Publishing(database.settings, pool, self._troubles)
        self._next_survey = 0.0

    @property
    def storage(self) -> SweepStorage:
        """That of the one sweep served."""
        return self.runners[str(self._only)].storage

    def run(self, on_tick: Callable[[], None] = lambda: None, *, keeps_time: bool = False) -> None:
        """With `keeps_time`, end at the sweep's deadline whatever other workers and MLflow are doing."""
        garbage.resume()
        self._heartbeat.start()
        try:
            while not self.leaving:
                try:
                    done = self._tick(keeps_time)
                    self._troubles.note("database", None)
                except OutageError as error:
                    self._troubles.note("database", f"{error}. Waiting for it.")
                    # Everyone's heartbeats are old now. They get time to come back before any is taken for dead.
                    done, self._next_survey = False, time.time() + self._database.settings.grace
                    time.sleep(_TICK)
                if done:
                    break
                on_tick()
                self._pool.wait(_TICK)
        finally:
            self._leave()

    def _tick(self, keeps_time: bool) -> bool:
        for slot in self._pool.slots:
            self._collect(slot)
        surveying = time.time() > self._next_survey
        if surveying:
            self._next_survey = time.time() + self._database.settings.heartbeat
        self._find_duties(surveying)
        unfinished = []
        for name, runner in self.runners.items():
            try:
                if surveying:
                    self._check_models(runner)
                    runner.recover()
                if not self._wind_up(runner, keeps_time):
                    unfinished.append(runner)
                self._troubles.note(name, None)
            except HpoError as error:  # its files cannot be fetched just now
                waiting_is_no_use = self._only and isinstance(error, InputError)
                if keeps_time or waiting_is_no_use or isinstance(error, OutageError):
                    raise
                self._troubles.note(name, f"{error}. Trying again.")
                unfinished.append(runner)
        ready = [runner for runner in unfinished if runner.is_current and runner.has_table]
        self._dispatch([runner for runner in ready if runner.storage.name not in self._troubles])
        self._publishing.advance(self.runners.values())
        self._heartbeat.hold(self.runners.values(), unfinished)
        if not self._only or unfinished:
            return False
        if not self.runners[self._only].needs_publishing:
            return True
        if self._publishing.refusal and not keeps_time:
            raise self._publishing.refusal
        return keeps_time and self._publishing.hopeless

    def _find_duties(self, surveying: bool) -> None:
        """Update the sweeps being served. Concluded ones are read only in a survey, to cost an idle worker little."""
        for name, runner in list(self.runners.items()):
            try:
                if surveying or not runner.is_current or not runner.concluded:
                    runner.storage.refresh()
                if not runner.is_current:
                    self._abandon(self.runners.pop(name))
            except InputError:  # it can no longer be read; opening it again, below, says why
                self.runners.pop(name, None)
        names = [self._only] if self._only else []
        if surveying and not self._only:
            names = sweep_names(self._database)
        for name in names:
            try:
                if name not in self.runners:
                    self.runners[name] = SweepRunner(SweepStorage.open(self._database, name), self.name, self._pool)
            except InputError as error:
                if self._only:
                    raise
                self._troubles.note(name, str(error))

    def _abandon(self, runner: SweepRunner) -> None:
        """Drop the trials of a sweep that has been deleted, and this machine's copy of its table."""
        self._interrupt(runner, hand_back=True)
        shutil.rmtree(runner.files.root, ignore_errors=True)

    def _collect(self, slot: Slot) -> None:
        if slot.child.ready:
            try:
                answer = slot.child.result()
                if slot.claim:
                    self._settle(slot, answer)
            except DiedError as error:
                slot.host.restart(Outcome("failed", str(error), fault="death"))
            except HpoError:
                if slot.claim:  # a library that fails to load ahead of time will fail its trials instead
                    raise
        elif slot.claim and not slot.outcome and time.time() > slot.claim.overdue:
            slot.outcome = Outcome("failed", "it ran past budget.trial_time", seconds=time.time() - slot.claim.started)
            slot.host.restart(Outcome("waiting"))
        if slot.claim and slot.outcome:
            if runner := self.runners.get(slot.claim.sweep):
                runner.record(slot.claim, slot.outcome)
            slot.clear()

    def _settle(self, slot: Slot, outcome: Outcome) -> None:
        host = slot.host
        slot.outcome = host.relieve(slot, outcome) if outcome.fault == "memory" else outcome
        if slot.outcome.state == "waiting":
            self._say(f"{host.device} ran out of memory. It now runs at most {host.limit} trials at once.")
        elif outcome.fault == "context":  # nothing tells which of the card's trials broke it
            self._say(f"{host.device} failed, and its process starts again: {outcome.reason.splitlines()[0]}")
            host.restart(outcome)

    def _check_models(self, runner: SweepRunner) -> None:
        """Say which of a sweep's models this worker cannot serve. Raise if it has nothing else to do."""
        if not self._pool.hosts or runner.concluded:
            return
        storage = runner.storage
        problems = [
            f"{model} needs {package}, which is not installed here." for model, package in runner.unloadable.items()
        ]
        try:
            runner.files.trust.require(runner.refused.values())
        except NotAllowedError as error:
            problems.append(str(error))
        n_skipped = len(runner.unloadable) + len(runner.refused)
        if self._only and n_skipped == len(storage.sweep.spec.models):
            raise InputError(" ".join(problems))
        for problem in problems:
            self._troubles.tell_once(f"{storage.name}: {problem} This worker skips those trials.")
        if differences := version_differences(storage.sweep.versions):
            self._troubles.tell_once(
                f"{storage.name}: this worker has other library versions: {', '.join(differences)}."
            )
        if storage.missing_studies:
            self._troubles.tell_once(f"{storage.name}: {describe_missing(storage)}")

    def _wind_up(self, runner: SweepRunner, keeps_time: bool) -> bool:
        """End the sweep's trials if it is over, and conclude it. Return whether that is done."""
        storage = runner.storage
        clock = storage.clock
        if runner.concluded:
            return True
        # A trial shrinks to meet the deadline. One that still misses it is waited for only if it is the sole hope.
        late = bool(clock.deadline and storage.now() > clock.deadline and storage.count("complete"))
        if clock.stopped or late:
            self._interrupt(runner, hand_back=not late)
        if not runner.has_table:
            return False
        if late and keeps_time:
            return clock.concluded or runner.finalize(wait_for_others=False)
        return runner.settled and runner.finalize(wait_for_others=True)

    def _interrupt(self, runner: SweepRunner, *, hand_back: bool) -> None:
        for slot in self._pool.slots:
            if slot.claim and slot.claim.sweep == runner.storage.name:
                if slot.child.busy and self.leaving:
                    slot.host.kill()
                elif slot.child.busy:
                    slot.host.restart(Outcome("waiting"))
                if hand_back:
                    runner.hand_back(slot.claim)
                else:
                    outcome = Outcome("pruned", "it missed the deadline", seconds=time.time() - slot.claim.started)
                    runner.record(slot.claim, outcome)
                slot.clear()

    def _dispatch(self, runners: list[SweepRunner]) -> None:
        """Each free slot goes to the sweep that has had least of this worker."""
        slots = self._pool.slots

        def served(runner: SweepRunner) -> tuple[int, float]:
            return sum(bool(s.claim and s.claim.sweep == runner.storage.name) for s in slots), runner.seconds_served

        hopeful: dict[tuple[bool, bool], list[SweepRunner]] = {}  # by the kind of slot
        for slot in slots:
            left = hopeful.setdefault((slot.host.device == "cpu", slot.has_core), list(runners))
            while left and slot.free:
                runner = min(left, key=served)
                if claimed := runner.claim(slot):
                    slot.claim, slot.alone = claimed[0], slot.host.limit == 1
                    slot.child.call("hpo.tabular.trial:run_trial", claimed[1])
                else:
                    left.remove(runner)
        # A sweep that joins late starts level with the others, rather than owning the worker until it catches up.
        most = max((runner.seconds_served for runner in runners), default=0)
        for runner in runners:
            runner.seconds_served = max(runner.seconds_served, most - 60)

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


def stop_sweep(database: Database, name: str, say: Callable[[str], None]) -> SweepStorage:
    """Have every worker hand back its trials, and wait for the result."""
    storage = SweepStorage.open(database, name)
    with storage.locked():
        if storage.result_lost_members:
            storage.reopen()
        storage.put("clock", storage.clock.model_copy(update={"stopped": True}))
    with ProcessPool(0, "cpu", [], database.settings.trust) as pool:  # in case no worker is left to conclude it
        Worker(database, pool, name, say).run(keeps_time=True)
    return storage.refresh()
