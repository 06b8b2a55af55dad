"""Save a model as an MLflow pyfunc."""

import tempfile
import warnings
from pathlib import Path

from hpo.results.model import Model
from hpo.results.vendor import vendor
from hpo.stores.client import mlflow


def save_model(model: Model, target: Path) -> None:
    """`target` appears whole or not at all."""
    from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema
    from mlflow.types.schema import AnyType
    from mlflow.utils import environment

    # Our requirements are the installed versions. Checking that takes MLflow half a second of the sweep's budget.
    vars(environment)["warn_dependency_requirement_mismatches"] = lambda _: None
    schema = model.schema
    # MLflow's own types refuse a whole number in a column of floats, and a gap in a column of whole numbers.
    inputs = Schema([ColSpec(AnyType(), column.name, required=False) for column in schema.used])
    outputs = None if schema.labels else Schema([ColSpec("double", schema.target)])
    params = ParamSchema([ParamSpec("proba", "boolean", False)]) if schema.labels else None
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".hpo") as scratch, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # MLflow asks for an example row, which would put the user's data in the model
        (code := Path(scratch, "code")).mkdir()
        loader, requirements = vendor(model.imports, code)
        mlflow.pyfunc.save_model(
            draft := Path(scratch, "model"),
            loader_module=loader,
            data_path=str(data := model.describe_in(Path(scratch, "ensemble"))),
            code_paths=[str(path) for path in code.iterdir()],
            pip_requirements=requirements,
            signature=mlflow.models.ModelSignature(inputs, outputs, params),  # type: ignore[arg-type]
        )
        model.copy_members(draft / "data" / data.name)  # MLflow would copy them a second time
        draft.rename(target)
