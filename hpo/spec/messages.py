"""Turn pydantic's validation errors into messages about a sweep's settings.

An `error` here is one entry of `ValidationError.errors()`.
"""

from collections.abc import Mapping, Sequence
from typing import Any, get_args

from pydantic import BaseModel

from hpo.errors import hint
from hpo.spec.types import KeyedError


def locate(error: Mapping[str, Any]) -> tuple[object, ...]:
    """Return the keys that lead from the top of the settings to the one at fault."""
    cause = error.get("ctx", {}).get("error")
    if isinstance(cause, KeyedError):
        return (*error["loc"], *cause.where)
    return tuple(error["loc"])


def dotted_key(where: Sequence[object]) -> str:
    """Return a location as users write it, such as `budget.time`."""
    # pydantic adds "[key]" where a mapping's key is at fault rather than its value.
    return ".".join(str(part) for part in where if part != "[key]")


def explain(error: Mapping[str, Any], settings_class: type[BaseModel]) -> str:
    """Return what was expected and what was found, for an error from validating `settings_class`."""
    kind = error["type"]
    if kind == "extra_forbidden":
        return _explain_unknown_key(error["loc"], settings_class)
    if kind == "missing":
        return "this key is required"
    if kind == "value_error":  # raised by one of our validators, with a message for the user
        return str(error["ctx"]["error"])
    if kind == "model_type":
        expected = "expected keys and values"
    else:
        expected = error["msg"].replace("Input should be", "expected")
    return f"{expected}, found {error['input']!r:.80}"


def _explain_unknown_key(where: Sequence[Any], settings_class: type[BaseModel]) -> str:
    key = where[-1]
    if len(where) == 1:
        return f"unknown key. {hint(key, settings_class.model_fields)}"
    section: Any = settings_class.model_fields[where[0]].annotation
    if where[0] == "models" and len(where) == 3:  # models.NAME.KEY
        _, model_class = get_args(section)
        return f"unknown key. Parameters go under `space:`. {hint(key, model_class.model_fields)}"
    if get_args(section):  # an optional section, annotated as `Section | None`
        section = get_args(section)[0]
    known = section.model_fields if issubclass(section, BaseModel) else ()
    return f"unknown key. {hint(key, known)}"
