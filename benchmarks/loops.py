"""The two ways to train 5 folds that benchmarks/mlp.py compares. Both score every epoch and keep the best weights."""

import copy
import tempfile
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import nn

from trainers import FAMILIES
from trainers.contract import Feature, FitContext, Fold, Problem

N_FOLDS = 5
BASE = {"optimizer": "adamw", "dropout": 0.1, "learning_rate": 1e-3, "weight_decay": 1e-2, "schedule": "constant",
        "scaling": "standard"}  # fmt: skip


def make_problem(widths, n_rows):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n_rows, widths[0])).astype(np.float32)
    signal = np.tanh(x @ rng.normal(size=(widths[0], widths[-1])) / widths[0] ** 0.5)
    n_classes = widths[-1] if widths[-1] > 1 else 0
    y = signal.argmax(1) if n_classes else signal[:, 0]
    turn = np.arange(n_rows) % N_FOLDS
    folds = [Fold(np.flatnonzero(turn != k), np.flatnonzero(turn == k)) for k in range(N_FOLDS)]

    def loss(y, p, _):
        return float(-np.log(p[np.arange(len(y)), y]).mean() if n_classes else ((p - y) ** 2).mean())

    return Problem(x, y, [Feature()] * widths[0], folds, n_classes, "classes" if n_classes else "squared", loss)


def settings(widths, batch, epochs, **others):
    return BASE | {"layers": "-".join(map(str, widths[1:-1])), "batch_size": batch, "epochs": epochs} | others


def careful(problem, params, device="cpu"):
    """Plain PyTorch: the table on the device, index batches, a fused optimizer, and no waiting inside an epoch."""
    x = torch.from_numpy(problem.x).to(device)
    y = (torch.from_numpy(problem.y) if problem.n_classes else torch.from_numpy(problem.y).float()[:, None]).to(device)
    criterion, losses = nn.CrossEntropyLoss() if problem.n_classes else nn.MSELoss(), []
    widths = [x.shape[1], *map(int, params["layers"].split("-"))]
    kind, extra = {
        "adamw": (torch.optim.AdamW, {}),
        "adam": (torch.optim.Adam, {}),
        "momentum": (torch.optim.SGD, {"momentum": 0.9}),
    }[params["optimizer"]]
    for fold in problem.folds:
        x_train, y_train, x_valid, y_valid = x[fold.train], y[fold.train], x[fold.valid], y[fold.valid]
        hidden = [m for a, b in pairwise(widths) for m in (nn.Linear(a, b), nn.ReLU(), nn.Dropout(params["dropout"]))]
        net = nn.Sequential(*hidden, nn.Linear(widths[-1], problem.n_classes or 1)).to(device)
        optimizer = kind(
            net.parameters(), params["learning_rate"], weight_decay=params["weight_decay"], fused=True, **extra
        )
        best = (np.inf, None)
        for _ in range(params["epochs"]):
            net.train()
            for rows in torch.randperm(len(x_train), device=device).split(params["batch_size"]):
                optimizer.zero_grad(set_to_none=True)
                criterion(net(x_train[rows]), y_train[rows]).backward()
                optimizer.step()
            net.eval()
            with torch.no_grad():
                if (loss := criterion(net(x_valid), y_valid).item()) < best[0]:
                    best = (loss, copy.deepcopy(net.state_dict()))
        losses.append(best[0])
    return np.mean(losses)


def packed(problem, params, device="cpu"):
    family = FAMILIES["mlp"]
    params = {name: param.default for name, param in family.params.items()} | params
    with tempfile.TemporaryDirectory() as folder:
        family.fit(training := FitContext(problem, params, Path(folder), device=device))
    return np.mean([monitor.best_loss for monitor in training.monitors])
