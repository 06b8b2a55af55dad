"""What a parameter may be, and the ways to search it."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

Value = bool | int | float | str | None
Params = dict[str, Any]


@dataclass(frozen=True)
class Range:
    """Every number from `low` to `high`; whole numbers only if both are `int`."""

    low: float
    high: float
    log: bool = False

    @property
    def whole(self) -> bool:
        """Return whether the range holds only whole numbers."""
        return isinstance(self.low, int) and isinstance(self.high, int)


# A tuple lists choices, and a plain value is fixed.
Domain = Range | tuple[Value, ...] | Value
Space = dict[str, Domain]


def identity(value: Value) -> tuple[bool, bool, Value]:
    """Return a key that tells 1, 1.0 and True apart. Python calls them equal, but a user's model may not."""
    return isinstance(value, bool), isinstance(value, float), value


def distinct(values: Iterable[Value]) -> list[Value]:
    """Return the values in their order, without repeats."""
    by_identity = {identity(value): value for value in values}
    return list(by_identity.values())


def has_lookalikes(values: Iterable[Value]) -> bool:
    """Return whether `==` would confuse two of the values, such as 1 and 1.0."""
    different = distinct(values)
    return len(set(different)) < len(different)


def nearest(domain: Domain, value: Any) -> Value:
    """Return the member of `domain` that is closest to `value`."""
    is_number = isinstance(value, int | float)
    if isinstance(domain, Range):
        inside = min(max(value, domain.low), domain.high) if is_number else domain.low
        return round(inside) if domain.whole else float(inside)
    if not isinstance(domain, tuple):
        return domain
    for choice in domain:
        if identity(choice) == identity(value):
            return choice
    numbers = [choice for choice in domain if isinstance(choice, int | float)]
    if is_number and numbers:
        return min(numbers, key=lambda choice: abs(choice - value))
    return domain[0]


def grid_values(domain: Domain) -> range | tuple[Any, ...]:
    """Return every member of a finite domain. A range must be of whole numbers."""
    if isinstance(domain, Range):
        return range(int(domain.low), int(domain.high) + 1)
    return domain if isinstance(domain, tuple) else (domain,)


def steps(domain: Domain, n_steps: int = 5) -> list[Value]:
    """Return every choice of a domain, or up to `n_steps` evenly spaced values of a range."""
    if not isinstance(domain, Range):
        return list(grid_values(domain))
    spacing = np.geomspace if domain.log else np.linspace
    rounded = [float(f"{value:.6g}") for value in spacing(domain.low, domain.high, n_steps)]
    return distinct(nearest(domain, value) for value in rounded)


@dataclass(frozen=True)
class Param:
    """A parameter's declared constraints. Its type is that of its default."""

    default: Value
    low: float = 0
    high: float = math.inf
    exclude_low: bool = False  # `low` itself is not allowed
    choices: tuple[str, ...] = ()
    pattern: tuple[str, str] | None = None  # a regular expression, and its description for an error message
    aliases: tuple[str, ...] = ()  # other names that a sweep may use for it

    def check(self, value: object) -> Value:
        """Return `value` in this parameter's type, or raise ValueError saying what is allowed."""
        if self.pattern:
            regex, expected = self.pattern
            if re.fullmatch(regex, str(value)):
                return str(value)
        elif self.choices:
            expected = "one of " + ", ".join(self.choices)
            if isinstance(value, str) and value in self.choices:
                return value
        elif isinstance(self.default, bool):
            expected = "true or false"
            if isinstance(value, bool):
                return value
        else:
            expected = self._describe_numbers()
            if isinstance(value, int | float) and self._allows_number(value):
                return int(value) if self._whole else float(value)
        raise ValueError(f"expected {expected}, found {value!r}")

    @property
    def _whole(self) -> bool:
        return isinstance(self.default, int)

    def _allows_number(self, value: float) -> bool:
        if isinstance(value, bool) or not math.isfinite(value):
            return False
        if self._whole and value != int(value):
            return False
        if self.exclude_low and value == self.low:
            return False
        return self.low <= value <= self.high

    def _describe_numbers(self) -> str:
        kind = "a whole number" if self._whole else "a number"
        lower_bound = f"above {self.low:g}" if self.exclude_low else f"from {self.low:g}"
        if self.high == math.inf:
            return f"{kind} {lower_bound}"
        return f"{kind} {lower_bound} up to {self.high:g}"


class AnyParam(Param):
    """A parameter of a user's own model, which only that model can judge."""

    def check(self, value: object) -> Value:
        """Return `value` as it is, or raise ValueError if it is not a plain, finite value."""
        not_finite = isinstance(value, float) and not math.isfinite(value)
        if not isinstance(value, Value) or not_finite:
            raise ValueError(f"expected a number, a word, true, false or null, found {value!r}")
        return value
