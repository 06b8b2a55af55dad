"""Time the packed MLP trainer beside a careful plain PyTorch loop.

    python benchmarks/mlp.py [--through-cli]     one thread: five shapes, and the matrix-product ceiling
    python benchmarks/mlp.py --device cuda       the oracle check, then a mix of trials sharing the card
    python benchmarks/mlp.py --device cpu --quick    all but --through-cli, in seconds, to check that it runs

For the shapes, figures are microseconds for one step of one fold's model, with ReLU, dropout 0.1 and AdamW, the best
of several turns taken alternately. The packed time includes encoding the table.
It needs only torch, NumPy and safetensors, except with --through-cli.
"""

import argparse
import json
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).parent.parent))

from benchmarks.loops import BASE, N_FOLDS, careful, make_problem, packed, settings
from benchmarks.oracle import Recording, follow
from trainers.devices import TRIALS_PER_GPU, why_unusable
from trainers.mlp.replay import CAPTURES
from trainers.mlp.train import has_bf16

# Layer widths, batch size, rows, epochs.
SHAPES = [
    ((59, 64, 64, 1), 64, 2000, 40),
    ((59, 128, 256, 128, 64, 1), 64, 2000, 16),
    ((59, 256, 256, 256, 1), 256, 8000, 6),
    ((16, 128, 128, 26), 128, 8000, 10),
    ((200, 128, 1), 32, 2000, 20),
]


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
        runs = {"careful": partial(careful, problem, params := settings(widths, batch, epochs))}
        # A copy of the problem remembers no encoding.
        runs |= {
            p: partial(lambda *given: packed(replace(given[0]), given[1]), problem, params | {"precision": p})
            for p in precisions
        }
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
    space = settings(widths, batch, epochs, activation="relu", embedding="none", averaging=0.0, l1=0.0)
    space["learning_rate"] = {"low": BASE["learning_rate"] / 2, "high": BASE["learning_rate"] * 2}
    with tempfile.TemporaryDirectory() as folder:
        header = ",".join([*(f"x{i}" for i in range(widths[0])), "y"])
        np.savetxt(f"{folder}/t.csv", np.column_stack([problem.x, problem.y]), "%.6f", ",", header=header, comments="")
        sweep = {"data": {"path": "t.csv", "target": "y"}, "budget": {"trials": n_trials}}
        sweep |= {"search": {"pruning": False}, "models": {"mlp": {"space": space}}}
        Path(folder, "s.yaml").write_text(json.dumps(sweep))
        command = [sys.executable, "-m", "hpo", "run", f"{folder}/s.yaml", "--workers", "1", "--home", f"{folder}/home"]
        ours, _ = timed(lambda: subprocess.run(command, check=True, capture_output=True))
    theirs, _ = timed(lambda: [careful(problem, settings(widths, batch, epochs)) for _ in range(n_trials)])
    print(
        f"{n_trials} trials of {epochs} epochs: hpo run {ours:.1f} s, careful loop {theirs:.1f} s, {theirs / ours:.1f}x"
    )


def check_against_oracle(device):
    problem, capture = make_problem((12, 3), 300), CAPTURES.get(device[:4], Recording)
    for optimizer in ("sgd", "momentum", "adam", "adamw", "muon"):
        options = {"optimizer": optimizer, "dropout": 0.2, "embedding": "periodic", "activation": "silu"}
        follow(problem, options, 2e-3 if optimizer == "muon" else 5e-5, device, capture)
    n_kernels = len(follow(problem, {"dropout": 0.2}, capture=Recording)._run.calls)
    print(f"replayed steps follow torch.nn and torch.optim; a step of three hidden layers has {n_kernels} operations")


def mix(quick):
    """Trials that differ in depth, width, optimizer, rate, dropout and batch."""
    rng = np.random.default_rng(0)
    return [
        settings((0, *[(64, 128, 256, 384)[i // 4 % 4]] * (1 + i % 4), 0), (128, 256)[i % 2], 1 if quick else 20,
                 optimizer=("adamw", "adam", "momentum")[i % 3], learning_rate=10 ** rng.uniform(-3.3, -2.3),
                 dropout=rng.uniform(0, 0.3), weight_decay=1e-4)
        for i in range(4 if quick else 16)
    ]  # fmt: skip


def careful_trial(n_rows, device, params):
    torch.set_num_threads(1)
    return careful(make_problem((40, 1), n_rows), params, device)


def compare_mix(device, quick):
    n_rows, trials, rates = 500 if quick else 8000, mix(quick), {}

    def measure(name, pool, train, n_at_once, n_rounds=1):
        list(pool.map(train, [params | {"epochs": 1} for params in trials[:3]] * n_at_once))  # start-up is not timed
        seconds, losses = timed(lambda: list(pool.map(train, trials * n_rounds)))
        rates[name] = len(losses) * N_FOLDS / seconds
        print(f"{name:>28}: {rates[name]:7.1f} fold models a second (mean loss {np.mean(losses):.4f})", flush=True)

    for n in (1, 2) if quick else (1, 4, 8):
        with ProcessPoolExecutor(n, multiprocessing.get_context("spawn")) as pool:
            measure(f"careful loop, {n} processes", pool, partial(careful_trial, n_rows, device), n)
    alone, shared = next(iter(rates.values())), max(rates.values())
    for n in (1, 2) if quick else (1, TRIALS_PER_GPU // 2, TRIALS_PER_GPU):
        with ThreadPoolExecutor(n) as pool:
            measure(
                name := f"packed, {n} at once",
                pool,
                partial(packed, make_problem((40, 1), n_rows), device=device),
                n,
                -(-n // 2),
            )
    print(f"{name}: {rates[name] / alone:.1f}x one careful loop, {rates[name] / shared:.1f}x the best number of them")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--quick", action="store_true", help="one epoch each, to check that it runs")
    parser.add_argument("--through-cli", action="store_true", help="time a whole sweep as well")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    on_card = arguments.device == "cuda"
    device = "cuda:0" if on_card else "cpu"
    if reason := why_unusable(device):
        sys.exit(f"--device {arguments.device} cannot be used: {reason}")
    print(torch.cuda.get_device_name() if on_card else "CPU", "with torch", torch.__version__)
    if on_card or arguments.quick:
        check_against_oracle(device)
        compare_mix(device, arguments.quick)
    if not on_card:
        compare_steps(arguments.quick)
    if arguments.through_cli:
        compare_sweeps()
