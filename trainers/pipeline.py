"""What a trial does around any family: log the target, choose columns in each fold, and label the checkpoint."""

import json
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from trainers import checkpoint, find_family, selection
from trainers.contract import Family, Predict, Training
from trainers.space import Param
from trainers.watch import Array

FORMAT = 1
LABEL, _COLUMNS = "checkpoint.json", "columns.json"
_MAX_EXPONENT = 300  # keeps a wild prediction's square finite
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
    format: int = FORMAT


def to_log(y: Array, transform: Transform) -> Array:
    return y if transform == "none" else np.log(y) if transform == "log" else np.log1p(y)


def from_log(values: Array, transform: Transform) -> Array:
    if transform == "none":
        return values
    values = np.minimum(values, _MAX_EXPONENT, dtype=np.float64)
    return np.exp(values) if transform == "log" else np.expm1(np.maximum(values, 0))


def fit(key: str, training: Training, candidates: selection.Candidates) -> None:
    problem, params, label = training.problem, training.params, Label(key)
    inner = replace(training, params={name: value for name, value in params.items() if name not in PARAMS})
    if params.get("log_target"):
        label = Label(key, "log" if problem.y.min() > 0 else "log1p")
        inner.problem = problem.remember("log", None, 0, lambda: replace(problem, y=to_log(problem.y, label.transform)))
        for watch in training.watches:
            watch.decode = lambda predictions: from_log(predictions, label.transform)
    family = find_family(key)
    try:
        if "select_by" in params:
            method, top = params["select_by"], params["select_top"]
            _fit_apart(family, inner, lambda k: selection.choose(inner.problem, k, candidates, method, top))
        elif family.packs_folds and problem.bulky and len(problem.folds) > 1:
            _fit_apart(family, inner, lambda k: list(range(len(problem.features))))
        else:
            family.fit(inner)
    finally:
        training.take_report(inner)
    (training.folder / LABEL).write_text(json.dumps(asdict(label)))


def _fit_apart(family: Family, training: Training, columns_of: Callable[[int], list[int]]) -> None:
    """Each fold trains alone, on its own columns, and saves into a folder of its own."""
    problem = training.problem
    for k, (fold, watch) in enumerate(zip(problem.folds, training.watches, strict=True)):
        ends, columns = training.share_ends(k), columns_of(k)
        (folder := training.folder / f"fold{k}").mkdir()
        (folder / _COLUMNS).write_text(json.dumps(columns))
        x = problem.x if len(columns) == len(problem.features) else problem.x[:, columns]
        narrow = replace(problem, x=x, features=[problem.features[i] for i in columns], folds=[fold])
        alone = replace(training, problem=narrow, folder=folder, seed=training.seed + k, deadline=ends, watches=[watch])
        alone.on_stage = lambda prunable: None
        family.fit(alone)
        training.take_report(alone)
        training.on_stage(k < len(problem.folds) - 1)


def keep_folds(folder: Path, folds: Sequence[int]) -> None:
    """Drop the other folds' models from a checkpoint."""
    old = folder.rename(folder.with_name("all folds"))
    folder.mkdir()
    for name, path in checkpoint.of_folds(old, folds).items():
        path.rename(folder / name)
    shutil.rmtree(old)


@contextmanager
def one_fold(folder: Path, fold: int) -> Iterator[Path]:
    """A view of a checkpoint with only this fold's model."""
    with tempfile.TemporaryDirectory() as view:
        for name, path in checkpoint.of_folds(folder, [fold]).items():
            Path(view, name).symlink_to(path.resolve())
        yield Path(view)


def read_label(folder: Path) -> Label:
    stored = json.loads((folder / LABEL).read_text())
    if stored["format"] > FORMAT:
        raise NewerFormatError(f"The checkpoint {folder} was stored by a newer version of hpo. Upgrade to open it.")
    return Label(**stored)


def parts(folder: Path) -> list[tuple[Path, list[int] | slice]]:
    """The folders that the family itself wrote, each with the features that it was given."""
    apart = sorted(folder.glob(f"fold*/{_COLUMNS}"))
    return [(path.parent, json.loads(path.read_text())) for path in apart] or [(folder, slice(None))]


def load(folder: Path) -> Predict:
    """This imports the code that the label names, so the caller checks that first."""
    label = read_label(folder)
    models = [(find_family(label.family).load(part), columns) for part, columns in parts(folder)]
    return lambda x: from_log(np.mean([predict(x[:, columns]) for predict, columns in models], 0), label.transform)
