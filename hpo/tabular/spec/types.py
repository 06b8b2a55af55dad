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

_IMPORT_PATH = r"[^\W\d]\w*(\.[^\W\d]\w*)+"  # two or more identifiers, joined by dots
_MODEL_NAME = re.compile(r"[A-Za-z][\w-]{0,39}", re.ASCII)
_RESERVED_NAMES = ("ensemble", "best", "sweep", *FAMILIES)  # commands already give these a meaning
_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}
# The keys of `validation` that only some of its methods take.
_METHODS_BY_KEY = {"repeats": ["repeated_kfold"], "fraction": ["split"], "column": ["group", "time"]}


def _parse_metric(value: str) -> str:
    if value.startswith(("min:", "max:")):
        direction, _, path = value.partition(":")
        return f"{direction}:{_parse_import_path(path)}"
    if value not in METRICS:
        advice = f"A function of your own is min:{value} or max:{value}." if "." in value else hint(value, METRICS)
        raise ValueError(f"unknown metric {value!r}. {advice}")
    return value


def _parse_import_path(value: str) -> str:
    path = value.strip().replace(":", ".")
    if not re.fullmatch(_IMPORT_PATH, path):
        raise ValueError(f"expected an import path such as package.module.Name, found {value!r}")
    return path


def _parse_encoding(value: str) -> str:
    try:
        b"x".decode(value, "ignore")  # unlike a lookup, this also refuses codecs such as base64
    except LookupError:
        raise ValueError(f"unknown encoding {value!r}; try utf-8, utf-16, cp1252 or gbk") from None
    return codecs.lookup(value).name


def _parse_separator(value: str) -> str:
    value = _SEPARATOR_NAMES.get(value, value)
    if len(value) != 1 or not value.isascii() or value in '"\r\n':
        raise ValueError(f"expected one character, 'tab' or 'space', found {value!r}")
    return value


def _one_name_as_list(value: object) -> object:
    return [value] if isinstance(value, str | int) else value


