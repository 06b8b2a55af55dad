"""The folds' networks packed into one, with the forward and backward passes written out.

A small network spends its time in dispatch and autograd, not arithmetic. Here every tensor has the folds as
its first dimension, all parameters share one flat buffer, and a pass writes only into buffers made once.
Shapes: K folds, B rows, d a layer's width. As usual, z is a layer's output before its activation.

One fold's parameters have these names, which checkpoints store:

    w0, w0.periodic, w0.embedded   the first layer's weights, as a block for each kind of input
    w1, w2, ...                    (d_out, d_in): the weights of the later layers
    b0, b1, ...                    (1, d_out): the biases
    frequency, phase               the periodic embedding of a number x, which is cos(2 pi * frequency * x + phase)
    table                          the embedding vectors of the categories' levels
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

Views = dict[str, Tensor]  # a parameter's name -> (K, ...) values

_LEAKY_SLOPE = 0.01  # the default of torch.nn.LeakyReLU
_TABLE_DEVIATION = 0.1  # of the embedding vectors as they start

# PyTorch's kernels, which unlike torch.nn.functional can write into a given buffer.
_aten: Any = torch.ops.aten
_nn: Any = torch._C._nn


@dataclass(frozen=True)
class Activation:
    """An activation function and its derivative. Neither allocates memory."""

    forward: Callable[[Tensor, Tensor], object]  # (z, out): writes the activation of z to `out`
    backward: Callable[[Tensor, Tensor], object]  # (grad, z): multiplies `grad` in place, and may overwrite z


ACTIVATIONS = {
    "relu": Activation(
        forward=lambda z, out: torch.clamp_min(z, 0, out=out),
        backward=lambda grad, z: _aten.threshold_backward.grad_input(grad, z, 0, grad_input=grad),
    ),
    "gelu": Activation(
        forward=lambda z, out: _nn.gelu(z, out=out),
        backward=lambda grad, z: _aten.gelu_backward.grad_input(grad, z, grad_input=grad),
    ),
    "silu": Activation(
        forward=lambda z, out: _aten.silu.out(z, out=out),
        backward=lambda grad, z: _aten.silu_backward.grad_input(grad, z, grad_input=grad),
    ),
    "elu": Activation(
        forward=lambda z, out: _nn.elu(z, out=out),
        # The constants are alpha, scale, input_scale and is_result.
        backward=lambda grad, z: _aten.elu_backward.grad_input(grad, 1, 1, 1, False, z, grad_input=grad),
    ),
    "leaky_relu": Activation(
        forward=lambda z, out: _nn.leaky_relu(z, out=out),
        backward=lambda grad, z: _aten.leaky_relu_backward.grad_input(grad, z, _LEAKY_SLOPE, False, grad_input=grad),
    ),
    # These two kernels take the activation's output. Dropout has changed that, so it is computed again.
    "tanh": Activation(
        forward=lambda z, out: torch.tanh(z, out=out),
        backward=lambda grad, z: _aten.tanh_backward.grad_input(grad, z.tanh_(), grad_input=grad),
    ),
    "sigmoid": Activation(
        forward=lambda z, out: torch.sigmoid(z, out=out),
        backward=lambda grad, z: _aten.sigmoid_backward.grad_input(grad, z.sigmoid_(), grad_input=grad),
    ),
}


@dataclass(frozen=True)
class Architecture:
    """The sizes of one fold's network, which all folds share. Checkpoints store these fields."""

    d_dense: int  # columns of the dense encoding
    widths: Sequence[int]  # of the hidden layers
    d_out: int
    activation: str
    n_periodic: int = 0  # numbers that also get `d_periodic` learned cosine features each
    d_periodic: int = 0
    n_embedded: int = 0  # categories that get a vector of `d_embedding` from a table of `n_slots`
    d_embedding: int = 0
    n_slots: int = 0

    @property
    def input_widths(self) -> dict[str, int]:
        """Return the width of each kind of input that there is, by the name of its block of first-layer weights."""
        widths = {
            "w0": self.d_dense,
            "w0.periodic": self.n_periodic * self.d_periodic,
            "w0.embedded": self.n_embedded * self.d_embedding,
        }
        return {name: width for name, width in widths.items() if width}

    @property
    def layer_shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the shapes of one fold's weights and biases."""
        shapes: dict[str, tuple[int, ...]] = {}
        for name, d_in in self.input_widths.items():
            shapes[name] = (self.widths[0], d_in)
        shapes["b0"] = (1, self.widths[0])
        for layer, (d_in, d_out) in enumerate(pairwise([*self.widths, self.d_out]), start=1):
            shapes[f"w{layer}"] = (d_out, d_in)
            shapes[f"b{layer}"] = (1, d_out)
        return shapes

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the shapes of all of one fold's parameters: the layers first, then the embeddings."""
        shapes = self.layer_shapes
        if self.n_periodic:
            shapes["frequency"] = (self.n_periodic, self.d_periodic, 1)
            shapes["phase"] = (self.n_periodic, self.d_periodic, 1)
        if self.n_embedded:
            shapes["table"] = (self.n_slots, self.d_embedding)
        return shapes


