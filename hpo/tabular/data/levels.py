"""Read cells as the levels of a category."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from decimal import Context
from functools import cached_property

import numpy as np
import pyarrow.compute as pc

from hpo.tabular.data.cells import EXACT_LIMIT, Cells, matches
from trainers.monitor import Array

# The texts that `pandas.read_csv` turns into gaps by default.
PANDAS_GAPS = frozenset(
    ("#N/A", "#N/A N/A", "#NA", "-1.#IND", "-1.#QNAN", "-NaN", "-nan", "1.#IND", "1.#QNAN", "<NA>", "N/A", "NA",
     "NULL", "NaN", "None", "n/a", "nan", "null")
)  # fmt: skip
_TRUTH = {"true": "1", "false": "0"}
_NUMBER = re.compile(r"[-+]?(\d{1,60}\.?\d{0,60}|\.\d{1,60})(e[-+]?\d{1,3})?", re.ASCII)
_EXACT = Context(prec=120)  # as many digits as _NUMBER allows
_ROUNDED_CODE = r"^-?\d(\.\d+)?[eE]\+?(1[5-9]|[2-9]\d)$"  # such as 1.23e+18


def meaning(key: str) -> str:
    """Return what is left of a level without its spelling: TRUE, 1, 1.00 and 001 all give the same."""
    text = key.casefold().removesuffix(".")
    text = _TRUTH.get(text, text)
    if not _NUMBER.fullmatch(text):
        return text
    return str(_EXACT.normalize(_EXACT.create_decimal(text)))


def is_typed_value(key: str) -> bool:
    """Return whether a reader that guesses types would turn this level into a number or a truth value."""
    return key.casefold() in _TRUTH or bool(_NUMBER.fullmatch(key.casefold()))


def by_meaning(levels: Iterable[str]) -> dict[str, list[str]]:
    """Group the levels that differ only in spelling."""
    groups = defaultdict(list)
    for level in levels:
        groups[meaning(level)].append(level)
    return groups


def merge_truth_values(levels: Sequence[str]) -> list[str]:
    """If the levels are only true and false, keep one spelling of each: True, TRUE and 1 are one level."""
    if not all(level.casefold() in ("true", "false", "1", "0") for level in levels):
        return list(levels)
    return [spellings[0] for spellings in by_meaning(levels).values()]


class Levels:
    """A column's cells, seen as the levels of a category."""

    def __init__(self, cells: Cells) -> None:
        self.cells = cells

    @cached_property
    def keys(self) -> list[str]:
        """Each distinct cell as a level: 7, 7.0 and 7,0 are one. The empty key is a missing value."""
        whole = pc.replace_substring_regex(self.cells.text, r"^(-?\d+)[.,]0{1,2}$", r"\1")
        pointed = pc.replace_substring_regex(whole, r"^(-?\d+),(\d+)$", r"\1.\2")
        return [unicodedata.normalize("NFKC", key) for key in pointed.to_pylist()]

    @property
    def empty(self) -> Array:
        """A mask of the rows that hold nothing."""
        return np.array([not key for key in self.keys])[self.cells.index]

    @property
    def like_gaps(self) -> Array:
        """A mask of the rows that hold nothing, or a text such as NA that pandas reads as nothing."""
        return np.array([not key or key in PANDAS_GAPS for key in self.keys])[self.cells.index]

    def codes(self, levels: Sequence[str]) -> Array:
        """Return each row's position in `levels`, or NaN. Another spelling of exactly one level matches it too."""
        positions = {level: position for position, level in enumerate(levels)}
        unknown = [i for i, key in enumerate(self.keys) if key and key not in positions]
        codes = np.array([positions.get(key, np.nan) for key in self.keys], np.float64)
        if unknown:
            groups = by_meaning(levels)
            maybe_thousands = matches(self.cells.text, r"^-?[1-9]\d{0,2},\d{3}$")  # 1,000 must not pass for 1
            for i in unknown:
                alike = groups.get(meaning(self.keys[i]), [])
                if len(alike) == 1 and not maybe_thousands[i]:
                    codes[i] = positions[alike[0]]
        return codes[self.cells.index]

    def refuse_lost_spelling(self, levels: Sequence[str]) -> None:
        """Raise if a cell was turned into a number on its way here, and so no longer says which level it is."""
        advice = "Give the column as text, such as with dtype=str in pandas, or in quotes in JSON."
        rounded = self.cells.rows_where(matches(self.cells.text, _ROUNDED_CODE))
        if len(rounded) and any(is_long_code(level) for level in levels):
            raise self.cells.error(rounded[0], f"is a long code that has lost its last digits. {advice}")
        if self.cells.is_text:
            return
        groups = by_meaning(filter(is_typed_value, levels))
        for i, key in enumerate(self.keys):
            alike = groups.get(meaning(key), [])
            if len(alike) > 1:
                row = np.argmax(self.cells.index == i)
                raise self.cells.error(row, f"could be the level {alike[0]!r} or the level {alike[1]!r}. {advice}")


def is_long_code(key: str) -> bool:
    """Return whether this is a whole number with more digits than a float can hold."""
    return bool(re.fullmatch(r"-?\d{16,120}", key, re.ASCII)) and abs(int(key)) >= EXACT_LIMIT
