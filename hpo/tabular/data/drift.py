"""Notice the columns whose new values are unlike training's."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from hpo.tabular.data.levels import Levels
from hpo.tabular.data.schema import Column, Schema
from trainers.monitor import Array

Kind = Literal["unseen", "missing", "out_of_range"]
_N_EXAMPLES = 3
# A share of the rows has drifted if it passes all three of these limits.
_MIN_RISE = 0.05  # above training's share
_MIN_ODDS_RATIO = 3  # against training's odds
_CHANCE = 0.001  # the most that rows like training's may have of giving so large a share


@dataclass(frozen=True)
class Drift:
    """One way in which one column differs from training."""

    column: str
    kind: Kind
    share: float  # of the new rows
    training_share: float  # for unseen levels, the share that training leads one to expect
    examples: list[str] = field(default_factory=list)
    known: list[str] = field(default_factory=list)  # some of training's levels, or its lowest and highest number

    def describe(self) -> str:
        """Return a sentence for people."""
        start = f"Column {self.column!r}: {self.share:.0%} of the rows"
        examples = ", ".join(f"{example!r:.40}" for example in self.examples)
        if self.kind == "missing":
            return f"{start} have no value, against {self.training_share:.0%} in training."
        if self.kind == "out_of_range":
            return f"{start} lie far outside training's range of {' to '.join(self.known)}, such as {examples}."
        known = ", ".join(f"{level!r:.40}" for level in self.known)
        return f"{start} have a level that is new, and count as missing: {examples}. Training had levels like {known}."


class DriftMonitor:
    """Counts unseen, missing and far-out values over all the batches of a table."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._n_rows: Counter[str] = Counter()
        self._counts: Counter[tuple[str, Kind]] = Counter()
        self._examples: dict[str, list[str]] = defaultdict(list)

    def count_levels(self, column: Column, levels: Levels, codes: Array) -> None:
        """Take in a batch of a category. `codes` are NaN where a cell is empty or unseen."""
        empty = np.isnan(codes) & levels.like_gaps
        unseen = np.isnan(codes) & ~empty
        self._n_rows[column.name] += len(codes)
        self._counts[column.name, "missing"] += int(empty.sum())
        self._counts[column.name, "unseen"] += int(unseen.sum())
        if unseen.any() and not self._examples[column.name]:
            distinct, counts = np.unique(levels.cells.index[unseen], return_counts=True)
            commonest = distinct[np.argsort(-counts, kind="stable")[:_N_EXAMPLES]]
            self._examples[column.name] = [levels.keys[i] for i in commonest]

    def count_values(self, column: Column, values: Array) -> None:
        """Take in a batch of numbers or dates. Far outside means by more than the width of training's range."""
        self._n_rows[column.name] += len(values)
        self._counts[column.name, "missing"] += int(np.isnan(values).sum())
        if column.extremes is None:
            return
        low, high = column.extremes
        width = high - low
        far = (values < low - width) | (values > high + width)
        self._counts[column.name, "out_of_range"] += int(far.sum())
        if far.any() and not self._examples[column.name]:
            self._examples[column.name] = [f"{value:.6g}" for value in np.unique(values[far])[:_N_EXAMPLES]]

    def findings(self) -> list[Drift]:
        """Return each share that is far above training's, the largest first."""
        found = []
        for column in self._schema.used:
            n_rows = self._n_rows[column.name]
            for kind, training_share in self._training_shares(column).items():
                share = self._counts[column.name, kind] / max(n_rows, 1)
                if not _far_above(share, training_share, n_rows):
                    continue
                examples = [] if kind == "missing" else self._examples[column.name]
                found.append(Drift(column.name, kind, share, training_share, examples, _known(column, kind)))
        return sorted(found, key=lambda drift: -drift.share)

    def _training_shares(self, column: Column) -> dict[Kind, float]:
        """Return the share of rows that training leads one to expect of each kind.

        By the Good-Turing estimate, new levels come about as often as training had levels of a single row.
        """
        n_rows = self._schema.n_rows or 1  # if it was not recorded, a column that had gaps is not judged on them
        return {
            "missing": min(1, (column.missing + column.n_gap_level) / n_rows),
            "unseen": column.n_single_levels / n_rows,
            "out_of_range": 0.0,
        }


def _known(column: Column, kind: Kind) -> list[str]:
    if kind == "unseen":
        return list(column.levels[:_N_EXAMPLES])
    if kind == "out_of_range":
        return [f"{extreme:.6g}" for extreme in column.extremes or ()]
    return []


def _far_above(share: float, usual: float, n_rows: int) -> bool:
    """Return whether a share is both much larger than the usual one, and unlikely to be so by chance."""
    rise_is_small = share < usual + _MIN_RISE
    odds_are_close = share * (1 - usual) < _MIN_ODDS_RATIO * usual * (1 - share)
    if rise_is_small or odds_are_close:
        return False
    if usual == 0:
        return True
    divergence = share * math.log(share / usual)
    if share < 1:
        divergence += (1 - share) * math.log((1 - share) / (1 - usual))
    return math.exp(-n_rows * divergence) < _CHANCE  # Chernoff's bound
