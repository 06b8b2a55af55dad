"""Save a model as an MLflow pyfunc."""

import platform
import tempfile
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from hpo.storage.client import mlflow
from hpo.tabular.data.levels import by_meaning, is_typed_value
from hpo.tabular.data.schema import Column, Schema
from hpo.tabular.results.bundle import bundle
from hpo.tabular.results.model import FORMAT_PARAMS, Model

_DATA = "data/ensemble"  # where the model itself is, inside the exported folder


def save_model(model: Model, target: Path) -> None:
    """Write a model to the folder `target`, whole or not at all.

    This builds the folder as MLflow documents for a custom flavor. Its own `pyfunc.save_model` would scan every
    installed package, which takes half a second of a sweep's budget, to check versions that were just read.
    """
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".hpo") as scratch:
        draft = Path(scratch, "model")
        (draft / "code").mkdir(parents=True)
        (draft / "data").mkdir()
        loader, requirements = bundle(model.imports, draft / "code")
        model.describe_in(draft / _DATA)
        model.copy_members(draft / _DATA)
        _write_environment(draft, requirements)

        size = sum(path.stat().st_size for path in draft.rglob("*") if path.is_file())
        description = mlflow.models.Model(signature=_signature(model.schema), model_size_bytes=size)
        mlflow.pyfunc.add_to_model(
            description, loader, data=_DATA, code="code", conda_env="conda.yaml", python_env="python_env.yaml"
        )
        description.save(str(draft / "MLmodel"))
        draft.rename(target)


def _write_environment(folder: Path, requirements: list[str]) -> None:
    """Write what pip, virtualenv and conda each need in order to run the model."""
    python = platform.python_version()
    (folder / "requirements.txt").write_text("\n".join(requirements) + "\n")
    virtualenv = {"python": python, "build_dependencies": ["pip"], "dependencies": ["-r requirements.txt"]}
    conda = {"channels": ["conda-forge"], "dependencies": [f"python={python}", "pip", {"pip": requirements}]}
    YAML().dump(virtualenv, folder / "python_env.yaml")
    YAML().dump({"name": "mlflow-env", **conda}, folder / "conda.yaml")


def _signature(schema: Schema) -> Any:
    """Return the model's MLflow signature.

    Most columns are `any`: MLflow's types refuse a whole number among floats, and a gap among whole numbers.
    """
    from mlflow import types
    from mlflow.types.schema import AnyType

    inputs = [
        types.ColSpec("string" if _must_stay_text(column) else AnyType(), column.name, required=False)
        for column in schema.used
    ]
    outputs = None if schema.labels else types.Schema([types.ColSpec("double", schema.target)])
    params = [types.ParamSpec(name, "string", "") for name in FORMAT_PARAMS]
    if schema.labels:
        params.append(types.ParamSpec("proba", "boolean", False))
    return mlflow.models.ModelSignature(types.Schema(inputs), outputs, types.ParamSchema(params))  # type: ignore[arg-type]


def _must_stay_text(column: Column) -> bool:
    """Return whether guessing the type of this column in a CSV request would confuse its levels, such as 001 and 1."""
    spellings = by_meaning(filter(is_typed_value, column.levels)).values()
    return column.has_levels_like_gaps or any(len(alike) > 1 for alike in spellings)
