"""The code that a user's own sweep file names. Giving that file to a command allows it."""

import inspect
from pathlib import Path

from hpo.errors import InputError, hint
from hpo.tabular.spec.types import TableSpec
from hpo.trust import Trust
from trainers.custom import load_object


def trust_of(spec: TableSpec, source: Path) -> Trust:
    folders = (str(source.resolve().parent), str(Path.cwd())) if spec.paths else ()
    return Trust(tuple(spec.paths), folders, closed=True)


def check_code(spec: TableSpec, trust: Trust) -> None:
    """Import it now, so that a slip is an error before any training. `spec` has its task filled in."""
    trust.require(spec.paths)
    try:
        found = {(path := each): load_object(each) for each in spec.paths}
    except Exception as error:  # importing runs the user's code
        advice = " Define it in a module of its own: workers cannot see this script." * path.startswith("__main__")
        raise InputError(f"Cannot import {path}: {type(error).__name__}: {error}.{advice}") from None
    for name, model in spec.models.items():
        if not model.path:
            continue
        wanted = ["fit", "predict", "state", "restore"]
        if model.estimator:
            wanted = ["fit", "predict" if spec.task == "regression" else "predict_proba"]
        if absent := [method for method in wanted if not hasattr(found[model.path], method)]:
            raise InputError(f"models.{name}: {model.path} has no method {absent[0]}, which a {spec.task} task needs.")
        accepted = inspect.signature(found[model.path]).parameters
        open_ended = any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values())
        if not open_ended and (unknown := [key for key in model.space if key not in accepted]):
            raise InputError(
                f"models.{name}: {model.path} has no parameter {unknown[0]!r}. {hint(unknown[0], accepted)}"
            )
