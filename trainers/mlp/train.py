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
from trainers.monitor import Array
from trainers.space import Params
from trainers.target_stats import State

_N_STAGES = 10  # reported over a trial's training
_FIRST_PRUNABLE_STAGE = 5  # before this, a slow starter looks the same as a bad network
_AVERAGE_EVERY = 4  # steps
_MIN_BF16_PRODUCT = 300_000  # multiplications in a layer; below this, bf16's fixed cost outweighs its speed
_TRAINING_SHARE = 0.95  # of the time until the deadline; the rest is for the last scoring
_CLOCK_DELAY = 0.2  # the share of that time before the clock counts, so that a slow first step alters no trial
_MIN_SECONDS = 1e-9  # stands in when the deadline has already passed


def has_bf16(device: torch.device) -> bool:
    """Return whether the device has hardware for bfloat16 arithmetic."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def choose_dtype(params: Params, arch: Architecture, device: torch.device) -> torch.dtype:
    """Return the working precision: the one that was asked for, or with "auto" the faster one."""
    if params["precision"] != "auto":
        return torch.bfloat16 if params["precision"] == "bf16" else torch.float32
    # On a GPU, small products cost a launch in either precision, and bf16 adds two for its copies.
    largest_layer = max(math.prod(shape) for shape in arch.layer_shapes.values())
    is_large = params["batch_size"] * largest_layer > _MIN_BF16_PRODUCT
    return torch.bfloat16 if is_large and has_bf16(device) else torch.float32


def prepare(problem: Problem, params: Params, device: torch.device) -> tuple[Architecture, list[State], Examples]:
    """Encode the table and its target once for each fold.

    Return the network's architecture, what each fold's checkpoint needs beside its parameters, and the examples.
    """
    stats = params["target_stats"]
    settings = {"scaling": params["scaling"], "stats": stats, "embed": params["category_embedding"] > 0}
    states = []
    encoded = []
    for fold in range(len(problem.folds)):
        encode = partial(encoding.fit, problem, fold, **settings)
        state, rows = problem.remember(f"mlp {stats}", str(settings), fold, encode)
        states.append(dict(state))  # a copy, because other trials share the cached one
        encoded.append(rows)
    arch = _architecture(problem, params, states[0], encoded[0])
    dtype = choose_dtype(params, arch, device)

    targets = np.tile(problem.y, (len(states), 1))  # (K, n_rows)
    if not problem.n_classes:
        for fold, state in enumerate(states):
            targets[fold], state["target"] = _standardised_target(problem, fold)

    def pack() -> Examples:
        target_dtype = torch.int64 if problem.n_classes > 2 else torch.float32
        examples = Examples(
            targets=torch.tensor(targets.reshape(-1, 1), dtype=target_dtype, device=device),
            inputs=model.pack_inputs(arch, encoded, dtype, device),
            weights=_row_weights(problem, device),
            objective=problem.objective,
        )
        devices.finish(str(device))  # other trials' streams will read it
        return examples

    if device.type == "cpu":
        return arch, states, pack()
    # The table stays on the GPU for the trials that share it.
    name = f"{device} {stats} {arch.n_periodic} {dtype}"
    return arch, states, problem.remember(name, str(settings), 0, pack)


def _architecture(problem: Problem, params: Params, state: State, encoded: encoding.Encoded) -> Architecture:
    """Return the network's sizes, from any one fold's encoding."""
    n_continuous = sum(feature.continuous for feature in problem.features)
    _, n_embedding_rows = state["sizes"]
    return Architecture(
        d_dense=encoded.numbers.shape[1] + encoded.flags.shape[1],
        widths=hidden_widths(params),
        d_out=count_outputs(problem.n_classes),
        activation=params["activation"],
        n_periodic=n_continuous if params["embedding"] == "periodic" else 0,
        d_periodic=params["embedding_size"],
        n_embedded=encoded.codes.shape[1],
        d_embedding=params["category_embedding"],
        n_slots=int(n_embedding_rows),
    )


def _standardised_target(problem: Problem, fold: int) -> tuple[Array, Array]:
    """Return every row's target standardised on the fold's training rows, and the mean and spread that were used."""
    y = problem.targets(fold, slice(None))
    y_train = y[problem.folds[fold].train]
    mean = y_train.mean()
    spread = y_train.std()
    return (y - mean) / (spread or 1), np.array([mean, spread])


def _row_weights(problem: Problem, device: torch.device) -> Tensor | None:
    """Return the (K * n_rows, 1) weights of the rows, or None if they have none."""
    if problem.train_weights(0) is None:
        return None
    weights = np.zeros((len(problem.folds), len(problem.y)), np.float32)
    for fold, rows in enumerate(problem.folds):
        weights[fold, rows.train] = problem.train_weights(fold)
    return torch.from_numpy(weights).to(device).view(-1, 1)


def make_step(arch: Architecture, examples: Examples, params: Params, n_folds: int, seed: int, fixed: bool) -> Step:
    """Return a step that trains newly initialised weights. The same arguments give the same weights."""
    dense = examples.inputs.dense
    generator = torch.Generator(dense.device).manual_seed(seed)
    weights = Buffer(arch, n_folds, dense.dtype, dense.device)
    initialise(weights, arch, params["embedding_scale"], generator)
    return Step(arch, weights, examples, params, generator, fixed=fixed)


def epochs(problem: Problem, batch_size: int, seed: int, device: torch.device) -> Iterator[Sequence[Tensor]]:
    """Yield each epoch's batches without end, as (K * B,) positions in the inputs.

    A short last batch wraps round to the first.
    """
    rng = np.random.default_rng(seed)
    n_steps = math.ceil(_count_train_rows(problem) / batch_size)
    while True:
        by_fold = []
        for fold, rows in enumerate(problem.folds):
            batches = np.resize(rng.permutation(rows.train), (n_steps, batch_size))
            by_fold.append(batches + fold * len(problem.y))
        yield torch.from_numpy(np.hstack(by_fold)).to(device).unbind()


def _count_train_rows(problem: Problem) -> int:
    """Return the number of training rows in the fold that has the most."""
    return max(len(fold.train) for fold in problem.folds)


class _Validator:
    """Scores the folds after an epoch, and keeps each one's best weights."""

    def __init__(
        self, context: FitContext, arch: Architecture, weights: Buffer, inputs: Inputs, states: list[State]
    ) -> None:
        self._monitors = context.monitors
        self._weights = weights
        self._patience = context.params["patience"] or math.inf
        train_rows = [monitor.train_rows for monitor in context.monitors]
        valid_rows = [fold.valid for fold in context.problem.folds]
        self._predict_train = model.Predictor(arch, weights, inputs, states, train_rows)
        self._predict_valid = model.Predictor(arch, weights, inputs, states, valid_rows)

        folds = range(len(states))
        self.active_folds = list(folds)  # those whose patience has not run out
        self.best_weights = {name: view.clone() for name, view in weights.exact.items()}
        # Each fold's slices are made once, so that keeping its weights takes one call.
        self._best_by_fold = [[view[fold] for view in self.best_weights.values()] for fold in folds]
        self._current_by_fold = [[view[fold] for view in weights.exact.values()] for fold in folds]

    def score(self, epoch: int) -> None:
        """Report each active fold to its monitor. Raise PrunedError if one has diverged."""
        self._weights.update_views()
        valid_predictions = self._predict_valid()
        predict_all_train = cache(self._predict_train)  # at most once, and only if a monitor asks

        def predict_train(fold: int) -> Array:
            return predict_all_train()[fold]

        monitors = self._monitors
        for fold in self.active_folds:
            loss = monitors[fold].update(epoch, valid_predictions[fold], partial(predict_train, fold))
            if not math.isfinite(loss):
                raise PrunedError(f"diverged: fold {fold}'s loss is not finite at epoch {epoch}")
        self._keep_weights([fold for fold in self.active_folds if monitors[fold].best_step == epoch])
        self.active_folds = [fold for fold in self.active_folds if epoch - monitors[fold].best_step < self._patience]

    def _keep_weights(self, folds: list[int]) -> None:
        if folds:
            best = [tensor for fold in folds for tensor in self._best_by_fold[fold]]
            current = [tensor for fold in folds for tensor in self._current_by_fold[fold]]
            torch._foreach_copy_(best, current)


