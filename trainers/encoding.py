"""Impute, scale and one-hot encode features for models that need dense numbers.

Every fold gets the same columns, so that folds can be packed, but all values come from its training rows.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trainers import target_stats
from trainers.contract import Feature, Problem
from trainers.monitor import Array
from trainers.target_stats import State

MAX_ONE_HOT = 32  # a column with more levels keeps its commonest ones, or is embedded
_MIN_EMBEDDED_COUNT = 3  # rarer levels share the slot of unseen ones, which trains that slot
NUMBER, MISSING, STATISTIC = -1, -2, -3  # in place of a level
_SAMPLE = 50_000  # rows enough to place a median


@dataclass(frozen=True)
class Encoded:
    numbers: Array  # (rows, d) float32, scaled; the continuous ones come first
    flags: Array  # (rows, d) bool: one-hot levels and missing marks
    codes: Array  # (rows, d) int32 rows of the embedding table

    def dense(self, rows: Array | slice = slice(None), dtype: type = np.float32) -> Array:
        return np.hstack([self.numbers[rows], self.flags[rows]], dtype=dtype)


def by_feature(owners: Sequence[int], values: Array, n_features: int) -> Array:
    """Sum a value for each input into one for each feature."""
    return np.bincount(np.asarray(owners) + 1, values, n_features + 1)[1:]


def count_inputs(features: Sequence[Feature]) -> int:
    return sum(min(feature.n_levels, MAX_ONE_HOT) or 1 + feature.has_missing for feature in features)


def fit(problem: Problem, fold: int, *, scaling: str, stats: bool, embed: bool) -> tuple[State, Encoded]:
    """Fit on the fold's training rows, and encode every row of the table."""
    x, features, train = problem.x, problem.features, problem.folds[fold].train
    state, extra = target_stats.fit(problem, fold) if stats else ({}, target_stats.transform({}, x))
    numeric = sorted((i for i, f in enumerate(features) if not f.n_levels), key=lambda i: features[i].binary)
    marked = np.array([i for i in numeric if features[i].has_missing], np.int64)
    sample = train[:: -(-len(train) // _SAMPLE)] if scaling == "robust" else train
    state = {
        **state,
        **_fit_scale(np.hstack([x[sample][:, numeric], extra[sample]]), scaling),
        **_fit_levels(problem, train, embed),
        "numeric": np.array(numeric, np.int64),
        "marked": marked,
        "marked.seen": np.isnan(x[np.ix_(train, marked)]).any(0),
    }
    return state, transform(state, x, extra)


def fit_plain(problem: Problem, fold: int, *, stats: bool = False) -> tuple[State, Array]:
    """Every row as mean-filled, standardised and one-hot numbers."""

    def build() -> tuple[State, Array]:
        state, encoded = fit(problem, fold, scaling="standard", stats=stats, embed=False)
        return state, encoded.dense()

    return problem.remember(f"plain {stats}", None, fold, build)


def sources(state: State) -> list[tuple[int, int]]:
    """For each dense column, its feature and its level. A column that this fold leaves empty has feature -1."""
    flags = [(-1, MISSING)] * int(state["sizes"][0])
    for column in state["one_hot"]:
        slots = state[f"slots.{column}"]
        for level in np.flatnonzero(slots >= 0):
            flags[slots[level]] = (column, MISSING if level == len(slots) - 1 else int(level))
    numbers = [(c, NUMBER) for c in state["numeric"]] + [(c, STATISTIC) for c in target_stats.sources(state)]
    return numbers + flags + [(c, MISSING) for c in state["marked"]]


def _fit_scale(values: Array, scaling: str) -> State:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # a column may be empty in this fold
        centre, spread = np.nanmean(values, 0, np.float64), np.nanstd(values, 0, np.float64)
        if scaling == "robust" and values.size:
            low, centre, high = np.nanquantile(values, [0.25, 0.5, 0.75], axis=0)
            # A column that is mostly one value has no quartile range. Rare flags must not be blown up.
            rare = np.maximum(spread, (np.nanmax(values, 0) - np.nanmin(values, 0).astype(np.float64)) / 4)
            flag = ((values == np.nanmax(values, 0)) | (values == np.nanmin(values, 0)) | np.isnan(values)).all(0)
            spread = np.where(high > low, (high - low) / 1.349, np.where(flag, rare * 4, spread))
    usable = spread > 1e-30
    return {
        "centre": np.array(np.nan_to_num(centre), np.float32),
        "scale": np.where(usable, 1 / np.where(usable, spread, 1), 0).astype(np.float32),
        "clip": np.array([4.0 if scaling == "robust" else 0.0], np.float32),
    }


def _fit_levels(problem: Problem, train: Array, embed: bool) -> State:
    """Map each level (and, last, a missing value) to its one-hot column or its embedding row."""
    state: State = {}
    one_hot, embedded, n_flags, n_slots = [], [], 0, 0
    for column, feature in enumerate(problem.features):
        if not feature.n_levels:
            continue
        n_levels = feature.n_levels
        counts = np.bincount(_levels(problem.x[train, column], n_levels), minlength=n_levels + 1)
        if embed and n_levels > MAX_ONE_HOT:
            slots = n_slots + np.where(counts >= _MIN_EMBEDDED_COUNT, np.arange(1, n_levels + 2), 0)
            n_slots += n_levels + 2
            embedded.append(column)
        else:
            width = min(n_levels + feature.has_missing, MAX_ONE_HOT)
            kept = np.argsort(-counts, kind="stable")[:width]
            slots = np.full(n_levels + 1, -1)
            slots[kept] = np.where(counts[kept] > 0, n_flags + np.arange(width), -1)
            n_flags += width
            one_hot.append(column)
        state[f"slots.{column}"] = slots.astype(np.int32)
    return {
        **state,
        "one_hot": np.array(one_hot, np.int64),
        "embedded": np.array(embedded, np.int64),
        "sizes": np.array([n_flags, n_slots], np.int64),
    }


def transform(state: State, x: Array, extra: Array | None = None) -> Encoded:
    extra = target_stats.transform(state, x) if extra is None else extra
    with np.errstate(over="ignore", invalid="ignore"):
        numbers = (np.hstack([x[:, state["numeric"]], extra]) - state["centre"]) * state["scale"]
    numbers = np.clip(np.nan_to_num(numbers, copy=False), -1e6, 1e6, out=numbers)
    if limit := state["clip"][0]:
        numbers /= np.sqrt(1 + (numbers / limit) ** 2)  # smooth, so that order survives

    def slots(column: int) -> Array:
        table = state[f"slots.{column}"]
        return table[_levels(x[:, column], len(table) - 1)]

    flags = np.zeros((len(x), state["sizes"][0] + 1), bool)  # slot -1 lands in the last column, dropped below
    for column in state["one_hot"]:
        flags[np.arange(len(x)), slots(column)] = True
    codes = np.empty((len(x), len(state["embedded"])), np.int32)
    for i, column in enumerate(state["embedded"]):
        codes[:, i] = slots(column)
    marks = np.isnan(x[:, state["marked"]]) & state["marked.seen"]
    return Encoded(numbers, np.hstack([flags[:, :-1], marks]), codes)


def _levels(codes: Array, n_levels: int) -> Array:
    return np.where(codes < n_levels, codes, n_levels).astype(np.int64)
