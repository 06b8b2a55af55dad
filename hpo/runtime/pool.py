"""A worker's processes: one for each CPU trial, one for all the trials on each GPU, and one that publishes."""

import itertools
from collections.abc import Callable
from multiprocessing.connection import wait
from typing import Self

from joblib import cpu_count

from hpo.processes.child import Child, spawn_without_gpu
from hpo.runtime.cards import CardSearch, has_driver, warn
from hpo.runtime.slots import DeviceProcess, GpuProcess, Slot
from hpo.runtime.workload import Resources, Workload
from hpo.tracking import calls
from trainers.devices import TRIALS_PER_GPU


def share_out(n_slots: int | None, n_cores: int, n_gpus: int, *, cpu_work: bool = True) -> tuple[int, list[int]]:
    """Return how many trials to run at once on the CPU, and on each GPU. `n_slots` is the total, if given."""
    n_spare_cores = max(0, n_cores - n_gpus)  # each GPU's process takes a core
    n_on_cpu = n_spare_cores if cpu_work or n_gpus == 0 else 0
    n_on_gpus = n_gpus * TRIALS_PER_GPU
    if n_slots is not None:
        kept_for_cpu = min(n_on_cpu, n_slots // 2)
        n_on_gpus = min(n_on_gpus, n_slots - kept_for_cpu)
        n_on_cpu = n_slots - n_on_gpus
    n_gpus_used = min(n_gpus, n_on_gpus)
    dealt_in_turn = [len(range(gpu, n_on_gpus, n_gpus)) for gpu in range(n_gpus_used)]
    return n_on_cpu, dealt_in_turn


class ProcessPool:
    """All of one worker's processes. Start it early: they load their libraries while the caller reads its data.

    `n_slots` is the number of trials to run at once, or None to suit the machine. With `all_cores`, the cores that
    have no slot become further threads for the trials.
    """

    def __init__(
        self,
        n_slots: int | None,
        device: str,
        workload: Workload,
        *,
        n_cores: int | None = None,
        all_cores: bool = False,
    ) -> None:
        self.workload = workload
        self._n_cores = n_cores or int(cpu_count())  # it respects affinity and container quotas
        self._n_slots = n_slots
        self._all_cores = all_cores
        self._needs_gpus = device == "cuda"

        n_cpu_slots, _ = share_out(n_slots, self._n_cores, n_gpus=0)
        self.processes = [DeviceProcess("cpu", [spawn_without_gpu()]) for _ in range(n_cpu_slots)]
        for slot, preload in zip(self.slots, itertools.cycle(workload.preloads)):
            slot.child.call(preload)

        could_gain = device == "auto" and workload.could_use_gpu and has_driver()
        wants_gpus = self._needs_gpus or could_gain
        self._search = CardSearch() if self.processes and wants_gpus else None
        self.publisher = spawn_without_gpu()
        self.publisher.call(calls.warm_up)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def find_gpus(self, say: Callable[[str], None] = warn) -> None:
        """Put every usable card to work, and report the others. Under `--device cuda` those are an error."""
        if self._search is None:
            return
        usable = self._search.finish(say, required=self._needs_gpus)
        self._search = None
        n_cpu_slots, n_gpu_slots = share_out(
            self._n_slots, self._n_cores, len(usable), cpu_work=self.workload.has_cpu_work
        )
        self.shrink(n_cpu_slots)
        for i, (card, lanes) in enumerate(usable.items()):
            if i >= len(n_gpu_slots):
                lanes[0].kill()
                continue
            self.processes.append(GpuProcess(card, lanes, n_gpu_slots[i]))
            if self.workload.gpu_preload:
                lanes[0].call(self.workload.gpu_preload)

    @property
    def _on_cpu(self) -> list[DeviceProcess]:
        return [process for process in self.processes if process.on_cpu]

    @property
    def slots(self) -> list[Slot]:
        """Every slot, with those on GPUs first."""
        gpus_first = sorted(self.processes, key=lambda process: process.on_cpu)
        return [slot for process in gpus_first for slot in process.slots]

    @property
    def children(self) -> list[Child]:
        """The connection to each slot, and to the publisher."""
        return [*(slot.child for slot in self.slots), self.publisher]

    @property
    def device(self) -> str:
        """`cuda` if any process has a GPU, or else `cpu`."""
        return "cpu" if all(process.on_cpu for process in self.processes) else "cuda"

    def count_threads(self, slot: Slot, resources: Resources) -> int:
        """Return the threads that a trial gets in this slot, or 0 if the slot must stay idle."""
        n_threads = 1
        if self._all_cores and resources.gains_from_threads:
            n_threads = max(1, self._n_cores // len(self.processes))
        if resources.max_on_cpu is None or not slot.process.on_cpu:
            return n_threads
        active = self._on_cpu[: resources.max_on_cpu]
        if slot.process not in active:
            return 0
        n_cores = min(self._n_cores, n_threads * len(self._on_cpu))
        return max(1, n_cores // len(active))

    def shrink(self, n_cpu_slots: int) -> None:
        """End the processes on the CPU beyond this many."""
        for process in self._on_cpu[n_cpu_slots:]:
            process.kill()
            self.processes.remove(process)

    def wait(self, seconds: float) -> None:
        """Wait until a process has an answer, or for `seconds` at most."""
        wait([child.connection for child in self.children if child.busy], seconds)

    def close(self) -> None:
        """End every process."""
        if self._search:
            self._search.close()
        for child in self.children:
            child.kill()
