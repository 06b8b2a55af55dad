"""Assign each row to a validation fold or to the test rows.

A stored sweep resumes only if its rows get the same folds again. The order in which random numbers are drawn here is
therefore part of the stored format.
"""

import warnings

import numpy as np

from hpo.errors import InputError
from hpo.tabular.data.table import TEST, TRAIN_ONLY
from hpo.tabular.spec.types import Validation
from trainers.monitor import Array

DEFAULT_FOLDS = 5
DEFAULT_REPEATS = 3
DEFAULT_FRACTION = 0.2
# From this size, a tenth of the rows scores a trial precisely enough, and the time is better spent on one model.
SINGLE_SPLIT_ROWS = 100_000
_LARGE_FRACTION = 0.1
MAX_LEFT_OUT = 1000  # rows; each is a fold
_MIN_PART_ROWS = 2  # in a fold, a period, either side of a split, or the test rows
_MIN_GROUPS = 3
_MIN_STRATIFIED_GROUPS_PER_FOLD = 4
_MAX_STRATIFIED_GROUPS = 3000  # scikit-learn takes about a second for as many, and more of them even out anyway


def assign_folds(y: Array, validation: Validation, seed: int, groups: Array | None = None, *, classes: bool) -> Array:
    """Return a (repeats, rows) array of each row's validation fold, or TRAIN_ONLY, or TEST.

    `groups` holds each row's group or its rank in time. With `classes`, the folds are stratified by `y`.
    """
    rng = np.random.default_rng(seed)
    n_folds = validation.folds or DEFAULT_FOLDS
    fold = np.full((_count_repeats(validation), len(y)), TEST, np.int16)

    rows = _shuffled(np.arange(len(y)), y, rng, classes=classes)
    if validation.holdout:
        rows = rows[~_held_out(rows, validation, groups, rng)]
        if len(y) - len(rows) < _MIN_PART_ROWS:
            raise InputError(f"validation.holdout: {validation.holdout} of {len(y)} rows is too few to score.")
    _require_enough_rows(len(rows), validation, n_folds)

    if groups is not None:
        rows.sort()
        if validation.method == "group":
            fold[0, rows] = _by_group(y[rows], groups[rows], n_folds, rng, classes=classes)
        else:
            fold[0, rows] = _by_time(groups[rows], n_folds)
    elif _defaults_to_one_split(validation, len(rows)):
        fold[0, rows] = _one_split(len(rows), _LARGE_FRACTION)
    elif validation.method == "split":
        fold[0, rows] = _one_split(len(rows), validation.fraction or DEFAULT_FRACTION)
    elif validation.method == "leave_one_out":
        if len(rows) > MAX_LEFT_OUT:
            raise InputError(f"leave_one_out takes up to {MAX_LEFT_OUT:,} rows; there are {len(rows):,}. Use kfold.")
        fold[0, np.sort(rows)] = np.arange(len(rows))
    else:
        for repeat in fold:
            repeat[rows] = np.arange(len(rows)) % n_folds
            rows = _shuffled(rows, y, rng, classes=classes)
    return fold


def assign_folds_to_copies(
    y: Array, validation: Validation, seed: int, originals: Array, *, classes: bool
) -> tuple[Array, Array]:
    """Assign folds to the distinct rows, and put each copy with its original.

    Return the folds as `assign_folds` does, and for each row the number of its set of copies.
    """
    distinct, sets = np.unique(originals, return_inverse=True)
    if _defaults_to_one_split(validation, len(y)):  # the copies count here, since they are trained on
        validation = validation.model_copy(update={"method": "split", "fraction": _LARGE_FRACTION})
    try:
        fold = assign_folds(y[distinct], validation, seed, classes=classes)
    except InputError as error:
        raise InputError(f"{error} Copies of a row count as one.") from None
    return fold[:, sets], sets.astype(np.int32)


def _count_repeats(validation: Validation) -> int:
    if validation.method == "repeated_kfold":
        return validation.repeats or DEFAULT_REPEATS
    return 1


def _defaults_to_one_split(validation: Validation, n_rows: int) -> bool:
    left_to_default = validation.method is None and validation.folds is None
    return left_to_default and n_rows >= SINGLE_SPLIT_ROWS


def _require_enough_rows(n_rows: int, validation: Validation, n_folds: int) -> None:
    if validation.method in ("split", "leave_one_out"):
        subject = f"{validation.method} needs"
        n_needed = 2 * _MIN_PART_ROWS
    else:
        subject = f"{n_folds} folds need"
        n_needed = n_folds * _MIN_PART_ROWS
    if n_rows < n_needed:
        raise InputError(f"{subject} at least {n_needed} rows with a target; there are {n_rows}.")


