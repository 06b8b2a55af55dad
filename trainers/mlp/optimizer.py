"""Optimizers and learning-rate schedules on the flat parameter buffer.

These call PyTorch's fused kernels directly: `torch.optim` adds more Python time per step than a small
network's whole update takes.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from trainers.mlp.network import Architecture, Buffer

N_ORTHOGONALISING_STEPS = 3  # the usual 5 cost half as much again, for the same loss
_WARM_UP = 0.15
_N_PIECES = 32  # one launch takes at most 36 tensors
# The share of training done, 0 to 1 -> the share of the learning rate.
SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1.0,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "linear": lambda done: 1 - done,
    "one_cycle": lambda done: min(0.04 + 0.96 * done / _WARM_UP, (1 - done) / (1 - _WARM_UP)),
}


class Optimizer:
    def __init__(self, name: str, arch: Architecture, weights: Buffer, gradients: Buffer, decay: float) -> None:
        self._name, self._decay = name, decay
        # A CUDA block takes up to 65,536 numbers of one tensor, so one flat tensor would use few of them.
        size = 1024 * -(-len(weights.flat) // (1024 * (1 if weights.flat.is_cpu else _N_PIECES)))
        self._weights, self._gradients = list(weights.flat.split(size)), list(gradients.flat.split(size))
        self._muon: list[tuple[Tensor, Tensor, Tensor]] = []
        if name == "muon":  # for the matrices between hidden layers; AdamW takes the rest
            matrices = [f"w{i}" for i in range(1, len(arch.widths))]
            w, g = weights.exact, gradients.exact
            self._muon = [(w[n], g[n], torch.zeros_like(w[n])) for n in matrices]
            self._weights, self._gradients = ([v[n] for n in v if n not in matrices] for v in (w, g))
            self._dtype = weights.views["b0"].dtype
        self._first = [torch.zeros_like(w) for w in self._weights]
        self._second = [torch.zeros_like(w) for w in self._weights]
        self._step, self._one = weights.flat.new_zeros(()), weights.flat.new_ones(())
        self._steps = [self._step] * len(self._weights)

    def step(self, rate: float | Tensor) -> None:
        if self._name in ("sgd", "momentum"):
            momentum = 0.9 if self._name == "momentum" else 0.0
            torch._fused_sgd_(
                self._weights, self._gradients, self._first if momentum else [], weight_decay=self._decay,
                momentum=momentum, lr=rate, dampening=0.0, nesterov=False, maximize=False, is_first_step=False,
            )  # fmt: skip
            return
        self._step.add_(self._one)
        (torch._fused_adam_ if self._name == "adam" else torch._fused_adamw_)(
            self._weights, self._gradients, self._first, self._second, [], self._steps, lr=rate,
            beta1=0.9, beta2=0.999, weight_decay=self._decay, eps=1e-8, amsgrad=False, maximize=False,
        )  # fmt: skip
        for weight, gradient, momentum_buffer in self._muon:
            momentum_buffer.lerp_(gradient, 0.05)
            update = _orthogonalise(gradient.lerp_(momentum_buffer, 0.95), self._dtype)
            # This factor gives the update AdamW's size, so both share one learning rate.
            size = 0.2 * max(weight.shape[1:]) ** 0.5
            if isinstance(rate, Tensor):
                weight.addcmul_(gradient.copy_(update).add_(weight, alpha=self._decay / size), rate, value=-size)
            else:
                weight.mul_(1 - rate * self._decay).add_(gradient.copy_(update), alpha=-rate * size)


def _orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Push each matrix's singular values towards 1, by Muon's Newton-Schulz iteration."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.div_(torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp_min_(1e-7)).to(dtype)
    x = x.mT if tall else x
    for _ in range(N_ORTHOGONALISING_STEPS):
        gram = torch.bmm(x, x.mT)
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.mT if tall else x
