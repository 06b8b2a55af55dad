"""Assign each row to a validation fold or to the test rows."""

import numpy as np

from hpo.data.table import TEST, TRAIN_ONLY
from hpo.errors import InputError
from hpo.spec.types import Validation
from trainers.watch import Array

DEFAULT_FOLDS = 5
# From this size, a tenth of the rows scores a trial precisely enough, and the time is better spent on one model.
SINGLE_SPLIT_ROWS = 100_000


def assign_folds(y: Array, classes: bool, validation: Validation, seed: int) -> Array:
    """Rows are shuffled, grouped by class and dealt out in turn, so every fold has the same mix of classes."""
    order = np.random.default_rng(seed).permutation(len(y))
    if classes:
        order = order[np.argsort(y[order], kind="stable")]
    fold = np.full(len(y), TEST, np.int8)
    if validation.holdout:
        order = order[np.diff(np.floor(np.arange(len(y) + 1) * validation.holdout + 1e-9)) == 0]
    n_folds = validation.folds or DEFAULT_FOLDS
    if len(order) < 2 * n_folds:
        raise InputError(f"{n_folds} folds need at least {2 * n_folds} rows with a target; there are {len(order)}.")
    if validation.holdout and len(y) - len(order) < 2:
        raise InputError(f"validation.holdout: {validation.holdout} of {len(y)} rows is too few to score.")
    turn = np.arange(len(order))
    single = validation.folds is None and len(order) >= SINGLE_SPLIT_ROWS
    fold[order] = np.where(turn % 10 == 9, 0, TRAIN_ONLY) if single else turn % n_folds
    return fold
