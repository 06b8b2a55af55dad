"""Arrays on disk, one safetensors file per fold."""

from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save

from trainers.target_stats import State


def save_fold(folder: Path, fold: int, state: State) -> None:
    arrays = {name: np.ascontiguousarray(array) for name, array in state.items()}
    (folder / f"fold{fold}.safetensors").write_bytes(save(arrays))


def load_folds(folder: Path) -> list[State]:
    n_folds = len(list(folder.glob("fold*.safetensors")))
    if not n_folds:
        raise FileNotFoundError(f"no checkpoint in {folder}")
    return [load_file(folder / f"fold{fold}.safetensors") for fold in range(n_folds)]
