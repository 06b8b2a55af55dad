"""Replace codes with many levels by their target mean and their count, learned on training rows only."""

import numpy as np

from trainers.contract import Problem
from trainers.monitor import Array

State = dict[str, Array]

_SMOOTHING = 5.0  # the overall mean counts as this many rows of every level
_N_PARTS = 10
_MAX_CLASSES = 4  # with more classes, only the commonest get a column


def fit(problem: Problem, fold: int) -> tuple[State, Array]:
    """Return the fitted statistics, and their columns by row of the table: zeros outside the fold.

    A training row's means come from other parts of the training rows, so it never sees its own target.
    A group lies in one part, and in time only earlier parts count.
    """
    return problem.remember("target_stats", None, fold, lambda: _fit(problem, fold))


def _fit(problem: Problem, fold: int) -> tuple[State, Array]:
    train = problem.folds[fold].train
    valid = problem.folds[fold].valid
    targets = _targets(problem.targets(fold, train), problem.n_classes)
    part = _parts(problem, train)

    def elsewhere(by_part: Array) -> Array:
        """(levels, parts) totals -> for each, the total of the parts that it may use."""
        return np.asarray((by_part.cumsum(1) if problem.time_ordered else by_part.sum(1, keepdims=True)) - by_part)

    columns = [i for i, feature in enumerate(problem.features) if feature.many_codes]
    state: State = {"stats.columns": np.array(columns, np.int64)}
    own: list[Array] = []
    for column in columns:
        keys, level = np.unique(_keys(problem.x[train, column]), return_inverse=True)
        cell = level * _N_PARTS + part
        n_cells = len(keys) * _N_PARTS
        counts = np.bincount(cell, minlength=n_cells).reshape(-1, _N_PARTS)
        count = counts.sum(1)
        usable = elsewhere(counts).take(cell)
        table = [np.log1p(count)]
        own.append(np.log1p(count[level] - 1 if problem.groups is None else usable).astype(np.float32))
        for target in targets:
            sums = np.bincount(cell, target, n_cells).reshape(-1, _N_PARTS)
            table.append(sums.sum(1) / (count + _SMOOTHING))
            own.append((elsewhere(sums).take(cell) / (usable + _SMOOTHING)).astype(np.float32))
        state[f"stats.keys.{column}"] = keys
        state[f"stats.table.{column}"] = np.column_stack(table).astype(np.float32)
    values = np.zeros((len(problem.y), len(own)), np.float32)
    values[valid] = transform(state, problem.x[valid])
    for i, column_values in enumerate(own):
        values[train, i] = column_values
    return state, values


def _parts(problem: Problem, train: Array) -> Array:
    rng = np.random.default_rng(0)
    if problem.groups is None:
        return rng.integers(_N_PARTS, size=len(train))
    groups = problem.groups[train]
    if problem.time_ordered:
        return np.asarray(np.searchsorted(np.sort(groups), groups) * _N_PARTS // len(train))
    return np.asarray(rng.permutation(groups.max() + 1)[groups] % _N_PARTS)


def sources(state: State) -> list[int]:
    """The feature behind each column of `transform`."""
    return [c for c in state.get("stats.columns", ()) for _ in range(state[f"stats.table.{c}"].shape[1])]


def transform(state: State, x: Array) -> Array:
    """(rows, statistics). An unseen level gets zeros: no count, and no shift from the overall mean."""
    blocks = [np.empty((len(x), 0), np.float32)]
    for column in state.get("stats.columns", ()):
        keys, wanted = state[f"stats.keys.{column}"], _keys(x[:, column])
        at = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
        blocks.append(state[f"stats.table.{column}"][at] * (keys[at] == wanted)[:, None])
    return np.hstack(blocks)


def _keys(values: Array) -> Array:
    return np.where(np.isnan(values), np.float32(-np.inf), values)


def _targets(y: Array, n_classes: int) -> list[Array]:
    if n_classes:
        commonest = np.argsort(-np.bincount(y, minlength=n_classes), kind="stable")
        targets = [(y == label).astype(np.float64) for label in commonest[: min(n_classes - 1, _MAX_CLASSES)]]
    else:
        targets = [y]
    return [(target - target.mean()) / (target.std() or 1) for target in targets]
