"""A worker's processes: one for each CPU trial, one for all the trials on each GPU, and one that publishes."""

import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from multiprocessing.connection import wait
from typing import Self

from joblib import cpu_count

from hpo.processes.child import Child, spawn_without_gpu
from hpo.runtime.cards import Card, CardLane, CardSearch, has_driver, warn
from hpo.tabular.trial import Outcome
from hpo.trust import Trust
from trainers import DEFAULT_MODELS, FAMILIES
from trainers.contract import HUGE_TABLE
from trainers.devices import TRIALS_PER_GPU

_MIN_ROWS_FOR_THREADS = 25_000


@dataclass(frozen=True)
class Claim:
    sweep: str
    trial_id: int
    started: float
    overdue: float  # Unix time at which the trial counts as hung


@dataclass(eq=False)
class Slot:
    host: "DeviceProcess"
    child: Child
    claim: Claim | None = None
    outcome: Outcome | None = None  # kept until the database has it
    alone: bool = False  # its trial has the card to itself

    @property
    def has_core(self) -> bool:
        """A GPU's process has one core, so only its first slot may also take trials that run on the CPU."""
        return self is self.host.slots[0]

    @property
    def free(self) -> bool:
        return not self.child.busy and not self.claim and self.host.n_running < self.host.limit

    def clear(self) -> None:
        """Make the slot ready for its next trial."""
        if self.outcome:
            self.host.note(self.outcome)
        self.claim = None
        self.outcome = None


class DeviceProcess:
    """One process, and the trials that it runs at once: one on the CPU, or several on a card."""

    def __init__(self, device: str, children: Sequence[Child]) -> None:
        self.device = device
        self.slots = [Slot(self, child) for child in children]
        self.limit = len(children)

    @property
    def n_running(self) -> int:
        return sum(slot.claim is not None and slot.outcome is None for slot in self.slots)

    def kill(self) -> None:
        for slot in self.slots:
            slot.child.kill()

    def restart(self, fate: Outcome) -> None:
        """Replace the process. Trials that were still running get `fate`."""
        self.kill()
        for slot, child in zip(self.slots, self._start(), strict=True):
            slot.child = child
            if slot.claim and not slot.outcome:
                slot.outcome = replace(fate, seconds=time.time() - slot.claim.started)

    def _start(self) -> Sequence[Child]:
        return [spawn_without_gpu()]

    def relieve(self, slot: Slot, outcome: Outcome) -> Outcome:
        """Return what becomes of a trial that ran out of memory. On the CPU, nothing can be done for it."""
        return outcome

    def note(self, outcome: Outcome) -> None:
        """Learn from how a trial ended. On the CPU, there is nothing to learn."""


class GpuProcess(DeviceProcess):
    """The process of one card, which runs fewer trials at once when they run out of memory."""

    def __init__(self, card: Card, lanes: Sequence[CardLane], n_slots: int) -> None:
        super().__init__(card.device, lanes[:n_slots])
        self._card = card
        self._lanes = lanes  # the spare ones too, since closing a lane would end the process
        self._on_last_try = False

    def _start(self) -> Sequence[Child]:
        self._lanes = self._card.start(len(self.slots))
        return self._lanes

    def relieve(self, slot: Slot, outcome: Outcome) -> Outcome:
        """Have a trial that ran out of memory run again among fewer, then alone, and last in a new process."""
        if not slot.alone:
            self.limit = max(1, min(self.limit, self.n_running) - 1)
            return Outcome("waiting")
        had_new_process = sum(lane.n_trials for lane in self._lanes) == 1
        if not had_new_process:
            # Earlier trials leave memory behind, such as XGBoost's cache for each thread, that only this frees.
            self.restart(Outcome("waiting"))
            self._on_last_try = True
            return Outcome("waiting")
        self.limit = len(self.slots)  # the crowd was not to blame
        return replace(outcome, state="pruned", reason="it does not fit in the GPU's memory", traceback="")

    def note(self, outcome: Outcome) -> None:
        """Run a full set of trials again once a last try is over: what filled the card went with the old process."""
        if self._on_last_try and outcome.state != "waiting":
            self._on_last_try = False
            self.limit = len(self.slots)


