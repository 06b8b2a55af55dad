"""One optimizer step for all folds at once."""

import random
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from trainers.contract import Objective
from trainers.mlp.network import Architecture, Buffer, Inputs, Pass
from trainers.mlp.optimizer import Optimizer
from trainers.space import Params

_N_WINDOWS = 509  # a prime, so that any jump visits them all


class Pool:
    """Random tensors as overlapping windows on numbers drawn once: a fresh draw costs more than the step."""

    def __init__(self, like: Tensor, fill: Callable[[Tensor], Tensor], chooser: random.Random) -> None:
        stride = 67  # a prime, so that a unit meets different numbers in each window
        numbers = fill(like.new_empty(like.numel() + stride * _N_WINDOWS, dtype=torch.float32)).to(like.dtype)
        self._all = numbers.as_strided((_N_WINDOWS, *like.shape), (stride, *like.stride()))
        self._windows, self._choose = self._all.unbind(), chooser.choice

    def draw(self) -> Tensor:
        return self._choose(self._windows)


class FixedPool(Pool):
    """Moves through the windows on the device, and copies each into one buffer, so that a graph can replay it."""

    def __init__(self, like: Tensor, fill: Callable[[Tensor], Tensor], chooser: random.Random) -> None:
        super().__init__(like, fill, chooser)
        self._at = torch.zeros(1, dtype=torch.int64, device=like.device)
        self._jump, self._drawn = chooser.randrange(1, _N_WINDOWS), like.new_empty(1, *like.shape)

    def draw(self) -> Tensor:
        return torch.index_select(self._all, 0, self._at.add_(self._jump).remainder_(_N_WINDOWS), out=self._drawn)[0]


@dataclass(frozen=True)
class Examples:
    """Each tensor has K * n_rows rows, in the inputs' order."""

    inputs: Inputs
    targets: Tensor  # (.., 1): standardised numbers, 0 and 1, or class indices
    weights: Tensor | None  # (.., 1)
    objective: Objective


class Step:
    """With `fixed`, and the rate as a tensor, every call runs the same kernels on the same buffers."""

    def __init__(
        self,
        arch: Architecture,
        weights: Buffer,
        examples: Examples,
        params: Params,
        generator: torch.Generator,
        *,
        fixed: bool = False,
    ) -> None:
        inputs, targets, objective = examples.inputs, examples.targets, examples.objective
        like, n_rows = weights.views["b0"], params["batch_size"]
        self.weights, self._examples, self._l1 = weights, examples, params["l1"]
        self._gradients = Buffer(arch, len(like), like.dtype, like.device)
        self._optimizer = Optimizer(params["optimizer"], arch, weights, self._gradients, params["weight_decay"])
        self._pass = Pass(arch, weights, inputs, n_rows)
        self._output = self._pass.output.flatten(0, 1)
        self._error = self._output.float()  # the same buffer in fp32
        self._y = targets.new_empty(len(self._output), 1)
        self._minus_ones = -torch.ones_like(self._y, dtype=torch.float32)
        self._scale = torch.tensor((2 if objective == "squared" else 1) / n_rows, device=like.device)
        self._matrices = [(self._gradients.exact[n], w) for n, w in weights.exact.items() if n.startswith("w")]

        chooser, keep, noise = random.Random(generator.initial_seed()), 1 - params["dropout"], params["input_noise"]

        def fill_mask(numbers: Tensor) -> Tensor:
            return numbers.bernoulli_(keep, generator=generator).div_(keep)

        def fill_noise(numbers: Tensor) -> Tensor:
            return numbers.normal_(0, noise, generator=generator)

        pool, dropped = FixedPool if fixed else Pool, self._pass.hidden[: params["dropout_layers"] or None]
        self.masks = [pool(hidden, fill_mask, chooser) for hidden in dropped if keep < 1]
        self.noise = pool(self._pass.dense, fill_noise, chooser) if noise else None

    def __call__(self, rows: Tensor, rate: float | Tensor) -> None:
        masks = [pool.draw() for pool in self.masks]
        self._pass.gather(rows)
        if self.noise:
            self._pass.dense.add_(self.noise.draw())
        self._pass.forward(masks)
        self._differentiate_loss(rows)
        self._pass.backward(self._gradients.views, masks)
        self._gradients.widen()
        if self._l1:
            for gradient, weight in self._matrices:
                gradient.add_(weight.sign(), alpha=self._l1)
        self._optimizer.step(rate)
        self.weights.round_down()

    def _differentiate_loss(self, rows: Tensor) -> None:
        """Replace the output by the gradient of each fold's mean loss."""
        examples = self._examples
        y, error = torch.index_select(examples.targets, 0, rows, out=self._y), self._error
        if error is not self._output:
            error.copy_(self._output)
        if examples.objective == "squared":
            error.sub_(y)
        elif examples.objective == "absolute":
            error.sub_(y).sign_()
        elif error.shape[1] == 1:
            error.sigmoid_().sub_(y)
        else:
            error = error.softmax(1).scatter_add_(1, y, self._minus_ones)
        if examples.weights is not None:
            error.mul_(examples.weights.index_select(0, rows))
        torch.mul(error, self._scale, out=self._output)
