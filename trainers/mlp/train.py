"""The training loop: epochs, schedule, weight averaging, early stopping and the deadline."""

import itertools
import math
import time
from collections.abc import Iterator, Sequence
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from trainers import devices, encoding
from trainers.contract import FitContext, Problem, PrunedError, count_outputs
from trainers.mlp import hidden_widths, model, replay
from trainers.mlp.network import Architecture, Buffer, Inputs, initialise
from trainers.mlp.optimizer import SCHEDULES
from trainers.mlp.step import Examples, Step
from trainers.space import Params
from trainers.target_stats import State

_N_STAGES = 10
_FIRST_PRUNABLE_STAGE = 5  # before this, a slow starter looks the same as a bad network
_AVERAGE_EVERY = 4  # steps
_MIN_BF16_PRODUCT = 300_000  # multiplications in a layer; below this, bf16's fixed cost outweighs its speed


def has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def choose_dtype(params: Params, arch: Architecture, device: torch.device) -> torch.dtype:
    # On a card, small products cost a launch in either precision, and bf16 adds two for its copies.
    largest = params["batch_size"] * max(map(math.prod, arch.layer_shapes.values()))
    pays = params["precision"] == "auto" and largest > _MIN_BF16_PRODUCT and has_bf16(device)
    return torch.bfloat16 if pays or params["precision"] == "bf16" else torch.float32


def prepare(problem: Problem, params: Params, device: torch.device) -> tuple[Architecture, list[State], Examples]:
    """Encode the table and its target once for each fold."""
    settings = {
        "scaling": params["scaling"],
        "stats": params["target_stats"],
        "embed": params["category_embedding"] > 0,
    }
    fitted = [
        problem.remember(f"mlp {settings['stats']}", str(settings), k, partial(encoding.fit, problem, k, **settings))
        for k in range(len(problem.folds))
    ]
    states = [dict(state) for state, _ in fitted]
    encoded = [rows for _, rows in fitted]
    n_continuous = sum(feature.continuous for feature in problem.features)
    arch = Architecture(
        d_dense=encoded[0].numbers.shape[1] + encoded[0].flags.shape[1],
        widths=hidden_widths(params),
        d_out=count_outputs(problem.n_classes),
        activation=params["activation"],
        n_periodic=n_continuous if params["embedding"] == "periodic" else 0,
        d_periodic=params["embedding_size"],
        n_embedded=encoded[0].codes.shape[1],
        d_embedding=params["category_embedding"],
        n_slots=int(states[0]["sizes"][1]),
    )
    targets = np.tile(problem.y, (len(states), 1))
    if not problem.n_classes:
        for k, fold in enumerate(problem.folds):
            y = problem.targets(k, slice(None))
            mean = y[fold.train].mean()
            spread = y[fold.train].std()
            states[k]["target"] = np.array([mean, spread])
            targets[k] = (y - mean) / (spread or 1)
    dtype = choose_dtype(params, arch, device)

    def pack() -> Examples:
        kind = torch.int64 if problem.n_classes > 2 else torch.float32
        y = torch.tensor(targets.reshape(-1, 1), dtype=kind, device=device)
        found = Examples(
            model.pack_inputs(arch, encoded, dtype, device), y, _weights(problem, device), problem.objective
        )
        devices.finish(str(device))  # other trials' streams will read it
        return found

    if device.type == "cpu":
        return arch, states, pack()
    # The table stays on the card for the trials that share it.
    return (
        arch,
        states,
        problem.remember(f"{device} {settings['stats']} {arch.n_periodic} {dtype}", str(settings), 0, pack),
    )


def _weights(problem: Problem, device: torch.device) -> Tensor | None:
    if problem.train_weights(0) is None:
        return None
    weights = np.zeros((len(problem.folds), len(problem.y)), np.float32)
    for k, fold in enumerate(problem.folds):
        weights[k, fold.train] = problem.train_weights(k)
    return torch.from_numpy(weights).to(device).view(-1, 1)


def make_step(arch: Architecture, examples: Examples, params: Params, n_folds: int, seed: int, fixed: bool) -> Step:
    dense = examples.inputs.dense
    generator, weights = (
        torch.Generator(dense.device).manual_seed(seed),
        Buffer(arch, n_folds, dense.dtype, dense.device),
    )
    initialise(weights, arch, params["embedding_scale"], generator)
    return Step(arch, weights, examples, params, generator, fixed=fixed)


