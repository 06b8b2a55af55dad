"""Save and load a checkpoint's arrays, as one safetensors file for each fold."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import load_file, save

from trainers.monitor import Array
from trainers.target_stats import State

IMPORTANCE = "importance"  # the key of a (features,) array, from families that have a measure of their own


def save_fold(folder: Path, fold: int, state: State) -> None:
    """Write one fold's arrays into the checkpoint `folder`."""
    arrays = {name: np.asarray(array, order="C") for name, array in state.items()}
    (folder / f"fold{fold}.safetensors").write_bytes(save(arrays))


def load_folds(folder: Path) -> list[State]:
    """Return every fold's arrays, in fold order."""
    n_folds = len(list(folder.glob("fold*.safetensors")))
    if not n_folds:
        raise FileNotFoundError(f"no checkpoint in {folder}")
    return [load_file(folder / f"fold{fold}.safetensors") for fold in range(n_folds)]


def entries_of_folds(folder: Path, folds: Sequence[int]) -> dict[str, Path]:
    """Return the files and folders that a checkpoint of only these folds needs, by their names in that checkpoint.

    The folds are numbered again from 0. An entry that belongs to no fold keeps its name.
    """
    entries = {}
    for path in sorted(folder.iterdir()):
        match = re.fullmatch(r"fold(\d+)", path.stem)
        if match is None:
            entries[path.name] = path
            continue
        fold = int(match[1])
        if fold in folds:
            entries[f"fold{folds.index(fold)}{path.suffix}"] = path
    return entries


def load_importances(folder: Path) -> list[Array]:
    """Return the feature importances of each fold that has them, without reading the models."""
    importances = []
    for path in sorted(folder.glob("fold*.safetensors")):
        with safe_open(path, "numpy") as file:
            names = file.keys()
            if IMPORTANCE in names:
                importances.append(file.get_tensor(IMPORTANCE))
    return importances
