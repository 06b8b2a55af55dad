"""The connection to MLflow. Only the commands' own processes import this: it sets MLflow's environment."""

import atexit
import os
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import chdir, closing, contextmanager
from functools import cache
from pathlib import Path

import sqlalchemy

from hpo.errors import HpoError, InputError
from hpo.redaction import redact
from hpo.settings import ARTIFACTS, MLFLOW_ENVIRONMENT, Settings, sqlite_path
from hpo.storage import relocation, sqlite_files
from hpo.storage.database import Database, read_only_error

os.environ.update(MLFLOW_ENVIRONMENT)  # read when MLflow is imported
os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")
os.environ.setdefault("MLFLOW_ARTIFACT_UPLOAD_DOWNLOAD_TIMEOUT", "120")

import mlflow
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

__all__ = [
    "MlflowClient",
    "MlflowException",
    "checkpoint",
    "connected",
    "database",
    "mlflow",
    "package_for",
    "require_writable",
    "warm_up",
]
_SCRATCH = ".new-mlflow-"


@contextmanager
def connected(settings: Settings) -> Iterator[MlflowClient]:
    """Yield MLflow's client, and report its errors as ours."""
    try:
        yield _connect(settings)
    except ImportError as error:
        raise InputError(
            f"MLflow needs the package {package_for(error)} to reach its files. Install it here."
        ) from None
    except (MlflowException, OSError, sqlite3.Error, sqlalchemy.exc.SQLAlchemyError) as error:
        raise HpoError(redact(f"Cannot use MLflow at {settings.tracking}: {error}")[:600]) from None


def package_for(error: ImportError) -> str:
    """Return the package to install for a module that MLflow could not import."""
    return "boto3" if error.name == "botocore" else str(error.name)


@cache
def _connect(settings: Settings) -> MlflowClient:
    if settings.tracking_server:
        return MlflowClient(settings.tracking)
    path = sqlite_path(settings.tracking)
    if path and sqlite_files.is_read_only(path):
        scratch = tempfile.mkdtemp()
        atexit.register(shutil.rmtree, scratch, ignore_errors=True)
        return MlflowClient(f"sqlite:///{relocation.relocated_snapshot(settings, path, Path(scratch))}")
    # This also fails at once on a database that cannot be opened, which MLflow would try again for two minutes.
    relocation.follow_home(settings)
    with database(settings).exclusive("mlflow schema"):
        if path and not path.exists():
            _create_sqlite(path)
        return MlflowClient(settings.tracking)


def _create_sqlite(path: Path) -> None:
    """Make MLflow's database under another name first, since MLflow cannot recover from a half-made schema."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=_SCRATCH) as scratch:
        new = Path(scratch, "mlflow.db")
        with chdir(scratch):  # MLflow makes ./mlruns as it starts
            MlflowClient(f"sqlite:///{new}").search_experiments()
        copy = sqlite_files.snapshot(new, Path(scratch, "copy"))
        with closing(sqlite3.connect(copy)) as connection:
            location = (path.parent / ARTIFACTS / "0").as_uri()
            connection.execute("UPDATE experiments SET artifact_location = ?", [location])
            connection.commit()
            connection.execute("PRAGMA journal_mode=WAL")
        copy.rename(path)


def require_writable(settings: Settings) -> None:
    """Raise if MLflow's database is an SQLite file that cannot be changed."""
    path = sqlite_path(settings.tracking)
    if path and sqlite_files.is_read_only(path):
        raise read_only_error(path)


def checkpoint(settings: Settings) -> None:
    """If MLflow's database is an SQLite file, make that one file whole, and leave it fit to be made read-only."""
    if path := sqlite_path(settings.tracking):
        sqlite_files.checkpoint(path)
        sqlite_files.keep_log(path)


@cache
def database(settings: Settings) -> Database:
    """Return this process's one connection to Optuna's database."""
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
