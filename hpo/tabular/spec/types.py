"""The settings of a sweep on a table, as frozen, typed objects. Each default lives here."""

import codecs
import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from hpo.errors import hint
from hpo.spec.types import KeyedError, Section, Spec, StudySpec, Whole
from hpo.tabular.metrics import METRICS, Task, function_path
from trainers import DEFAULT_MODELS, FAMILIES

_PATH = r"[^\W\d]\w*(\.[^\W\d]\w*)+"
_RESERVED = ("ensemble", "best", "sweep", *FAMILIES)


def _metric(value: str) -> str:
    if value.startswith(("min:", "max:")):
        return value[:4] + _import_path(value[4:])
    if value not in METRICS:
        advice = f"A function of your own is min:{value} or max:{value}." if "." in value else hint(value, METRICS)
        raise ValueError(f"unknown metric {value!r}. {advice}")
    return value


def _import_path(value: str) -> str:
    if not re.fullmatch(_PATH, path := value.strip().replace(":", ".")):
        raise ValueError(f"expected an import path such as package.module.Name, found {value!r}")
    return path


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


Names = Annotated[tuple[str, ...], BeforeValidator(lambda value: [value] if isinstance(value, str | int) else value)]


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
    target_transform: Literal["none", "log", "search"] = "none"
    weight: str | None = None
    class_weight: Literal["balanced"] | dict[str, float] | None = None
    test: str | None = None

    @field_validator("class_weight", mode="before")
    @classmethod
    def _class_weight(cls, value: Any) -> Any:
        if isinstance(value, dict) and all(type(w) in (int, float) and 0 < w < math.inf for w in value.values()):
            return {str(label): weight for label, weight in value.items()}
        if value not in ("balanced", None):
            raise ValueError(f"expected balanced, or labels with weights above 0, found {value!r:.80}")
        return value


class Validation(Section):
    method: Literal["kfold", "repeated_kfold", "split", "leave_one_out", "group", "time"] | None = None
    folds: Annotated[Whole, Field(ge=2, le=100)] | None = None
    repeats: Annotated[Whole, Field(ge=2, le=20)] | None = None
    fraction: Annotated[float, Field(gt=0, le=0.9)] | None = None
    column: str | None = None
    holdout: Annotated[float, Field(ge=0, le=0.5)] = 0.0

    @model_validator(mode="after")
    def _keys_fit_method(self) -> Self:
        takers = {"repeats": ["repeated_kfold"], "fraction": ["split"], "column": ["group", "time"]}
        for key, methods in takers.items():
            if getattr(self, key) is not None and self.method not in methods:
                raise KeyedError((key,), f"this needs the validation method {' or '.join(methods)}")
        if self.folds and self.method in ("split", "leave_one_out"):
            raise KeyedError(("folds",), f"the validation method {self.method} takes no number of folds")
        if self.method in ("group", "time") and self.column is None:
            raise KeyedError(("method",), f"validation by {self.method} needs its column: validation.column, or --by")
        return self

    def describe(self, n_folds: int) -> str:
        ways = {"group": f"by {self.column!r}", "time": f"forward in {self.column!r}", "leave_one_out": "of one row"}
        ways["repeated_kfold"] = "over all repeats"
        return f"{n_folds} folds {ways.get(str(self.method), '')}".strip() if n_folds > 1 else "one validation split"


class Selection(Section):
    """`method` and `top` may be searched, like the keys of a space."""

    method: Any = "correlation"
    top: Any = 10
    among: Literal["all", "numeric"] = "all"
    keep: Names = ()


class Model(StudySpec):
    """A model to tune: a built-in one, or the user's own estimator or trainer."""

    estimator: Annotated[str, AfterValidator(_import_path)] | None = None
    trainer: Annotated[str, AfterValidator(_import_path)] | None = None

    @property
    def path(self) -> str | None:
        return self.estimator or self.trainer


def _as_mapping(value: Any) -> object:
    names = [value] if isinstance(value, str) else value
    return dict.fromkeys(map(str, names)) if isinstance(names, list) else value


class TableSpec(Spec):
    """The settings of a sweep on a table."""

    data: Data
    task: Task | None = None
    metric: Annotated[str, AfterValidator(_metric)] | None = None
    validation: Validation = Validation()
    selection: Selection | None = None
    models: Annotated[dict[str, Model], Field(min_length=1), BeforeValidator(_as_mapping)] = {
        name: Model() for name in DEFAULT_MODELS
    }

    @field_validator("models")
    @classmethod
    def _known_or_own(cls, models: dict[str, Model]) -> dict[str, Model]:
        for name, model in models.items():
            if not model.path and name not in FAMILIES:
                raise KeyedError((name,), f"unknown model {name!r}. {hint(name, FAMILIES)}")
            if model.estimator and model.trainer:
                raise KeyedError((name,), "give either estimator or trainer, not both")
            if model.path and (name in _RESERVED or not re.fullmatch(r"[A-Za-z][\w-]{0,39}", name, re.ASCII)):
                raise KeyedError((name,), "a model of your own needs a new name, of up to 40 letters, digits, _ and -")
        return models

    @model_validator(mode="after")
    def _one_test_set(self) -> Self:
        if self.data.test and self.validation.holdout:
            raise ValueError("give either data.test or validation.holdout, not both")
        return self

    def family_key(self, model: str) -> str:
        """For `trainers.find_family`."""
        given = self.models[model]
        return f"{'estimator' if given.estimator else 'trainer'}:{given.path}" if given.path else model

    @property
    def paths(self) -> list[str]:
        """The users' code that it names."""
        return [path for path in (function_path(self.metric or ""), *(m.path for m in self.models.values())) if path]
