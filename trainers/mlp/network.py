"""The folds' networks packed into one, with the forward and backward passes written out.

A small network spends its time in dispatch and autograd, not arithmetic. Here every tensor has the folds as
its first dimension, all parameters share one flat buffer, and a pass writes only into buffers made once.
Shapes: K folds, B rows, d a layer's width.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

Views = dict[str, Tensor]
_aten: Any = torch.ops.aten
_nn: Any = torch._C._nn


@dataclass(frozen=True)
class Activation:
    forward: Callable[[Tensor, Tensor], object]  # (z, out)
    backward: Callable[[Tensor, Tensor], object]  # (gradient, z): multiplies the gradient in place


def _tanh_backward(g: Tensor, z: Tensor) -> None:
    _aten.tanh_backward.grad_input(g, z.tanh_(), grad_input=g)


def _sigmoid_backward(g: Tensor, z: Tensor) -> None:
    _aten.sigmoid_backward.grad_input(g, z.sigmoid_(), grad_input=g)


ACTIVATIONS = {
    "relu": Activation(
        lambda z, out: torch.clamp_min(z, 0, out=out),
        lambda g, z: _aten.threshold_backward.grad_input(g, z, 0, grad_input=g),
    ),
    "gelu": Activation(
        lambda z, out: _nn.gelu(z, out=out), lambda g, z: _aten.gelu_backward.grad_input(g, z, grad_input=g)
    ),
    "silu": Activation(
        lambda z, out: _aten.silu.out(z, out=out), lambda g, z: _aten.silu_backward.grad_input(g, z, grad_input=g)
    ),
    "elu": Activation(
        lambda z, out: _nn.elu(z, out=out),
        lambda g, z: _aten.elu_backward.grad_input(g, 1, 1, 1, False, z, grad_input=g),
    ),
    "leaky_relu": Activation(
        lambda z, out: _nn.leaky_relu(z, out=out),
        lambda g, z: _aten.leaky_relu_backward.grad_input(g, z, 0.01, False, grad_input=g),
    ),
    "tanh": Activation(lambda z, out: torch.tanh(z, out=out), _tanh_backward),
    "sigmoid": Activation(lambda z, out: torch.sigmoid(z, out=out), _sigmoid_backward),
}


@dataclass(frozen=True)
class Architecture:
    d_dense: int
    widths: Sequence[int]
    d_out: int
    activation: str
    n_periodic: int = 0  # numbers that also get `d_periodic` learned cosine features each
    d_periodic: int = 0
    n_embedded: int = 0  # categories that get a vector of `d_embedding` from a table of `n_slots`
    d_embedding: int = 0
    n_slots: int = 0

    @property
    def input_widths(self) -> dict[str, int]:
        """The first layer has a block of weights for each kind of input."""
        widths = {
            "w0": self.d_dense,
            "w0.periodic": self.n_periodic * self.d_periodic,
            "w0.embedded": self.n_embedded * self.d_embedding,
        }
        return {name: width for name, width in widths.items() if width}

    @property
    def layer_shapes(self) -> dict[str, tuple[int, ...]]:
        """One fold's parameters that take part in matrix products."""
        shapes: dict[str, tuple[int, ...]] = {name: (self.widths[0], d) for name, d in self.input_widths.items()}
        shapes["b0"] = (1, self.widths[0])
        for i, (d_in, d) in enumerate(pairwise((*self.widths, self.d_out)), 1):
            shapes[f"w{i}"], shapes[f"b{i}"] = (d, d_in), (1, d)
        return shapes

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = self.layer_shapes
        if self.n_periodic:
            shapes["frequency"] = shapes["phase"] = (self.n_periodic, self.d_periodic, 1)
        if self.n_embedded:
            shapes["table"] = (self.n_slots, self.d_embedding)
        return shapes


class Buffer:
    """A value for each parameter of each fold, flat in fp32.

    With a lower precision, the layers also get a copy in it, and `views` point there. Embeddings stay in fp32.
    """

    def __init__(self, arch: Architecture, n_folds: int, dtype: torch.dtype, device: torch.device) -> None:
        def carve(flat: Tensor, shapes: dict[str, tuple[int, ...]]) -> Views:
            pieces = flat.split([n_folds * math.prod(shape) for shape in shapes.values()])
            return {name: piece.view(n_folds, *shapes[name]) for name, piece in zip(shapes, pieces, strict=True)}

        n_all, n_layers = (n_folds * sum(map(math.prod, s.values())) for s in (arch.shapes, arch.layer_shapes))
        self.flat = torch.zeros(n_all, device=device)
        self.exact = carve(self.flat, arch.shapes)
        self._layers = self.flat[:n_layers]
        self._low = self._layers.to(dtype)
        self.views = self.exact | carve(self._low, arch.layer_shapes)

    def round_down(self) -> None:
        if self._low is not self._layers:
            self._low.copy_(self._layers)

    def widen(self) -> None:
        if self._low is not self._layers:
            self._layers.copy_(self._low)


def initialise(weights: Buffer, arch: Architecture, frequency_scale: float, generator: torch.Generator) -> None:
    """Layers start as `torch.nn.Linear` does."""
    fan_in = [sum(arch.input_widths.values()), *arch.widths]
    for name, view in weights.exact.items():
        if name == "frequency":
            view.normal_(0, frequency_scale, generator=generator)
        elif name == "phase":
            view.uniform_(0, 2 * math.pi, generator=generator)
        elif name == "table":
            view.normal_(0, 0.1, generator=generator)
        else:
            bound = fan_in[int(name[1:].split(".")[0])] ** -0.5
            view.uniform_(-bound, bound, generator=generator)
    weights.round_down()


