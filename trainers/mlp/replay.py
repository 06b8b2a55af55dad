"""Capture a step once and replay it. On a GPU a small network's time goes to launching kernels, not running them."""

import threading
import warnings
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from trainers.mlp.step import Step

Run = Callable[[], None]
Capture = Callable[[Run], Run]  # records a call without carrying it out
Stepper = Callable[[Tensor, float], None]

_N_EAGER = 2  # steps before the capture, in which the libraries set up their workspaces
_N_CHECKED = 6
_capturing = threading.Lock()
_verdicts: dict[Hashable, bool] = {}


@torch.inference_mode()  # CUDA's generator keeps tensors from one capture to the next, so all must share one mode
def cuda_graph(run: Run) -> Run:
    """On the current stream. `torch.cuda.graph` would synchronise the card under the other trials."""
    graph = torch.cuda.CUDAGraph()
    with _capturing:
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            run()
        finally:
            graph.capture_end()
    return graph.replay


CAPTURES: dict[str, Capture] = {"cuda": cuda_graph}  # by the type of device


def _give_up(reason: str) -> None:
    warnings.warn(f"MLPs train eagerly here, which is slower: {reason}", RuntimeWarning, stacklevel=1)


class Replay:
    """A `fixed` step whose rows and rate arrive in buffers. After the capture, a call is three launches."""

    def __init__(self, step: Step, rows: Tensor, capture: Capture | None) -> None:
        self._rows, self._rate = rows, rate = torch.zeros_like(rows), torch.zeros((), device=rows.device)
        self._capture, self._n_calls = capture, 0
        # The step is kept beside its graph, which points into its buffers.
        self._eager: Run = lambda: step(rows, rate)
        self._run = self._eager

    def __call__(self, rows: Tensor, rate: float) -> None:
        self._rows.copy_(rows)
        self._rate.fill_(rate)
        if self._n_calls == _N_EAGER and self._capture:
            try:
                self._run = self._capture(self._eager)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                _give_up(f"the step could not be captured ({str(error).splitlines()[0]})")
        self._n_calls += 1
        self._run()


def stepper(make: Callable[[bool], Step], batches: Sequence[Tensor], kind: Hashable) -> tuple[Step, Stepper]:
    """A new step, and the fastest way to call it that works.

    `make(fixed)` always builds the same step. Replay is compared with eager once for each `kind` in a process.
    """
    device = batches[0].device
    if (capture := CAPTURES.get(device.type)) is None:
        return (step := make(False)), step
    if (device, kind) not in _verdicts:
        _verdicts[device, kind] = _agrees(make, batches, capture)
    return (step := make(True)), Replay(step, batches[0], capture if _verdicts[device, kind] else None)


def _agrees(make: Callable[[bool], Step], batches: Sequence[Tensor], capture: Capture) -> bool:
    moves = []
    for way in (None, capture):
        step = make(True)
        start, call = step.weights.flat.clone(), Replay(step, batches[0], way)
        for i in range(_N_CHECKED):
            call(batches[i % len(batches)], 1e-3 * (i + 1))
        moves.append(step.weights.flat - start)
    # Sums by atomic adds differ in their last bits, and Adam magnifies that for the tiniest gradients.
    if not (agrees := bool((moves[0] - moves[1]).norm() <= 0.02 * moves[0].norm())):
        _give_up("the replayed step does not match the eager one")
    return agrees
