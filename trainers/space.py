"""What a parameter may be, and the ways to search it."""

import math
import re
from dataclasses import dataclass
from typing import Any

Value = bool | int | float | str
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


def nearest(domain: Domain, value: Any) -> Value:
    """The member of `domain` that is closest to `value`."""
    if isinstance(domain, Range):
        inside = min(max(value, domain.low), domain.high)
        return round(inside) if domain.whole else float(inside)
    if not isinstance(domain, tuple):
        return domain
    if isinstance(value, str):
        return value if value in domain else domain[0]
    return min(domain, key=lambda choice: abs(choice - value))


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