def share_out(n_slots: int | None, n_cores: int, n_gpus: int, *, cpu_work: bool = True) -> tuple[int, list[int]]:
    """The trials to run at once on the CPU, and on each GPU. Each GPU's process takes a core."""
    spare, most = max(0, n_cores - n_gpus) * (cpu_work or not n_gpus), n_gpus * TRIALS_PER_GPU
    n_lanes = most if n_slots is None else min(most, n_slots - min(spare, n_slots // 2))
    lanes = [len(range(i, n_lanes, n_gpus)) for i in range(min(n_gpus, n_lanes))]
    return spare if n_slots is None else n_slots - n_lanes, lanes


class ProcessPool:
    """Start it early: its processes load their libraries while the caller reads the table."""

    def __init__(
        self,
        n_slots: int | None,
        device: str,
        models: Sequence[str] | None,
        trust: Trust,
        *,
        n_cores: int | None = None,
        all_cores: bool = False,
    ) -> None:
        """`models` is None for all. With `all_cores`, fewer slots than cores get several threads each."""
        self._n_cores = n_cores or int(cpu_count())  # it respects affinity and container quotas
        self._n_slots = n_slots
        self._all_cores = all_cores
        self._trust = trust
        self._needs_gpus = device == "cuda"
        self.models = models

        n_cpu_slots, _ = share_out(n_slots, self._n_cores, 0)
        self.hosts = [DeviceProcess("cpu", [spawn_without_gpu()]) for _ in range(n_cpu_slots)]
        known = [model for model in FAMILIES if model in (models or DEFAULT_MODELS)]
        for slot, model in zip(self.slots, itertools.cycle(known)):
            self._preload(slot, model)

        could_gain = bool({"mlp", "xgboost"} & set(known)) and has_driver()
        wants_gpus = self._needs_gpus or (device == "auto" and could_gain)
        self._search = CardSearch() if self.hosts and wants_gpus else None
        self.publisher = spawn_without_gpu()
        self.publisher.call("hpo.storage.client:warm_up")

    def _preload(self, slot: Slot, model: str) -> None:
        slot.child.call("hpo.tabular.trial:import_lean", FAMILIES[model].modules, self._trust)

    def find_gpus(self, say: Callable[[str], None] = warn) -> None:
        """Put every usable card to work, and report the others. Under `--device cuda` those are an error."""
        if self._search is None:
            return
        usable = self._search.finish(say, required=self._needs_gpus)
        self._search = None
        n_cpu_slots, n_lanes = share_out(self._n_slots, self._n_cores, len(usable), cpu_work=self.models != ["mlp"])
        self.shrink(n_cpu_slots)
        for i, (card, lanes) in enumerate(usable.items()):
            if i < len(n_lanes):
                host = GpuProcess(card, lanes, n_lanes[i])
                self.hosts.append(host)
                self._preload(host.slots[0], "mlp")
            else:
                lanes[0].kill()

    @property
    def slots(self) -> list[Slot]:
        """Those on GPUs first."""
        return [slot for host in sorted(self.hosts, key=lambda host: host.device == "cpu") for slot in host.slots]

    @property
    def device(self) -> str:
        return "cuda" if any(host.device != "cpu" for host in self.hosts) else "cpu"

    def count_threads(self, slot: Slot, n_rows: int) -> int:
        """For a trial on a table of this size; 0 if the slot sits it out.

        Each trial needs a working copy of the table, so on a huge one two CPU slots take the others' cores.
        """
        on_cpu = [host for host in self.hosts if host.device == "cpu"]
        each = max(1, self._n_cores // len(self.hosts)) if self._all_cores and n_rows >= _MIN_ROWS_FOR_THREADS else 1
        if n_rows < HUGE_TABLE or slot.host not in on_cpu:
            return each
        return max(1, min(self._n_cores, each * len(on_cpu)) // min(2, len(on_cpu))) if slot.host in on_cpu[:2] else 0

    def shrink(self, n_cpu_slots: int) -> None:
        for host in [host for host in self.hosts if host.device == "cpu"][n_cpu_slots:]:
            host.kill()
            self.hosts.remove(host)

    def wait(self, seconds: float) -> None:
        """Until a process has an answer, or for `seconds`."""
        wait([child.connection for child in self.children if child.busy], seconds)

    @property
    def children(self) -> list[Child]:
        return [*(slot.child for slot in self.slots), self.publisher]

    def close(self) -> None:
        if self._search:
            self._search.close()
        for child in self.children:
            child.kill()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
