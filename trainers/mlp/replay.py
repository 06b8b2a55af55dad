"""Capture a step once and replay it. On a GPU a small network's time goes to launching kernels, not running them."""

import itertools
import threading
import warnings
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress

import torch
from torch import Tensor

from trainers import devices
from trainers.mlp.step import Step

Run = Callable[[], None]
Capture = Callable[[Run], Run]  # records a call without carrying it out
Stepper = Callable[[Tensor, float], None]  # takes a batch's rows and the learning rate
MakeStep = Callable[[bool], Step]  # takes `fixed`, and builds the same new step every time

_N_EAGER = 2  # steps before the capture, in which the libraries set up their workspaces
_N_CHECKED = 6  # steps over which replay is compared with eager
_CHECK_RATE = 1e-3  # the first one's learning rate
# Sums by atomic adds differ in their last bits, and Adam magnifies that for the tiniest gradients.
_CHECK_TOLERANCE = 0.02
_CAPTURES_PER_CLEANUP = devices.TRIALS_PER_GPU  # a cleanup stalls every trial on the GPU, so once for each set of them

_capturing = threading.Lock()
_capture_numbers = itertools.count(1)


@torch.inference_mode()  # CUDA's generator keeps tensors from one capture to the next, so all must share one mode
def cuda_graph(run: Run) -> Run:
    """Capture `run` on the current stream. `torch.cuda.graph` would synchronise the GPU under the other trials."""
    graph = torch.cuda.CUDAGraph()
    with _capturing:
        if next(_capture_numbers) % _CAPTURES_PER_CLEANUP == 0:
            # Nothing else frees the memory pools of finished trials' graphs, and it is not safe during a capture.
            torch.cuda.empty_cache()
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            run()
        except BaseException:
            with suppress(RuntimeError):  # its complaint about the broken capture would hide the cause
                graph.capture_end()
            raise
        graph.capture_end()
    return graph.replay


CAPTURES: dict[str, Capture] = {"cuda": cuda_graph}  # by the type of device


class Replay:
    """A `fixed` step whose rows and rate arrive in buffers. After the capture, a call is three launches."""

    def __init__(self, step: Step, rows: Tensor, capture: Capture | None) -> None:
        rows_buffer = torch.zeros_like(rows)
        rate_buffer = torch.zeros((), device=rows.device)
        self._rows = rows_buffer
        self._rate = rate_buffer
        self._capture = capture
        self._n_calls = 0
        # The step is kept beside its graph, which points into its buffers.
        self._eager: Run = lambda: step(rows_buffer, rate_buffer)
        self._run = self._eager

    def __call__(self, rows: Tensor, rate: float) -> None:
        """Take one step: eagerly the first few times, and then by replaying it."""
        self._rows.copy_(rows)
        self._rate.fill_(rate)
        if self._n_calls == _N_EAGER and self._capture:
            self._run = self._capture(self._eager)
        self._n_calls += 1
        self._run()


class _CheckedCapture:
    """A capture for one kind of step, given up for good once it fails or disagrees with the eager step.

    PyTorch never frees the memory pool of a failed capture, so trying again in each trial would fill the GPU.
    """

    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self._lock = threading.RLock()  # trials that start together wait for the first one's verdict
        self._checked = False
        self._works = True

    def __call__(self, run: Run) -> Run:
        """Return the captured `run`, or `run` itself if capturing does not work."""
        with self._lock:
            if not self._works:
                return run
            try:
                return self._capture(run)
            except RuntimeError as error:
                if devices.fault(error) == "memory":  # the trial runs again among fewer, and may then be captured
                    raise
                first_line = str(error).partition("\n")[0]
                self._give_up(f"the step could not be captured ({first_line})")
                return run

    def check_once(self, make_step: MakeStep, batches: Sequence[Tensor]) -> None:
        """Compare a few replayed steps with eager ones, unless that has been done."""
        with self._lock:
            if self._checked:
                return
            eager = _weight_change(make_step(True), batches, capture=None)
            replayed = _weight_change(make_step(True), batches, capture=self)
            agrees = bool((eager - replayed).norm() <= _CHECK_TOLERANCE * eager.norm())
            if self._works and not agrees:
                self._give_up("the replayed step does not match the eager one")
            self._checked = True

    def _give_up(self, reason: str) -> None:
        self._works = False
        warnings.warn(f"MLPs train eagerly here, which is slower: {reason}", RuntimeWarning, stacklevel=1)


_checked_captures: dict[Hashable, _CheckedCapture] = {}  # by device and kind of step


def _weight_change(step: Step, batches: Sequence[Tensor], capture: Capture | None) -> Tensor:
    """Return how far a few steps move the weights."""
    start = step.weights.flat.clone()
    replay = Replay(step, batches[0], capture)
    for i in range(_N_CHECKED):
        rate = _CHECK_RATE * (i + 1)  # it varies, so that a rate frozen into the graph would show
        replay(batches[i % len(batches)], rate)
    return step.weights.flat - start


def stepper(make_step: MakeStep, batches: Sequence[Tensor], kind: Hashable) -> tuple[Step, Stepper]:
    """Return a new step, and the fastest way to call it that works.

    Replay is compared with eager once for each `kind` in a process.
    """
    device = batches[0].device
    if device.type not in CAPTURES:
        step = make_step(False)
        return step, step
    capture = _checked_captures.setdefault((device, kind), _CheckedCapture(CAPTURES[device.type]))
    capture.check_once(make_step, batches)
    step = make_step(True)
    return step, Replay(step, batches[0], capture)
