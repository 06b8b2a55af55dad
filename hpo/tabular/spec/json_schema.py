"""The JSON Schema of sweep files: pydantic's, with each model's parameters and the short ways to write things."""

import math
from typing import Any

from hpo.tabular.metrics import METRICS
from hpo.tabular.spec.types import TableSpec
from trainers import FAMILIES, pipeline
from trainers.space import Param

Json = dict[str, Any]


def _value(param: Param) -> Json:
    if param.choices:
        return {"enum": list(param.choices)}
    if param.pattern:
        return {"type": ["string", "integer"], "pattern": f"^{param.pattern[0]}$"}
    if isinstance(param.default, bool):
        return {"type": "boolean"}
    limits = {"exclusiveMinimum" if param.exclude_low else "minimum": param.low}
    limits |= {"maximum": param.high} if param.high < math.inf else {}
    return {"type": "integer" if isinstance(param.default, int) else "number", **limits}


def _domain(param: Param) -> Json:
    value = _value(param)
    ways = [value, {"type": "array", "items": value, "minItems": 1}]
    if not isinstance(param.default, str | bool):
        ways.append(_object({"low": value, "high": value, "log": {"type": "boolean"}}) | {"required": ["low", "high"]})
    return {"anyOf": ways, "default": param.default}


def _object(properties: Json) -> Json:
    return {"type": ["object", "null"], "properties": properties, "additionalProperties": False}


def _model(params: dict[str, Param]) -> Json:
    named = {alias: param for name, param in params.items() for alias in (name, *param.aliases)}
    first = _object({name: _value(param) for name, param in named.items()})
    space = _object({name: _domain(param) for name, param in named.items()})
    return _object({"space": space, "first": {"anyOf": [first, {"type": "array", "items": first}]}})


def json_schema() -> Json:
    schema = TableSpec.model_json_schema()
    top, sections = schema["properties"], {name: found["properties"] for name, found in schema["$defs"].items()}
    built_in = {name: _model({**family.params, **pipeline.PARAMS}) for name, family in FAMILIES.items()}
    own = {"$ref": "#/$defs/Model", "anyOf": [{"required": ["estimator"]}, {"required": ["trainer"]}], "type": "object"}
    listed = {"enum": list(FAMILIES)}
    top["models"] = {
        "anyOf": [_object(built_in) | {"additionalProperties": own}, {"type": "array", "items": listed}, listed]
    }
    top["metric"] = {"anyOf": [{"enum": list(METRICS)}, {"type": "string", "pattern": "^(min|max):"}]}
    sections["Budget"] |= {key: {"type": ["string", "number"], "examples": ["10m"]} for key in ("time", "trial_time")}
    sections["Search"]["pruning"]["enum"] += [True, False, "on", "off"]
    del sections["Search"]["pruning"]["type"]
    sections["Selection"] |= {
        key: _domain(pipeline.PARAMS[name]) for key, name in (("method", "select_by"), ("top", "select_top"))
    }
    for section, keys in (("Data", ("drop", "features", "categorical")), ("Selection", ("keep",))):
        sections[section] |= {key: {"type": ["array", "string", "number"]} for key in keys}
    sections["Data"] |= {
        key: {"type": ["string", "number", "boolean"]} for key in ("target", "id", "weight", "positive")
    }
    sections["Model"]["first"] = {"type": ["array", "object", "null"]}
    for found in (*schema["$defs"].values(), sections["Model"]["space"]):
        found["type"] = ["object", "null"]
    schema["$defs"]["Data"]["required"] = ["target"]  # --data can give the path
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **schema,
        "title": "hpo sweep",
        "required": ["data"],
    }
