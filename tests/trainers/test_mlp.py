"""The packed trainer against its oracle: one plain `torch.nn` model and `torch.optim` optimizer per fold."""

import math
from itertools import islice

import numpy as np
import pytest
import torch
from torch import nn

from tests.helpers import make_problem, train
from trainers.contract import PrunedError
from trainers.mlp import PARAMS
from trainers.mlp import train as loop
from trainers.mlp.network import Buffer, initialise
from trainers.mlp.optimizer import N_ORTHOGONALISING_STEPS, SCHEDULES
from trainers.mlp.step import Step

CPU = torch.device("cpu")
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
            x = self.activation(layer(x)) * (masks[i] if masks else 1)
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
        return nn.functional.cross_entropy(out, y[:, 0])
    losses = {"squared": nn.MSELoss(), "absolute": nn.L1Loss(), "classes": nn.BCEWithLogitsLoss()}
    return losses[problem.objective](out, y)


def recording(pool, drawn):
    draw = pool.draw
    pool.draw = lambda: drawn.append(draw()) or drawn[-1]


def follow(problem, overrides, tolerance=2e-5):
    params = {name: param.default for name, param in PARAMS.items()} | {"layers": "12-9-14", "batch_size": 16}
    params |= {"weight_decay": 0.05, "learning_rate": 0.01, "precision": "fp32"} | overrides
    arch, _, inputs, targets = loop.prepare(problem, params, CPU)
    generator, n_folds = torch.Generator().manual_seed(0), len(problem.folds)
    weights = Buffer(arch, n_folds, inputs.dense.dtype, CPU)
    initialise(weights, arch, 0.5, generator)
    step, masks, noises = Step(arch, weights, inputs, targets, problem.objective, params, generator), [], []
    for pool in step.masks:
        recording(pool, masks)
    if step.noise:
        recording(step.noise, noises)
    nets = [Oracle(arch, weights.exact, k) for k in range(n_folds)]
    options = {"lr": params["learning_rate"], "weight_decay": params["weight_decay"]}
    steppers = [optimizers(net, params["optimizer"], options) for net in nets]
    for rows in islice(next(loop.epochs(problem, 16, 0, CPU)), 10):
        masks.clear()
        step(rows, params["learning_rate"])
        for k, (net, own) in enumerate(zip(nets, rows.view(n_folds, -1), strict=True)):
            dense = inputs.dense[own].float() + (noises[-1][k] if noises else 0)
            out = net(dense, inputs.periodic[own], inputs.codes[own] - k * arch.n_slots, [m[k] for m in masks])
            penalty = params["l1"] * sum(layer.weight.abs().sum() for layer in net.layers)
            net.zero_grad()
            (criterion(problem, out, targets[own]) + penalty).backward()
            for stepper in steppers[k]:
                stepper.step()
            ours = [t for pair in layers_of(arch, weights.exact, k) for t in pair]
            ours += [weights.exact[name][k] for name in net.embeddings]
            torch.testing.assert_close(ours, [p.detach() for p in net.parameters()], atol=tolerance, rtol=0)


@pytest.mark.parametrize("task", ["regression", "binary", "multiclass"])
@pytest.mark.parametrize("optimizer", ["sgd", "momentum", "adam", "adamw"])
def test_each_optimizer_follows_torch_step_for_step(optimizer, task, tmp_path):
    follow(make_problem(tmp_path, task, validation__folds=3), {"optimizer": optimizer, "dropout": 0.25})


def test_muon_follows_torch(tmp_path):
    # torch.optim.Muon always orthogonalises in bf16, so the match is looser. Each step moves a weight by about 2e-3.
    problem = make_problem(tmp_path, validation__folds=2)
    follow(problem, {"optimizer": "muon", "activation": "silu"}, tolerance=1.5e-3)


@pytest.mark.parametrize("activation", PARAMS["activation"].choices)
def test_each_activation_follows_torch(activation, tmp_path):
    follow(
        make_problem(tmp_path, validation__folds=2), {"activation": activation, "dropout": 0.2, "optimizer": "momentum"}
    )


