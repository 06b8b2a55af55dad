"""What MLflow calls in an exported model."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from mlflow.exceptions import MlflowException
from pydantic import ValidationError

from hpo.errors import InputError
from hpo.tabular.data.frame import Frame, as_frame
from hpo.tabular.data.levels import PANDAS_GAPS
from hpo.tabular.data.schema import Column
from hpo.tabular.results.model import FORMAT_PARAMS, Model
from hpo.tabular.spec.types import Format

_logger = logging.getLogger("hpo")


class Served:
    """A model behind MLflow's pyfunc interface."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._columns_with_gap_levels = [column for column in model.schema.used if column.has_levels_like_gaps]
        _ = model.members  # so that a server fails as it starts, not on its first request

    def predict(self, model_input: pd.DataFrame, params: Mapping[str, Any] | None = None) -> pd.DataFrame:
        """Return a frame with the target's column, or with the parameter `proba`, a column for each class."""
        try:
            return self._predict(model_input, params or {})
        except InputError as error:  # a server shows its client the message of MLflow's own errors only
            raise MlflowException.invalid_parameter_value(str(error)) from None

    def _predict(self, rows: pd.DataFrame, params: Mapping[str, Any]) -> pd.DataFrame:
        schema = self._model.schema
        if not len(rows.columns):  # MLflow has dropped the columns that the signature does not name
            names = ", ".join(repr(column.name) for column in schema.used[:10])
            raise InputError(f"The rows have none of the model's columns, whose names are text, such as {names}.")
        if len(rows) == 1 and all(isinstance(cell, list) for cell in rows.iloc[0]):
            rows = as_frame(rows.iloc[0].to_dict())  # MLflow takes a mapping of columns of text for one row of lists
        for column in self._columns_with_gap_levels:
            if column.name in rows:
                _refuse_gaps_from_csv(column, rows[column.name])
        form = _stated_format(params)
        proba = bool(params.get("proba"))
        predictions, notices = self._model.predict_rows(Frame(rows, schema.expected, form), proba=proba)
        for notice in notices:
            _logger.warning("%s", notice)
        columns = list(schema.labels) if proba else [schema.target]
        return pd.DataFrame(predictions, index=rows.index, columns=columns)


def _stated_format(params: Mapping[str, Any]) -> Format:
    """Return what a request's parameters state about its rows. MLflow gives an empty text for one that is unset."""
    stated = {key: params.get(key) or None for key in FORMAT_PARAMS}
    try:
        return Format.model_validate(stated)
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"The parameter {problem['loc'][0]}: {problem['msg']}.") from None


def _refuse_gaps_from_csv(column: Column, values: "pd.Series[Any]") -> None:
    """Raise if a column came from a CSV request and has a gap, which may have been a level such as NA.

    MLflow parses such a request before the model sees it, and turns those levels into gaps.
    The column then arrives as objects, with NaN for each gap. From JSON it has None, or pandas' type for text.
    """
    if values.dtype != object:
        return
    gaps = values.isna()
    has_nan = any(isinstance(gap, float) for gap in values[gaps])
    if has_nan and all(isinstance(value, str) for value in values[~gaps]):
        levels = " or ".join(repr(level) for level in column.levels if level in PANDAS_GAPS)
        raise InputError(
            f"The column {column.name!r} has a gap that may have been the level {levels}, which reading CSV turns "
            "into a gap. Send these rows as JSON, with null for a missing value; in a data frame, use None."
        )


def _load_pyfunc(path: str) -> Served:
    """Open an exported model. MLflow calls this function by its name."""
    return Served(Model.load(Path(path)))
