"""Train a small model in this process, and hand it rows through each of the ways that users have."""

import io
import json
from functools import cached_property

import pandas as pd
import polars as pl

from hpo.tabular.data.frame import Frame
from hpo.tabular.data.read import Reader
from hpo.tabular.metrics import Scorer
from hpo.tabular.results.ensemble import Ensemble
from hpo.tabular.results.model import Model
from hpo.tabular.spec.types import Format
from tests.helpers import prepared
from trainers import find_family, pipeline
from trainers.contract import FitContext
from trainers.selection import Candidates


class RefusedError(Exception):
    """A served model answered with an error."""


class TrainedModel:
    """A ridge regression of `content`, which is read as `hpo run` reads it."""

    def __init__(self, folder, content, **flags):
        self.folder = folder
        self.prepared = prepared(folder, content, **flags)
        problem = self.prepared.table.problem(self.prepared.shape, Scorer("rmse"), stops_early=False)
        params = {name: param.default for name, param in find_family("linear").params.items()} | {"alpha": 1e-3}
        (folder / "checkpoint").mkdir()
        pipeline.fit("linear", FitContext(problem, params, folder / "checkpoint"), Candidates())
        self.model = Model(self.prepared.schema, Ensemble(members={1: 1.0}), {1: folder / "checkpoint"})
        self.notices = []

    def _predict(self, source):
        predictions, self.notices = self.model.predict_rows(source)
        return predictions.tolist()

    def predict_file(self, content, name="new.csv", **form):
        """Save text or bytes as a file, and predict it as `hpo predict` does."""
        path = self.folder / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return self._predict(Reader(path, Format(**form), self.model.schema.expected))

    def predict_frame(self, rows, **form):
        """Predict rows as the Python API does."""
        return self._predict(Frame(rows, self.model.schema.expected, Format(**form)))

    @cached_property
    def exported(self):
        """The model after it has been exported, and loaded again by MLflow."""
        import mlflow

        from hpo.tabular.results.pyfunc import save_model

        save_model(self.model, self.folder / "exported")
        return mlflow.pyfunc.load_model(str(self.folder / "exported"))

    def post(self, body, content_type="application/json"):
        """Call the function that answers a request to `mlflow models serve`."""
        from mlflow.exceptions import MlflowException
        from mlflow.pyfunc import scoring_server

        body = body if isinstance(body, str) else json.dumps(body)
        try:
            reply = scoring_server.invocations(
                body, content_type, self.exported, self.exported.metadata.signature.inputs
            )
        except MlflowException as error:
            raise RefusedError(error.message) from None
        return [row["y"] for row in json.loads(reply.response)["predictions"]]

    def predict_every_way(self, frame):
        """Predict a pandas frame through each entry point, and return the predictions under its name."""
        csv = frame.to_csv(index=False)
        records = json.loads(frame.to_json(orient="records", date_format="iso", double_precision=15))
        workbook = io.BytesIO()
        pd.read_csv(io.StringIO(csv), dtype=str, keep_default_na=False).to_excel(workbook, index=False)
        polars = pl.from_pandas(frame)
        return {
            "CSV": self.predict_file(csv),
            "Parquet": self.predict_file(frame.to_parquet(index=False), "new.parquet"),
            "xlsx": self.predict_file(workbook.getvalue(), "new.xlsx"),
            "pandas": self.predict_frame(frame),
            "Polars": self.predict_frame(polars),
            "lazy Polars": self.predict_frame(polars.lazy()),
            "Arrow": self.predict_frame(polars.to_arrow()),
            "records": self.predict_frame(records),
            "exported": self.exported.predict(frame)["y"].tolist(),
            "served records": self.post({"dataframe_records": records}),
            "served instances": self.post({"instances": records}),
            "served columns": self.post({"inputs": {name: [row[name] for row in records] for name in frame}}),
            "served CSV": self.post(csv, "text/csv"),
        }
