"""Check a model's `space` against its declared parameters, and lay it over the built-in one."""

import math
from typing import Any

from hpo.errors import hint
from hpo.spec.types import Spec
from trainers import FAMILIES
from trainers.contract import Shape
from trainers.space import Domain, Param, Range, Space

_MAX_GRID = 100_000


class SpaceError(ValueError):
    def __init__(self, where: tuple[str, ...], message: str) -> None:
        super().__init__(message)
        self.where = where


def _domain(param: Param, given: Any) -> Domain:
    if isinstance(given, list):
        if not given:
            raise ValueError("the list of choices is empty")
        choices = tuple(dict.fromkeys(param.check(choice) for choice in given))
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
    if low > high:
        raise ValueError(f"low ({low}) is above high ({high})")
    if log and low <= 0:
        raise ValueError(f"a log range needs low above 0, found {low}")
    return Range(low, high, log) if low < high else low


def given_space(spec: Spec, model: str) -> Space:
    """The keys that the user gave, under their main names."""
    family, space = FAMILIES[model], {}
    names = {alias: name for name, param in family.params.items() for alias in (name, *param.aliases)}
    for key, given in spec.models[model].space.items():
        try:
            if key not in names:
                raise ValueError(f"{model} has no parameter {key!r}. {hint(key, names)}")
            if names[key] in space:
                raise ValueError(f"{key} is another name for {names[key]}, which is given twice")
            if clash := [other for other in family.replaces.get(key, ()) if other in spec.models[model].space]:
                raise ValueError(f"give either {key} or {clash[0]}, not both")
            space[names[key]] = domain = _domain(family.params[names[key]], given)
            if spec.search.method == "grid" and isinstance(domain, Range) and not domain.whole:
                raise ValueError("a grid needs a list of values here, not a range")
        except ValueError as error:
            raise SpaceError(("models", model, "space", key), str(error)) from None
    if spec.search.method == "grid" and math.prod(len(grid_values(d)) for d in space.values()) > _MAX_GRID:
        raise SpaceError(("models", model, "space"), f"the grid has more than {_MAX_GRID:,} cells")
    return space


def grid_values(domain: Domain) -> range | tuple[Any, ...]:
    if isinstance(domain, Range):
        return range(int(domain.low), int(domain.high) + 1)
    return domain if isinstance(domain, tuple) else (domain,)


def full_space(spec: Spec, model: str, shape: Shape) -> Space:
    """Every parameter: as given, else as built in (not for a grid), else at its default."""
    family, given = FAMILIES[model], given_space(spec, model)
    built_in = {} if spec.search.method == "grid" else family.space(shape)
    replaced = {name for key in given for name in family.replaces.get(key, ())}
    defaults: Space = {name: param.default for name, param in family.params.items()}
    return defaults | {name: domain for name, domain in built_in.items() if name not in replaced} | given
