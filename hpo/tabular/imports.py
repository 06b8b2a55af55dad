"""Find and import the libraries that a model family needs."""

import importlib
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec

from hpo.trust import Trust
from trainers import find_family

_BOOSTERS = ("lightgbm", "xgboost")
_OPTIONAL_FOR_BOOSTERS = ("sklearn", "pandas")
_importing = threading.Lock()


def own_code_of(family_key: str) -> str:
    """Return the import path of the user's code in a family's key. It is empty for a built-in family."""
    return family_key.partition(":")[2]


@cache
def missing_library(family_key: str) -> str | None:
    """Return a package that a model family imports and this machine lacks. Nothing is imported to find out."""
    for module in find_family(family_key).modules:
        package = "torch" if module.startswith("trainers.mlp") else module.partition(".")[0]
        if find_spec(package) is None:
            return package
    return None


def import_lean(modules: Sequence[str], trust: Trust) -> None:
    """Import a family's modules, sparing the boosters their optional imports.

    LightGBM and XGBoost import scikit-learn and pandas if they can, which takes 1.6 s. Only users' own models need
    the wrappers that those are for.
    """
    has_own_code = bool(trust.modules)
    with _importing:
        for module in modules:
            hidden = _OPTIONAL_FOR_BOOSTERS if module in _BOOSTERS and not has_own_code else ()
            with _not_importable(hidden):
                importlib.import_module(module)


@contextmanager
def _not_importable(modules: Sequence[str]) -> Iterator[None]:
    """Make importing these modules fail meanwhile, unless they are loaded already."""
    hidden = [name for name in modules if name not in sys.modules]
    for name in hidden:
        sys.modules[name] = None  # type: ignore[assignment]  # Python's documented way to block an import
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]
