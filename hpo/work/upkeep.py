"""What a worker keeps going beside its trials: heartbeats, publishing, and word of outages."""

import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress

from hpo.errors import HpoError, InputError
from hpo.settings import Settings
from hpo.work.child import DiedError, spawn
from hpo.work.crew import Crew
from hpo.work.duty import Duty

_RETRY_SECONDS = 2
_STALLED_SECONDS = 10


class Troubles:
    """Says when something stops working, and when it works again, but not on every try."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._topics: set[str] = set()

    def __contains__(self, topic: str) -> bool:
        return topic in self._topics

    def tell_once(self, message: str) -> None:
        """Say something that will not change, unless it has been said."""
        self.note(message, message)

    def note(self, topic: str, message: str | None) -> None:
        if message and topic not in self._topics:
            self._topics.add(topic)
            self._say(message)
        elif not message and topic in self._topics:
            self._topics.remove(topic)
            self._say(f"{topic} works again.")


class Heartbeat:
    """Beats for running trials, and for finished ones until MLflow has them: their files die with the worker too."""

    def __init__(self, worker: str, crew: Crew, interval: float) -> None:
        self._worker = worker
        self._crew = crew
        self._interval = interval
        self._lock = threading.Lock()  # so that no beat lands after the worker has signed off
        self._held: dict[Duty, list[int]] = {}
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._keep_beating, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(1)

    def hold(self, duties: Collection[Duty], unfinished: Collection[Duty]) -> None:
        """From now on, beat for the sweeps that are unfinished or have trials here, and sign off from the others."""
        held = {}
        for duty in duties:
            trial_ids = duty.claimed + [trial.id for trial in duty.files.unpublished()]
            if trial_ids or duty in unfinished:
                held[duty] = trial_ids
        joined = held.keys() - self._held.keys()
        left = self._held.keys() - held.keys()
        for duty in joined:
            duty.ledger.upgrade()  # format 1 has no place for this worker's presence
        self._held = held
        for duty in left:
            with self._lock:
                duty.ledger.sign_off(self._worker)
        if joined:
            self._beat()

    def _beat(self) -> None:
        with self._lock:
            for duty, trial_ids in self._held.items():
                duty.ledger.beat(trial_ids, self._worker, slots=len(self._crew.slots), device=self._crew.device)

    def _keep_beating(self) -> None:
        while not self._stopped.wait(self._interval):
            with suppress(HpoError):  # the main loop meets the same trouble, and reports it
                self._beat()


class Publishing:
    """Keeps the crew's publisher at work, however long MLflow is down."""

    def __init__(self, settings: Settings, crew: Crew, troubles: Troubles) -> None:
        self._settings = settings
        self._crew = crew
        self._troubles = troubles
        self._not_before = 0.0
        self._heard = time.time()
        self._left = 0
        self.refusal: InputError | None = None  # why the last try failed, if waiting will not mend it

    def _collect(self) -> None:
        """Take the publisher's answer, and say what went wrong."""
        crew = self._crew
        try:
            error = next(iter((crew.publisher.result() or {}).values()), None)
        except HpoError as raised:
            error = raised
        if isinstance(error, DiedError):
            crew.publisher.kill()
            crew.publisher = spawn()[0]
        self.refusal = error if isinstance(error, InputError) else None
        if error is None:
            self._troubles.note("MLflow", None)
        else:
            self._troubles.note("MLflow", f"{error}\nTraining goes on; trials wait here until MLflow takes them.")
            self._not_before = time.time() + _RETRY_SECONDS

    def advance(self, duties: Collection[Duty]) -> bool:
        """Start the publisher on whatever is left to publish, and return whether there is any."""
        crew = self._crew
        if crew.publisher.ready:
            self._collect()
            for duty in duties:
                if duty.is_current and duty.needs_publishing:
                    duty.ledger.refresh()
        duties = [duty for duty in duties if duty.is_current]
        behind = {duty.ledger.name: duty.files.key for duty in duties if duty.needs_publishing}
        left = sum(len(duty.files.unpublished()) for duty in duties)
        if left < self._left or not crew.publisher.busy:
            self._heard = time.time()
        self._left = left
        if behind and not crew.publisher.busy and time.time() > self._not_before:
            crew.publisher.call("hpo.stores.tracker:publish_all", self._settings, behind)
        return bool(behind)

    @property
    def hopeless(self) -> bool:
        """Not worth waiting for: the last try failed, or a server has gone quiet."""
        stalled = bool(self._settings.tracking_server) and time.time() > self._heard + _STALLED_SECONDS
        return stalled or "MLflow" in self._troubles