def _shuffled(rows: Array, y: Array, rng: np.random.Generator, *, classes: bool) -> Array:
    """Return the rows in random order, sorted by class so that dealing them out gives every fold the same mix."""
    rows = rows[rng.permutation(len(rows))]
    if classes:
        rows = rows[np.argsort(y[rows], kind="stable")]
    return rows


def _renumbered(groups: Array, rng: np.random.Generator) -> Array:
    """Return each row's group, after giving the groups their numbers at random."""
    new_numbers = rng.permutation(groups.max() + 1)
    return np.asarray(new_numbers[groups])


def _evenly_spread(n_rows: int, share: float) -> Array:
    """Return a mask that marks this share of the rows, at even distances."""
    n_marked_so_far = np.floor(np.arange(n_rows + 1) * share + 1e-9)  # 100 * 0.29 is just below 29 as a float
    return np.asarray(np.diff(n_marked_so_far) > 0)


def _held_out(rows: Array, validation: Validation, groups: Array | None, rng: np.random.Generator) -> Array:
    """Return a mask over `rows` of the test rows: evenly spread rows, whole groups, or the latest times."""
    if groups is None:
        return _evenly_spread(len(rows), validation.holdout)
    if validation.method == "group":
        groups = _renumbered(groups, rng)
    keys = groups[rows]
    n_wanted = max(1, round(len(keys) * validation.holdout))
    first_key_held_out = np.sort(keys)[-n_wanted]
    return np.asarray(keys >= first_key_held_out)


def _one_split(n_rows: int, fraction: float) -> Array:
    """Return fold 0 for this fraction of the rows, and TRAIN_ONLY for the others."""
    is_validated = _evenly_spread(n_rows, fraction)
    n_validated = int(is_validated.sum())
    if min(n_validated, n_rows - n_validated) < _MIN_PART_ROWS:
        raise InputError(f"validation.fraction: {fraction} of {n_rows} rows leaves too few on one side.")
    return np.where(is_validated, 0, TRAIN_ONLY)


def _by_group(y: Array, groups: Array, n_folds: int, rng: np.random.Generator, *, classes: bool) -> Array:
    """Return each row's fold, keeping every group whole. The folds are stratified where that is possible."""
    from sklearn.model_selection import GroupKFold, StratifiedGroupKFold

    n_groups = len(np.unique(groups))
    n_needed = max(_MIN_GROUPS, n_folds)
    if n_groups < n_needed:
        raise InputError(f"{n_folds} folds by group need at least {n_needed} groups; there are {n_groups}.")
    groups = _renumbered(groups, rng)  # so that the seed breaks the splitters' ties

    splitters = [GroupKFold(n_folds)]
    groups_suit_stratifying = _MIN_STRATIFIED_GROUPS_PER_FOLD * n_folds <= n_groups <= _MAX_STRATIFIED_GROUPS
    if classes and groups_suit_stratifying and np.bincount(y).max() >= n_folds:
        splitters.insert(0, StratifiedGroupKFold(n_folds))

    fold = np.zeros(len(y), np.int16)
    for splitter in splitters:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # a class may have fewer rows than there are folds
            for k, (_, valid) in enumerate(splitter.split(y, y, groups)):
                fold[valid] = k
        if len(np.unique(fold)) == n_folds:  # stratifying can leave a fold empty
            break
    return fold


def _by_time(ranks: Array, n_folds: int) -> Array:
    """Return each row's fold, from periods of about equal size. The first period is TRAIN_ONLY.

    These are the splits of scikit-learn's TimeSeriesSplit, except that the rows of one time stay together.
    """
    n_periods = n_folds + 1
    period_size = len(ranks) // n_periods
    first_positions = len(ranks) - period_size * np.arange(n_folds, 0, -1)  # of each fold, among the sorted rows
    first_times = np.sort(ranks)[first_positions]
    period = np.searchsorted(first_times, ranks, "right")
    if np.bincount(period, minlength=n_periods).min() < _MIN_PART_ROWS:
        raise InputError(
            f"{n_folds} folds in time need {n_periods} periods of about equal size, and the column's "
            f"{len(np.unique(ranks)):,} distinct times do not give them. Use fewer folds."
        )
    return np.asarray(period - 1)
