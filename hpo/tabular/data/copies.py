"""Find the rows that are copies of one another.

A model that has trained on a row predicts its copy too well, so copies must be validated together. But where the
columns have few combinations, equal rows are separate observations, and new rows will repeat them too.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trainers.monitor import Array

_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2**64 divided by the golden ratio, which mixes bits well
# Repeats are expected if chance gives this share of them, and leaves no more than this many times the distinct rows.
_EXPLAINED_SHARE = 0.5
_MAX_DISTINCT_RATIO = 1.25
# Equal features are separate observations if their targets differ this often, as a share of what chance would give.
_MIN_DISAGREEMENT = 0.15


@dataclass(frozen=True)
class Copies:
    """The rows of a table that repeat an earlier row in every feature and in the target."""

    count: int = 0
    originals: Array | None = None  # by row, the first row that equals it. None: there are no copies to keep together

    @property
    def expected(self) -> bool:
        """Whether there are repeats, but no more than the columns' few combinations explain."""
        return self.count > 0 and self.originals is None


def hash_rows(columns: Sequence[Array]) -> Array:
    """Return 64 bits for each row, which are equal for equal rows. Gaps equal one another."""
    hashes = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        if column.dtype.kind == "f":
            canonical = np.where(np.isnan(column), np.inf, column + 0)  # adding 0 turns -0.0 into 0.0
            column = canonical.view(f"u{column.itemsize}")
        hashes ^= column.astype(np.uint64)
        hashes ^= hashes >> np.uint64(32)
        hashes *= _MULTIPLIER
        hashes ^= hashes >> np.uint64(32)
    return hashes


def find_copies(features: Sequence[Array], y: Array) -> Copies:
    """Count the repeated rows, and decide whether they are copies or are to be expected."""
    feature_hashes = hash_rows(features)
    hashes = hash_rows([feature_hashes, y])
    n_distinct = _count_distinct(hashes)
    n_repeats = len(y) - n_distinct
    if not n_repeats or _repeats_are_expected(features, feature_hashes, y, n_distinct):
        return Copies(n_repeats)
    _, first_rows, groups = np.unique(hashes, return_index=True, return_inverse=True)
    return Copies(n_repeats, first_rows[groups])


def _count_distinct(hashes: Array) -> int:
    return 1 + int(np.count_nonzero(np.diff(np.sort(hashes))))


def _repeats_are_expected(features: Sequence[Array], feature_hashes: Array, y: Array, n_distinct: int) -> bool:
    """Return whether shuffled versions of the table, in which no row can be a copy, have about as many repeats."""
    rng = np.random.default_rng(0)
    order = rng.permutation(len(y))

    def explained_by(n_shuffled_distinct: int) -> bool:
        enough_repeats = len(y) - n_shuffled_distinct >= _EXPLAINED_SHARE * (len(y) - n_distinct)
        return enough_repeats and n_shuffled_distinct <= _MAX_DISTINCT_RATIO * n_distinct

    n_combinations = _count_distinct(feature_hashes)
    n_with_shuffled_target = _count_distinct(hash_rows([feature_hashes, y[order]]))
    n_disagreeing = n_distinct - n_combinations  # rows with another's features and a new target
    is_noisy = n_disagreeing > _MIN_DISAGREEMENT * max(0, n_with_shuffled_target - n_combinations)
    if is_noisy and n_combinations <= len(y) / 2:
        return explained_by(n_with_shuffled_target)  # the features repeat by themselves, however they are correlated

    # A target that follows from the features adds no combinations.
    columns = [*features, y] if is_noisy else features
    shuffled = [column[np.roll(order, rng.integers(len(y)))] for column in columns]
    return explained_by(_count_distinct(hash_rows(shuffled)))


def join_copied_groups(groups: Array, originals: Array) -> Array:
    """Give a group the number of an earlier one if at least half of its rows are copies of that one's rows."""
    pairs, counts = np.unique(np.column_stack([groups, groups[originals]]), axis=0, return_counts=True)
    copying, copied = pairs.T
    linked = (copying != copied) & (2 * counts >= np.bincount(groups)[copying])
    if not linked.any():
        return groups
    from scipy.sparse import coo_array, csgraph

    n_groups = groups.max() + 1
    links = coo_array((counts[linked], (copying[linked], copied[linked])), shape=(n_groups, n_groups))
    _, joined = csgraph.connected_components(links, directed=False)
    return np.asarray(joined[groups], np.int32)