@pytest.mark.parametrize("optimizer", ["momentum", "adamw"])
def test_embeddings_noise_and_l1_follow_torch(optimizer, tmp_path):
    options = {"embedding": "periodic", "category_embedding": 3, "input_noise": 0.1, "l1": 1e-3, "target_stats": True}
    follow(make_problem(tmp_path, validation__folds=3, metric="mae"), options | {"optimizer": optimizer})


def test_bf16_stays_close_to_torch_in_fp32(tmp_path):
    options = {"precision": "bf16", "optimizer": "sgd", "embedding": "periodic", "category_embedding": 3}
    follow(make_problem(tmp_path, validation__folds=2), options | {"activation": "silu"}, tolerance=3e-4)


@pytest.mark.parametrize("batch_size", [7, 64, 1000])
def test_an_epoch_gives_each_fold_all_of_its_training_rows_and_no_others(batch_size, tmp_path):
    problem = make_problem(tmp_path, n=203)
    for batches in islice(loop.epochs(problem, batch_size, 0, CPU), 3):
        rows = torch.stack(batches).view(len(batches), 5, batch_size)
        for k, fold in enumerate(problem.folds):
            assert set((rows[:, k] - k * 203).flatten().tolist()) == set(fold.train)


def test_dropout_drops_its_share_of_every_unit_and_keeps_the_mean(tmp_path):
    problem, generator = make_problem(tmp_path), torch.Generator().manual_seed(0)
    params = {name: param.default for name, param in PARAMS.items()} | {"dropout": 0.3, "precision": "fp32"}
    arch, _, inputs, targets = loop.prepare(problem, params, CPU)
    step = Step(arch, Buffer(arch, 5, torch.float32, CPU), inputs, targets, "squared", params, generator)
    masks = torch.stack([step.masks[0].draw() for _ in range(100)])
    np.testing.assert_allclose((masks == 0).float().mean((0, 2)), 0.3, atol=0.025)
    assert masks.mean().item() == pytest.approx(1, abs=0.01)


def test_averaging_is_the_running_average_of_the_weights(tmp_path, monkeypatch):
    seen, step = [], Step.__call__

    def watched(self, rows, rate):
        step(self, rows, rate)
        seen.append(self._weights.exact["w1"][0].clone())

    monkeypatch.setattr(Step, "__call__", watched)
    training = train("mlp", make_problem(tmp_path), tmp_path / "m", {"epochs": 1, "batch_size": 8, "averaging": 0.5})
    expected = seen[0]
    for i in range(4, len(seen), 4):
        expected = expected + (seen[i] - expected) * 4 / (4 + 0.5 * i)
    saved = loop.model.checkpoint.load_folds(training.folder)[0]["w1"]
    np.testing.assert_allclose(saved, expected, atol=1e-6)
    assert not np.allclose(saved, seen[-1], atol=1e-5)


def test_schedules():
    values = {name: [round(schedule(done), 3) for done in (0, 0.15, 0.5, 1)] for name, schedule in SCHEDULES.items()}
    assert values == {"constant": [1, 1, 1, 1], "cosine": [1, 0.946, 0.5, 0], "linear": [1, 0.85, 0.5, 0],
                      "one_cycle": [0.04, 1, 0.588, 0]}  # fmt: skip
    assert set(SCHEDULES) == set(PARAMS["schedule"].choices)


def test_each_fold_stops_when_its_own_patience_ends(tmp_path):
    params = {"epochs": 500, "patience": 3, "schedule": "constant", "learning_rate": 0.02}
    watches = train("mlp", make_problem(tmp_path), tmp_path / "m", params).watches
    assert [max(watch.valid_curve) - watch.best_step for watch in watches] == [3] * 5
    assert len({watch.best_step for watch in watches}) > 1


def test_divergence_is_pruned_with_its_reason(tmp_path):
    with pytest.raises(PrunedError, match=r"diverged: fold \d"):
        train("mlp", make_problem(tmp_path), tmp_path / "m", {"optimizer": "sgd", "learning_rate": 1e4})
