"""What a worker keeps going beside its trials: heartbeats, publishing, and word of outages."""

import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress

from hpo.errors import HpoError
from hpo.settings import Settings
from hpo.stores.records import Presence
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
        self._worker, self._crew, self._interval = worker, crew, interval
        self._held: dict[Duty, list[int]] = {}
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._keep_beating, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(1)

    def hold(self, duties: Collection[Duty], unfinished: Collection[Duty]) -> None:
        held = {}
        for duty in duties:
            ids = [s.claim.trial_id for s in self._crew.slots if s.claim and s.claim.sweep == duty.ledger.name]
            ids += [trial.id for trial in duty.ledger.unpublished(duty.files.owner)]
            if ids or duty in unfinished:
                held[duty] = ids
        joined, self._held = held.keys() - self._held.keys(), held
        if joined:
            self._beat()

    def _beat(self) -> None:
        presence = Presence(seen=time.time(), slots=len(self._crew.slots), device=self._crew.device)
        for duty, ids in self._held.items():
            duty.ledger.beat(ids, self._worker, presence)

    def _keep_beating(self) -> None:
        while not self._stopped.wait(self._interval):
            with suppress(HpoError):  # the main loop meets the same trouble, and reports it
                self._beat()


class Publishing:
    """Keeps the crew's publisher at work, however long MLflow is down."""

    def __init__(self, settings: Settings, crew: Crew, troubles: Troubles) -> None:
        self._settings, self._crew, self._troubles = settings, crew, troubles
        self._not_before, self._heard = 0.0, time.time()
        self._left = 0

    def advance(self, duties: Collection[Duty]) -> bool:
        """Return whether anything is left to publish."""
        crew = self._crew
        if crew.publisher.ready:
            try:
                crew.publisher.result()
                self._troubles.note("MLflow", None)
            except HpoError as error:
                if isinstance(error, DiedError):
                    crew.publisher.kill()
                    crew.publisher = spawn()[0]
                self._troubles.note("MLflow", f"{error}\nTraining goes on; trials wait here until MLflow takes them.")
                self._not_before = time.time() + _RETRY_SECONDS
            for duty in duties:
                if duty.needs_publishing:
                    duty.ledger.refresh()
        behind = {duty.ledger.name: duty.ledger.sweep.key for duty in duties if duty.needs_publishing}
        left = sum(len(duty.ledger.unpublished(duty.files.owner)) for duty in duties)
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
