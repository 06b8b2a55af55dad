"""Optimizers and learning-rate schedules on the flat parameter buffer.

These call PyTorch's fused kernels directly: `torch.optim` adds more Python time per step than a small
network's whole update takes.
"""

import math
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from trainers.mlp.network import Architecture, Buffer

N_ORTHOGONALISING_STEPS = 3  # the usual 5 cost half as much again, for the same loss
_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)  # the coefficients that torch.optim.Muon uses
_MIN_NORM = 1e-7  # avoids dividing by 0
_MUON_MOMENTUM = 0.95
_MUON_GRADIENT_SHARE = 0.05  # 1 - _MUON_MOMENTUM, without the rounding of a subtraction
_ADAMW_UPDATE_SIZE = 0.2  # the usual root mean square of its update
_SGD_MOMENTUM = 0.9

_N_PIECES = 32  # one launch takes at most 36 tensors
_PIECE_MULTIPLE = 1024  # numbers; keeps every piece aligned in memory

_WARM_UP = 0.15  # the share of training over which the one-cycle rate rises
_FIRST_RATE = 0.04  # the share of its peak at which it starts


def _one_cycle(progress: float) -> float:
    rising = _FIRST_RATE + (1 - _FIRST_RATE) * progress / _WARM_UP
    falling = (1 - progress) / (1 - _WARM_UP)
    return min(rising, falling)


# The share of training done, 0 to 1 -> the share of the learning rate.
SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 1.0,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "linear": lambda progress: 1 - progress,
    "one_cycle": _one_cycle,
}


class Optimizer(Protocol):
    """An update rule, bound to the tensors of some weights and of their gradients."""

    def step(self, rate: float | Tensor) -> None:
        """Update the weights in place, at this learning rate. The gradients may be overwritten."""


def make_optimizer(name: str, arch: Architecture, weights: Buffer, gradients: Buffer, decay: float) -> Optimizer:
    """Return the optimizer of this name, for every parameter of every fold. `decay` is the weight decay."""
    if name == "muon":
        return _Muon(arch, weights, gradients, decay)
    weight_pieces = _split(weights.flat)
    gradient_pieces = _split(gradients.flat)
    if name in ("sgd", "momentum"):
        momentum = _SGD_MOMENTUM if name == "momentum" else 0.0
        return _SGD(weight_pieces, gradient_pieces, decay, momentum=momentum)
    return _Adam(weight_pieces, gradient_pieces, decay, decoupled=name != "adam")


def _split(flat: Tensor) -> list[Tensor]:
    """Return a flat buffer whole on the CPU, and in pieces on a GPU.

    A CUDA block takes up to 65,536 numbers of one tensor, so one flat tensor would use few of them.
    """
    n_pieces = 1 if flat.is_cpu else _N_PIECES
    size = _PIECE_MULTIPLE * math.ceil(len(flat) / (_PIECE_MULTIPLE * n_pieces))
    return list(flat.split(size))


class _SGD:
    """Stochastic gradient descent, with or without momentum."""

    def __init__(self, weights: list[Tensor], gradients: list[Tensor], decay: float, *, momentum: float) -> None:
        self._weights = weights
        self._gradients = gradients
        self._decay = decay
        self._momentum = momentum
        self._velocities = [torch.zeros_like(weight) for weight in weights] if momentum else []

    def step(self, rate: float | Tensor) -> None:
        torch._fused_sgd_(
            self._weights,
            self._gradients,
            self._velocities,
            weight_decay=self._decay,
            momentum=self._momentum,
            lr=rate,
            dampening=0.0,
            nesterov=False,
            maximize=False,
            is_first_step=False,
        )


class _Adam:
    """Adam with PyTorch's default settings. With `decoupled` weight decay, it is AdamW."""

    def __init__(self, weights: list[Tensor], gradients: list[Tensor], decay: float, *, decoupled: bool) -> None:
        self._weights = weights
        self._gradients = gradients
        self._decay = decay
        self._kernel = torch._fused_adamw_ if decoupled else torch._fused_adam_
        self._first_moments = [torch.zeros_like(weight) for weight in weights]
        self._second_moments = [torch.zeros_like(weight) for weight in weights]
        # The count of steps is a tensor, so that a replayed step advances it too.
        self._n_steps = weights[0].new_zeros(())
        self._n_steps_by_weight = [self._n_steps] * len(weights)
        self._one = weights[0].new_ones(())

    def step(self, rate: float | Tensor) -> None:
        self._n_steps.add_(self._one)
        self._kernel(
            self._weights,
            self._gradients,
            self._first_moments,
            self._second_moments,
            [],  # AMSGrad's maxima
            self._n_steps_by_weight,
            lr=rate,
            beta1=0.9,
            beta2=0.999,
            weight_decay=self._decay,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
        )


class _Muon:
    """Muon for the matrices between hidden layers, and AdamW for the other parameters."""

    def __init__(self, arch: Architecture, weights: Buffer, gradients: Buffer, decay: float) -> None:
        matrices = [f"w{layer}" for layer in range(1, len(arch.widths))]
        others = [name for name in weights.exact if name not in matrices]
        self._adamw = _Adam(
            [weights.exact[name] for name in others],
            [gradients.exact[name] for name in others],
            decay,
            decoupled=True,
        )
        self._weights = [weights.exact[name] for name in matrices]
        self._gradients = [gradients.exact[name] for name in matrices]
        self._momenta = [torch.zeros_like(weight) for weight in self._weights]
        self._decay = decay
        self._dtype = weights.views["b0"].dtype

    def step(self, rate: float | Tensor) -> None:
        self._adamw.step(rate)
        for weight, gradient, momentum in zip(self._weights, self._gradients, self._momenta, strict=True):
            momentum.lerp_(gradient, _MUON_GRADIENT_SHARE)
            gradient.lerp_(momentum, _MUON_MOMENTUM)  # Nesterov's look-ahead
            update = gradient.copy_(_orthogonalise(gradient, self._dtype))  # back in fp32
            # This factor gives the update AdamW's size, so both share one learning rate.
            size = _ADAMW_UPDATE_SIZE * max(weight.shape[1:]) ** 0.5
            # Either way: weight -= rate * (size * update + decay * weight). `alpha` cannot be a tensor.
            if isinstance(rate, Tensor):
                update.add_(weight, alpha=self._decay / size)
                weight.addcmul_(update, rate, value=-size)
            else:
                weight.mul_(1 - rate * self._decay)
                weight.add_(update, alpha=-rate * size)


def _orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the matrices with singular values pushed towards 1, by Newton-Schulz iteration. They are overwritten."""
    a, b, c = _NEWTON_SCHULZ
    norms = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp_min_(_MIN_NORM)
    x = matrices.div_(norms).to(dtype)
    tall = matrices.shape[1] > matrices.shape[2]
    if tall:  # the transpose has the smaller Gram matrix
        x = x.mT
    for _ in range(N_ORTHOGONALISING_STEPS):
        gram = torch.bmm(x, x.mT)
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)  # b * gram + c * gram @ gram
        x = torch.baddbmm(x, polynomial, x, beta=a)  # a * x + polynomial @ x
    return x.mT if tall else x
