"""One optimizer step for all folds at once."""

import random
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from trainers.contract import Objective
from trainers.mlp.network import Architecture, Buffer, Inputs, Pass
from trainers.mlp.optimizer import make_optimizer
from trainers.space import Params

_N_WINDOWS = 509  # a prime, so that any jump visits them all
_WINDOW_STRIDE = 67  # a prime, so that a unit meets different numbers in each window

Fill = Callable[[Tensor], Tensor]  # fills a tensor with random numbers in place, and returns it


class Pool:
    """Random tensors as overlapping windows on numbers drawn once: a fresh draw costs more than the step."""

    def __init__(self, like: Tensor, fill: Fill, rng: random.Random) -> None:
        n_numbers = like.numel() + _WINDOW_STRIDE * _N_WINDOWS
        numbers = fill(like.new_empty(n_numbers, dtype=torch.float32)).to(like.dtype)
        self._stacked_windows = numbers.as_strided((_N_WINDOWS, *like.shape), (_WINDOW_STRIDE, *like.stride()))
        self._windows = self._stacked_windows.unbind()
        self._rng = rng

    def draw(self) -> Tensor:
        """Return a random tensor with the shape of `like`. It must not be changed."""
        return self._rng.choice(self._windows)


class FixedPool(Pool):
    """A pool that a graph can replay: it moves through the windows on the device, and copies each into one buffer."""

    def __init__(self, like: Tensor, fill: Fill, rng: random.Random) -> None:
        super().__init__(like, fill, rng)
        self._position = torch.zeros(1, dtype=torch.int64, device=like.device)
        self._jump = rng.randrange(1, _N_WINDOWS)
        self._drawn = like.new_empty(1, *like.shape)

    def draw(self) -> Tensor:
        """Return the next window, in a buffer that the following draw overwrites."""
        self._position.add_(self._jump).remainder_(_N_WINDOWS)
        torch.index_select(self._stacked_windows, 0, self._position, out=self._drawn)
        return self._drawn[0]


@dataclass(frozen=True)
class Examples:
    """The table as the network trains on it. Each tensor has K * n_rows rows, in the inputs' order."""

    inputs: Inputs
    targets: Tensor  # (K * n_rows, 1): standardised numbers, 0 and 1, or class indices
    weights: Tensor | None  # (K * n_rows, 1)
    objective: Objective


class Step:
    """Trains every fold on one batch of its rows each time it is called.

    With `fixed`, and the rate as a tensor, every call runs the same kernels on the same buffers, as `replay` needs.
    """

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
        like = weights.views["b0"]  # new buffers take its device and its working precision
        n_folds = len(like)
        batch_size = params["batch_size"]
        self.weights = weights
        self._examples = examples
        self._gradients = Buffer(arch, n_folds, like.dtype, like.device)
        self._optimizer = make_optimizer(params["optimizer"], arch, weights, self._gradients, params["weight_decay"])
        self._pass = Pass(arch, weights, examples.inputs, batch_size)

        self._output = self._pass.output.flatten(0, 1)  # (K * B, d_out)
        self._output_fp32 = self._output.float()  # in fp32, the same tensor
        self._targets = examples.targets.new_empty(len(self._output), 1)
        self._minus_ones = -torch.ones_like(self._targets, dtype=torch.float32)
        factor = 2 if examples.objective == "squared" else 1  # the derivative of a square
        self._loss_scale = torch.tensor(factor / batch_size, device=like.device)

        self._l1 = params["l1"]
        matrices = [name for name in weights.exact if name.startswith("w")]  # biases and embeddings have no L1
        self._penalised = [(weights.exact[name], self._gradients.exact[name]) for name in matrices]
        self.masks, self.noise = self._make_pools(params, generator, FixedPool if fixed else Pool)

    def _make_pools(
        self, params: Params, generator: torch.Generator, pool_class: type[Pool]
    ) -> tuple[list[Pool], Pool | None]:
        """Return a pool of masks for each layer that has dropout, and the pool of input noise if there is any."""
        rng = random.Random(generator.initial_seed())
        keep = 1 - params["dropout"]

        def fill_mask(numbers: Tensor) -> Tensor:
            return numbers.bernoulli_(keep, generator=generator).div_(keep)

        def fill_noise(numbers: Tensor) -> Tensor:
            return numbers.normal_(0, params["input_noise"], generator=generator)

        masks = []
        if keep < 1:
            n_layers = params["dropout_layers"] or len(self._pass.hidden)
            masks = [pool_class(hidden, fill_mask, rng) for hidden in self._pass.hidden[:n_layers]]
        noise = pool_class(self._pass.dense, fill_noise, rng) if params["input_noise"] else None
        return masks, noise

    def __call__(self, rows: Tensor, rate: float | Tensor) -> None:
        """Update the weights on `rows`, (K * B,) positions in the inputs, at this learning rate."""
        masks = [pool.draw() for pool in self.masks]
        self._pass.gather(rows)
        if self.noise:
            self._pass.dense.add_(self.noise.draw())
        self._pass.forward(masks)
        self._differentiate_loss(rows)
        self._pass.backward(self._gradients.views, masks)
        self._gradients.update_exact()
        if self._l1:
            for weight, gradient in self._penalised:
                gradient.add_(weight.sign(), alpha=self._l1)
        self._optimizer.step(rate)
        self.weights.update_views()

    def _differentiate_loss(self, rows: Tensor) -> None:
        """Replace the output by the gradient of each fold's mean loss."""
        examples = self._examples
        targets = torch.index_select(examples.targets, 0, rows, out=self._targets)
        output = self._output_fp32
        if output is not self._output:
            output.copy_(self._output)
        if examples.objective == "squared":
            error = output.sub_(targets)
        elif examples.objective == "absolute":
            error = output.sub_(targets).sign_()
        elif output.shape[1] == 1:  # two classes
            error = output.sigmoid_().sub_(targets)
        else:  # the probabilities less the one-hot labels
            error = output.softmax(1).scatter_add_(1, targets, self._minus_ones)
        if examples.weights is not None:
            error.mul_(examples.weights.index_select(0, rows))
        torch.mul(error, self._loss_scale, out=self._output)
