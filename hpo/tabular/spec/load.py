"""Build a spec from a sweep file and flags. An error gives the key, the line and the nearest valid name.

A *key* is a setting's dotted path in a sweep file, such as `budget.time`. An *option* is its name as a flag or as a
keyword argument, such as `time`.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from hpo.errors import InputError, hint
from hpo.spec.document import is_sweep_file, line_of, plain_settings, read_document
from hpo.spec.messages import dotted_key, explain, locate
from hpo.spec.types import Budget, KeyedError, Search
from hpo.tabular.spec.spaces import first_trials
from hpo.tabular.spec.types import Data, Format, TableSpec, Validation

_MAX_ERRORS = 10  # in one message
_MAX_NAME_LENGTH = 80  # the longest name that `Spec` accepts
_SECTIONS: dict[str, type[BaseModel]] = {"data": Data, "validation": Validation, "budget": Budget, "search": Search}
# An option is named after the last part of its key, except where that alone would be unclear.
_RENAMED = {"validation": "validation.method", "by": "validation.column", "search": "search.method"}


def _keys_by_option() -> dict[str, str]:
    keys = {name: name for name in TableSpec.model_fields if name not in _SECTIONS}
    keys |= _RENAMED
    for section, section_class in _SECTIONS.items():
        for name in section_class.model_fields:
            key = f"{section}.{name}"
            if key not in _RENAMED.values():
                keys[name] = key
    return keys


KEYS = _keys_by_option()


def as_keys(**options: Any) -> dict[str, Any]:
    """Return the options' values under their dotted keys, as `load_spec` takes them."""
    _refuse_unknown_options(options, KEYS)
    return {KEYS[option]: value for option, value in options.items()}


def as_option(key: str) -> str:
    """Return the name of the option that sets a dotted key."""
    return next(option for option, known in KEYS.items() if known == key)


def _as_flag(key: str) -> str:
    return "--" + as_option(key).replace("_", "-")


def _refuse_unknown_options(options: Collection[str], known: Collection[str]) -> None:
    for option in options:
        if option not in known:
            raise InputError(f"There is no option {option!r}. {hint(option, known)}")


def load_spec(source: Path, flags: Mapping[str, Any], spell: Callable[[str], str] = _as_flag) -> TableSpec:
    """Return the checked spec for `source`, which is a sweep file or a table.

    `flags` maps dotted keys to values that override the file's, and None means that a flag was not given.
    `spell` returns a key as the user would have written it, for error messages.
    """
    given = {key: value for key, value in flags.items() if value is not None}
    if is_sweep_file(source):
        document = read_document(source)
        settings = plain_settings(document, source)
        _resolve_paths(settings, source.parent)
    elif "data.target" in given:
        document = {}
        settings = {"data": {"path": str(source)}}
    else:
        raise InputError(f"Say which column to predict with {spell('data.target')}, or give a sweep file (.yaml).")
    settings.setdefault("name", _default_name(source))
    _apply_flags(settings, given)

    def describe(where: Sequence[object], problem: str) -> str:
        """Put the flag, or else the file's line and key, before a problem."""
        key = dotted_key(where)
        flag = _flag_that_sets(key, given)
        # The flag `models` only chooses among a file's models. The keys inside each still come from the file.
        is_inside_files_model = flag == "models" and len(where) > 2 and bool(document)
        if flag and not is_inside_files_model:
            return f"{spell(flag)}: {problem}"
        if key:
            return f"{source}, line {line_of(document, where)}: {key}: {problem}"
        return f"{source}: {problem}"

    try:
        spec = TableSpec.model_validate(settings)
        for model in spec.models:
            first_trials(spec, model)  # raises if the model's space or first trials are wrong
    except ValidationError as error:
        lines = [describe(locate(each), explain(each, TableSpec)) for each in error.errors()[:_MAX_ERRORS]]
        raise InputError("\n".join(lines)) from None
    except KeyedError as error:
        raise InputError(describe(error.where, str(error))) from None
    return spec


def load_format(flags: Mapping[str, Any], prefix: str = "--") -> Format:
    """Check what the user stated about a table. An error puts `prefix` before the option's name."""
    _refuse_unknown_options(flags, Format.model_fields)
    try:
        return Format.model_validate(flags)
    except ValidationError as error:
        lines = [f"{prefix}{each['loc'][0]}: {explain(each, Format)}" for each in error.errors()]
        raise InputError("\n".join(lines)) from None


def _default_name(source: Path) -> str:
    """Return a valid sweep name made from a file's name."""
    stem = source.name.split(".")[0]  # without any of its suffixes, as in .csv.gz
    name = re.sub(r"[^\w-]+", "-", stem).strip("-")
    return name[:_MAX_NAME_LENGTH] or "sweep"


def _resolve_paths(settings: dict[str, Any], folder: Path) -> None:
    """Make the tables' paths start from `folder`, where the sweep file is. Wrong types are left to validation."""
    data = settings.get("data")
    if not isinstance(data, dict):
        return
    for name in ("path", "test"):
        if isinstance(data.get(name), str):
            data[name] = str(folder / Path(data[name]).expanduser())


def _apply_flags(settings: dict[str, Any], given: Mapping[str, Any]) -> None:
    for key, value in given.items():
        section, _, name = key.rpartition(".")
        if key == "models" and not isinstance(value, dict):
            settings[key] = _choose_models(settings.get(key), value)
        elif not section:
            settings[key] = value
        else:
            in_file = settings.get(section) or {}
            if isinstance(in_file, dict):  # anything else is left for validation to refuse
                settings[section] = {**in_file, name: value}


def _choose_models(in_file: object, names: Sequence[str]) -> dict[str, Any]:
    """Return the named models, each with the settings that the file has for it, if any."""
    if not isinstance(in_file, dict):
        return dict.fromkeys(names)
    return {name: in_file.get(name) for name in names}


def _flag_that_sets(key: str, given: Collection[str]) -> str | None:
    """Return the given flag that sets this key or the section that holds it, if there is one."""
    for flag in given:
        if key == flag or key.startswith(f"{flag}."):
            return flag
    return None
