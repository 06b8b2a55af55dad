"""A score with its 95% interval, and how both are written for people."""

from typing import Any

from pydantic import BaseModel


class Interval(BaseModel, frozen=True):
    score: float
    low: float
    high: float


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if 10_000 <= abs(value) < 1e12 else f"{value:.5g}"


def spell_interval(found: dict[str, Any] | None) -> str:
    return f"{number(found['score'])} ({number(found['low'])} to {number(found['high'])})" if found else "-"
