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

FORMAT = 2  # the version of the checkpoint's layout
LABEL = "checkpoint.json"
_COLUMNS = "columns.json"  # in the folder of a fold that trained alone: the features that it was given
_MAX_EXPONENT = 709  # the largest whose power a float can hold

Transform = Literal["none", "log", "log1p"]

# The pipeline's own parameters, which the family never sees. A trial has them only if its sweep uses them.
PARAMS = {
    "log_target": Param(False),
    "select_by": Param("correlation", choices=(*selection.METHODS, "none")),
    "select_top": Param(10, low=1),
}


class NewerFormatError(Exception):
    """The checkpoint was written by a later version."""


@dataclass(frozen=True)
class Label:
    """What a checkpoint says about itself: which family reads it, and how to restore the target's units."""

    family: str  # a key for `find_family`
    transform: Transform = "none"
    scales: tuple[TargetScale, ...] = ()  # one for each fold; none for classes, or in format 1
    refitted: bool = False  # its model trained on the validation rows too
    format: int = FORMAT


def to_log(y: Array, transform: Transform) -> Array:
    """Return the target with the transform applied."""
    if transform == "none":
        return y
    return np.log(y) if transform == "log" else np.log1p(y)


def from_log(values: Array, transform: Transform) -> Array:
    """Undo `to_log`. What comes back from a log never overflows and is never negative."""
    if transform == "none":
        return values
    values = np.minimum(values, _MAX_EXPONENT, dtype=np.float64)
    if transform == "log":
        return np.exp(values)
    return np.expm1(np.maximum(values, 0))


def fit(key: str, context: FitContext, candidates: selection.Candidates) -> None:
    """Train the family `key` on every fold, and leave a checkpoint that `load` reads."""
    family = find_family(key)
    params = context.params
    transform: Transform = "none"
    if params.get("log_target"):
        transform = "log" if context.problem.y.min() > 0 else "log1p"
    problem = _as_learned(context.problem, transform)
    scales = _target_scales(problem, family)
    for monitor, scale in zip(context.monitors, scales, strict=False):  # classes have no scales
        monitor.decode = partial(_decode, scale, transform)

    def selected_columns(fold: int) -> list[int]:
        return selection.choose(problem, fold, candidates, method=params["select_by"], top=params["select_top"])

    def all_columns(fold: int) -> list[int]:
        return list(range(len(problem.features)))

    family_params = {name: value for name, value in params.items() if name not in PARAMS}
    family_context = replace(context, problem=problem, params=family_params)
    too_large_to_pack = family.packs_folds and problem.bulky and len(problem.folds) > 1
    try:
        if "select_by" in params:
            _fit_apart(family, family_context, selected_columns)
        elif too_large_to_pack:
            _fit_apart(family, family_context, all_columns)
        else:
            family.fit(family_context)
    finally:
        context.take_report(family_context)
    label = Label(family=key, transform=transform, scales=scales, refitted=context.refit_steps is not None)
    _write_label(context.folder, label)


def _as_learned(problem: Problem, transform: Transform) -> Problem:
    """Return the problem that the family sees. Trials share it, and with it their bins and encodings."""
    if problem.n_classes:
        return problem

    def build() -> Problem:
        logged = problem.logged or transform != "none"
        return replace(problem, y=to_log(problem.y, transform), logged=logged, standardised=True)

    return problem.remember(f"target {transform}", None, 0, build)  # one for all folds, kept as the first's


def _target_scales(problem: Problem, family: Family) -> tuple[TargetScale, ...]:
    """Return each fold's scale, with the bounds that suit the family. A classification has none."""
    if problem.n_classes:
        return ()
    scales = tuple(problem.target_scale(fold) for fold in range(len(problem.folds)))
    if family.extrapolates():
        return tuple(scale.widened(logged=problem.logged) for scale in scales)
    return scales


def _decode(scale: TargetScale, transform: Transform, predictions: Array) -> Array:
    return from_log(scale.decode(predictions), transform)


def _fit_apart(family: Family, context: FitContext, columns_of: Callable[[int], list[int]]) -> None:
    """Train each fold alone, as a problem of one fold with its own columns, and save it in a folder of its own."""
    problem = context.problem
    for fold, rows in enumerate(problem.folds):
        deadline = context.fold_deadline(fold)
        columns = columns_of(fold)
        folder = context.folder / f"fold{fold}"
        folder.mkdir()
        (folder / _COLUMNS).write_text(json.dumps(columns))

        keeps_all = len(columns) == len(problem.features)
        fold_problem = replace(
            problem,
            x=problem.x if keeps_all else problem.x[:, columns],  # indexing would copy the table
            features=[problem.features[i] for i in columns],
            folds=[rows],
        )
        fold_context = replace(
            context,
            problem=fold_problem,
            folder=folder,
            seed=context.seed + fold,
            deadline=deadline,
            monitors=[context.monitors[fold]],
            on_stage=lambda prunable: None,  # the whole fold is one stage
        )
        family.fit(fold_context)
        context.take_report(fold_context)
        context.end_fold(fold)


def keep_folds(folder: Path, folds: Sequence[int]) -> None:
    """Keep only these folds' models in a checkpoint, numbered again from 0."""
    old = folder.rename(folder.with_name("all folds"))
    folder.mkdir()
    _place_folds(old, folds, folder, Path.rename)
    shutil.rmtree(old)


@contextmanager
def one_fold(folder: Path, fold: int) -> Iterator[Path]:
    """Yield a temporary checkpoint that links to only this fold's model."""

    def link(target: Path, path: Path) -> None:
        path.symlink_to(target.resolve())

    with tempfile.TemporaryDirectory() as view:
        _place_folds(folder, [fold], Path(view), link)
        yield Path(view)


def _place_folds(source: Path, folds: Sequence[int], folder: Path, place: Callable[[Path, Path], object]) -> None:
    """Make `folder` a checkpoint of these folds of `source`. `place` moves or links each file."""
    label = read_label(source)
    if label.scales:
        label = replace(label, scales=tuple(label.scales[fold] for fold in folds))
    _write_label(folder, label)
    for name, path in checkpoint.entries_of_folds(source, folds).items():
        if name != LABEL:
            place(path, folder / name)


def _write_label(folder: Path, label: Label) -> None:
    (folder / LABEL).write_text(json.dumps(asdict(label)))


def read_label(folder: Path) -> Label:
    """Return a checkpoint's label, or raise NewerFormatError if this version cannot read the checkpoint."""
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
        by_fold: list[Array] = []
        for model, columns in models:
            by_fold.extend(model.predict_each(x[:, columns]))
        if label.scales:
            mean = _decoded_mean(by_fold, label.scales)
        else:
            mean = np.asarray(np.mean(by_fold, axis=0, dtype=np.float64))
        return from_log(mean, label.transform)

    return predict


def _decoded_mean(by_fold: Sequence[Array], scales: Sequence[TargetScale]) -> Array:
    """Return the mean of the folds' predictions, each first taken out of its own standard units."""
    mean = np.zeros(len(by_fold[0]))
    for scale, predictions in zip(scales, by_fold, strict=True):
        # A model may overflow on a wild row. It then knows nothing, and gives the centre.
        mean += scale.decode(np.nan_to_num(predictions)) / len(by_fold)
    # Rounding in the mean must not carry it past the bounds.
    low = min(scale.low for scale in scales)
    high = max(scale.high for scale in scales)
    return np.clip(mean, low, high)