class Buffer:
    """A value for each parameter of each fold: its weight, say, or its gradient.

    `flat` holds them all in fp32, and `exact` names its parts. The passes use `views`, which are the same tensors
    unless `dtype` is a lower precision. The layers then have a working copy in it. Embeddings stay in fp32.
    """

    def __init__(self, arch: Architecture, n_folds: int, dtype: torch.dtype, device: torch.device) -> None:
        self.flat = torch.zeros(sum(_sizes(arch.shapes, n_folds)), device=device)
        self.exact = _split_into_views(self.flat, arch.shapes, n_folds)
        self._layers = self.flat[: sum(_sizes(arch.layer_shapes, n_folds))]
        self._working_layers = self._layers.to(dtype)  # in fp32, the same tensor
        self.views = self.exact | _split_into_views(self._working_layers, arch.layer_shapes, n_folds)

    def update_views(self) -> None:
        """Round the `exact` values into the working copy, if there is one."""
        if self._working_layers is not self._layers:
            self._working_layers.copy_(self._layers)

    def update_exact(self) -> None:
        """Copy the working copy, if there is one, into the `exact` values."""
        if self._working_layers is not self._layers:
            self._layers.copy_(self._working_layers)


def _sizes(shapes: dict[str, tuple[int, ...]], n_folds: int) -> list[int]:
    return [n_folds * math.prod(shape) for shape in shapes.values()]


def _split_into_views(flat: Tensor, shapes: dict[str, tuple[int, ...]], n_folds: int) -> Views:
    pieces = flat.split(_sizes(shapes, n_folds))
    return {name: piece.view(n_folds, *shapes[name]) for name, piece in zip(shapes, pieces, strict=True)}


def initialise(weights: Buffer, arch: Architecture, frequency_scale: float, generator: torch.Generator) -> None:
    """Fill `weights` with random starting values. The layers start as `torch.nn.Linear` does."""
    fan_in = [sum(arch.input_widths.values()), *arch.widths]  # by layer
    for name, view in weights.exact.items():
        if name == "frequency":
            view.normal_(0, frequency_scale, generator=generator)
        elif name == "phase":
            view.uniform_(0, 2 * math.pi, generator=generator)
        elif name == "table":
            view.normal_(0, _TABLE_DEVIATION, generator=generator)
        else:
            layer = int(name[1:].partition(".")[0])  # from a name such as "b2" or "w0.periodic"
            bound = fan_in[layer] ** -0.5
            view.uniform_(-bound, bound, generator=generator)
    weights.update_views()


@dataclass(frozen=True)
class Inputs:
    """Every row as each fold encodes it. Row r of fold k is at k * n_rows + r."""

    dense: Tensor  # (K * n_rows, d_dense) in the working precision
    periodic: Tensor  # (K * n_rows, n_periodic) fp32, because high frequencies magnify rounding
    codes: Tensor  # (K * n_rows, n_embedded) rows of the folds' stacked tables


