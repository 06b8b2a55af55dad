"""A score with its 95% interval, and how both are written for people."""

from collections.abc import Generator
from typing import Any

from pydantic import BaseModel, SerializerFunctionWrapHandler, model_serializer


class Interval(BaseModel, frozen=True):
    """A score with its 95% interval. Part of the stored format.

    Where no interval can be trusted, `low` and `high` are None and `reason` says why.
    """

    score: float
    low: float | None
    high: float | None
    reason: str | None = None

    def __iter__(self) -> Generator[tuple[str, float], None, None]:
        """Yield the name and value of each number that it has, as they are logged."""
        for name in ("score", "low", "high"):
            value = getattr(self, name)
            if value is not None:
                yield name, value

    @model_serializer(mode="wrap")
    def _with_reason_if_any(self, serialise: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {name: value for name, value in serialise(self).items() if name != "reason" or value}


def number(value: float | None) -> str:
    """Return a score as text, to five significant digits. Large ones are written out whole."""
    if value is None:
        return "-"
    return f"{value:,.0f}" if 10_000 <= abs(value) < 1e12 else f"{value:.5g}"


def spell_interval(found: dict[str, Any] | None) -> str:
    """Return a dumped `Interval` as text."""
    if not found:
        return "-"
    if found["low"] is None:
        return f"{number(found['score'])} (no interval: {found['reason']})"
    return f"{number(found['score'])} ({number(found['low'])} to {number(found['high'])})"
