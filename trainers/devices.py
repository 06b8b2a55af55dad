"""The device that a trial trains on: finding cards, sharing one between threads, and reading its errors."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

TRIALS_PER_GPU = 8  # CUDA has 8 hardware queues by default, and further streams would share them
_lane = threading.local()


def count_gpus() -> int:
    """Return how many cards CUDA_VISIBLE_DEVICES leaves, including any that this build of PyTorch cannot use."""
    import torch

    return torch.cuda.device_count()


def why_unusable(device: str) -> str | None:
    """Run a few kernels on the device. Return the reason if they fail, as they do on too old a card or driver."""
    import torch

    try:
        ones = torch.ones(8, 8, device=device)
        (ones @ ones).sum().item()  # PyTorch's own kernels and cuBLAS's; reading the sum waits for their errors
    except Exception as error:  # PyTorch has no one type for this
        first_line = str(error).strip().partition("\n")[0]
        return f"{type(error).__name__}: {first_line} (PyTorch {torch.__version__})"
    return None


@contextmanager
def own_stream(device: str) -> Iterator[None]:
    """Each thread keeps a stream of its own, so that the trials on one card overlap."""
    if device == "cpu":
        yield
        return
    import torch

    if not hasattr(_lane, "stream"):
        _lane.stream = torch.cuda.Stream(device)
    with torch.cuda.device(device), torch.cuda.stream(_lane.stream):
        yield


def finish(device: str) -> None:
    """Wait for this thread's work on the device."""
    if device != "cpu":
        _lane.stream.synchronize()


def held_bytes(device: str) -> int | None:
    """On the card, by this thread's stream and the graph captured on it."""
    if device == "cpu":
        return None
    import torch

    segments = [s for s in torch.cuda.memory_snapshot() if s["stream"] == _lane.stream.cuda_stream]
    return sum(
        s["total_size"] if s["active_size"] and any(s["segment_pool_id"]) else s["active_size"] for s in segments
    )


def reset_peak() -> None:
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def peak_bytes() -> int | None:
    """This process's resident memory at its highest since `reset_peak`. Only Linux tells."""
    with suppress(OSError, TypeError):
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024  # type: ignore[index]
    return None


def fault(error: BaseException) -> Literal["memory", "context"] | None:
    """What an error from PyTorch or XGBoost says about the card. After a `context` fault, no call on it works."""
    text = f"{type(error).__name__}: {error}"
    if re.search(
        r"OutOfMemoryError|out of memory|ALLOC_FAILED|cudaErrorMemoryAllocation|Memory allocation error", text
    ):
        return "memory"
    return "context" if re.search(r"AcceleratorError|CUDA (driver )?error|cudaError|CUBLAS_STATUS", text) else None
