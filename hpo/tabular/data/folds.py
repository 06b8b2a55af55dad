"""Assign each row to a validation fold or to the test rows."""

import warnings

import numpy as np

from hpo.errors import InputError
from hpo.tabular.data.table import TEST, TRAIN_ONLY
from hpo.tabular.spec.types import Validation
from trainers.monitor import Array

DEFAULT_FOLDS, DEFAULT_REPEATS, DEFAULT_FRACTION = 5, 3, 0.2
# From this size, a tenth of the rows scores a trial precisely enough, and the time is better spent on one model.
SINGLE_SPLIT_ROWS = 100_000
_LARGE_FRACTION = 0.1
MAX_LEFT_OUT = 1000  # rows; each is a fold
_MAX_STRATIFIED_GROUPS = 3000  # scikit-learn takes about a second for as many, and more of them even out anyway


def assign_folds(y: Array, classes: bool, validation: Validation, seed: int, groups: Array | None = None) -> Array:
    """(repeats, rows). `units` are the rows' groups, or their ranks in time."""
    rng, n_folds = np.random.default_rng(seed), validation.folds or DEFAULT_FOLDS
    n_repeats = validation.repeats or (DEFAULT_REPEATS if validation.method == "repeated_kfold" else 1)
    fold, order = np.full((n_repeats, len(y)), TEST, np.int16), _shuffled(np.arange(len(y)), y, classes, rng)
    if validation.holdout:
        order = order[~_held_out(order, validation, groups, rng)]
        if len(y) - len(order) < 2:
            raise InputError(f"validation.holdout: {validation.holdout} of {len(y)} rows is too few to score.")
    if len(order) < (least := 4 if validation.method in ("split", "leave_one_out") else 2 * n_folds):
        what = f"{n_folds} folds need" if least == 2 * n_folds else f"{validation.method} needs"
        raise InputError(f"{what} at least {least} rows with a target; there are {len(order)}.")
    large = validation.method is None and validation.folds is None and len(order) >= SINGLE_SPLIT_ROWS
    if groups is not None:
        order.sort()
        by_group = validation.method == "group"
        fold[0, order] = (
            _by_group(y[order], classes, groups[order], n_folds, rng) if by_group else _by_time(groups[order], n_folds)
        )
    elif validation.method == "split" or large:
        fraction = _LARGE_FRACTION if large else validation.fraction or DEFAULT_FRACTION
        if not 2 <= (chosen := _spread(len(order), fraction)).sum() <= len(order) - 2:
            raise InputError(f"validation.fraction: {fraction} of {len(order)} rows leaves too few on one side.")
        fold[0, order] = np.where(chosen, 0, TRAIN_ONLY)
    elif validation.method == "leave_one_out":
        if len(order) > MAX_LEFT_OUT:
            raise InputError(f"leave_one_out takes up to {MAX_LEFT_OUT:,} rows; there are {len(order):,}. Use kfold.")
        fold[0, np.sort(order)] = np.arange(len(order))
    else:
        for repeat in fold:
            repeat[order], order = np.arange(len(order)) % n_folds, _shuffled(order, y, classes, rng)
    return fold


def assign_folds_to_copies(
    y: Array, classes: bool, validation: Validation, seed: int, originals: Array
) -> tuple[Array, Array]:
    """Deal out the distinct rows, and put each copy with its original. Returns the folds, and each row's set."""
    distinct, sets = np.unique(originals, return_inverse=True)
    if validation.method is None and validation.folds is None and len(y) >= SINGLE_SPLIT_ROWS:
        validation = validation.model_copy(update={"method": "split", "fraction": _LARGE_FRACTION})
    try:
        fold = assign_folds(y[distinct], classes, validation, seed)
    except InputError as error:
        raise InputError(f"{error} Copies of a row count as one.") from None
    return fold[:, sets], sets.astype(np.int32)


def _shuffled(rows: Array, y: Array, classes: bool, rng: np.random.Generator) -> Array:
    """Grouped by class, so that dealing them out in turn gives every fold the same mix."""
    rows = rows[rng.permutation(len(rows))]
    return rows[np.argsort(y[rows], kind="stable")] if classes else rows


def _spread(n: int, share: float) -> Array:
    """Marks this share of `n` places, evenly."""
    return np.asarray(np.diff(np.floor(np.arange(n + 1) * share + 1e-9)) > 0)


def _held_out(order: Array, validation: Validation, groups: Array | None, rng: np.random.Generator) -> Array:
    """Rows spread through `order`; or whole groups; or the latest times."""
    if groups is None:
        return _spread(len(order), validation.holdout)
    keys = (rng.permutation(groups.max() + 1)[groups] if validation.method == "group" else groups)[order]
    return np.asarray(keys >= np.sort(keys)[-max(1, round(len(keys) * validation.holdout))])


def _by_group(y: Array, classes: bool, groups: Array, n_folds: int, rng: np.random.Generator) -> Array:
    from sklearn.model_selection import GroupKFold, StratifiedGroupKFold

    if (n_groups := len(np.unique(groups))) < max(3, n_folds):
        raise InputError(f"{n_folds} folds by group need at least {max(3, n_folds)} groups; there are {n_groups}.")
    groups, fold = rng.permutation(groups.max() + 1)[groups], np.zeros(len(y), np.int16)  # the seed breaks ties
    stratify = classes and 4 * n_folds <= n_groups <= _MAX_STRATIFIED_GROUPS and np.bincount(y).max() >= n_folds
    for splitter in (StratifiedGroupKFold, GroupKFold)[not stratify :]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # a class may be rarer than the folds
            for k, (_, valid) in enumerate(splitter(n_folds).split(y, y, groups)):
                fold[valid] = k
        if len(np.unique(fold)) == n_folds:  # stratifying can leave a fold empty
            break
    return fold


def _by_time(ranks: Array, n_folds: int) -> Array:
    """Blocks of about equal size, as in scikit-learn's TimeSeriesSplit, but the rows of one time stay together."""
    ordered = np.sort(ranks)
    starts = ordered[len(ranks) - len(ranks) // (n_folds + 1) * np.arange(n_folds, 0, -1)]
    fold = np.searchsorted(starts, ranks, "right") - 1
    if np.bincount(fold + 1, minlength=n_folds + 1).min() < 2:
        raise InputError(
            f"{n_folds} folds in time need {n_folds + 1} periods of about equal size, and the column's "
            f"{len(np.unique(ranks)):,} distinct times do not give them. Use fewer folds."
        )
    return np.asarray(fold)
