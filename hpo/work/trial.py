"""Run one trial and decide its outcome. This runs in a training process, which knows neither store."""

import errno
import importlib
import json
import math
import shutil
import sys
import time
import traceback
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Literal

import numpy as np
from safetensors.numpy import save

from hpo.data.table import Table
from hpo.errors import HpoError, InputError
from hpo.metrics import Scorer, as_loss
from trainers import FAMILIES
from trainers.contract import Problem, PrunedError, Shape, Training
from trainers.space import Params
from trainers.watch import Watch

CHECKPOINT, CURVES, PREDICTIONS = "checkpoint", "curves.json", "predictions.safetensors"
_CURVE_POINTS = 16  # MLflow takes about 0.1 ms for each


@dataclass(frozen=True)
class Job:
    table: Path
    shape: Shape
    scorer: Scorer
    folder: Path
    model: str
    params: Params
    seed: int
    device: str
    n_threads: int
    deadline: float  # Unix time
    max_seconds: float
    limits: list[float]  # by stage, the loss above which the trial is pruned


@dataclass
class Outcome:
    state: Literal["complete", "pruned", "failed"]
    reason: str = ""
    traceback: str = ""
    seconds: float = 0.0
    score: float | None = None
    fold_scores: list[float | None] = field(default_factory=list)
    stages: list[float | None] = field(default_factory=list)
    device: str = ""
    shrunk: bool = False


def import_family(model: str) -> None:
    """The boosters import scikit-learn and pandas if they can, for wrappers that are not used here.
    That takes over a second, so those two are hidden meanwhile, unless they are loaded already.
    """
    hidden = [name for name in ("sklearn", "pandas") if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        for module in FAMILIES[model].modules:
            importlib.import_module(module)
    finally:
        for name in hidden:
            del sys.modules[name]


def require_cuda() -> None:
    import torch

    if not torch.cuda.is_available():
        raise InputError(f"--device cuda: PyTorch {torch.__version__} finds no usable GPU. Use --device cpu or auto.")


@lru_cache(maxsize=2)
def _open(folder: Path, shape: Shape, scorer: Scorer) -> tuple[Table, Problem]:
    table = Table.load(folder)
    return table, table.problem(shape, scorer)


def run_trial(job: Job) -> Outcome:
    outcome, training, started = Outcome("complete"), None, time.time()
    try:
        import_family(job.model)
        table, problem = _open(job.table, job.shape, job.scorer)
        shutil.rmtree(job.folder, ignore_errors=True)
        (job.folder / CHECKPOINT).mkdir(parents=True)
        started = time.time()
        # Some time is kept back to save the checkpoint, and to predict the test rows.
        seconds = min(job.deadline - started, job.max_seconds) * (
            0.95 - 0.5 * min(1, 2 * len(table.test_y) / len(table.y))
        )
        training = Training(
            problem, job.params, job.folder / CHECKPOINT, job.seed, job.device, job.n_threads, started + seconds
        )
        try:
            _train(job, table, training, outcome)
        finally:
            _save_curves(job.folder, training.watches)
    except PrunedError as error:
        outcome.state, outcome.reason = "pruned", str(error)
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            shutil.rmtree(job.folder, ignore_errors=True)
            raise HpoError(f"The disk that holds {job.folder} is full. Free some space and run again.") from None
        outcome.state, outcome.reason = "failed", f"{type(error).__name__}: {error}"[:500]
        outcome.traceback = traceback.format_exc()[-20_000:]
    if outcome.state != "complete":
        outcome.score = None
    if training:
        outcome.device, outcome.shrunk = training.device, training.shrunk
    outcome.seconds = time.time() - started
    return outcome


def _train(job: Job, table: Table, training: Training, outcome: Outcome) -> None:
    scores: dict[tuple[int, int], float | None] = {}

    def fold_score(k: int, watch: Watch) -> float | None:
        if (k, watch.best_step) not in scores:
            score = job.scorer.score(table.y[table.folds[k].valid], watch.predictions)
            scores[k, watch.best_step] = score if math.isfinite(score) else None
        return scores[k, watch.best_step]

    def measure() -> float | None:
        outcome.fold_scores = [fold_score(k, watch) for k, watch in enumerate(training.watches) if watch.best_step]
        defined = [score for score in outcome.fold_scores if score is not None]  # a fold may hold one class only
        return float(np.mean(defined)) if defined else None

    def on_stage(prunable: bool) -> None:
        stage = len(outcome.stages)
        outcome.stages.append(score := measure())
        if (
            prunable
            and score is not None
            and stage < len(job.limits)
            and as_loss(job.scorer.name, score) > job.limits[stage]
        ):
            raise PrunedError(f"behind the leaders at stage {stage}")

    training.on_stage = on_stage
    with np.errstate(over="ignore", invalid="ignore"):
        FAMILIES[job.model].fit(training)
        outcome.score = measure()
    if outcome.score is None or not all(watch.best_step for watch in training.watches):
        raise ValueError(f"{job.scorer.name} is undefined on these folds")
    kind = np.float32 if job.shape.n_classes else np.float64
    arrays = {
        "out_of_fold": table.out_of_fold([watch.predictions for watch in training.watches]),
        "crossfit": table.out_of_fold([watch.crossfit for watch in training.watches]),
    }
    if len(table.test_y):
        arrays["test"] = FAMILIES[job.model].load(training.folder)(table.test_x)
    (job.folder / PREDICTIONS).write_bytes(save({name: np.ascontiguousarray(a, kind) for name, a in arrays.items()}))


def _save_curves(folder: Path, watches: list[Watch]) -> None:
    curves = {}
    for k, watch in enumerate(watches):
        for name, curve in (("train", watch.train_curve), ("valid", watch.valid_curve)):
            steps = list(curve)
            kept = {
                steps[i] for i in np.linspace(0, len(steps) - 1, min(len(steps), _CURVE_POINTS)).round().astype(int)
            }
            curves[f"fold{k}/{name}_loss"] = [(s, curve[s]) for s in steps if s in kept or s == watch.best_step]
    (folder / CURVES).write_text(json.dumps(curves))
