"""Arrays on disk, one safetensors file per fold."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import load_file, save

from trainers.monitor import Array
from trainers.target_stats import State

IMPORTANCE = "importance"  # by feature, from families that have a measure of their own


def save_fold(folder: Path, fold: int, state: State) -> None:
    arrays = {name: np.asarray(array, order="C") for name, array in state.items()}
    (folder / f"fold{fold}.safetensors").write_bytes(save(arrays))


def load_folds(folder: Path) -> list[State]:
    n_folds = len(list(folder.glob("fold*.safetensors")))
    if not n_folds:
        raise FileNotFoundError(f"no checkpoint in {folder}")
    return [load_file(folder / f"fold{fold}.safetensors") for fold in range(n_folds)]


def of_folds(folder: Path, folds: Sequence[int]) -> dict[str, Path]:
    """The entries of a checkpoint that has only these folds, by the names that they would have in it."""
    found = {}
    for path in sorted(folder.iterdir()):
        if not (numbered := re.fullmatch(r"fold(\d+)", path.stem)):
            found[path.name] = path
        elif (fold := int(numbered[1])) in folds:
            found[f"fold{folds.index(fold)}{path.suffix}"] = path
    return found


def load_importances(folder: Path) -> list[Array]:
    found = []
    for path in sorted(folder.glob("fold*.safetensors")):
        with safe_open(path, "numpy") as file:
            found += [file.get_tensor(name) for name in {IMPORTANCE} & set(file.keys())]
    return found