@dataclass(frozen=True)
class Inputs:
    """Every row as each fold encodes it. Row r of fold k is at k * n_rows + r."""

    dense: Tensor  # (K * n_rows, d_dense) in the working precision
    periodic: Tensor  # (K * n_rows, n_periodic) fp32, because high frequencies magnify rounding
    codes: Tensor  # (K * n_rows, n_embedded) rows of the folds' stacked tables


class Pass:
    """Buffers for B rows of every fold, and the arithmetic on them."""

    def __init__(self, arch: Architecture, weights: Buffer, inputs: Inputs, n_rows: int) -> None:
        self._arch, self._inputs, self._w = arch, inputs, weights.views
        self._activation = ACTIVATIONS[arch.activation]
        k, like = len(self._w["b0"]), self._w["b0"]
        self._transposed = {name: self._w[name].mT for name in arch.layer_shapes}
        self.dense = like.new_empty(k, n_rows, arch.d_dense)
        self._dense_rows = self.dense.view(k * n_rows, arch.d_dense)
        # The periodic block keeps rows last, so that its elementwise work runs along long contiguous lines.
        self._numbers = inputs.periodic.new_empty(k, arch.n_periodic, 1, n_rows)
        self._angle, self._wave = inputs.periodic.new_empty(2, k, arch.n_periodic, arch.d_periodic, n_rows)
        self._cosines = self._wave.to(like.dtype)
        self._codes = inputs.codes.new_empty(k * n_rows, arch.n_embedded)
        self._vectors = inputs.periodic.new_empty(k * n_rows * arch.n_embedded, arch.d_embedding)
        self._embedded = self._vectors.to(like.dtype)
        blocks = {
            "w0": self.dense,
            "w0.periodic": self._cosines.flatten(1, 2).mT,
            "w0.embedded": self._embedded.view(k, n_rows, arch.n_embedded * arch.d_embedding),
        }
        self._blocks = [(name, blocks[name]) for name in arch.input_widths]
        self._z = [like.new_empty(k, n_rows, d) for d in (*arch.widths, arch.d_out)]
        # ReLU's gradient can be read from its output, so it works in place and halves the memory traffic.
        self.hidden = [z if arch.activation == "relu" else torch.empty_like(z) for z in self._z[:-1]]
        self.output = self._z[-1]  # (K, B, d_out); `backward` expects the loss's gradient here
        self._g = [*(torch.empty_like(z) for z in self._z[:-1]), self.output]
        self._g_transposed = [g.mT for g in self._g]

    def gather(self, rows: Tensor) -> None:
        """Load and embed `rows`, (K * B,) positions in the inputs."""
        arch, w = self._arch, self._w
        torch.index_select(self._inputs.dense, 0, rows, out=self._dense_rows)
        if arch.n_periodic:
            numbers = self._inputs.periodic.index_select(0, rows).view(len(self.dense), -1, arch.n_periodic)
            torch.mul(numbers.mT.unsqueeze(2), 2 * math.pi, out=self._numbers)
            torch.mul(w["frequency"], self._numbers, out=self._angle).add_(w["phase"])
            self._cosines.copy_(torch.cos(self._angle, out=self._wave))
        if arch.n_embedded:
            torch.index_select(self._inputs.codes, 0, rows, out=self._codes)
            torch.index_select(w["table"].flatten(0, 1), 0, self._codes.view(-1), out=self._vectors)
            self._embedded.copy_(self._vectors)

    def forward(self, masks: Sequence[Tensor] = ()) -> Tensor:
        """`masks` are the dropout masks, already scaled: for the first hidden layers."""
        w, transposed, z = self._w, self._transposed, self._z
        start = w["b0"]
        for name, block in self._blocks:
            start = torch.baddbmm(start, block, transposed[name], out=z[0])
        for i, hidden in enumerate(self.hidden, 1):
            self._activation.forward(z[i - 1], hidden)
            if i <= len(masks):
                hidden.mul_(masks[i - 1])
            torch.baddbmm(w[f"b{i}"], hidden, transposed[f"w{i}"], out=z[i])
        return self.output

    def backward(self, gradients: Views, masks: Sequence[Tensor] = ()) -> None:
        w, g, g_transposed = self._w, self._g, self._g_transposed
        for i in range(len(self.hidden), 0, -1):
            torch.bmm(g_transposed[i], self.hidden[i - 1], out=gradients[f"w{i}"])
            torch.sum(g[i], 1, keepdim=True, out=gradients[f"b{i}"])
            torch.bmm(g[i], w[f"w{i}"], out=g[i - 1])
            if i <= len(masks):
                g[i - 1].mul_(masks[i - 1])
            self._activation.backward(g[i - 1], self._z[i - 1])
        torch.sum(g[0], 1, keepdim=True, out=gradients["b0"])
        for name, block in self._blocks:
            torch.bmm(g_transposed[0], block, out=gradients[name])
        if self._arch.n_periodic:
            torch.bmm(self._transposed["w0.periodic"], g_transposed[0], out=self._cosines.flatten(1, 2))
            slope = self._angle.sin_().mul_(self._wave.copy_(self._cosines))
            torch.sum(slope, 3, keepdim=True, out=gradients["phase"]).neg_()
            torch.sum(slope.mul_(self._numbers), 3, keepdim=True, out=gradients["frequency"]).neg_()
        if self._arch.n_embedded:
            torch.bmm(g[0], w["w0.embedded"], out=self._blocks[-1][1])
            slots = self._codes.view(-1, 1).expand_as(self._vectors)
            gradients["table"].zero_().flatten(0, 1).scatter_add_(0, slots, self._vectors.copy_(self._embedded))
