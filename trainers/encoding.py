"""Impute, scale and one-hot encode features for models that need dense numbers.

Every fold gets the same columns, so that folds can be packed, but all values come from its training rows.
A fitted encoding is a `State`, which checkpoints store under these keys, beside those of `target_stats`:

    numeric         the features that are numbers, continuous ones first
    centre, scale   for each of those and each target statistic: what is subtracted, and the factor after that
    clip            the bound that scaled numbers approach, or 0 for none
    marked          the numeric features that get a flag for a missing value
    marked.seen     for each of those, whether a training row lacks it; if none does, its flag stays off
    one_hot         the categories that are one-hot encoded
    embedded        the categories that are looked up in an embedding table
    slots.N         for each level of feature N, then for a missing value: its one-hot column or embedding row
    sizes           the number of one-hot columns, and the number of embedding rows
"""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trainers import target_stats
from trainers.contract import Feature, Problem
from trainers.monitor import Array
from trainers.target_stats import State

MAX_ONE_HOT = 32  # a column with more levels keeps its commonest ones, or is embedded

# What `sources` gives in place of a level, for a column that stands for none.
NUMBER = -1
MISSING = -2
STATISTIC = -3

_NO_FEATURE = -1
_NO_SLOT = -1  # for a level that has no one-hot column
_MIN_EMBEDDED_COUNT = 3  # rarer levels share the slot of unseen ones, which trains that slot
_ROBUST_SAMPLE = 50_000  # rows enough to place a median
_ROBUST_CLIP = 4.0
_NORMAL_IQR = 1.349  # the interquartile range of a normal distribution, in standard deviations
_MIN_SPREAD = 1e-30  # a column that varies less counts as constant
_MAX_SCALED = 1e6  # keeps a wild value's square within float32


@dataclass(frozen=True)
class Encoded:
    """Rows of a table as one fold encodes them."""

    numbers: Array  # (rows, d) float32, scaled; the continuous ones come first
    flags: Array  # (rows, d) bool: one-hot levels and missing marks
    codes: Array  # (rows, d) int32 rows of the embedding table

    def dense(self, rows: Array | slice = slice(None), dtype: type = np.float32) -> Array:
        """Return the numbers and then the flags of these rows, as one matrix."""
        return np.hstack([self.numbers[rows], self.flags[rows]], dtype=dtype)


def by_feature(owners: Sequence[int], values: Array, n_features: int) -> Array:
    """Sum a value for each input into one for each feature. `owners` has each input's feature, or -1 for none."""
    # The shift gives the inputs without a feature a bin of their own, which is then dropped.
    totals = np.bincount(np.asarray(owners) + 1, weights=values, minlength=n_features + 1)
    return totals[1:]


def count_inputs(features: Sequence[Feature]) -> int:
    """Return roughly how many dense columns the features become, without target statistics."""
    n_inputs = 0
    for feature in features:
        if feature.n_levels:
            n_inputs += min(feature.n_levels, MAX_ONE_HOT)
        else:
            n_inputs += 2 if feature.has_missing else 1
    return n_inputs


def fit(problem: Problem, fold: int, *, scaling: str, stats: bool, embed: bool) -> tuple[State, Encoded]:
    """Fit an encoding on the fold's training rows. Return it, and every row of the table encoded.

    `scaling` is "standard" or "robust". `stats` adds target statistics. With `embed`, a category of many levels
    gets rows of an embedding table instead of one-hot columns.
    """
    x = problem.x
    features = problem.features
    train = problem.folds[fold].train
    stats_state, statistics = target_stats.fit_if_wanted(problem, fold, wanted=stats)

    numeric = [i for i, feature in enumerate(features) if not feature.n_levels]
    numeric.sort(key=lambda i: features[i].binary)  # continuous ones first
    marked = np.array([i for i in numeric if features[i].has_missing], np.int64)
    sample = train
    if scaling == "robust":
        sample = train[:: math.ceil(len(train) / _ROBUST_SAMPLE)]

    state = {
        **stats_state,
        **_fit_scale(np.hstack([x[sample][:, numeric], statistics[sample]]), scaling),
        **_fit_levels(problem, train, embed),
        "numeric": np.array(numeric, np.int64),
        "marked": marked,
        "marked.seen": np.isnan(x[np.ix_(train, marked)]).any(axis=0),
    }
    return state, transform(state, x, statistics)


def fit_plain(problem: Problem, fold: int, *, stats: bool = False) -> tuple[State, Array]:
    """Return the fold's encoding, and every row as mean-filled, standardised and one-hot numbers. Both are cached."""

    def build() -> tuple[State, Array]:
        state, encoded = fit(problem, fold, scaling="standard", stats=stats, embed=False)
        return state, encoded.dense()

    return problem.remember(f"plain {stats}", None, fold, build)


def sources(state: State) -> list[tuple[int, int]]:
    """Return the feature and the level behind each dense column. One that this fold leaves empty has feature -1."""
    numbers = [(feature, NUMBER) for feature in state["numeric"]]
    statistics = [(feature, STATISTIC) for feature in target_stats.sources(state)]
    n_one_hot = int(state["sizes"][0])
    one_hot = [(_NO_FEATURE, MISSING)] * n_one_hot
    for feature in state["one_hot"]:
        slots = state[f"slots.{feature}"]
        for level in np.flatnonzero(slots != _NO_SLOT):
            is_missing = level == len(slots) - 1
            one_hot[slots[level]] = (feature, MISSING if is_missing else int(level))
    marks = [(feature, MISSING) for feature in state["marked"]]
    return numbers + statistics + one_hot + marks