def epochs(problem: Problem, batch_size: int, seed: int, device: torch.device) -> Iterator[Sequence[Tensor]]:
    """Each epoch's batches, as (K * B,) positions in the inputs. A short last batch wraps round to the first."""
    rng = np.random.default_rng(seed)
    n_steps = -(-max(len(fold.train) for fold in problem.folds) // batch_size)
    while True:
        orders = [
            np.resize(rng.permutation(fold.train), (n_steps, batch_size)) + k * len(problem.y)
            for k, fold in enumerate(problem.folds)
        ]
        yield torch.from_numpy(np.hstack(orders)).to(device).unbind()


class Judge:
    """Scores the folds after an epoch, and keeps each one's best weights."""

    def __init__(
        self, training: FitContext, arch: Architecture, weights: Buffer, inputs: Inputs, states: list[State]
    ) -> None:
        folds, self._watches = training.problem.folds, training.monitors
        self._weights, self._patience = weights, training.params["patience"] or math.inf
        samples = [monitor.train_rows for monitor in self._watches]
        self._predict_train = model.Predictor(arch, weights, inputs, states, samples)
        self._predict_valid = model.Predictor(arch, weights, inputs, states, [fold.valid for fold in folds])
        self.best = {name: view.clone() for name, view in weights.exact.items()}
        self.active = list(range(len(folds)))
        self._kept, self._current = (
            [[view[k] for view in views.values()] for k in self.active] for views in (self.best, weights.exact)
        )

    def __call__(self, epoch: int) -> None:
        self._weights.round_down()
        valid, train = self._predict_valid(), cache(self._predict_train)
        for k in self.active:
            if not math.isfinite(self._watches[k].update(epoch, valid[k], lambda k=k: train()[k])):  # type: ignore[misc]
                raise PrunedError(f"diverged: fold {k}'s loss is not finite at epoch {epoch}")
        improved = [k for k in self.active if self._watches[k].best_step == epoch]
        if improved:
            kept, current = ([t for k in improved for t in folds[k]] for folds in (self._kept, self._current))
            torch._foreach_copy_(kept, current)
        self.active = [k for k in self.active if epoch - self._watches[k].best_step < self._patience]


@torch.inference_mode()
def fit(training: FitContext) -> None:
    torch.set_num_threads(training.n_threads)
    torch.set_flush_denormal(True)  # Adam's moments for dead units decay into denormals, which are slow
    try:
        with devices.own_stream(training.device):
            _train(training, torch.device(training.device))
    finally:
        torch.set_flush_denormal(False)


def _train(training: FitContext, device: torch.device) -> None:
    problem = training.problem
    n_rows = max(len(fold.train) for fold in problem.folds)
    params: Params = training.params | {"batch_size": min(training.params["batch_size"], n_rows)}
    if training.refit_steps is not None:  # the whole schedule runs in that many epochs
        params["epochs"] = min(params["epochs"], training.refit_steps)
    arch, states, examples = prepare(problem, params, device)
    inputs = examples.inputs
    orders = epochs(problem, params["batch_size"], training.seed, device)
    first = next(orders)
    make = partial(make_step, arch, examples, params, len(states), training.seed)
    built, step = replay.stepper(make, first, params["optimizer"])
    weights = built.weights
    average = Buffer(arch, len(states), inputs.dense.dtype, device) if params["averaging"] else weights
    judge = Judge(training, arch, average, inputs, states)
    schedule = SCHEDULES[params["schedule"]]
    n_steps = params["epochs"] * math.ceil(n_rows / params["batch_size"])

    started = time.time()
    n_done = 0
    n_stages = 0
    done = 0.0
    seconds = max(1e-9, (training.deadline - started) * 0.95)  # the rest is for the last scoring
    for epoch, batches in enumerate(itertools.chain([first], orders), 1):
        for rows in batches:
            step(rows, params["learning_rate"] * schedule(done))
            if average is not weights and n_done % _AVERAGE_EVERY == 0:
                # The average reaches back over this share of the steps so far.
                average.flat.lerp_(weights.flat, _AVERAGE_EVERY / (_AVERAGE_EVERY + params["averaging"] * n_done))
            n_done += 1
            # When the clock runs ahead of the steps it drives the schedule, so a trial cut short still anneals.
            # It joins in only after a fifth of the time, so a slow first step does not alter a trial that fits.
            clock = ((time.time() - started) / seconds - 0.2) / 0.8
            training.shrunk |= clock > n_done / n_steps
            done = max(n_done / n_steps, clock)
            if done >= 1:
                break
        judge(epoch)
        last = done >= 1 or not judge.active
        if epoch == 1 or last:  # every buffer is made once, so this is the most that it holds
            training.peak_bytes = devices.held_bytes(training.device)
        while n_stages < min(_N_STAGES, max(1, int(done * _N_STAGES))):
            n_stages += 1
            training.on_stage(n_stages >= _FIRST_PRUNABLE_STAGE and not last)
        if last:
            break
    model.save(training.folder, arch, judge.best, states)
