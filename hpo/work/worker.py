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
from hpo.results.summary import describe_missing
from hpo.stores.database import Database, OutageError
from hpo.stores.ledger import Ledger, sweep_names
from hpo.trust import NotAllowedError
from hpo.work.child import DiedError
from hpo.work.crew import Crew, Slot
from hpo.work.duty import Duty
from hpo.work.libraries import version_differences
from hpo.work.trial import Outcome
from hpo.work.upkeep import Heartbeat, Publishing, Troubles

_TICK = 0.5  # seconds between looks at the database when nothing happens
_LEAVING_SECONDS = 5  # for MLflow; Docker kills after 10


class Worker:
    """Serves the sweep `only` until it is done, or else every sweep, for ever."""

    def __init__(self, database: Database, crew: Crew, only: str | None, say: Callable[[str], None]) -> None:
        self.name = f"{socket.gethostname()[:40]}-{os.getpid()}-{uuid.uuid4().hex[:8]}"
        self._database, self._crew, self._only, self._say = database, crew, only, say
        self.duties: dict[str, Duty] = {}
        self.leaving = False  # set from a signal handler
        self._troubles = Troubles(say)
        self._heartbeat = Heartbeat(self.name, crew, database.settings.heartbeat)
        self._publishing = Publishing(database.settings, crew, self._troubles)
        self._next_survey = 0.0

    @property
    def ledger(self) -> Ledger:
        """That of the one sweep served."""
        return self.duties[str(self._only)].ledger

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
                self._crew.wait(_TICK)
        finally:
            self._leave()

    def _tick(self, keeps_time: bool) -> bool:
        for slot in self._crew.slots:
            self._collect(slot)
        surveying = time.time() > self._next_survey
        if surveying:
            self._next_survey = time.time() + self._database.settings.heartbeat
        self._find_duties(surveying)
        unfinished = []
        for name, duty in self.duties.items():
            try:
                if surveying:
                    self._check_models(duty)
                    duty.recover()
                if not self._wind_up(duty, keeps_time):
                    unfinished.append(duty)
                self._troubles.note(name, None)
            except HpoError as error:  # its files cannot be fetched just now
                waiting_is_no_use = self._only and isinstance(error, InputError)
                if keeps_time or waiting_is_no_use or isinstance(error, OutageError):
                    raise
                self._troubles.note(name, f"{error}. Trying again.")
                unfinished.append(duty)
        ready = [duty for duty in unfinished if duty.is_current and duty.has_table]
        self._dispatch([duty for duty in ready if duty.ledger.name not in self._troubles])
        self._publishing.advance(self.duties.values())
        self._heartbeat.hold(self.duties.values(), unfinished)
        if not self._only or unfinished:
            return False
        if not self.duties[self._only].needs_publishing:
            return True
        if self._publishing.refusal and not keeps_time:
            raise self._publishing.refusal
        return keeps_time and self._publishing.hopeless

    def _find_duties(self, surveying: bool) -> None:
        """Update the sweeps being served. Concluded ones are read only in a survey, to cost an idle worker little."""
        for name, duty in list(self.duties.items()):
            try:
                if surveying or not duty.is_current or not duty.concluded:
                    duty.ledger.refresh()
                if not duty.is_current:
                    self._abandon(self.duties.pop(name))
            except InputError:  # it can no longer be read; opening it again, below, says why
                self.duties.pop(name, None)
        names = [self._only] if self._only else []
        if surveying and not self._only:
            names = sweep_names(self._database)
        for name in names:
            try:
                if name not in self.duties:
                    self.duties[name] = Duty(Ledger.open(self._database, name), self.name, self._crew)
            except InputError as error:
                if self._only:
                    raise
                self._troubles.note(name, str(error))

    def _abandon(self, duty: Duty) -> None:
        """Drop the trials of a sweep that has been deleted, and this machine's copy of its table."""
        self._interrupt(duty, hand_back=True)
        shutil.rmtree(duty.files.root, ignore_errors=True)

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
            if duty := self.duties.get(slot.claim.sweep):
                duty.record(slot.claim, slot.outcome)
            slot.clear()

    def _settle(self, slot: Slot, outcome: Outcome) -> None:
        host = slot.host
        slot.outcome = host.relieve(slot, outcome) if outcome.fault == "memory" else outcome
        if slot.outcome.state == "waiting":
            self._say(f"{host.device} ran out of memory. It now runs at most {host.limit} trials at once.")
        elif outcome.fault == "context":  # nothing tells which of the card's trials broke it
            self._say(f"{host.device} failed, and its process starts again: {outcome.reason.splitlines()[0]}")
            host.restart(outcome)

    def _check_models(self, duty: Duty) -> None:
        """Say which of a sweep's models this worker cannot serve. Raise if it has nothing else to do."""
        if not self._crew.hosts or duty.concluded:
            return
        ledger = duty.ledger
        problems = [
            f"{model} needs {package}, which is not installed here." for model, package in duty.unloadable.items()
        ]
        try:
            duty.files.trust.require(duty.refused.values())
        except NotAllowedError as error:
            problems.append(str(error))
        n_skipped = len(duty.unloadable) + len(duty.refused)
        if self._only and n_skipped == len(ledger.sweep.spec.models):
            raise InputError(" ".join(problems))
        for problem in problems:
            self._troubles.tell_once(f"{ledger.name}: {problem} This worker skips those trials.")
        if differences := version_differences(ledger.sweep.versions):
            self._troubles.tell_once(
                f"{ledger.name}: this worker has other library versions: {', '.join(differences)}."
            )
        if ledger.missing_studies:
            self._troubles.tell_once(f"{ledger.name}: {describe_missing(ledger)}")

    def _wind_up(self, duty: Duty, keeps_time: bool) -> bool:
        """End the sweep's trials if it is over, and conclude it. Return whether that is done."""
        ledger = duty.ledger
        clock = ledger.clock
        if duty.concluded:
            return True
        # A trial shrinks to meet the deadline. One that still misses it is waited for only if it is the sole hope.
        late = bool(clock.deadline and ledger.now() > clock.deadline and ledger.count("complete"))
        if clock.stopped or late:
            self._interrupt(duty, hand_back=not late)
        if not duty.has_table:
            return False
        if late and keeps_time:
            return clock.concluded or duty.conclude(wait_for_others=False)
        return duty.settled and duty.conclude(wait_for_others=True)

    def _interrupt(self, duty: Duty, *, hand_back: bool) -> None:
        for slot in self._crew.slots:
            if slot.claim and slot.claim.sweep == duty.ledger.name:
                if slot.child.busy and self.leaving:
                    slot.host.kill()
                elif slot.child.busy:
                    slot.host.restart(Outcome("waiting"))
                if hand_back:
                    duty.hand_back(slot.claim)
                else:
                    outcome = Outcome("pruned", "it missed the deadline", seconds=time.time() - slot.claim.started)
                    duty.record(slot.claim, outcome)
                slot.clear()

    def _dispatch(self, duties: list[Duty]) -> None:
        """Each free slot goes to the sweep that has had least of this worker."""
        slots = self._crew.slots

        def served(duty: Duty) -> tuple[int, float]:
            return sum(bool(s.claim and s.claim.sweep == duty.ledger.name) for s in slots), duty.seconds_served

        hopeful: dict[tuple[bool, bool], list[Duty]] = {}  # by the kind of slot
        for slot in slots:
            left = hopeful.setdefault((slot.host.device == "cpu", slot.has_core), list(duties))
            while left and slot.free:
                duty = min(left, key=served)
                if claimed := duty.claim(slot):
                    slot.claim, slot.alone = claimed[0], slot.host.limit == 1
                    slot.child.call("hpo.work.trial:run_trial", claimed[1])
                else:
                    left.remove(duty)
        # A sweep that joins late starts level with the others, rather than owning the worker until it catches up.
        most = max((duty.seconds_served for duty in duties), default=0)
        for duty in duties:
            duty.seconds_served = max(duty.seconds_served, most - 60)

    def _leave(self) -> None:
        """Record what finished, hand back what did not, and give MLflow a few seconds for the rest."""
        self.leaving = True
        give_up = time.time() + _LEAVING_SECONDS
        with suppress(HpoError):  # whatever is left undone, the other workers recover
            for slot in self._crew.slots:
                with suppress(HpoError):
                    self._collect(slot)
            for duty in self.duties.values():
                self._interrupt(duty, hand_back=True)
            while time.time() < give_up and not self._publishing.hopeless:
                if not self._publishing.advance(self.duties.values()):
                    break
                self._crew.wait(0.1)
            self._heartbeat.stop()
            for duty in self.duties.values():
                if self.name in duty.ledger.refresh().workers:
                    duty.ledger.sign_off(self.name)
        self._heartbeat.stop()


def stop_sweep(database: Database, name: str, say: Callable[[str], None]) -> Ledger:
    """Have every worker hand back its trials, and wait for the result."""
    ledger = Ledger.open(database, name)
    with ledger.locked():
        if ledger.result_lost_members:
            ledger.reopen()
        ledger.put("clock", ledger.clock.model_copy(update={"stopped": True}))
    with Crew(0, "cpu", [], database.settings.trust) as crew:  # in case no worker is left to conclude it
        Worker(database, crew, name, say).run(keeps_time=True)
    return ledger.refresh()
