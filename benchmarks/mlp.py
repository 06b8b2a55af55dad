"""Time the packed MLP trainer beside a careful plain PyTorch loop and the matrix-product ceiling.

    python benchmarks/mlp.py [--quick] [--through-cli]

Both train 5 folds on one thread with ReLU, dropout 0.1 and AdamW, score the validation rows after every
epoch and keep the best weights. The packed time includes encoding the table. Figures are microseconds for one
step of one fold's model, the best of several turns taken alternately.
"""

import argparse
import copy
import json
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import nn

sys.path.insert(0, str(Path(__file__).parent.parent))

from trainers import FAMILIES
from trainers.contract import Feature, Fold, Problem, Training
from trainers.mlp.train import has_bf16

N_FOLDS, DROPOUT, RATE, DECAY = 5, 0.1, 1e-3, 1e-2
# Layer widths, batch size, rows, epochs.
SHAPES = [
    ((59, 64, 64, 1), 64, 2000, 40),
    ((59, 128, 256, 128, 64, 1), 64, 2000, 16),
    ((59, 256, 256, 256, 1), 256, 8000, 6),
    ((16, 128, 128, 26), 128, 8000, 10),
    ((200, 128, 1), 32, 2000, 20),
]


def make_problem(widths, n_rows):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n_rows, widths[0])).astype(np.float32)
    signal = np.tanh(x @ rng.normal(size=(widths[0], widths[-1])) / widths[0] ** 0.5)
    n_classes = widths[-1] if widths[-1] > 1 else 0
    y = signal.argmax(1) if n_classes else signal[:, 0]
    turn = np.arange(n_rows) % N_FOLDS
    folds = [Fold(np.flatnonzero(turn != k), np.flatnonzero(turn == k)) for k in range(N_FOLDS)]

    def loss(y, p):
        return float(-np.log(p[np.arange(len(y)), y]).mean() if n_classes else ((p - y) ** 2).mean())

    return Problem(x, y, [Feature()] * widths[0], folds, n_classes, "classes" if n_classes else "squared", loss)


def careful(problem, widths, batch, epochs):
    x = torch.from_numpy(problem.x)
    y = torch.from_numpy(problem.y) if problem.n_classes else torch.from_numpy(problem.y).float()[:, None]
    criterion = nn.CrossEntropyLoss() if problem.n_classes else nn.MSELoss()
    losses = []
    for fold in problem.folds:
        x_train, y_train, x_valid, y_valid = x[fold.train], y[fold.train], x[fold.valid], y[fold.valid]
        hidden = [m for a, b in pairwise(widths[:-1]) for m in (nn.Linear(a, b), nn.ReLU(), nn.Dropout(DROPOUT))]
        net = nn.Sequential(*hidden, nn.Linear(*widths[-2:]))
        optimizer = torch.optim.AdamW(net.parameters(), RATE, weight_decay=DECAY, fused=True)
        best = (np.inf, None)
        for _ in range(epochs):
            net.train()
            for rows in torch.randperm(len(x_train)).split(batch):
                optimizer.zero_grad(set_to_none=True)
                criterion(net(x_train[rows]), y_train[rows]).backward()
                optimizer.step()
            net.eval()
            with torch.no_grad():
                if (loss := criterion(net(x_valid), y_valid).item()) < best[0]:
                    best = (loss, copy.deepcopy(net.state_dict()))
        losses.append(best[0])
    return np.mean(losses)


def settings(widths, batch, epochs, precision):
    layers = "-".join(map(str, widths[1:-1]))
    return {"layers": layers, "batch_size": batch, "epochs": epochs, "precision": precision, "dropout": DROPOUT,
            "learning_rate": RATE, "weight_decay": DECAY, "schedule": "constant", "scaling": "standard"}  # fmt: skip


def packed(widths, n_rows, batch, epochs, precision):
    family = FAMILIES["mlp"]
    params = {name: param.default for name, param in family.params.items()} | settings(widths, batch, epochs, precision)
    with tempfile.TemporaryDirectory() as folder:
        family.fit(training := Training(make_problem(widths, n_rows), params, Path(folder)))
    return np.mean([watch.best_loss for watch in training.watches])