class _Progress:
    """The share of training that is done, by the steps or by the clock, whichever is ahead.

    It drives the learning-rate schedule, so a trial that its deadline cuts short still anneals.
    """

    def __init__(self, context: FitContext, n_planned_steps: int) -> None:
        self._context = context
        self._n_planned_steps = n_planned_steps
        self._started = time.time()
        self._seconds = max(_MIN_SECONDS, (context.deadline - self._started) * _TRAINING_SHARE)
        self._n_stages = 0
        self.n_steps = 0
        self.share = 0.0  # training ends at 1

    def count_step(self) -> None:
        """Advance by one step, and mark the trial as shrunk if the clock is ahead."""
        self.n_steps += 1
        by_steps = self.n_steps / self._n_planned_steps
        time_used = (time.time() - self._started) / self._seconds
        by_clock = (time_used - _CLOCK_DELAY) / (1 - _CLOCK_DELAY)
        if by_clock > by_steps:
            self._context.shrunk = True
            self.share = by_clock
        else:
            self.share = by_steps

    def report_stages(self, *, finished: bool) -> None:
        """Report each stage that has been reached since the last call. The first epoch always reaches one."""
        n_reached = min(_N_STAGES, max(1, int(self.share * _N_STAGES)))
        while self._n_stages < n_reached:
            self._n_stages += 1
            prunable = self._n_stages >= _FIRST_PRUNABLE_STAGE and not finished
            self._context.on_stage(prunable)


