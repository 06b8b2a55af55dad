"""What a worker must know about trials in order to give them processes and cores."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

Preload = Callable[[], object]  # imports libraries ahead of the first trial; it is pickled


@dataclass(frozen=True, kw_only=True)
class Workload:
    """What a worker expects to run. It is known before any sweep is opened, so that processes can start at once."""

    models: Sequence[str] | None = None  # it takes only these models' trials; None is all
    preloads: Sequence[Preload] = ()  # dealt out in turn to the processes on the CPU
    gpu_preload: Preload | None = None
    could_use_gpu: bool = False
    has_cpu_work: bool = True  # even where there are GPUs


@dataclass(frozen=True, kw_only=True)
class Resources:
    """How one sweep's trials use a machine."""

    gains_from_threads: bool = False
    max_on_cpu: int | None = None  # trials at once, where memory is the limit; they take the other slots' cores
