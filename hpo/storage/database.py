"""The connection to Optuna's database, and the locks that workers share through it."""

import hashlib
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa
from filelock import FileLock

from hpo.errors import HpoError, InputError
from hpo.redaction import redact
from hpo.settings import Settings, sqlite_path
from hpo.storage import relocation, sqlite_files

if TYPE_CHECKING:
    import optuna

SCHEMA_REVISION = "v3.2.0.a"  # of Optuna's tables, which `catalog` and `trial_rows` read and write directly
_UNIX_EPOCH = 2440587.5  # as a Julian day


class OutageError(HpoError):
    """The database cannot be used just now. Workers wait for it."""


@cache
def sql(query: str, *lists: str) -> sa.TextClause:
    """Compile a query once. `lists` names its parameters that take a list of values."""
    return sa.text(query).bindparams(*(sa.bindparam(name, expanding=True) for name in lists))


def quieten_optuna() -> None:
    """Keep Optuna's notices off the terminal. This lasts for the whole process, so it is not for a user's own."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)


def _lock_id(name: str) -> str:
    return hashlib.sha256(name.encode()).hexdigest()[:12]


class Database:
    """Optuna's database. With `create`, it is made if need be and must be writable."""

    def __init__(self, settings: Settings, *, create: bool = False) -> None:
        self.settings = settings
        self.path = sqlite_path(settings.storage)
        self.read_only = self.path is not None and sqlite_files.is_read_only(self.path)
        self._known_tables: set[str] = set()
        self._revision_checked = False
        try:
            self._engine = sa.create_engine(settings.storage, **self.engine_options)
        except (sa.exc.ArgumentError, ValueError, ImportError) as error:
            raise InputError(f"OPTUNA_STORAGE cannot be used: {redact(str(error))}") from None
        if self.path and not self.read_only:
            # With a write-ahead log, this is safe from corruption and needs no disk flush per commit.
            sa.event.listen(self._engine, "connect", lambda raw, _: raw.execute("PRAGMA synchronous=NORMAL"))
        if create:
            self._create()
        if sqlite_path(settings.tracking):
            # Every command passes here, so any of them mends a home that has moved. Those that only read work
            # without MLflow's database, and the others report its trouble when they connect to it.
            with suppress(HpoError):
                relocation.follow_home(settings)

    @property
    def engine_options(self) -> dict[str, Any]:
        """The arguments for an SQLAlchemy engine on this database."""
        path = self.path
        if path and self.read_only:
            return {"creator": lambda: sqlite_files.connect_read_only(path), "poolclass": sa.NullPool}
        if path:
            return {"connect_args": {"timeout": sqlite_files.BUSY_SECONDS}}
        # The server ends the transaction of a worker that was paused while it held a lock.
        half_the_grace_in_ms = self.settings.grace * 500
        options = f"-c idle_in_transaction_session_timeout={half_the_grace_in_ms} -c timezone=UTC"
        arguments = {"connect_timeout": 5, "tcp_user_timeout": 20_000, "options": options}
        return {"connect_args": arguments, "pool_pre_ping": True, "pool_size": 1}

    def _create(self) -> None:
        self.require_writable()
        if self.path:
            self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.exclusive("schema"), self.translated():
            if "experiments" in self.tables():
                raise InputError("OPTUNA_STORAGE names a database that MLflow uses. Each needs its own.")
            is_new = not self.has_schema
            if self.path:
                with self._engine.connect() as connection:
                    connection.exec_driver_sql("PRAGMA journal_mode=WAL")
            if is_new:
                _ = self.optuna  # which makes the tables
                _ = self.has_schema  # which checks the revision that this Optuna gave them

    def require_writable(self) -> None:
        """Raise if this is an SQLite file that cannot be changed."""
        if self.path and self.read_only:
            raise read_only_error(self.path)

    def tables(self) -> list[str]:
        """Return the names of the tables."""
        if self.path and not self.path.exists():
            return []
        with self.transaction() as connection:
            return sa.inspect(connection).get_table_names()

    def has_table(self, name: str) -> bool:
        """Return whether a table exists. Tables are never dropped, so the database is asked only until it does."""
        if name not in self._known_tables:
            self._known_tables = set(self.tables())
        return name in self._known_tables

    @property
    def has_schema(self) -> bool:
        """Whether Optuna has made its tables. Raises if they have a revision that this version cannot use."""
        if self._revision_checked:
            return True
        if not (self.has_table("alembic_version") and self.has_table("studies")):
            return False
        with self.transaction() as connection:
            revision = connection.scalar(sql("SELECT version_num FROM alembic_version"))
        if revision not in (None, SCHEMA_REVISION):
            raise HpoError(
                f"Optuna's database {redact(self.settings.storage)} has the schema revision {revision}, and this "
                f"version of hpo needs {SCHEMA_REVISION}. If an older Optuna made it, run `optuna storage upgrade`; "
                "if a newer one did, upgrade hpo or use another database."
            )
        self._revision_checked = revision is not None
        return self._revision_checked

    @cached_property
    def optuna(self) -> "optuna.storages.RDBStorage":
        """Optuna's own interface to the database. It quietens Optuna's logging, so it is not for a user's process."""
        import optuna

        quieten_optuna()
        return optuna.storages.RDBStorage(self.settings.storage, self.engine_options)

    def now(self, connection: sa.Connection) -> float:
        """Return the Unix time by the database's clock."""
        if self.path:
            query = f"SELECT (julianday('now') - {_UNIX_EPOCH}) * 86400"
        else:
            query = "SELECT extract(epoch FROM clock_timestamp())"
        return float(connection.execute(sql(query)).scalar_one())

    @contextmanager
    def translated(self) -> Iterator[None]:
        """Report the driver's own words: Optuna gives one misleading message for every cause."""
        try:
            yield
        except Exception as error:
            cause = error if isinstance(error, sa.exc.DBAPIError) else error.__cause__
            if not isinstance(cause, sa.exc.DBAPIError):
                raise
            reason = str(cause.orig).splitlines()[0]
            message = redact(f"Cannot use Optuna's database {self.settings.storage}: {reason}")
            if self._will_pass(cause, reason):
                raise OutageError(message) from None
            raise HpoError(message) from None

    def _will_pass(self, error: sa.exc.DBAPIError, reason: str) -> bool:
        """Return whether an error is worth waiting out: a busy SQLite file, or a server that cannot be reached."""
        if self.path:
            return "locked" in reason
        is_unreachable = error.connection_invalidated or isinstance(error, sa.exc.OperationalError)
        return is_unreachable and "No space" not in reason

    @contextmanager
    def transaction(self) -> Iterator[sa.Connection]:
        """Open a transaction, which is committed unless it raises."""
        with self.translated(), self._engine.begin() as connection:
            yield connection

    @contextmanager
    def locked(self, name: str) -> Iterator[sa.Connection]:
        """Open a short transaction that excludes every other one of this name."""
        with self.transaction() as connection:
            if self.path:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            else:
                connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({int(_lock_id(name), 16)})")
            yield connection

    @contextmanager
    def exclusive(self, name: str) -> Iterator[None]:
        """Hold a lock for slow set-up work. It ends with the process that holds it."""
        if self.path:
            self.require_writable()
            with FileLock(self.path.with_name(f".{self.path.name}.{_lock_id(name)}.lock")):
                yield
            return
        with self.locked(name) as connection:
            connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = '5min'")
            yield


def read_only_error(path: Path) -> HpoError:
    """Return the error for a command that would have to change `path`."""
    return HpoError(
        f"This command has to change {path}, which is read-only. Make the home writable, or use a copy of it."
    )
