"""Open SQLite files that may be on a read-only disk, or belong to another user.

Both of a home's databases keep a write-ahead log. SQLite reads such a database through two more files, NAME-wal and
NAME-shm, and makes them if they are missing, which a read-only folder does not allow.
"""

import os
import shutil
import sqlite3
import tempfile
from contextlib import closing
from functools import cache
from pathlib import Path

BUSY_SECONDS = 60


def is_writable(path: Path) -> bool:
    """Return whether this process may change `path`, or create it if it does not exist."""
    existing = next(candidate for candidate in (path, *path.parents) if candidate.exists())
    return os.access(existing, os.W_OK)


def is_read_only(database: Path) -> bool:
    """Return whether a database cannot be changed. SQLite needs to write to its folder too."""
    return not (is_writable(database) and is_writable(database.parent))


def connect_read_only(database: Path) -> sqlite3.Connection:
    """Open a database for reading, with every change that has been committed to it."""
    log = database.with_name(f"{database.name}-wal")
    log_index = database.with_name(f"{database.name}-shm")
    if not is_read_only(database) or (log.exists() and log_index.exists()):
        return sqlite3.connect(f"{database.as_uri()}?mode=ro", uri=True, timeout=BUSY_SECONDS)
    if not log.exists():
        # No process has it open, and the one file is whole.
        return sqlite3.connect(f"{database.as_uri()}?immutable=1", uri=True)
    # A backup left the index out. SQLite can rebuild it beside a copy.
    in_memory = sqlite3.connect(":memory:")
    with tempfile.TemporaryDirectory() as scratch:
        for path in (database, log):
            shutil.copyfile(path, Path(scratch, path.name))
        with closing(sqlite3.connect(Path(scratch, database.name))) as copy:
            copy.backup(in_memory)
    return in_memory


def snapshot(database: Path, folder: Path) -> Path:
    """Copy a database into `folder` as one consistent file, and return that file."""
    folder.mkdir(parents=True, exist_ok=True)
    target = folder / database.name
    with closing(connect_read_only(database)) as source, closing(sqlite3.connect(target)) as copy:
        source.backup(copy)
    return target


def checkpoint(database: Path) -> None:
    """Move the log's changes into the main file, so that a copy of that one file is whole."""
    with closing(sqlite3.connect(database, timeout=BUSY_SECONDS)) as connection:
        connection.execute("PRAGMA wal_checkpoint")


@cache
def keep_log(database: Path) -> sqlite3.Connection:
    """Keep the log's two files in place, so that MLflow itself can open the database once its folder is read-only.

    The last writer to close would remove them. This reader stays open until the process ends, and a reader does not.
    """
    connection = connect_read_only(database)
    connection.execute("PRAGMA schema_version").fetchall()
    return connection
