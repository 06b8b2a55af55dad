"""What MLflow calls in an exported model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from hpo.data.frame import Frame
from hpo.results.model import Model


class Served:
    def __init__(self, model: Model) -> None:
        self._model = model
        _ = model.members  # so that a server fails as it starts, not on its first request

    def predict(self, model_input: Any, params: Mapping[str, Any] | None = None) -> pd.DataFrame:
        schema, proba = self._model.schema, bool(params and params.get("proba"))
        rows = Frame(model_input, schema.positions)
        predictions = self._model.predict_rows(rows, proba=proba)
        return pd.DataFrame(predictions, rows.frame.index, list(schema.labels) if proba else [schema.target])


def _load_pyfunc(path: str) -> Served:
    return Served(Model.load(Path(path)))
