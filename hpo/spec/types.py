"""The settings that every sweep has, as frozen, typed objects. Each default lives here."""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

DEFAULT_SECONDS = 120.0
_SECONDS_PER_UNIT = {"s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400, "": 1}
_COUNT_AND_UNIT = r"(\d+(?:\.\d+)?)\s*(sec|min|s|m|h|d|$)\s*"
_MAX_DURATION_LENGTH = 40  # characters


class KeyedError(ValueError):
    """A fault in a sweep's settings. `where` leads from the section that raises it to the key at fault."""

    def __init__(self, where: tuple[str | int, ...], message: str) -> None:
        super().__init__(message)
        self.where = where


def _parse_duration(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = value.lower()
    if len(text) > _MAX_DURATION_LENGTH or not re.fullmatch(f"(?:{_COUNT_AND_UNIT})+", text):
        raise ValueError(f"expected a duration such as 90s, 10m or 1h30m, found {value!r}")
    return sum(float(count) * _SECONDS_PER_UNIT[unit] for count, unit in re.findall(_COUNT_AND_UNIT, text))


def _check_name(value: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,79}", value):
        raise ValueError(
            f"a name is up to 80 letters, digits, '_', '-' and '.', starting with no mark; found {value!r}"
        )
    return value


def _parse_pruning(value: object) -> object:
    if value in (True, "on"):
        return "race"
    if value in (False, "off"):
        return "none"
    return value


def _refuse_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, found {str(value).lower()}")
    return value


def _empty_as_mapping(value: object) -> object:
    return {} if value is None else value


def _one_as_several(value: object) -> object:
    if isinstance(value, dict):
        return [value]
    return value or ()


Whole = Annotated[int, BeforeValidator(_refuse_boolean)]
Seconds = Annotated[float, Field(gt=0, lt=math.inf), BeforeValidator(_parse_duration), BeforeValidator(_refuse_boolean)]


class Section(BaseModel):
    """A part of a sweep file. An unknown key is an error, and an empty section has its defaults."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _empty_is_default(cls, value: object) -> object:
        return _empty_as_mapping(value)


class Budget(Section):
    """When a sweep ends, and how long one trial may take."""

    time: Seconds | None = None
    trials: Annotated[Whole, Field(ge=1)] | None = None
    trial_time: Seconds | None = None


class Search(Section):
    """How parameters are chosen, and how trials are pruned."""

    method: Literal["tpe", "gp", "random", "grid", "greedy"] = "tpe"
    pruning: Annotated[Literal["race", "median", "none"], BeforeValidator(_parse_pruning)] = "race"

    @property
    def listed(self) -> bool:
        """Whether the user listed the trials, which then run whole and unchanged."""
        return self.method in ("grid", "greedy")


class StudySpec(Section):
    """One entry under `models`, which becomes one Optuna study. The objective checks its parameters."""

    space: Annotated[dict[str, Any], BeforeValidator(_empty_as_mapping)] = {}
    first: Annotated[tuple[dict[str, Any], ...], BeforeValidator(_one_as_several)] = ()


class Spec(Section):
    """What the service needs to know about any sweep. An objective extends it with keys of its own."""

    name: Annotated[str, AfterValidator(_check_name)]
    metric: str | None = None
    seed: Annotated[Whole, Field(ge=0, lt=2**31)] = 0
    budget: Budget = Budget()
    search: Search = Search()
    models: Mapping[str, StudySpec]

    @property
    def seconds(self) -> float | None:
        """The time budget. A sweep that would otherwise never end gets the default."""
        is_unlimited = self.budget.time is None and self.budget.trials is None and not self.search.listed
        return DEFAULT_SECONDS if is_unlimited else self.budget.time
