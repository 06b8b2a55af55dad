"""Check a model's `space` against its declared parameters, and lay it over the built-in one."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from hpo.errors import hint
from hpo.spec.types import KeyedError
from hpo.tabular.spec.types import TableSpec
from trainers import find_family, pipeline
from trainers.contract import Family, Shape
from trainers.space import AnyParam, Domain, Param, Params, Range, Space, distinct, grid_values

_MAX_GRID = 100_000
Reading = Callable[[Param, Any], Any]


def _domain(param: Param, given: Any, spec: TableSpec) -> Domain:
    if isinstance(given, list):
        if not given:
            raise ValueError("the list of choices is empty")
        choices = tuple(distinct(param.check(choice) for choice in given))
        return choices if len(choices) > 1 else choices[0]
    if not isinstance(given, dict):
        return param.check(given)
    if unknown := [str(key) for key in given if key not in ("low", "high", "log")]:
        raise ValueError(f"unknown key {unknown[0]!r} in a range. {hint(unknown[0], ('low', 'high', 'log'))}")
    if isinstance(param.default, str | bool):
        raise ValueError("this parameter takes a value or a list of choices, not a range")
    if "low" not in given or "high" not in given:
        raise ValueError("a range needs both low and high")
    low: Any = param.check(given["low"])
    high: Any = param.check(given["high"])
    log = bool(Param(False).check(given.get("log", False)))
    if not all(type(end) in (int, float) for end in (low, high)):
        raise ValueError("a range needs numbers for low and high")
    if low > high:
        raise ValueError(f"low ({low}) is above high ({high})")
    if log and low <= 0:
        raise ValueError(f"a log range needs low above 0, found {low}")
    if spec.search.method == "grid" and low < high and not Range(low, high).whole:
        raise ValueError("a grid needs a list of values here, not a range")
    return Range(low, high, log) if low < high else low


def family_of(spec: TableSpec, model: str) -> Family:
    """With every parameter that its trials have in this sweep."""
    family, own = find_family(spec.family_key(model)), {}
    for name, given in spec.models[model].space.items() if spec.models[model].path else ():
        values = [given.get("low", 0)] if isinstance(given, dict) else given if isinstance(given, list) else [given]
        own[name] = AnyParam(next(iter(values), 0))
    shared = {name: pipeline.PARAMS[name] for name in _shared_space(spec)}
    return replace(family, params={**family.params, **own, **shared})


def _shared_space(spec: TableSpec) -> Space:
    space: Space = {"log_target": (False, True)} if spec.data.target_transform == "search" else {}
    for key, name in (("method", "select_by"), ("top", "select_top")) if spec.selection else ():
        with _at("selection", key):
            space[name] = _domain(pipeline.PARAMS[name], getattr(spec.selection, key), spec)
    return space


@contextmanager
def _at(*where: str | int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise KeyedError(where, str(error)) from None


def _by_main_name(spec: TableSpec, model: str, given: Params, where: tuple[str | int, ...], read: Reading) -> Params:
    family, found = family_of(spec, model), {}
    names = {alias: name for name, param in family.params.items() for alias in (name, *param.aliases)}
    for key, value in given.items():
        with _at("models", model, *where, key):
            if key not in names:
                raise ValueError(f"{model} has no parameter {key!r}. {hint(key, names)}")
            if names[key] in found:
                raise ValueError(f"{key} is another name for {names[key]}, which is given twice")
            if clash := [other for other in family.replaces.get(key, ()) if other in given]:
                raise ValueError(f"give either {key} or {clash[0]}, not both")
            found[names[key]] = read(family.params[names[key]], value)
    return found


def given_space(spec: TableSpec, model: str) -> Space:
    """The keys that the user gave, under their main names and in their order."""
    space = _by_main_name(spec, model, spec.models[model].space, ("space",), partial(_domain, spec=spec))
    space |= {name: domain for name, domain in _shared_space(spec).items() if name not in space}
    if spec.search.method == "grid" and math.prod(len(grid_values(d)) for d in space.values()) > _MAX_GRID:
        raise KeyedError(("models", model, "space"), f"the grid has more than {_MAX_GRID:,} cells")
    return space


def first_trials(spec: TableSpec, model: str) -> list[Params]:
    """What one leaves out is as the user's space fixes it, or else at its default."""
    base = {name: param.default for name, param in family_of(spec, model).params.items()}
    for name, domain in given_space(spec, model).items():
        base[name] = base[name] if isinstance(domain, Range | tuple) else domain
    return [
        base | _by_main_name(spec, model, given, ("first", i), lambda param, value: param.check(value))
        for i, given in enumerate(spec.models[model].first)
    ]


def full_space(spec: TableSpec, model: str, shape: Shape) -> Space:
    """Every parameter, the user's first: as given, else as built in, else at its default.

    A grid has no built-in space, and a greedy search has one only if the user gave nothing to search.
    """
    family = family_of(spec, model)
    given = given_space(spec, model)
    method = spec.search.method
    searches = any(isinstance(domain, Range | tuple) for domain in given.values())
    built_in = {} if method == "grid" or (method == "greedy" and searches) else family.space(shape)
    if built_in:
        for key, changes in family.widens.items():
            if key in given:
                built_in |= dict.fromkeys(changes) if given[key] == "none" else changes
        for key in given:
            built_in |= dict.fromkeys(family.replaces.get(key, ()))
    defaults: Space = {name: param.default for name, param in family.params.items()}
    return given | defaults | {name: domain for name, domain in built_in.items() if domain is not None} | given