def timed(run):
    started = time.perf_counter()
    answer = run()
    return time.perf_counter() - started, answer


def flops_per_second(dtype):
    a = torch.randn(1024, 1024).to(dtype)
    return 2 * 1024**3 / min(timed(lambda: a @ a)[0] for _ in range(8))


def compare_steps(quick):
    precisions = ["fp32", "auto"] if has_bf16(torch.device("cpu")) else ["fp32"]
    peaks = [flops_per_second(dtype) for dtype in (torch.float32, torch.bfloat16)[: len(precisions)]]
    print("ceiling: " + ", ".join(f"{peak / 1e9:.0f} GFLOP/s" for peak in peaks) + " (fp32, then bf16)")
    ratios = {precision: [] for precision in precisions}
    for widths, batch, n_rows, full_epochs in SHAPES:
        problem, epochs = make_problem(widths, n_rows), 1 if quick else full_epochs
        runs = {"careful": partial(careful, problem, widths, batch, epochs)}
        runs |= {precision: partial(packed, widths, n_rows, batch, epochs, precision) for precision in precisions}
        turns = [{name: timed(run) for name, run in runs.items()} for _ in range(1 if quick else 4)]
        n_steps = N_FOLDS * epochs * -(-len(problem.folds[0].train) // batch)
        step = {name: min(turn[name][0] for turn in turns) / n_steps * 1e6 for name in runs}
        # Forward, weight gradient and, but for the first layer, input gradient.
        flops = 2 * batch * (3 * sum(a * b for a, b in pairwise(widths)) - widths[0] * widths[1])
        line = f"{'-'.join(map(str, widths)):>20}, {batch:<4} careful {step['careful']:5.0f}"
        line += f" (loss {turns[0]['careful'][1]:.3f})"
        for precision, peak in zip(precisions, peaks, strict=True):
            ratios[precision].append(step["careful"] / step[precision])
            line += f" | {precision} {step[precision]:5.0f} {ratios[precision][-1]:4.1f}x"
            line += f" (loss {turns[0][precision][1]:.3f}, ceiling {flops / peak * 1e6:4.0f})"
        print(line, flush=True)
    print("geometric mean: " + ", ".join(f"{p} {statistics.geometric_mean(r):.2f}x" for p, r in ratios.items()))


def compare_sweeps(n_trials=12, epochs=60):
    """The whole `hpo run` command on one core's worth of workers, against the bare loop with no search or tracking."""
    widths, batch, n_rows, _ = SHAPES[1]
    problem = make_problem(widths, n_rows)
    space = settings(widths, batch, epochs, "auto") | {"activation": "relu", "optimizer": "adamw", "embedding": "none"}
    space |= {"averaging": 0.0, "learning_rate": {"low": RATE / 2, "high": RATE * 2}}
    with tempfile.TemporaryDirectory() as folder:
        header = ",".join([*(f"x{i}" for i in range(widths[0])), "y"])
        np.savetxt(f"{folder}/t.csv", np.column_stack([problem.x, problem.y]), "%.6f", ",", header=header, comments="")
        sweep = {"data": {"path": "t.csv", "target": "y"}, "budget": {"trials": n_trials}}
        sweep |= {"search": {"pruning": False}, "models": {"mlp": {"space": space}}}
        Path(folder, "s.yaml").write_text(json.dumps(sweep))
        command = [sys.executable, "-m", "hpo", "run", f"{folder}/s.yaml", "--workers", "1", "--home", f"{folder}/home"]
        ours, _ = timed(lambda: subprocess.run(command, check=True, capture_output=True))
    theirs, _ = timed(lambda: [careful(problem, widths, batch, epochs) for _ in range(n_trials)])
    print(
        f"{n_trials} trials of {epochs} epochs: hpo run {ours:.1f} s, careful loop {theirs:.1f} s, {theirs / ours:.1f}x"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="one epoch each, to check that it runs")
    parser.add_argument("--through-cli", action="store_true", help="time a whole sweep as well")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    compare_steps(arguments.quick)
    if arguments.through_cli:
        compare_sweeps()
