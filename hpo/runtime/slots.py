"""The processes that run trials. One on the CPU has one slot, and one on a GPU has several."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from hpo.errors import HpoError
from hpo.processes.child import Child, DiedError, spawn_without_gpu
from hpo.runtime.cards import OWN_CARD, Card
from hpo.runtime.trial import Job, run_trial
from hpo.storage.trials import Outcome


@dataclass(frozen=True)
class Assignment:
    """The trial that a slot is running."""

    sweep: str
    trial_id: int
    started: float  # Unix time
    overdue: float  # Unix time at which the trial counts as hung

    @property
    def seconds(self) -> float:
        """How long the trial has had."""
        return time.time() - self.started


@dataclass(eq=False)
class Slot:
    """A place for one trial at a time."""

    process: "DeviceProcess"
    child: Child
    assignment: Assignment | None = None
    outcome: Outcome | None = None  # kept until the database has it
    alone: bool = False  # its trial has the device to itself

    @property
    def has_core(self) -> bool:
        """Whether it may take trials that run on the CPU. A GPU's process has one core, for its first slot."""
        return self is self.process.slots[0]

    @property
    def free(self) -> bool:
        """Whether it can start a trial now."""
        return not self.child.busy and not self.assignment and self.process.n_running < self.process.limit

    def serves(self, sweep: str) -> bool:
        """Return whether it has a trial of this sweep."""
        return self.assignment is not None and self.assignment.sweep == sweep

    def start(self, assignment: Assignment, job: Job) -> None:
        """Start a trial."""
        self.assignment = assignment
        self.alone = self.process.limit == 1
        self.child.call(run_trial, self.process.admit(job))

    def poll(self, say: Callable[[str], None]) -> None:
        """Set `outcome` if the trial has ended, its process has died, or it has run out of time."""
        if self.child.ready:
            self._take_answer(say)
        elif self.assignment and not self.outcome and time.time() > self.assignment.overdue:
            self.outcome = Outcome("failed", reason="it ran past budget.trial_time", seconds=self.assignment.seconds)
            self.process.restart(Outcome("waiting"))

    def _take_answer(self, say: Callable[[str], None]) -> None:
        try:
            answer = self.child.result()
        except DiedError as error:
            self.process.restart(Outcome("failed", reason=str(error), fault="death"))
        except HpoError:
            if self.assignment:  # a library that fails to load ahead of time will fail its trials instead
                raise
        else:
            if self.assignment:
                self.process.end_trial(self, answer, say)

    def clear(self) -> None:
        """Make the slot ready for its next trial."""
        if self.outcome:
            self.process.note(self.outcome)
        self.assignment = None
        self.outcome = None


class DeviceProcess:
    """One process on the CPU. `GpuProcess` overrides what differs on a card."""

    def __init__(self, device: str, children: Sequence[Child]) -> None:
        self.device = device
        self.slots = [Slot(self, child) for child in children]
        self.limit = len(children)  # on the trials that it runs at once

    @property
    def on_cpu(self) -> bool:
        """Whether it has no GPU."""
        return self.device == "cpu"

    @property
    def n_running(self) -> int:
        """How many of its trials have not ended."""
        return sum(slot.assignment is not None and slot.outcome is None for slot in self.slots)

    def kill(self) -> None:
        """End the process at once."""
        for slot in self.slots:
            slot.child.kill()

    def restart(self, fate: Outcome) -> None:
        """Replace the process. Trials that were still running get `fate`."""
        self.kill()
        for slot, child in zip(self.slots, self._spawn(), strict=True):
            slot.child = child
            if slot.assignment and not slot.outcome:
                slot.outcome = replace(fate, seconds=slot.assignment.seconds)

    def _spawn(self) -> Sequence[Child]:
        return [spawn_without_gpu()]

    def admit(self, job: Job) -> Job:
        """Return a job that is about to start, as this process must get it."""
        return job

    def end_trial(self, slot: Slot, outcome: Outcome, say: Callable[[str], None]) -> None:
        """Give a slot the outcome that its trial has returned."""
        slot.outcome = outcome

    def note(self, outcome: Outcome) -> None:
        """Learn from an outcome that has been stored. On the CPU, there is nothing to learn."""


class GpuProcess(DeviceProcess):
    """The process of one card. It runs fewer trials at once when they run out of memory."""

    def __init__(self, card: Card, lanes: Sequence[Child], n_slots: int) -> None:
        super().__init__(card.device, lanes[:n_slots])
        self._card = card
        self._spare_lanes = lanes[n_slots:]  # kept open, since closing a lane would end the process
        self._n_started = 0  # trials on the card, since the process began
        self._on_last_try = False

    def _spawn(self) -> Sequence[Child]:
        self._spare_lanes = []
        self._n_started = 0
        return self._card.start(len(self.slots))

    def admit(self, job: Job) -> Job:
        """Return the job with the card under the name that the process has for it."""
        if job.device != self.device:
            return job
        self._n_started += 1
        return replace(job, device=OWN_CARD)

    def end_trial(self, slot: Slot, outcome: Outcome, say: Callable[[str], None]) -> None:
        """Give a slot its outcome, and mend whatever the trial met on the card."""
        if outcome.device == OWN_CARD:
            outcome = replace(outcome, device=self.device)
        slot.outcome = self._relieve(slot, outcome) if outcome.fault == "memory" else outcome
        if slot.outcome.state == "waiting":
            say(f"{self.device} ran out of memory. It now runs at most {self.limit} trials at once.")
        elif outcome.fault == "context":  # nothing tells which of the card's trials broke it
            say(f"{self.device} failed, and its process starts again: {outcome.reason.splitlines()[0]}")
            self.restart(outcome)

    def _relieve(self, slot: Slot, outcome: Outcome) -> Outcome:
        """Have a trial that ran out of memory run again among fewer, then alone, and last in a new process."""
        if not slot.alone:
            self.limit = max(1, min(self.limit, self.n_running) - 1)
            return Outcome("waiting")
        if self._n_started > 1:
            # Earlier trials leave memory behind, such as XGBoost's cache for each thread, that only this frees.
            self.restart(Outcome("waiting"))
            self._on_last_try = True
            return Outcome("waiting")
        self.limit = len(self.slots)  # the other trials were not to blame
        return replace(outcome, state="pruned", reason="it does not fit in the GPU's memory", traceback="")

    def note(self, outcome: Outcome) -> None:
        """Run a full set of trials again once a last try is over: what filled the card went with the old process."""
        if self._on_last_try and outcome.state != "waiting":
            self._on_last_try = False
            self.limit = len(self.slots)
