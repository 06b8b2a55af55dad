"""Point MLflow's database at a home's files after the home was copied, moved or mounted somewhere else.

MLflow stores the absolute address of every experiment's, run's and model's files, and has no call that changes
one. This module rewrites them in SQL. It does not import MLflow, so every command can afford to run it.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote, urlparse

import sqlalchemy as sa

from hpo.errors import HpoError
from hpo.redaction import redact
from hpo.settings import ARTIFACTS, Settings, sqlite_path
from hpo.storage import sqlite_files

_CONNECT_SECONDS = 5
_DEFAULT_EXPERIMENT = 0
# Each table and column in which MLflow keeps such an address.
_ADDRESSES = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
    ("trace_tags", "value"),
)


def local_path(uri: str) -> Path | None:
    """Return the path that an artifact address names, or None if it is not on a local disk."""
    parts = urlparse(uri)
    if parts.scheme == "file":
        return Path(unquote(parts.path))
    return None if parts.scheme else Path(uri)


def follow_home(settings: Settings) -> None:
    """Update the addresses in MLflow's database, unless it is behind a server, read-only or not yet made.

    Raises within seconds if the database cannot be used.
    """
    if settings.tracking_server:
        return
    path = sqlite_path(settings.tracking)
    if path and (not path.exists() or sqlite_files.is_read_only(path)):
        return
    with _connection(settings.tracking, read_only=True) as connection:
        moves = _find_moves(connection, settings)
    if not moves:
        return
    with _connection(settings.tracking, read_only=False) as connection:
        _rewrite(connection, moves)
    if path:
        # The writer removed the log's files as it closed. A reader makes them again, and leaves them.
        with _connection(settings.tracking, read_only=True) as connection:
            connection.exec_driver_sql("PRAGMA schema_version")


def relocated_snapshot(settings: Settings, database: Path, folder: Path) -> Path:
    """Copy MLflow's read-only database into `folder`, with addresses that lead to where the files are now."""
    copy = sqlite_files.snapshot(database, folder)
    with _connection(f"sqlite:///{copy}", read_only=False) as connection:
        _rewrite(connection, _find_moves(connection, settings))
    return copy


@contextmanager
def _connection(url: str, *, read_only: bool) -> Iterator[sa.Connection]:
    path = sqlite_path(url)
    try:
        if path and read_only:
            engine = sa.create_engine(
                "sqlite://", creator=lambda: sqlite_files.connect_read_only(path), poolclass=sa.NullPool
            )
        else:
            options = {"timeout": sqlite_files.BUSY_SECONDS} if path else {"connect_timeout": _CONNECT_SECONDS}
            engine = sa.create_engine(url, connect_args=options, poolclass=sa.NullPool)
        with engine.begin() as connection:
            yield connection
    except (sa.exc.SQLAlchemyError, sqlite3.Error, ValueError, ImportError) as error:
        reason = str(getattr(error, "orig", error)).splitlines()[0]
        raise HpoError(redact(f"Cannot use MLflow's database {url}: {reason}")) from None


def _find_moves(connection: sa.Connection, settings: Settings) -> dict[str, str]:
    """Return the new address of each experiment whose files have moved, by its old address."""
    if not sa.inspect(connection).has_table("experiments"):
        return {}
    rows = connection.execute(sa.text("SELECT experiment_id, artifact_location FROM experiments")).all()
    experiments = [(experiment, uri, path) for experiment, uri in rows if uri and (path := local_path(uri))]
    new_homes: dict[Path, Path] = {}
    for experiment, _, path in experiments:
        if path.parent.name == ARTIFACTS and (new_home := _new_home(connection, settings, experiment, path)):
            new_homes[path.parent.parent] = new_home
    moves = {}
    for _, uri, path in experiments:
        for old_home, new_home in new_homes.items():
            if not path.is_relative_to(old_home):
                continue
            new_path = new_home / path.relative_to(old_home)
            # The user's own experiments may be anywhere in the home. Those move only if their files did.
            if path.parent == old_home / ARTIFACTS or new_path.exists():
                moves[uri] = new_path.as_uri()
    return moves


def _new_home(connection: sa.Connection, settings: Settings, experiment: int, path: Path) -> Path | None:
    """Return the home that now holds the experiment recorded at `path`, or None if it has not moved."""
    old_home = path.parent.parent
    database = sqlite_path(settings.tracking)
    if database and database.parent == old_home:
        return None
    if database and _holds_runs(connection, experiment, database.parent / ARTIFACTS / path.name):
        return database.parent
    if old_home == settings.home:
        return None
    if database and database.parent == settings.home and experiment == _DEFAULT_EXPERIMENT:
        return settings.home  # its address was set when the home was made
    # A database outside the home may serve the original too, so it follows a move and not a copy.
    if not path.exists() and _holds_runs(connection, experiment, settings.home / ARTIFACTS / path.name):
        return settings.home
    return None


def _holds_runs(connection: sa.Connection, experiment: int, folder: Path) -> bool:
    if not folder.is_dir():
        return False
    query = sa.text("SELECT run_uuid FROM runs WHERE experiment_id = :experiment")
    run_ids = connection.scalars(query, {"experiment": experiment}).all()
    return any((folder / run_id).exists() for run_id in run_ids) or (folder / "models").is_dir()


def _rewrite(connection: sa.Connection, moves: dict[str, str]) -> None:
    tables = sa.inspect(connection).get_table_names()
    for table, column in _ADDRESSES:
        if table not in tables:
            continue
        statement = sa.text(
            f"""UPDATE {table} SET {column} = :new || substr({column}, :n_old + 1)
            WHERE {column} = :old OR substr({column}, 1, :n_old + 1) = :folder"""
        )
        for old, new in moves.items():
            connection.execute(statement, {"old": old, "folder": f"{old}/", "n_old": len(old), "new": new})
