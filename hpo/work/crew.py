"""A worker's processes: one for each trial that it runs at once, and one that publishes to MLflow."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from typing import Self

from joblib import cpu_count

from hpo.work.child import Child
from hpo.work.trial import Outcome


@dataclass(frozen=True)
class Claim:
    sweep: str
    trial_id: int
    started: float
    overdue: float  # Unix time at which the trial counts as hung


@dataclass
class Slot:
    child: Child = field(default_factory=Child)
    claim: Claim | None = None
    outcome: Outcome | None = None  # kept until the database has it
    died: bool = False

    def restart(self) -> None:
        self.child.kill()
        self.child = Child()

    def clear(self) -> None:
        self.claim, self.outcome, self.died = None, None, False


class Crew:
    """Start it early: its processes load their libraries while the caller reads the table."""

    def __init__(self, n_slots: int | None, device: str, models: Sequence[str], *, all_cores: bool = False) -> None:
        """With `all_cores`, fewer slots than cores get several threads each."""
        n_cores = int(cpu_count())  # it respects affinity and container quotas
        self.device, self.models = device, models
        self.slots = [Slot() for _ in range(n_cores if n_slots is None else n_slots)]
        self._n_cores = n_cores if all_cores else 1
        for i, slot in enumerate(self.slots):
            if device == "cuda" and i == 0:
                slot.child.call("hpo.work.trial:require_cuda")
            else:
                slot.child.call("hpo.work.trial:import_family", models[i % len(models)])
        self.publisher = Child()
        self.publisher.call("hpo.stores.tracker:warm_up")

    @property
    def n_threads(self) -> int:
        return max(1, self._n_cores // max(1, len(self.slots)))

    def shrink(self, n_slots: int) -> None:
        while len(self.slots) > n_slots:
            self.slots.pop().child.kill()

    def check_device(self) -> None:
        """Raise now if a GPU was asked for and there is none."""
        if self.device == "cuda" and self.slots:
            self.slots[0].child.result()

    def wait(self, seconds: float) -> None:
        """Until a process has an answer, or for `seconds`."""
        wait([child.connection for child in self._children() if child.busy], seconds)

    def _children(self) -> list[Child]:
        return [*(slot.child for slot in self.slots), self.publisher]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for child in self._children():
            child.kill()
