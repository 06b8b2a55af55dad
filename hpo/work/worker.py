"""The worker's loop: keep every slot training, keep both stores informed, and ride out their outages."""

import os
import socket
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress

from hpo.errors import HpoError, InputError
from hpo.stores.database import Database, OutageError
from hpo.stores.ledger import Ledger, sweep_names
from hpo.stores.records import Presence
from hpo.work.child import Child, DiedError
from hpo.work.crew import Crew, Slot
from hpo.work.duty import Duty
from hpo.work.trial import Outcome

_TICK = 0.5  # seconds between looks at the database when nothing happens
_RETRY_MLFLOW = 2.0


class Worker:
    """Serves the sweep `only` until it is done, or else every sweep, for ever."""

    def __init__(self, database: Database, crew: Crew, only: str | None, say: Callable[[str], None]) -> None:
        self.name = f"{socket.gethostname()[:40]}-{os.getpid()}-{uuid.uuid4().hex[:4]}"
        self._database, self._crew, self._only, self._say = database, crew, only, say
        self.duties: dict[str, Duty] = {}
        self.leaving = False  # set from a signal handler
        self._gone = threading.Event()
        self._beating: dict[str, list[int]] = {}
        self._next_recovery = self._next_publish = 0.0
        self._published_at = time.time()
        self._troubles: dict[str, str] = {}

    @property
    def ledger(self) -> Ledger:
        """That of the one sweep served."""
        return self.duties[str(self._only)].ledger

    def run(self, on_tick: Callable[[], None] = lambda: None, *, keeps_time: bool = False) -> None:
        """With `keeps_time`, end at the sweep's deadline whatever other workers and MLflow are doing."""
        threading.Thread(target=self._keep_beating, daemon=True).start()
        try:
            while not self.leaving:
                try:
                    done = self._tick(keeps_time)
                    self._trouble("database", None)
                except OutageError as error:
                    self._trouble("database", f"{error}. Waiting for it.")
                    # Everyone's heartbeats are old now. They get time to come back before any is taken for dead.
                    done, self._next_recovery = False, time.time() + self._database.settings.grace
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
        self._find_duties()
        if recovering := time.time() > self._next_recovery:
            self._next_recovery = time.time() + self._database.settings.heartbeat
        unfinished = []
        for duty in self.duties.values():
            try:
                if recovering:
                    duty.recover()
                if not self._wind_up(duty, keeps_time):
                    unfinished.append(duty)
                self._trouble(duty.ledger.name, None)
            except OutageError:
                raise
            except HpoError as error:  # its files cannot be fetched just now
                if keeps_time:
                    raise
                self._trouble(duty.ledger.name, f"{error}. Trying again.")
                unfinished.append(duty)
        self._dispatch([duty for duty in unfinished if duty.has_table and duty.ledger.name not in self._troubles])
        self._publish()
        self._note_heartbeats(unfinished)
        if not self._only or unfinished:
            return False
        return not self.duties[self._only].needs_publishing or (keeps_time and self._gave_up_on_mlflow())

    def _find_duties(self) -> None:
        names = [self._only] if self._only else sweep_names(self._database)
        for name in names:
            if name in self.duties:
                self.duties[name].ledger.refresh()
                continue
            try:
                self.duties[name] = Duty(Ledger.open(self._database, name), self.name, self._crew)
            except InputError as error:
                if self._only:
                    raise
                self._trouble(name, str(error))
        self.duties = {name: duty for name, duty in self.duties.items() if name in names}

    def _collect(self, slot: Slot) -> None:
        if slot.child.ready:
            try:
                answer = slot.child.result()
                slot.outcome = answer if slot.claim else None
            except DiedError as error:
                slot.restart()
                if slot.claim:
                    slot.outcome, slot.died = (
                        Outcome("failed", str(error), seconds=time.time() - slot.claim.started),
                        True,
                    )
            except HpoError:
                if slot.claim:  # a library that fails to load ahead of time will fail its trials instead
                    raise
        elif slot.claim and not slot.outcome and time.time() > slot.claim.overdue:
            slot.restart()
            slot.outcome = Outcome("failed", "it ran past budget.trial_time", seconds=time.time() - slot.claim.started)
        if slot.claim and slot.outcome:
            if duty := self.duties.get(slot.claim.sweep):
                duty.record(slot.claim, slot.outcome, retry=slot.died)
            slot.clear()

    def _wind_up(self, duty: Duty, keeps_time: bool) -> bool:
        """End the sweep's trials if it is over, and conclude it. Return whether that is done."""
        ledger, clock = duty.ledger, duty.ledger.clock
        # A trial shrinks to meet the deadline. One that still misses it is waited for only if it is the sole hope.
        late = bool(clock.deadline and time.time() > clock.deadline and ledger.having("complete"))
        if clock.stopped or late:
            self._hand_back(duty)
            if ledger.result and not ledger.having("running"):
                return True  # with no need for the table
        if not duty.has_table:
            return False
        if late and keeps_time:
            return duty.conclude(wait_for_others=False)
        return duty.settled and duty.conclude(wait_for_others=True)

    def _hand_back(self, duty: Duty) -> None:
        for slot in self._crew.slots:
            if slot.claim and slot.claim.sweep == duty.ledger.name:
                if slot.child.busy:
                    slot.child.kill() if self.leaving else slot.restart()
                duty.hand_back(slot.claim)
                slot.clear()

    def _dispatch(self, duties: list[Duty]) -> None:
        """Each free slot goes to the sweep that has had least of this worker."""
        slots = self._crew.slots

        def served(duty: Duty) -> tuple[int, float]:
            return sum(bool(s.claim and s.claim.sweep == duty.ledger.name) for s in slots), duty.seconds_served

        for slot in slots:
            while duties and not slot.child.busy and not slot.claim:
                duty = min(duties, key=served)
                if claimed := duty.claim():
                    slot.claim = claimed[0]
                    slot.child.call("hpo.work.trial:run_trial", claimed[1])
                else:
                    duties.remove(duty)
        # A sweep that joins late starts level with the others, rather than owning the worker until it catches up.
        most = max((duty.seconds_served for duty in duties), default=0)
        for duty in duties:
            duty.seconds_served = max(duty.seconds_served, most - 60)

    def _publish(self) -> None:
        crew = self._crew
        if crew.publisher.ready:
            try:
                crew.publisher.result()
                self._trouble("mlflow", None)
            except HpoError as error:
                if isinstance(error, DiedError):
                    crew.publisher.kill()
                    crew.publisher = Child()
                self._trouble("mlflow", f"{error}\nTraining goes on; trials are kept here until MLflow takes them.")
                self._next_publish = time.time() + _RETRY_MLFLOW
            for duty in self.duties.values():
                duty.ledger.refresh()
        if not crew.publisher.busy and time.time() > self._next_publish:
            if names := [name for name, duty in self.duties.items() if duty.needs_publishing]:
                self._published_at = time.time()
                crew.publisher.call("hpo.stores.tracker:publish_all", self._database.settings, names)

    def _gave_up_on_mlflow(self) -> bool:
        """A database on this machine is always waited for. A server gets ten seconds."""
        stalled = self._crew.publisher.busy and time.time() > self._published_at + 10
        return "mlflow" in self._troubles or (stalled and bool(self._database.settings.tracking_server))

    def _trouble(self, topic: str, message: str | None) -> None:
        """Say when something stops working, and when it works again, but not on every try."""
        if message and topic not in self._troubles:
            self._troubles[topic] = message
            self._say(message)
        elif not message and self._troubles.pop(topic, None):
            self._say(f"{topic}: working again.")

    def _note_heartbeats(self, unfinished: list[Duty]) -> None:
        """Tell the heartbeat thread what this worker holds: running trials, and finished ones not yet published."""
        beating = {}
        for name, duty in self.duties.items():
            held = [slot.claim.trial_id for slot in self._crew.slots if slot.claim and slot.claim.sweep == name]
            held += [trial.id for trial in duty.ledger.unpublished(duty.files.owner)]
            if held or duty in unfinished:
                beating[name] = held
        joined, self._beating = beating.keys() - self._beating.keys(), beating
        if joined:
            self._beat()

    def _beat(self) -> None:
        presence = Presence(seen=time.time(), slots=len(self._crew.slots), device=self._crew.device)
        for name, held in self._beating.items():
            if duty := self.duties.get(name):
                duty.ledger.beat(held, self.name, presence)

    def _keep_beating(self) -> None:
        while not self._gone.wait(self._database.settings.heartbeat):
            with suppress(HpoError):  # the main loop meets the same trouble, and reports it
                self._beat()

    def _leave(self) -> None:
        """Record what finished, hand back what did not, and give MLflow a few seconds for the rest."""
        interrupted, self.leaving, give_up = self.leaving, True, time.time() + 5
        with suppress(HpoError):  # whatever is left undone, the other workers recover
            for slot in self._crew.slots:
                with suppress(HpoError):
                    self._collect(slot)
            for duty in self.duties.values():
                self._hand_back(duty)
            while interrupted and time.time() < give_up and "mlflow" not in self._troubles:
                self._publish()
                if not any(duty.needs_publishing for duty in self.duties.values()):
                    break
                self._crew.wait(0.1)
            self._gone.set()
            for duty in self.duties.values():
                if self.name in duty.ledger.refresh().workers:
                    with duty.ledger.locked():
                        duty.ledger.put(f"worker.{self.name}", None)
        self._gone.set()
