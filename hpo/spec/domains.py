"""Parse what a sweep file gives for one parameter: a fixed value, a list of choices, or a range."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hpo.errors import hint
from hpo.spec.types import KeyedError
from trainers.space import Domain, Param, Range, distinct

_RANGE_KEYS = ("low", "high", "log")
_TRUE_OR_FALSE = Param(default=False)


def parse_domain(param: Param, given: Any, *, for_grid: bool) -> Domain:
    """Return the domain that `given` describes, or raise ValueError saying what `param` allows.

    A list or a range with only one member becomes a fixed value. A grid cannot take a range of floats.
    """
    if isinstance(given, list):
        return _parse_choices(param, given)
    if not isinstance(given, dict):
        return param.check(given)
    domain = _parse_range(param, given)
    if domain.low == domain.high:
        return domain.low
    if for_grid and not domain.whole:
        raise ValueError("a grid needs a list of values here, not a range")
    return domain


def _parse_choices(param: Param, given: list[Any]) -> Domain:
    if not given:
        raise ValueError("the list of choices is empty")
    choices = tuple(distinct(param.check(choice) for choice in given))
    return choices if len(choices) > 1 else choices[0]


def _parse_range(param: Param, given: dict[Any, Any]) -> Range:
    for key in given:
        if key not in _RANGE_KEYS:
            raise ValueError(f"unknown key {str(key)!r} in a range. {hint(str(key), _RANGE_KEYS)}")
    if isinstance(param.default, str | bool):
        raise ValueError("this parameter takes a value or a list of choices, not a range")
    if "low" not in given or "high" not in given:
        raise ValueError("a range needs both low and high")

    low: Any = param.check(given["low"])
    high: Any = param.check(given["high"])
    log = bool(_TRUE_OR_FALSE.check(given.get("log", False)))
    if not all(type(end) in (int, float) for end in (low, high)):  # isinstance would let True through
        raise ValueError("a range needs numbers for low and high")
    if low > high:
        raise ValueError(f"low ({low}) is above high ({high})")
    if log and low <= 0:
        raise ValueError(f"a log range needs low above 0, found {low}")
    return Range(low, high, log)


def is_searched(domain: Domain) -> bool:
    """Return whether a domain is a range or a list of choices, rather than a fixed value."""
    return isinstance(domain, Range | tuple)


@contextmanager
def errors_at(*where: str | int) -> Iterator[None]:
    """Turn a ValueError raised in the block into a KeyedError that points to this key of the sweep file."""
    try:
        yield
    except ValueError as error:
        raise KeyedError(where, str(error)) from None
