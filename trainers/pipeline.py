"""What a trial does around any family: transform the target, choose columns, bound predictions, label the result."""

import json
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np

from trainers import checkpoint, find_family, selection
from trainers.contract import Family, FitContext, Predict, Problem
from trainers.monitor import Array
from trainers.space import Param
from trainers.target_scale import TargetScale

FORMAT = 2
LABEL, _COLUMNS = "checkpoint.json", "columns.json"
_MAX_EXPONENT = 709  # the largest whose power a float can hold
Transform = Literal["none", "log", "log1p"]
# A trial has these only if its sweep uses them.
PARAMS = {
    "log_target": Param(False),
    "select_by": Param("correlation", choices=(*selection.METHODS, "none")),
    "select_top": Param(10, 1),
}


class NewerFormatError(Exception):
    """The checkpoint was written by a later version."""


@dataclass(frozen=True)
class Label:
    family: str
    transform: Transform = "none"
    scales: tuple[TargetScale, ...] = ()  # one for each fold; none for classes, or in format 1
    refitted: bool = False  # its model trained on the validation rows too
    format: int = FORMAT


def to_log(y: Array, transform: Transform) -> Array:
    return y if transform == "none" else np.log(y) if transform == "log" else np.log1p(y)


def from_log(values: Array, transform: Transform) -> Array:
    if transform == "none":
        return values
    values = np.minimum(values, _MAX_EXPONENT, dtype=np.float64)
    return np.exp(values) if transform == "log" else np.expm1(np.maximum(values, 0))


def fit(key: str, training: FitContext, candidates: selection.Candidates) -> None:
    """Train the family `key` on every fold, and leave a checkpoint that `load` reads."""
    family = find_family(key)
    params = training.params
    transform: Transform = "none"
    if params.get("log_target"):
        transform = "log" if training.problem.y.min() > 0 else "log1p"
    problem = _as_learned(training.problem, transform)
    scales = _target_scales(problem, family)
    for monitor, scale in zip(training.monitors, scales, strict=False):
        monitor.decode = partial(_decode, scale, transform)

    own_params = {name: value for name, value in params.items() if name not in PARAMS}
    inner = replace(training, problem=problem, params=own_params)
    try:
        if "select_by" in params:
            method = params["select_by"]
            top = params["select_top"]
            _fit_apart(family, inner, lambda k: selection.choose(problem, k, candidates, method, top))
        elif family.packs_folds and problem.bulky and len(problem.folds) > 1:
            _fit_apart(family, inner, lambda k: list(range(len(problem.features))))
        else:
            family.fit(inner)
    finally:
        training.take_report(inner)
    _write_label(training.folder, Label(key, transform, scales, refitted=training.refit_steps is not None))


def _as_learned(problem: Problem, transform: Transform) -> Problem:
    """Return the problem that the family sees. Trials share it, and with it their bins and encodings."""
    if problem.n_classes:
        return problem

    def build() -> Problem:
        logged = problem.logged or transform != "none"
        return replace(problem, y=to_log(problem.y, transform), logged=logged, standardised=True)

    return problem.remember(f"target {transform}", None, 0, build)


def _target_scales(problem: Problem, family: Family) -> tuple[TargetScale, ...]:
    if problem.n_classes:
        return ()
    scales = tuple(problem.target_scale(fold) for fold in range(len(problem.folds)))
    if family.extrapolates():
        return tuple(scale.widened(logged=problem.logged) for scale in scales)
    return scales


def _decode(scale: TargetScale, transform: Transform, predictions: Array) -> Array:
    return from_log(scale.decode(predictions), transform)


def _fit_apart(family: Family, training: FitContext, columns_of: Callable[[int], list[int]]) -> None:
    """Each fold trains alone, on its own columns, and saves into a folder of its own."""
    problem = training.problem
    for k, (fold, monitor) in enumerate(zip(problem.folds, training.monitors, strict=True)):
        ends, columns = training.share_ends(k), columns_of(k)
        (folder := training.folder / f"fold{k}").mkdir()
        (folder / _COLUMNS).write_text(json.dumps(columns))
        x = problem.x if len(columns) == len(problem.features) else problem.x[:, columns]
        narrow = replace(problem, x=x, features=[problem.features[i] for i in columns], folds=[fold])
        alone = replace(
            training, problem=narrow, folder=folder, seed=training.seed + k, deadline=ends, monitors=[monitor]
        )
        alone.on_stage = lambda prunable: None
        family.fit(alone)
        training.take_report(alone)
        training.on_stage(k < len(problem.folds) - 1)


def keep_folds(folder: Path, folds: Sequence[int]) -> None:
    """Drop the other folds' models from a checkpoint."""
    old = folder.rename(folder.with_name("all folds"))
    folder.mkdir()
    _place_folds(old, folds, folder, Path.rename)
    shutil.rmtree(old)


@contextmanager
def one_fold(folder: Path, fold: int) -> Iterator[Path]:
    """Give a view of a checkpoint with only this fold's model."""
    with tempfile.TemporaryDirectory() as view:
        _place_folds(folder, [fold], Path(view), lambda path, link: link.symlink_to(path.resolve()))
        yield Path(view)


def _place_folds(source: Path, folds: Sequence[int], folder: Path, place: Callable[[Path, Path], object]) -> None:
    """Make `folder` a checkpoint of these folds of `source`. `place` moves or links each file."""
    label = read_label(source)
    if label.scales:
        label = replace(label, scales=tuple(label.scales[fold] for fold in folds))
    _write_label(folder, label)
    for name, path in checkpoint.of_folds(source, folds).items():
        if name != LABEL:
            place(path, folder / name)


def _write_label(folder: Path, label: Label) -> None:
    (folder / LABEL).write_text(json.dumps(asdict(label)))


def read_label(folder: Path) -> Label:
    stored = json.loads((folder / LABEL).read_text())
    if stored["format"] > FORMAT:
        raise NewerFormatError(f"The checkpoint {folder} was stored by a newer version of hpo. Upgrade to open it.")
    stored["scales"] = tuple(TargetScale(**scale) for scale in stored.get("scales", ()))
    return Label(**stored)


def parts(folder: Path) -> list[tuple[Path, list[int] | slice]]:
    """Return the folders that the family itself wrote, in fold order, each with the features that it was given."""
    apart = [path.parent for path in folder.glob(f"fold*/{_COLUMNS}")]
    if not apart:
        return [(folder, slice(None))]
    apart.sort(key=lambda part: int(part.name.removeprefix("fold")))
    return [(part, json.loads((part / _COLUMNS).read_text())) for part in apart]


def load(folder: Path) -> Predict:
    """Return the checkpoint's predictor. This imports the code that the label names, so the caller checks that."""
    label = read_label(folder)
    family = find_family(label.family)
    models = [(family.load(part), columns) for part, columns in parts(folder)]

    def predict(x: Array) -> Array:
        by_fold = [found for model, columns in models for found in model.predict_each(x[:, columns])]
        if not label.scales:
            return from_log(np.asarray(np.mean(by_fold, axis=0, dtype=np.float64)), label.transform)
        mean = np.zeros(len(x))
        for scale, predictions in zip(label.scales, by_fold, strict=True):
            # A model may overflow on a wild row. It then knows nothing, and gives the centre.
            mean += scale.decode(np.nan_to_num(predictions)) / len(by_fold)
        # Rounding in the mean must not carry it past the bounds.
        low = min(scale.low for scale in label.scales)
        high = max(scale.high for scale in label.scales)
        return from_log(np.clip(mean, low, high), label.transform)

    return predict
