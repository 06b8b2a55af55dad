"""The packed trainer's oracle: one plain `torch.nn` model and `torch.optim` optimizer for each fold.

The tests and benchmarks/mlp.py both use it.
"""

import math
from itertools import islice

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from trainers import devices
from trainers.mlp import PARAMS
from trainers.mlp import train as loop
from trainers.mlp.optimizer import N_ORTHOGONALISING_STEPS
from trainers.mlp.replay import Replay

ACTIVATIONS = {"relu": nn.ReLU, "gelu": nn.GELU, "silu": nn.SiLU, "tanh": nn.Tanh, "elu": nn.ELU,
               "leaky_relu": nn.LeakyReLU, "sigmoid": nn.Sigmoid}  # fmt: skip


class Oracle(nn.Module):
    def __init__(self, arch, weights, k):
        super().__init__()
        self.layers, self.activation = nn.ModuleList(), ACTIVATIONS[arch.activation]()
        for weight, bias in layers_of(arch, weights, k):
            self.layers.append(nn.Linear(*weight.shape[::-1]))
            self.layers[-1].load_state_dict({"weight": weight, "bias": bias})
        names = [name for name in ("frequency", "phase", "table") if name in weights]
        self.embeddings = nn.ParameterDict({name: weights[name][k].clone() for name in names})

    def forward(self, dense, numbers, codes, masks):
        parts, e = [dense], self.embeddings
        if "frequency" in e:
            parts.append(
                torch.cos(2 * math.pi * numbers[..., None] * e["frequency"][..., 0] + e["phase"][..., 0]).flatten(1)
            )
        if "table" in e:
            parts.append(nn.functional.embedding(codes, e["table"]).flatten(1))
        x = torch.cat(parts, 1)
        for i, layer in enumerate(self.layers[:-1]):
            x = self.activation(layer(x)) * (masks[i] if i < len(masks) else 1)
        return self.layers[-1](x)


def layers_of(arch, weights, k):
    first = torch.cat([weights[name][k] for name in arch.input_widths], 1)
    return [(weights[f"w{i}"][k] if i else first, weights[f"b{i}"][k, 0]) for i in range(len(arch.widths) + 1)]


def optimizers(net, name, options):
    if name == "muon":
        matrices = [layer.weight for layer in net.layers[1:-1]]
        rest = [p for p in net.parameters() if all(p is not m for m in matrices)]
        muon = torch.optim.Muon(matrices, ns_steps=N_ORTHOGONALISING_STEPS, adjust_lr_fn="match_rms_adamw", **options)
        return [muon, torch.optim.AdamW(rest, **options)]
    if name in ("sgd", "momentum"):
        return [torch.optim.SGD(net.parameters(), momentum=0.9 * (name == "momentum"), **options)]
    return [(torch.optim.Adam if name == "adam" else torch.optim.AdamW)(net.parameters(), **options)]


def criterion(problem, out, y):
    if problem.n_classes > 2:
        return nn.functional.cross_entropy(out, y[:, 0], reduction="none")
    losses = {"squared": nn.MSELoss, "absolute": nn.L1Loss, "classes": nn.BCEWithLogitsLoss}
    return losses[problem.objective](reduction="none")(out, y)[:, 0]


def recording(pool, drawn):
    """A fixed pool draws into one buffer, so what it last gave is current under replay too."""
    draw = pool.draw
    pool.draw = lambda: drawn.update({pool: draw()}) or drawn[pool]


class Recording(TorchDispatchMode):
    """A capture for the CPU with a CUDA graph's limits: a replay runs the same kernels on the same memory with the
    same Python numbers, and no value can be read back.
    """

    def __init__(self, run):
        super().__init__()
        self.calls, self._already_run = [], True
        with self:
            run()

    def __torch_dispatch__(self, kernel, types, arguments=(), options=None):
        result = kernel(*arguments, **options or {})
        if isinstance(result, int | float):
            raise RuntimeError(f"{kernel} reads a value back")
        if isinstance(result, torch.Tensor) and not kernel._schema.is_mutable:
            if result.untyped_storage().data_ptr() != arguments[0].untyped_storage().data_ptr():  # not a view
                self.calls.append(lambda: result.copy_(kernel(*arguments, **options or {})))
        elif kernel._schema.is_mutable:
            self.calls.append(lambda: kernel(*arguments, **options or {}))
        return result

    def __call__(self):
        for call in () if self._already_run else self.calls:
            call()
        self._already_run = False


def follow(problem, overrides, tolerance=2e-5, device="cpu", capture=None):
    """Ten steps of both, whose weights must match after each. With `capture`, ours are replayed."""
    params = {name: param.default for name, param in PARAMS.items()} | {"layers": "12-9-14", "batch_size": 16}
    params |= {"weight_decay": 0.05, "learning_rate": 0.01, "precision": "fp32", "embedding_scale": 0.5} | overrides
    with devices.own_stream(device):
        arch, _, examples = loop.prepare(problem, params, torch.device(device))
        inputs, n_folds, batches = examples.inputs, len(problem.folds), next(loop.epochs(problem, 16, 0, device))
        step, drawn = loop.make_step(arch, examples, params, n_folds, 0, fixed=bool(capture)), {}
        call, weights = Replay(step, batches[0], capture) if capture else step, step.weights
        for pool in filter(None, (*step.masks, step.noise)):
            recording(pool, drawn)
        nets = [Oracle(arch, weights.exact, k).to(device) for k in range(n_folds)]
        options = {"lr": params["learning_rate"], "weight_decay": params["weight_decay"]}
        steppers = [optimizers(net, params["optimizer"], options) for net in nets]
        for i, rows in enumerate(islice(batches, 10)):
            call(rows, rate := params["learning_rate"] * (1 - i / 20))
            for k, (net, own) in enumerate(zip(nets, rows.view(n_folds, -1), strict=True)):
                dense = inputs.dense[own].float() + (drawn[step.noise][k] if step.noise else 0)
                masks = [drawn[pool][k] for pool in step.masks]
                out = net(dense, inputs.periodic[own], inputs.codes[own] - k * arch.n_slots, masks)
                losses = criterion(problem, out, examples.targets[own])
                losses = losses if examples.weights is None else losses * examples.weights[own, 0]
                net.zero_grad()
                (losses.mean() + params["l1"] * sum(layer.weight.abs().sum() for layer in net.layers)).backward()
                for stepper in steppers[k]:
                    stepper.param_groups[0]["lr"] = rate
                    stepper.step()
                ours = [t for pair in layers_of(arch, weights.exact, k) for t in pair]
                ours += [weights.exact[name][k] for name in net.embeddings]
                torch.testing.assert_close(ours, [p.detach() for p in net.parameters()], atol=tolerance, rtol=0)
    return call
