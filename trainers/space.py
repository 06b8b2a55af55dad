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
        return isinstance(self.low, int) and isinstance(self.high, int)


# A tuple lists choices, and a plain value is fixed.
Domain = Range | tuple[Value, ...] | Value
Space = dict[str, Domain]


def identity(value: Value) -> tuple[bool, bool, Value]:
    """Return a key that tells 1, 1.0 and True apart. Python calls them equal, but a user's model may not."""
    return isinstance(value, bool), isinstance(value, float), value


def distinct(values: Iterable[Value]) -> list[Value]:
    """Return the values in their order, without repeats."""
    return list({identity(value): value for value in values}.values())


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
    """Every choice, or evenly spaced values of a range."""
    if not isinstance(domain, Range):
        return list(domain) if isinstance(domain, tuple) else [domain]
    values = (np.geomspace if domain.log else np.linspace)(domain.low, domain.high, n_steps)
    return list(dict.fromkeys(nearest(domain, float(f"{value:.6g}")) for value in values))


@dataclass(frozen=True)
class Param:
    """A parameter's declared constraints. Its type is that of its default."""

    default: Value
    low: float = 0
    high: float = math.inf
    exclude_low: bool = False
    choices: tuple[str, ...] = ()
    pattern: tuple[str, str] | None = None  # a regular expression, and how to say it
    aliases: tuple[str, ...] = ()

    def check(self, value: object) -> Value:
        """Return `value` in this parameter's type, or raise ValueError saying what is allowed."""
        if self.pattern:
            if re.fullmatch(self.pattern[0], str(value)):
                return str(value)
            expected = self.pattern[1]
        elif self.choices:
            if isinstance(value, str) and value in self.choices:
                return value
            expected = "one of " + ", ".join(self.choices)
        elif isinstance(self.default, bool):
            if isinstance(value, bool):
                return value
            expected = "true or false"
        else:
            whole = isinstance(self.default, int)
            if isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value):
                inside = self.low <= value <= self.high and not (self.exclude_low and value == self.low)
                if inside and (not whole or value == int(value)):
                    return int(value) if whole else float(value)
            expected = f"a {'whole ' if whole else ''}number {'above' if self.exclude_low else 'from'} {self.low:g}"
            expected += f" up to {self.high:g}" if self.high < math.inf else ""
        raise ValueError(f"expected {expected}, found {value!r}")


class AnyParam(Param):
    """A parameter of a user's own model, which only that model can judge."""

    def check(self, value: object) -> Value:
        if not isinstance(value, Value) or (isinstance(value, float) and not math.isfinite(value)):
            raise ValueError(f"expected a number, a word, true, false or null, found {value!r}")
        return value