class Pass:
    """The forward and backward passes over B rows of every fold, with the buffers that they write into.

    Call `gather`, then `forward`. To train, replace `output` by the loss's gradient and call `backward`.
    """

    def __init__(self, arch: Architecture, weights: Buffer, inputs: Inputs, n_rows: int) -> None:
        self._arch = arch
        self._inputs = inputs
        self._activation = ACTIVATIONS[arch.activation]
        self._weights = weights.views
        self._weights_transposed = {name: weights.views[name].mT for name in arch.layer_shapes}
        like = weights.views["b0"]  # new buffers take its device and its working precision
        n_folds = len(like)

        self.dense = like.new_empty(n_folds, n_rows, arch.d_dense)
        self._dense_rows = self.dense.view(n_folds * n_rows, arch.d_dense)

        # The periodic block keeps rows last, so that its elementwise work runs along long contiguous lines.
        self._numbers = inputs.periodic.new_empty(n_folds, arch.n_periodic, 1, n_rows)  # times 2 pi
        angles_and_cosines = inputs.periodic.new_empty(2, n_folds, arch.n_periodic, arch.d_periodic, n_rows)
        self._angles = angles_and_cosines[0]
        self._cosines_fp32 = angles_and_cosines[1]
        self._cosines = self._cosines_fp32.to(like.dtype)  # in fp32, the same tensor

        self._codes = inputs.codes.new_empty(n_folds * n_rows, arch.n_embedded)
        self._vectors_fp32 = inputs.periodic.new_empty(n_folds * n_rows * arch.n_embedded, arch.d_embedding)
        self._vectors = self._vectors_fp32.to(like.dtype)  # in fp32, the same tensor

        blocks = {
            "w0": self.dense,
            "w0.periodic": self._cosines.flatten(1, 2).mT,
            "w0.embedded": self._vectors.view(n_folds, n_rows, arch.n_embedded * arch.d_embedding),
        }
        self._input_blocks = {name: blocks[name] for name in arch.input_widths}  # each (K, B, its width)

        hidden_z = [like.new_empty(n_folds, n_rows, width) for width in arch.widths]
        self.output = like.new_empty(n_folds, n_rows, arch.d_out)
        self._z = [*hidden_z, self.output]
        # ReLU's gradient can be read from its output, so it works in place and halves the memory traffic.
        self.hidden = hidden_z if arch.activation == "relu" else [torch.empty_like(z) for z in hidden_z]
        self._z_grads = [*(torch.empty_like(z) for z in hidden_z), self.output]
        self._z_grads_transposed = [grad.mT for grad in self._z_grads]

    def gather(self, rows: Tensor) -> None:
        """Load and embed `rows`, (K * B,) positions in the inputs."""
        arch = self._arch
        weights = self._weights
        torch.index_select(self._inputs.dense, 0, rows, out=self._dense_rows)
        if arch.n_periodic:
            numbers = self._inputs.periodic.index_select(0, rows).view(len(self.dense), -1, arch.n_periodic)
            torch.mul(numbers.mT.unsqueeze(2), 2 * math.pi, out=self._numbers)
            torch.mul(weights["frequency"], self._numbers, out=self._angles)
            self._angles.add_(weights["phase"])
            torch.cos(self._angles, out=self._cosines_fp32)
            self._cosines.copy_(self._cosines_fp32)
        if arch.n_embedded:
            torch.index_select(self._inputs.codes, 0, rows, out=self._codes)
            torch.index_select(weights["table"].flatten(0, 1), 0, self._codes.view(-1), out=self._vectors_fp32)
            self._vectors.copy_(self._vectors_fp32)

    def forward(self, masks: Sequence[Tensor] = ()) -> Tensor:
        """Return the (K, B, d_out) output for the gathered rows.

        `masks` are dropout masks, already scaled, for as many of the first hidden layers as have dropout.
        """
        weights = self._weights
        transposed = self._weights_transposed
        z = self._z
        total = weights["b0"]
        for name, block in self._input_blocks.items():
            total = torch.baddbmm(total, block, transposed[name], out=z[0])
        for layer, hidden in enumerate(self.hidden, start=1):
            self._activation.forward(z[layer - 1], hidden)
            if layer <= len(masks):
                hidden.mul_(masks[layer - 1])
            torch.baddbmm(weights[f"b{layer}"], hidden, transposed[f"w{layer}"], out=z[layer])
        return self.output

    def backward(self, gradients: Views, masks: Sequence[Tensor] = ()) -> None:
        """Write every parameter's gradient into `gradients`, given the loss's gradient in `output`."""
        z_grads = self._z_grads
        transposed = self._z_grads_transposed
        for layer in range(len(self.hidden), 0, -1):
            torch.bmm(transposed[layer], self.hidden[layer - 1], out=gradients[f"w{layer}"])
            torch.sum(z_grads[layer], dim=1, keepdim=True, out=gradients[f"b{layer}"])
            torch.bmm(z_grads[layer], self._weights[f"w{layer}"], out=z_grads[layer - 1])
            if layer <= len(masks):
                z_grads[layer - 1].mul_(masks[layer - 1])
            self._activation.backward(z_grads[layer - 1], self._z[layer - 1])
        torch.sum(z_grads[0], dim=1, keepdim=True, out=gradients["b0"])
        for name, block in self._input_blocks.items():
            torch.bmm(transposed[0], block, out=gradients[name])
        if self._arch.n_periodic:
            self._backward_periodic(gradients)
        if self._arch.n_embedded:
            self._backward_table(gradients)

    def _backward_periodic(self, gradients: Views) -> None:
        # The cosines are no longer needed, so their buffers take their gradient.
        torch.bmm(self._weights_transposed["w0.periodic"], self._z_grads_transposed[0], out=self._cosines.flatten(1, 2))
        cosine_grads = self._cosines_fp32.copy_(self._cosines)
        # The derivative of cos is -sin. The sign is applied after the sums, where there are fewer numbers.
        terms = self._angles.sin_().mul_(cosine_grads)
        torch.sum(terms, dim=3, keepdim=True, out=gradients["phase"]).neg_()
        terms.mul_(self._numbers)
        torch.sum(terms, dim=3, keepdim=True, out=gradients["frequency"]).neg_()

    def _backward_table(self, gradients: Views) -> None:
        # The vectors are no longer needed, so their buffers take their gradient.
        torch.bmm(self._z_grads[0], self._weights["w0.embedded"], out=self._input_blocks["w0.embedded"])
        vector_grads = self._vectors_fp32.copy_(self._vectors)
        table_rows = self._codes.view(-1, 1).expand_as(vector_grads)
        table_grads = gradients["table"].zero_().flatten(0, 1)
        table_grads.scatter_add_(0, table_rows, vector_grads)
