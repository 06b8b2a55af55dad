"""Build a spec from a sweep file and flags. An error gives the key, the line and the nearest valid name."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from hpo.errors import InputError, hint
from hpo.spec.types import Budget, KeyedError, Search
from hpo.tabular.spec.spaces import first_trials
from hpo.tabular.spec.types import Data, Format, Model, TableSpec, Validation

MAX_BYTES = 100_000
MAX_DEPTH = 20
MAX_VALUES = 100_000  # with aliases expanded


# Flags and keyword arguments are the sweep file's keys without their sections, but for these.
_RENAMED = {"validation": "validation.method", "by": "validation.column", "search": "search.method"}
_SECTIONS: dict[str, type[BaseModel]] = {"data": Data, "validation": Validation, "budget": Budget, "search": Search}
KEYS = {key: key for key in TableSpec.model_fields if key not in _SECTIONS} | _RENAMED
KEYS |= {
    key: f"{name}.{key}" for name, s in _SECTIONS.items() for key in s.model_fields if key not in ("method", "column")
}


def as_keys(**options: Any) -> dict[str, Any]:
    if unknown := [name for name in options if name not in KEYS]:
        raise InputError(f"There is no option {unknown[0]!r}. {hint(unknown[0], KEYS)}")
    return {KEYS[name]: value for name, value in options.items()}


def as_option(key: str) -> str:
    return next(option for option, known in KEYS.items() if known == key)


def _as_flag(key: str) -> str:
    return "--" + as_option(key).replace("_", "-")


def is_sweep_file(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml")


def load_spec(source: Path, flags: Mapping[str, Any], spell: Callable[[str], str] = _as_flag) -> TableSpec:
    """`source` is a sweep file or a table. `flags` maps dotted keys to values, and None is not given.

    `spell` gives a key as the caller's user would have written it.
    """
    given = {key: value for key, value in flags.items() if value is not None}
    if not is_sweep_file(source) and "data.target" not in given:
        raise InputError(f"Say which column to predict with {spell('data.target')}, or give a sweep file (.yaml).")
    document = _parse(source) if is_sweep_file(source) else {}
    settings = _plain(document, [MAX_VALUES], source)
    settings.setdefault("name", re.sub(r"[^\w-]+", "-", source.name.split(".")[0]).strip("-")[:80] or "sweep")
    if not is_sweep_file(source):
        settings["data"] = {"path": str(source)}
    elif isinstance(data := settings.get("data"), dict):
        for key in ("path", "test"):
            if isinstance(data.get(key), str):
                data[key] = str(source.parent / Path(data[key]).expanduser())
    _overlay(settings, given)

    def describe(where: Sequence[object], message: str) -> str:
        key = ".".join(str(part) for part in where if part != "[key]")
        flag = next((name for name in given if key == name or key.startswith(name + ".")), None)
        if flag and (flag != "models" or len(where) < 3 or not document):  # a model's keys still come from the file
            return f"{spell(flag)}: {message}"
        return f"{source}, line {_line(document, where)}: {key}: {message}" if key else f"{source}: {message}"

    try:
        spec = TableSpec.model_validate(settings)
        for model in spec.models:
            first_trials(spec, model)  # which checks the space too
    except ValidationError as error:
        raise InputError("\n".join(describe(_where(e), _explain(e)) for e in error.errors()[:10])) from None
    except KeyedError as error:
        raise InputError(describe(error.where, str(error))) from None
    return spec


def load_format(flags: Mapping[str, Any], prefix: str = "--") -> Format:
    """Check what the user stated about a table. An error puts `prefix` before the option's name."""
    for name in flags:
        if name not in Format.model_fields:
            raise InputError(f"There is no option {name!r}. {hint(name, Format.model_fields)}")
    try:
        return Format.model_validate(flags)
    except ValidationError as error:
        raise InputError("\n".join(f"{prefix}{e['loc'][0]}: {_explain(e)}" for e in error.errors())) from None


def _overlay(settings: dict[str, Any], given: Mapping[str, Any]) -> None:
    for dotted, value in given.items():
        section, _, key = dotted.rpartition(".")
        if dotted == "models" and not isinstance(
            value, dict
        ):  # the flag chooses among the file's models, which keep their spaces
            in_file = settings.get("models")
            settings[key] = {name: in_file.get(name) if isinstance(in_file, dict) else None for name in value}
        elif not section:
            settings[key] = value
        elif isinstance(settings.get(section) or {}, dict):
            settings[section] = {**(settings.get(section) or {}), key: value}


def _parse(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} is larger than the limit for a sweep file, {MAX_BYTES:,} bytes.")
    try:
        depth = 0
        for event in YAML().parse(content):
            depth += isinstance(event, events.CollectionStartEvent) - isinstance(event, events.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise InputError(f"{path}, line {event.start_mark.line + 1}: nested deeper than {MAX_DEPTH} levels.")
        document = YAML().load(content)
    except MarkedYAMLError as error:
        raise InputError(f"{path}, line {error.problem_mark.line + 1}: not valid YAML: {error.problem}") from None
    except (YAMLError, ValueError) as error:
        raise InputError(f"{path}: not valid YAML in UTF-8 or UTF-16: {error}") from None
    if not isinstance(document, dict):
        raise InputError(f"{path}: expected keys such as `data:` and `models:`. `hpo init` writes an example.")
    return document


def _plain(node: Any, room: list[int], source: Path, depth: int = 0) -> Any:
    """Ordinary dicts, lists and scalars, without the parser's own subclasses."""
    room[0] -= 1
    if room[0] < 0 or depth > MAX_DEPTH:
        raise InputError(f"{source}: its aliases expand past {MAX_VALUES:,} values or {MAX_DEPTH} levels.")
    if isinstance(node, dict):
        return {str(key): _plain(value, room, source, depth + 1) for key, value in node.items()}
    if isinstance(node, list):
        return [_plain(value, room, source, depth + 1) for value in node]
    kind = next((kind for kind in (bool, int, float) if isinstance(node, kind)), str)
    return None if node is None else kind(node)


def _line(document: Any, where: Sequence[object]) -> int:
    line = 0
    for key in where:
        if key not in (places := getattr(getattr(document, "lc", None), "data", None) or {}):
            break
        line, document = places[key][0], document[key]
    return line + 1


def _where(error: Mapping[str, Any]) -> tuple[object, ...]:
    return (*error["loc"], *getattr(error.get("ctx", {}).get("error"), "where", ()))


def _explain(error: Mapping[str, Any]) -> str:
    where = error["loc"]
    if error["type"] == "extra_forbidden":
        if len(where) == 3 and where[0] == "models":
            return f"unknown key. Parameters go under `space:`. {hint(where[-1], Model.model_fields)}"
        section: Any = TableSpec.model_fields[where[0]].annotation if len(where) > 1 else TableSpec
        section = next(iter(get_args(section)), section)  # one that may be absent
        known = section.model_fields if issubclass(section, BaseModel) else ()
        return f"unknown key. {hint(where[-1], known)}"
    if error["type"] == "missing":
        return "this key is required"
    if error["type"] == "value_error":
        return str(error["ctx"]["error"])
    if error["type"] == "model_type":
        return f"expected keys and values, found {error['input']!r:.80}"
    return f"{error['msg'].replace('Input should be', 'expected')}, found {error['input']!r:.80}"
