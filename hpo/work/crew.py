"""A worker's processes: one for each CPU trial, one for all the trials on each GPU, and one that publishes."""

import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from multiprocessing.connection import wait
from pathlib import Path
from typing import Self

from joblib import cpu_count

from hpo.errors import InputError
from hpo.trust import Trust
from hpo.work.child import Child, spawn
from hpo.work.trial import Outcome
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
    host: "Host"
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
        self.claim, self.outcome = None, None


class Host:
    """One process, and the trials that it runs at once."""

    def __init__(self, device: str, children: Sequence[Child]) -> None:
        self.device, self.slots, self.limit = device, [Slot(self, child) for child in children], len(children)

    @property
    def n_running(self) -> int:
        return sum(slot.claim is not None and slot.outcome is None for slot in self.slots)

    def kill(self) -> None:
        for slot in self.slots:
            slot.child.kill()

    def restart(self, fate: Outcome) -> None:
        """Trials that were still running get `fate`."""
        self.kill()
        for slot, child in zip(self.slots, spawn(len(self.slots)), strict=True):
            slot.child = child
            if slot.claim and not slot.outcome:
                slot.outcome = replace(fate, seconds=time.time() - slot.claim.started)

    def relieve(self, slot: Slot, outcome: Outcome) -> Outcome:
        """What becomes of a trial that ran out of GPU memory: it runs again among fewer, until it is alone."""
        if slot.alone:
            self.limit = len(self.slots)  # the crowd was not to blame
            return replace(outcome, state="pruned", reason="it does not fit in the GPU's memory", traceback="")
        self.limit = max(1, min(self.limit, self.n_running) - 1)
        return Outcome("waiting")


def share_out(n_slots: int | None, n_cores: int, n_gpus: int, *, cpu_work: bool = True) -> tuple[int, list[int]]:
    """The trials to run at once on the CPU, and on each GPU. Each GPU's process takes a core."""
    spare, most = max(0, n_cores - n_gpus) * (cpu_work or not n_gpus), n_gpus * TRIALS_PER_GPU
    n_lanes = most if n_slots is None else min(most, n_slots - min(spare, n_slots // 2))
    lanes = [len(range(i, n_lanes, n_gpus)) for i in range(min(n_gpus, n_lanes))]
    return spare if n_slots is None else n_slots - n_lanes, lanes


def _has_driver() -> bool:
    """Asking PyTorch takes seconds, which a machine without NVIDIA's driver is spared."""
    return Path("/dev/nvidiactl").exists() or shutil.which("nvidia-smi") is not None


class Crew:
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
        self._wanted, self._n_slots, self._all_cores, self._trust, self.models = (
            device,
            n_slots,
            all_cores,
            trust,
            models,
        )
        self.hosts = [Host("cpu", spawn()) for _ in range(share_out(n_slots, self._n_cores, 0)[0])]
        known = [model for model in FAMILIES if model in (models or DEFAULT_MODELS)]
        for i, slot in enumerate(self.slots if known else ()):
            self._preload(slot, known[i % len(known)])
        self._probe: list[Child] = []
        could_gain = bool({"mlp", "xgboost"} & set(known)) and _has_driver()
        if self.hosts and (device == "cuda" or (device == "auto" and could_gain)):
            self._probe = spawn(TRIALS_PER_GPU)
            self._probe[0].call("trainers.devices:count_gpus")
        self.publisher = spawn()[0]
        self.publisher.call("hpo.stores.client:warm_up")

    def _preload(self, slot: Slot, model: str) -> None:
        slot.child.call("hpo.work.trial:import_lean", FAMILIES[model].modules, self._trust)

    def find_gpus(self) -> None:
        """Put every visible GPU to work. Raises if one was asked for and there is none."""
        if not (probe := self._probe):
            return
        n_gpus = probe[0].result()
        if not n_gpus and self._wanted == "cuda":
            raise InputError("--device cuda: PyTorch finds no usable GPU. Use --device cpu or auto.")
        n_cpu, lanes = share_out(self._n_slots, self._n_cores, n_gpus, cpu_work=self.models != ["mlp"])
        self.shrink(n_cpu)
        for i, n_lanes in enumerate(lanes):  # the process that counted them has PyTorch loaded
            self.hosts.append(Host(f"cuda:{i}", spawn(n_lanes) if i else probe[:n_lanes]))
            self._preload(self.hosts[-1].slots[0], "mlp")
        self._unused, self._probe = probe, []  # closing a lane would end its process
        if not lanes:
            probe[0].kill()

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
        return [*(slot.child for slot in self.slots), *self._probe, self.publisher]

    def close(self) -> None:
        for child in self.children:
            child.kill()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
