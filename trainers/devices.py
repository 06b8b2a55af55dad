"""The device that a trial trains on: finding GPUs, sharing one between threads, and reading its errors."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

TRIALS_PER_GPU = 8  # CUDA has 8 hardware queues by default, and further streams would share them
_RESET_PEAK = "5"  # the command that /proc/self/clear_refs takes for this
_OUT_OF_MEMORY = r"OutOfMemoryError|out of memory|ALLOC_FAILED|cudaErrorMemoryAllocation|Memory allocation error"
_BROKEN_CONTEXT = r"AcceleratorError|CUDA (driver )?error|cudaError|CUBLAS_STATUS"

_this_thread = threading.local()  # its `stream` is the thread's CUDA stream


def count_gpus() -> int:
    """Return how many GPUs CUDA_VISIBLE_DEVICES leaves, including any that this build of PyTorch cannot use."""
    import torch

    return torch.cuda.device_count()


def why_unusable(device: str) -> str | None:
    """Run a few kernels on the device. Return the reason if they fail, as they do on too old a GPU or driver."""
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
    """Run the block on a CUDA stream that only this thread uses, so that the trials on one GPU overlap."""
    if device == "cpu":
        yield
        return
    import torch

    if not hasattr(_this_thread, "stream"):
        _this_thread.stream = torch.cuda.Stream(device)
    with torch.cuda.device(device), torch.cuda.stream(_this_thread.stream):
        yield


def finish(device: str) -> None:
    """Wait for this thread's work on the device."""
    if device != "cpu":
        _this_thread.stream.synchronize()


def held_bytes(device: str) -> int | None:
    """Return the GPU memory held by this thread's stream and by the graph captured on it, or None on the CPU."""
    if device == "cpu":
        return None
    import torch

    total = 0
    for segment in torch.cuda.memory_snapshot():
        if segment["stream"] != _this_thread.stream.cuda_stream or not segment["active_size"]:
            continue
        # A graph has a private pool, whose free blocks nothing else can use. The shared pool's id is (0, 0).
        in_private_pool = any(segment["segment_pool_id"])
        total += segment["total_size"] if in_private_pool else segment["active_size"]
    return total


def reset_peak() -> None:
    """Start measuring this process's peak memory afresh, where the system allows it."""
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text(_RESET_PEAK)


def peak_bytes() -> int | None:
    """Return this process's highest resident memory since `reset_peak`, or None on a system other than Linux."""
    try:
        status = Path("/proc/self/status").read_text()
    except OSError:
        return None
    match = re.search(r"VmHWM:\s*(\d+)", status)  # the "high-water mark", in KiB
    if match is None:
        return None
    return int(match[1]) * 1024


def fault(error: BaseException) -> Literal["memory", "context"] | None:
    """Return what an error from PyTorch or XGBoost says about the GPU, if anything.

    "memory" means that the GPU is full. "context" means that no further call on it will work in this process.
    """
    text = f"{type(error).__name__}: {error}"
    if re.search(_OUT_OF_MEMORY, text):
        return "memory"
    if re.search(_BROKEN_CONTEXT, text):
        return "context"
    return None
