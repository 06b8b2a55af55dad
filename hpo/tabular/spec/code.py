"""Allow and check the code that a user's own sweep file names. Giving that file to a command allows its code."""

import inspect
from pathlib import Path
from typing import Any

from hpo.errors import InputError, hint
from hpo.tabular.spec.types import TableSpec
from hpo.trust import Trust
from trainers.custom import load_object


def trust_of(spec: TableSpec, source: Path) -> Trust:
    """Return a `Trust` that allows the code which `spec` names, found beside `source` or in the working folder."""
    folders = (str(source.resolve().parent), str(Path.cwd())) if spec.paths else ()
    return Trust(tuple(spec.paths), folders, closed=True)


def check_code(spec: TableSpec, trust: Trust) -> None:
    """Import the code that `spec` names, so that a mistake is an error before any training.

    The spec must have its task filled in.
    """
    trust.require(spec.paths)
    imported = {path: _import(path) for path in spec.paths}
    for name, model in spec.models.items():
        if model.path:
            _check_methods(spec, name, imported[model.path])
            _check_parameters(spec, name, imported[model.path])


def _import(path: str) -> Any:
    try:
        return load_object(path)
    except Exception as error:  # importing runs the user's code
        message = f"Cannot import {path}: {type(error).__name__}: {error}."
        if path.startswith("__main__"):
            message += " Define it in a module of its own: workers cannot see this script."
        raise InputError(message) from None


def _check_methods(spec: TableSpec, name: str, model_class: Any) -> None:
    model = spec.models[name]
    if not model.estimator:
        needed = ["fit", "predict", "state", "restore"]
    elif spec.task == "regression":
        needed = ["fit", "predict"]
    else:
        needed = ["fit", "predict_proba"]
    for method in needed:
        if not hasattr(model_class, method):
            raise InputError(f"models.{name}: {model.path} has no method {method}, which a {spec.task} task needs.")


def _check_parameters(spec: TableSpec, name: str, model_class: Any) -> None:
    model = spec.models[name]
    accepted = inspect.signature(model_class).parameters
    takes_any_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values())
    if takes_any_keyword:
        return
    for key in model.space:
        if key not in accepted:
            raise InputError(f"models.{name}: {model.path} has no parameter {key!r}. {hint(key, accepted)}")
