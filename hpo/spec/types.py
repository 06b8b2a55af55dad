"""A sweep's settings as frozen, typed objects. Each default lives here."""

import codecs
import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from hpo.errors import hint
from hpo.metrics import METRICS, Task
from trainers import FAMILIES

DEFAULT_SECONDS = 120.0
_UNITS = {"s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400, "": 1}
_SPAN = r"(\d+(?:\.\d+)?)\s*(sec|min|s|m|h|d|$)\s*"


def _seconds(value: object) -> object:
    if not isinstance(value, str):
        return value
    if len(value) > 40 or not re.fullmatch(f"(?:{_SPAN})+", value.lower()):
        raise ValueError(f"expected a duration such as 90s, 10m or 1h30m, found {value!r}")
    return sum(float(count) * _UNITS[unit] for count, unit in re.findall(_SPAN, value.lower()))


def _name(value: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,79}", value):
        raise ValueError(
            f"a name is up to 80 letters, digits, '_', '-' and '.', starting with no mark; found {value!r}"
        )
    return value


def _metric(value: str) -> str:
    if value not in METRICS:
        raise ValueError(f"unknown metric {value!r}. {hint(value, METRICS)}")
    return value


def _model(value: str) -> str:
    if value not in FAMILIES:
        raise ValueError(f"unknown model {value!r}. {hint(value, FAMILIES)}")
    return value


def _encoding(value: str) -> str:
    try:
        b"x".decode(value, "ignore")
    except LookupError:
        raise ValueError(f"unknown encoding {value!r}; try utf-8, utf-16, cp1252 or gbk") from None
    return codecs.lookup(value).name


def _separator(value: str) -> str:
    value = {"tab": "\t", "\\t": "\t", "space": " "}.get(value, value)
    if len(value) != 1 or not value.isascii() or value in '"\r\n':
        raise ValueError(f"expected one character, 'tab' or 'space', found {value!r}")
    return value


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, found {str(value).lower()}")
    return value


Whole = Annotated[int, BeforeValidator(_not_boolean)]
Seconds = Annotated[float, Field(gt=0, lt=math.inf), BeforeValidator(_seconds), BeforeValidator(_not_boolean)]
Names = Annotated[tuple[str, ...], BeforeValidator(lambda value: [value] if isinstance(value, str | int) else value)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _empty_is_default(cls, value: object) -> object:
        return {} if value is None else value


class Format(Section):
    """How a file is written. What is not stated is found from the file."""

    encoding: Annotated[str, AfterValidator(_encoding)] | None = None
    separator: Annotated[str, AfterValidator(_separator)] | None = None
    decimal: Literal[".", ","] | None = None
    dates: Literal["day_first", "month_first"] | None = None
    header: bool = True
    sheet: str | None = None


class Data(Format):
    path: str
    target: str
    id: str | None = None
    drop: Names = ()
    features: Names = ()
    categorical: Names = ()
    positive: Annotated[str, BeforeValidator(str)] | None = None
    target_transform: Literal["none", "log"] = "none"
    test: str | None = None


class Validation(Section):
    folds: Annotated[Whole, Field(ge=2, le=100)] | None = None
    holdout: Annotated[float, Field(ge=0, le=0.5)] = 0.0


class Budget(Section):
    time: Seconds | None = None
    trials: Annotated[Whole, Field(ge=1)] | None = None
    trial_time: Seconds | None = None


class Search(Section):
    method: Literal["tpe", "random", "grid"] = "tpe"
    pruning: bool = True


class Model(Section):
    # Checked against the family's declared parameters by `hpo.spec.spaces`.
    space: Annotated[dict[str, Any], BeforeValidator(lambda value: {} if value is None else value)] = {}


def _as_mapping(value: Any) -> object:
    names = [value] if isinstance(value, str) else value
    return dict.fromkeys(map(str, names)) if isinstance(names, list) else value


class Spec(Section):
    name: Annotated[str, AfterValidator(_name)]
    data: Data
    task: Task | None = None
    metric: Annotated[str, AfterValidator(_metric)] | None = None
    seed: Annotated[Whole, Field(ge=0, lt=2**31)] = 0
    validation: Validation = Validation()
    budget: Budget = Budget()
    search: Search = Search()
    models: Annotated[
        dict[Annotated[str, AfterValidator(_model)], Model], Field(min_length=1), BeforeValidator(_as_mapping)
    ] = {name: Model() for name in FAMILIES}

    @model_validator(mode="after")
    def _one_test_set(self) -> Self:
        if self.data.test and self.validation.holdout:
            raise ValueError("give either data.test or validation.holdout, not both")
        return self

    @property
    def seconds(self) -> float | None:
        unlimited = self.budget.time is None and self.budget.trials is None and self.search.method != "grid"
        return DEFAULT_SECONDS if unlimited else self.budget.time