def _is_class_weight(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < math.inf  # isinstance would let True through


Names = Annotated[tuple[str, ...], BeforeValidator(_one_name_as_list)]
ImportPath = Annotated[str, AfterValidator(_parse_import_path)]


class Format(Section):
    """How a file is written. What is not stated is found from the file."""

    encoding: Annotated[str, AfterValidator(_parse_encoding)] | None = None
    separator: Annotated[str, AfterValidator(_parse_separator)] | None = None
    decimal: Literal[".", ","] | None = None
    dates: Literal["day_first", "month_first"] | None = None
    header: bool = True
    sheet: str | None = None


class Data(Format):
    """The table to learn from, and the roles of its columns."""

    path: str
    target: str
    id: str | None = None  # the column to copy into predictions
    drop: Names = ()
    features: Names = ()  # if any are named, only these are used
    categorical: Names = ()
    positive: Annotated[str, BeforeValidator(str)] | None = None  # which of two classes is the positive one
    target_transform: Literal["none", "log", "search"] = "none"
    weight: str | None = None  # a column of sample weights
    class_weight: Literal["balanced"] | dict[str, float] | None = None
    test: str | None = None  # the path of a table that is only scored, at the end

    @field_validator("class_weight", mode="before")
    @classmethod
    def _parse_class_weight(cls, value: Any) -> Any:
        if isinstance(value, dict) and all(_is_class_weight(weight) for weight in value.values()):
            return {str(label): weight for label, weight in value.items()}
        if value not in ("balanced", None):
            raise ValueError(f"expected balanced, or labels with weights above 0, found {value!r:.80}")
        return value


class Validation(Section):
    """How rows are split for scoring trials. With no method or folds, the table's size decides."""

    method: Literal["kfold", "repeated_kfold", "split", "leave_one_out", "group", "time"] | None = None
    folds: Annotated[Whole, Field(ge=2, le=100)] | None = None
    repeats: Annotated[Whole, Field(ge=2, le=20)] | None = None
    fraction: Annotated[float, Field(gt=0, le=0.9)] | None = None  # of the rows that one split validates on
    column: str | None = None  # holds each row's group or time
    holdout: Annotated[float, Field(ge=0, le=0.5)] = 0.0  # the share of rows kept aside as test rows

    @model_validator(mode="after")
    def _check_keys_fit_method(self) -> Self:
        for key, methods in _METHODS_BY_KEY.items():
            if getattr(self, key) is not None and self.method not in methods:
                raise KeyedError((key,), f"this needs the validation method {' or '.join(methods)}")
        if self.folds and self.method in ("split", "leave_one_out"):
            raise KeyedError(("folds",), f"the validation method {self.method} takes no number of folds")
        if self.method in ("group", "time") and self.column is None:
            raise KeyedError(("method",), f"validation by {self.method} needs its column: validation.column, or --by")
        return self

    def describe(self, n_folds: int) -> str:
        """Return a phrase for the user, such as "5 folds by 'shop'"."""
        if n_folds <= 1:
            return "one validation split"
        details = {
            "group": f"by {self.column!r}",
            "time": f"forward in {self.column!r}",
            "leave_one_out": "of one row",
            "repeated_kfold": "over all repeats",
        }
        if self.method in details:
            return f"{n_folds} folds {details[self.method]}"
        return f"{n_folds} folds"


class Selection(Section):
    """How each trial selects its features. `method` and `top` may be searched, like the keys of a space."""

    method: Any = "correlation"
    top: Any = 10
    among: Literal["all", "numeric"] = "all"
    keep: Names = ()  # columns that are used whatever their rank


class Model(StudySpec):
    """A model to tune: a built-in one, or the user's own estimator or trainer."""

    estimator: ImportPath | None = None
    trainer: ImportPath | None = None

    @property
    def path(self) -> str | None:
        """The import path of the user's own class, or None for a built-in model."""
        return self.estimator or self.trainer


def _names_as_models(value: object) -> object:
    """Turn a model's name, or a list of names, into a mapping of models with no settings."""
    if isinstance(value, str):
        return {str(value): None}
    if isinstance(value, list):
        return {str(name): None for name in value}
    return value


_DEFAULT_MODELS = {name: Model() for name in DEFAULT_MODELS}


class TableSpec(Spec):
    """The settings of a sweep on a table."""

    data: Data
    task: Task | None = None
    metric: Annotated[str, AfterValidator(_parse_metric)] | None = None
    validation: Validation = Validation()
    selection: Selection | None = None
    models: Annotated[dict[str, Model], Field(min_length=1), BeforeValidator(_names_as_models)] = _DEFAULT_MODELS

    @field_validator("models")
    @classmethod
    def _check_model_names(cls, models: dict[str, Model]) -> dict[str, Model]:
        for name, model in models.items():
            if not model.path and name not in FAMILIES:
                raise KeyedError((name,), f"unknown model {name!r}. {hint(name, FAMILIES)}")
            if model.estimator and model.trainer:
                raise KeyedError((name,), "give either estimator or trainer, not both")
            is_usable_name = name not in _RESERVED_NAMES and _MODEL_NAME.fullmatch(name)
            if model.path and not is_usable_name:
                raise KeyedError((name,), "a model of your own needs a new name, of up to 40 letters, digits, _ and -")
        return models

    @model_validator(mode="after")
    def _refuse_two_test_sets(self) -> Self:
        if self.data.test and self.validation.holdout:
            raise ValueError("give either data.test or validation.holdout, not both")
        return self

    def family_key(self, model: str) -> str:
        """Return the key under which `trainers.find_family` finds a model's family."""
        given = self.models[model]
        if given.estimator:
            return f"estimator:{given.estimator}"
        if given.trainer:
            return f"trainer:{given.trainer}"
        return model

    @property
    def paths(self) -> list[str]:
        """The import paths of the user's own metric and models."""
        metric_path = function_path(self.metric or "")
        model_paths = [model.path for model in self.models.values()]
        return [path for path in (metric_path, *model_paths) if path]
