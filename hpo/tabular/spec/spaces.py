"""Check a model's `space` against its declared parameters, and lay it over the built-in one."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from hpo.errors import hint
from hpo.spec.domains import errors_at, is_searched, parse_domain
from hpo.spec.types import KeyedError
from hpo.tabular.spec.types import TableSpec
from trainers import find_family, pipeline
from trainers.contract import Family, Shape
from trainers.space import AnyParam, Param, Params, Space, grid_values

# The keys of the `selection` section that may be searched, and the parameters that they become.
SELECTION_PARAMS = {"method": "select_by", "top": "select_top"}
_MAX_GRID_CELLS = 100_000  # a larger grid would never finish, and is more likely a slip


def family_of(spec: TableSpec, model: str) -> Family:
    """Return a model's family, with every parameter that its trials have in this sweep."""
    family = find_family(spec.family_key(model))
    params = dict(family.params)
    if spec.models[model].path:  # a user's own model has whichever parameters its space names
        for name, given in spec.models[model].space.items():
            params[name] = AnyParam(default=_first_value(given))
    for name in _pipeline_space(spec):
        params[name] = pipeline.PARAMS[name]
    return replace(family, params=params)


def _first_value(given: Any) -> Any:
    """Return a range's low end, a list's first choice, or a fixed value. One that is malformed gives 0."""
    if isinstance(given, dict):
        return given.get("low", 0)
    if isinstance(given, list):
        return given[0] if given else 0
    return given


def _pipeline_space(spec: TableSpec) -> Space:
    """Return the parameters that every model of the sweep has: the target's transform and feature selection."""
    space: Space = {}
    if spec.data.target_transform == "search":
        space["log_target"] = (False, True)
    if spec.selection:
        for key, name in SELECTION_PARAMS.items():
            given = getattr(spec.selection, key)
            with errors_at("selection", key):
                space[name] = parse_domain(pipeline.PARAMS[name], given, for_grid=spec.search.method == "grid")
    return space


def _parse_params(
    spec: TableSpec, model: str, given: Params, where: tuple[str | int, ...], parse: Callable[[Param, Any], Any]
) -> Params:
    """Return the given values, parsed, under their parameters' main names.

    `where` leads from the model's entry in the sweep file to `given`.
    """
    family = family_of(spec, model)
    main_names = {}
    for name, param in family.params.items():
        for alias in (name, *param.aliases):
            main_names[alias] = name

    parsed = {}
    for key, value in given.items():
        with errors_at("models", model, *where, key):
            if key not in main_names:
                raise ValueError(f"{model} has no parameter {key!r}. {hint(key, main_names)}")
            name = main_names[key]
            if name in parsed:
                raise ValueError(f"{key} is another name for {name}, which is given twice")
            for replaced in family.replaces.get(key, ()):
                if replaced in given:
                    raise ValueError(f"give either {key} or {replaced}, not both")
            parsed[name] = parse(family.params[name], value)
    return parsed


def given_space(spec: TableSpec, model: str) -> Space:
    """Return the domains that the user gave for a model, under their main names and in the user's order."""
    is_grid = spec.search.method == "grid"
    space = _parse_params(
        spec,
        model,
        spec.models[model].space,
        where=("space",),
        parse=lambda param, given: parse_domain(param, given, for_grid=is_grid),
    )
    for name, domain in _pipeline_space(spec).items():
        space.setdefault(name, domain)
    if is_grid:
        n_cells = math.prod(len(grid_values(domain)) for domain in space.values())
        if n_cells > _MAX_GRID_CELLS:
            raise KeyedError(("models", model, "space"), f"the grid has more than {_MAX_GRID_CELLS:,} cells")
    return space


def first_trials(spec: TableSpec, model: str) -> list[Params]:
    """Return every parameter of each trial that is listed under a model's `first`.

    A parameter that a trial leaves out has the value that the user's space fixes, or else its default.
    """
    base: Params = {name: param.default for name, param in family_of(spec, model).params.items()}
    for name, domain in given_space(spec, model).items():
        if not is_searched(domain):
            base[name] = domain
    trials = []
    for position, given in enumerate(spec.models[model].first):
        where = ("first", position)
        own = _parse_params(spec, model, given, where, parse=lambda param, value: param.check(value))
        trials.append(base | own)
    return trials


def full_space(spec: TableSpec, model: str, shape: Shape) -> Space:
    """Return every parameter's domain: as the user gave it, else as built in, else fixed at its default.

    The user's parameters come first, in the user's order.
    """
    family = family_of(spec, model)
    given = given_space(spec, model)
    built_in = _built_in_space(family, shape, given) if _uses_built_in_space(spec, given) else {}
    defaults: Space = {name: param.default for name, param in family.params.items()}
    space = dict(given)
    for name, domain in (defaults | built_in).items():
        space.setdefault(name, domain)
    return space


def _uses_built_in_space(spec: TableSpec, given: Space) -> bool:
    """Return False for a grid, and for a greedy search in which the user gave something to search."""
    if spec.search.method == "greedy":
        return not any(is_searched(domain) for domain in given.values())
    return spec.search.method != "grid"


def _built_in_space(family: Family, shape: Shape, given: Space) -> Space:
    """Return a family's own space, adjusted to the parameters that the user gave."""
    space = dict(family.space(shape))
    if not space:
        return {}
    for key, widened in family.widens.items():
        if key not in given:
            continue
        if given[key] == "none":  # switched off, so the parameters that go with it stay at their defaults
            for name in widened:
                space.pop(name, None)
        else:
            space.update(widened)
    for key in given:
        for name in family.replaces.get(key, ()):
            space.pop(name, None)
    return {name: domain for name, domain in space.items() if domain is not None}