@torch.inference_mode()
def fit(context: FitContext) -> None:
    """Train all folds at once, and save each one's best weights."""
    torch.set_num_threads(context.n_threads)
    torch.set_flush_denormal(True)  # Adam's moments for dead units decay into denormals, which are slow
    try:
        with devices.own_stream(context.device):
            _train(context, torch.device(context.device))
    finally:
        torch.set_flush_denormal(False)


def _effective_params(context: FitContext) -> Params:
    """Return the trial's parameters, with the batch no larger than a fold and the epochs no more than a refit's."""
    params = dict(context.params)
    params["batch_size"] = min(params["batch_size"], _count_train_rows(context.problem))
    if context.refit_steps is not None:  # the whole schedule runs in that many epochs
        params["epochs"] = min(params["epochs"], context.refit_steps)
    return params


def _train(context: FitContext, device: torch.device) -> None:
    problem = context.problem
    n_folds = len(problem.folds)
    params = _effective_params(context)
    arch, states, examples = prepare(problem, params, device)
    later_epochs = epochs(problem, params["batch_size"], context.seed, device)
    first_epoch = next(later_epochs)  # its batches also serve to check replay
    new_step = partial(make_step, arch, examples, params, n_folds, context.seed)
    step, take_step = replay.stepper(new_step, first_epoch, kind=params["optimizer"])

    weights = step.weights
    averaging = params["averaging"]
    # These are the weights that are scored and saved.
    average = Buffer(arch, n_folds, examples.inputs.dense.dtype, device) if averaging else weights
    validator = _Validator(context, arch, average, examples.inputs, states)
    schedule = SCHEDULES[params["schedule"]]
    progress = _Progress(context, n_planned_steps=params["epochs"] * len(first_epoch))

    for epoch, batches in enumerate(itertools.chain([first_epoch], later_epochs), start=1):
        for rows in batches:
            take_step(rows, params["learning_rate"] * schedule(progress.share))
            if averaging and progress.n_steps % _AVERAGE_EVERY == 0:
                n_averaged_steps = _AVERAGE_EVERY + averaging * progress.n_steps  # how far back it reaches
                average.flat.lerp_(weights.flat, _AVERAGE_EVERY / n_averaged_steps)
            progress.count_step()
            if progress.share >= 1:
                break
        validator.score(epoch)
        finished = progress.share >= 1 or not validator.active_folds
        if epoch == 1 or finished:  # every buffer is made once, so this is the most that it holds
            context.peak_bytes = devices.held_bytes(context.device)
        progress.report_stages(finished=finished)
        if finished:
            break
    model.save(context.folder, arch, validator.best_weights, states)
