"""The connection to Optuna's database, and the locks that workers share through it."""

import hashlib
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa
from filelock import FileLock

from hpo.errors import HpoError, InputError
from hpo.redaction import redact
from hpo.settings import Settings, sqlite_path
from hpo.stores.records import MAX_RETRIES

if TYPE_CHECKING:
    import optuna


class OutageError(HpoError):
    """The database cannot be used just now. Workers wait for it."""


class Database:
    def __init__(self, settings: Settings, *, create: bool = False) -> None:
        self.settings, self.path = settings, sqlite_path(settings.storage)
        if self.path:
            if create:
                self.path.parent.mkdir(parents=True, exist_ok=True)
            self._options: dict[str, Any] = {"connect_args": {"timeout": 60}}
        else:
            # The server ends the transaction of a worker that was paused while it held a lock.
            idle = f"-c idle_in_transaction_session_timeout={settings.grace * 500} -c timezone=UTC"
            arguments = {"connect_timeout": 5, "tcp_user_timeout": 20_000, "options": idle}
            self._options = {"connect_args": arguments, "pool_pre_ping": True, "pool_size": 1}
        try:
            self._engine = sa.create_engine(settings.storage, **self._options)
        except (sa.exc.ArgumentError, ValueError, ImportError) as error:
            raise InputError(f"OPTUNA_STORAGE cannot be used: {redact(str(error))}") from None
        if self.path:
            # With a write-ahead log, this is safe from corruption and needs no disk flush per commit.
            sa.event.listen(self._engine, "connect", lambda raw, _: raw.execute("PRAGMA synchronous=NORMAL"))
        if create:
            with self.exclusive("schema"), self.translated():
                if self.path:
                    with self._engine.connect() as connection:
                        connection.exec_driver_sql("PRAGMA journal_mode=WAL")
                if "experiments" in self.tables():
                    raise InputError("OPTUNA_STORAGE names a database that MLflow uses. Each needs its own.")
                _ = self.optuna

    def tables(self) -> list[str]:
        if self.path and not self.path.exists():
            return []
        with self.transaction() as connection:
            return sa.inspect(connection).get_table_names()

    @cached_property
    def optuna(self) -> "optuna.storages.RDBStorage":
        """For the commands' own processes, whose logging it quietens."""
        import optuna

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)
        return optuna.storages.RDBStorage(
            self.settings.storage,
            {**self._options},
            heartbeat_interval=max(1, round(self.settings.heartbeat)),
            grace_period=self.settings.grace,
            heartbeat_stale_trial_callback=optuna.storages.RetryHeartbeatStaleTrialCallback(MAX_RETRIES),
        )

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
            lost = cause.connection_invalidated or isinstance(cause, sa.exc.OperationalError)
            passing = "locked" in reason if self.path else lost and "No space" not in reason
            raise (OutageError if passing else HpoError)(message) from None

    @contextmanager
    def transaction(self) -> Iterator[sa.Connection]:
        with self.translated(), self._engine.begin() as connection:
            yield connection

    @contextmanager
    def exclusive(self, name: str) -> Iterator[None]:
        """A lock for slow set-up work. It ends with the process that holds it."""
        digest = hashlib.sha256(name.encode()).hexdigest()[:12]
        if self.path:
            with FileLock(self.path.with_name(f".{self.path.name}.{digest}.lock")):
                yield
            return
        with self.transaction() as connection:
            connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = '5min'")
            connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({int(digest, 16)})")
            yield
