"""The connection to MLflow. Only the commands' own processes import this: it sets MLflow's environment."""

import os
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path

import sqlalchemy

from hpo.errors import HpoError
from hpo.redaction import redact
from hpo.settings import MLFLOW_ENVIRONMENT, Settings, sqlite_path
from hpo.stores.database import Database

os.environ.update(MLFLOW_ENVIRONMENT)  # read when MLflow is imported
os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")
os.environ.setdefault("MLFLOW_ARTIFACT_UPLOAD_DOWNLOAD_TIMEOUT", "120")

import mlflow
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

__all__ = ["MlflowClient", "MlflowException", "connected", "database", "download", "mlflow", "warm_up"]
_SCRATCH = ".new-mlflow-"


@contextmanager
def connected(settings: Settings) -> Iterator[MlflowClient]:
    try:
        yield _connect(settings)
    except (MlflowException, OSError, sqlite3.Error) as error:
        raise HpoError(redact(f"Cannot use MLflow at {settings.tracking}: {error}")[:600]) from None


@cache
def _connect(settings: Settings) -> MlflowClient:
    if not settings.tracking_server:
        with database(settings).exclusive("mlflow schema"):
            if (path := sqlite_path(settings.tracking)) and not path.exists():
                _create_sqlite(path)
            return MlflowClient(settings.tracking)
    return MlflowClient(settings.tracking)


def _create_sqlite(path: Path) -> None:
    """Under another name first: MLflow cannot recover from a half-made schema."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=_SCRATCH) as scratch:
        new, here = Path(scratch, "mlflow.db"), Path.cwd()
        os.chdir(scratch)  # MLflow makes ./mlruns as it starts
        try:
            MlflowClient(f"sqlite:///{new}").search_experiments()
        finally:
            os.chdir(here)
        with closing(sqlite3.connect(new)) as source, closing(sqlite3.connect(copy := new.with_name("copy"))) as target:
            source.backup(target)
            target.execute("UPDATE experiments SET artifact_location = ?", [(path.parent / "artifacts/0").as_uri()])
            target.commit()
            target.execute("PRAGMA journal_mode=WAL")
        copy.rename(path)


def download(settings: Settings, run_id: str, artifact: str, folder: Path) -> Path:
    with connected(settings) as client:
        return Path(client.download_artifacts(run_id, artifact, str(folder)))


@cache
def database(settings: Settings) -> Database:
    return Database(settings)


def warm_up() -> None:
    """Prepare a process that does nothing but publish."""

    def skip_flushes(connection: object, _: object) -> None:
        # With a write-ahead log this cannot corrupt the file, and MLflow commits many times for each run.
        if isinstance(connection, sqlite3.Connection):
            _, _, path = connection.execute("PRAGMA database_list").fetchone()
            if Path(path).parent.name.startswith(_SCRATCH):
                connection.execute("PRAGMA synchronous=OFF")
                connection.execute("PRAGMA journal_mode=MEMORY")
            elif connection.execute("PRAGMA journal_mode").fetchone() == ("wal",):
                connection.execute("PRAGMA synchronous=NORMAL")

    sqlalchemy.event.listen(sqlalchemy.Engine, "connect", skip_flushes)
