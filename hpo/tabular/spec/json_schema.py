"""The JSON Schema of sweep files: pydantic's, with each model's parameters and the short ways to write things."""

import math
from typing import Any

from hpo.tabular.metrics import METRICS
from hpo.tabular.spec.spaces import SELECTION_PARAMS
from hpo.tabular.spec.types import TableSpec
from trainers import FAMILIES, pipeline
from trainers.space import Param

Json = dict[str, Any]


def json_schema() -> Json:
    """Return the schema with which an editor can complete and check a sweep file."""
    schema = TableSpec.model_json_schema()
    schema["properties"]["models"] = _models()
    schema["properties"]["metric"] = {"anyOf": [{"enum": list(METRICS)}, {"type": "string", "pattern": "^(min|max):"}]}
    sections = schema["$defs"]
    _allow_short_forms(sections)
    for key, name in SELECTION_PARAMS.items():
        sections["Selection"]["properties"][key] = _domain(pipeline.PARAMS[name])
    sections["Data"]["required"] = ["target"]  # --data can give the path
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **schema,
        "title": "hpo sweep",
        "required": ["data"],
    }


def _allow_short_forms(sections: Json) -> None:
    """Allow what the spec's validators convert, which pydantic's own schema knows nothing of."""
    keys = {name: section["properties"] for name, section in sections.items()}
    for key in ("time", "trial_time"):
        keys["Budget"][key] = {"type": ["string", "number"], "examples": ["10m"]}

    pruning = keys["Search"]["pruning"]
    pruning["enum"] += [True, False, "on", "off"]
    del pruning["type"]

    # One item may stand for a list of one.
    for key in ("drop", "features", "categorical"):
        keys["Data"][key] = {"type": ["array", "string", "number"]}
    keys["Selection"]["keep"] = {"type": ["array", "string", "number"]}
    keys["Model"]["first"] = {"type": ["array", "object", "null"]}

    # YAML reads a name such as 2024 or true as a number or a boolean.
    for key in ("target", "id", "weight", "positive"):
        keys["Data"][key] = {"type": ["string", "number", "boolean"]}

    # A section may be left empty.
    for section in sections.values():
        section["type"] = ["object", "null"]
    keys["Model"]["space"]["type"] = ["object", "null"]


def _models() -> Json:
    """Return the schema of `models`: settings by name, a list of built-in names, or one such name."""
    built_in = {name: _model({**family.params, **pipeline.PARAMS}) for name, family in FAMILIES.items()}
    users_own = {
        "$ref": "#/$defs/Model",
        "anyOf": [{"required": ["estimator"]}, {"required": ["trainer"]}],
        "type": "object",
    }
    by_name = _object(built_in) | {"additionalProperties": users_own}
    one_name = {"enum": list(FAMILIES)}
    return {"anyOf": [by_name, {"type": "array", "items": one_name}, one_name]}


def _model(params: dict[str, Param]) -> Json:
    """Return the schema of a built-in model's entry, which has these parameters."""
    by_any_name = {}
    for name, param in params.items():
        for alias in (name, *param.aliases):
            by_any_name[alias] = param
    space = _object({name: _domain(param) for name, param in by_any_name.items()})
    trial = _object({name: _value(param) for name, param in by_any_name.items()})
    first = {"anyOf": [trial, {"type": "array", "items": trial}]}
    return _object({"space": space, "first": first})


def _domain(param: Param) -> Json:
    """Return the schema of a parameter in a space: a value, a list of choices or, for a number, a range."""
    value = _value(param)
    forms = [value, {"type": "array", "items": value, "minItems": 1}]
    if not isinstance(param.default, str | bool):
        range_keys = _object({"low": value, "high": value, "log": {"type": "boolean"}})
        forms.append(range_keys | {"required": ["low", "high"]})
    return {"anyOf": forms, "default": param.default}


def _value(param: Param) -> Json:
    """Return the schema of one value of a parameter."""
    if param.choices:
        return {"enum": list(param.choices)}
    if param.pattern:
        expression, _ = param.pattern
        return {"type": ["string", "integer"], "pattern": f"^{expression}$"}
    if isinstance(param.default, bool):
        return {"type": "boolean"}
    number: Json = {"type": "integer" if isinstance(param.default, int) else "number"}
    lower_limit = "exclusiveMinimum" if param.exclude_low else "minimum"
    number[lower_limit] = param.low
    if param.high < math.inf:
        number["maximum"] = param.high
    return number


def _object(properties: Json) -> Json:
    """Return the schema of a section that has only these keys, and may be empty."""
    return {"type": ["object", "null"], "properties": properties, "additionalProperties": False}