def _fit_scale(values: Array, scaling: str) -> State:
    """Return the centre and scale of each column. A constant column gets the scale 0."""
    robust = scaling == "robust"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # a column may be empty in this fold
        centre = np.nanmean(values, axis=0, dtype=np.float64)
        spread = np.nanstd(values, axis=0, dtype=np.float64)
        if robust and values.size:
            centre, spread = _robust_scale(values, spread)
    varies = spread > _MIN_SPREAD
    divisor = np.where(varies, spread, 1)
    return {
        "centre": np.array(np.nan_to_num(centre), np.float32),
        "scale": np.where(varies, 1 / divisor, 0).astype(np.float32),
        "clip": np.array([_ROBUST_CLIP if robust else 0.0], np.float32),
    }


def _robust_scale(values: Array, deviation: Array) -> tuple[Array, Array]:
    """Return each column's median, and a spread that outliers do not move."""
    low, median, high = np.nanquantile(values, [0.25, 0.5, 0.75], axis=0)
    # A column that is mostly one value has no interquartile range, and falls back on its standard deviation.
    # That would blow up a rare flag, so a column of two values is divided by at least the gap between them.
    least = np.nanmin(values, axis=0)
    largest = np.nanmax(values, axis=0)
    is_flag = ((values == largest) | (values == least) | np.isnan(values)).all(axis=0)
    flag_spread = np.maximum(4 * deviation, largest - least.astype(np.float64))
    fallback = np.where(is_flag, flag_spread, deviation)
    return median, np.where(high > low, (high - low) / _NORMAL_IQR, fallback)


def _fit_levels(problem: Problem, train: Array, embed: bool) -> State:
    """Map each level (and, last, a missing value) to its one-hot column or its embedding row."""
    state: State = {}
    one_hot = []
    embedded = []
    n_one_hot = 0
    n_embedding_rows = 0
    for column, feature in enumerate(problem.features):
        n_levels = feature.n_levels
        if not n_levels:
            continue
        counts = np.bincount(_levels(problem.x[train, column], n_levels), minlength=n_levels + 1)
        if embed and n_levels > MAX_ONE_HOT:
            # The feature's first row is shared by its rare levels. A row for each entry of `counts` follows.
            own_rows = np.arange(1, len(counts) + 1)
            slots = n_embedding_rows + np.where(counts >= _MIN_EMBEDDED_COUNT, own_rows, 0)
            n_embedding_rows += len(counts) + 1
            embedded.append(column)
        else:
            n_values = n_levels + 1 if feature.has_missing else n_levels
            width = min(n_values, MAX_ONE_HOT)
            commonest = np.argsort(-counts, kind="stable")[:width]
            slots = np.full(len(counts), _NO_SLOT)
            slots[commonest] = np.where(counts[commonest] > 0, n_one_hot + np.arange(width), _NO_SLOT)
            n_one_hot += width
            one_hot.append(column)
        state[f"slots.{column}"] = slots.astype(np.int32)
    return {
        **state,
        "one_hot": np.array(one_hot, np.int64),
        "embedded": np.array(embedded, np.int64),
        "sizes": np.array([n_one_hot, n_embedding_rows], np.int64),
    }


def transform(state: State, x: Array, statistics: Array | None = None) -> Encoded:
    """Encode rows of features. Unless their target `statistics` are given, those are looked up in `state`."""
    if statistics is None:
        statistics = target_stats.transform(state, x)
    numbers = _scaled_numbers(state, x, statistics)

    n_one_hot = state["sizes"][0]
    one_hot = np.zeros((len(x), n_one_hot + 1), bool)  # _NO_SLOT lands in the extra last column, dropped below
    for column in state["one_hot"]:
        one_hot[np.arange(len(x)), _slots(state, x, column)] = True
    marks = np.isnan(x[:, state["marked"]]) & state["marked.seen"]

    codes = np.empty((len(x), len(state["embedded"])), np.int32)
    for i, column in enumerate(state["embedded"]):
        codes[:, i] = _slots(state, x, column)
    return Encoded(numbers=numbers, flags=np.hstack([one_hot[:, :-1], marks]), codes=codes)


def _scaled_numbers(state: State, x: Array, statistics: Array) -> Array:
    """Return the numeric features and the statistics, scaled. A missing value becomes 0, which is the centre."""
    with np.errstate(over="ignore", invalid="ignore"):
        numbers: Array = (np.hstack([x[:, state["numeric"]], statistics]) - state["centre"]) * state["scale"]
    np.nan_to_num(numbers, copy=False)
    np.clip(numbers, -_MAX_SCALED, _MAX_SCALED, out=numbers)
    limit = state["clip"][0]
    if limit:
        numbers /= np.sqrt(1 + (numbers / limit) ** 2)  # smooth, so that order survives
    return numbers


def _slots(state: State, x: Array, column: int) -> Array:
    """Return each row's one-hot column or embedding row for one category."""
    slots = state[f"slots.{column}"]
    return slots[_levels(x[:, column], n_levels=len(slots) - 1)]


def _levels(codes: Array, n_levels: int) -> Array:
    """Return a category's codes as integers, with `n_levels` for a missing or unseen value."""
    return np.where(codes < n_levels, codes, n_levels).astype(np.int64)  # NaN fails the comparison
