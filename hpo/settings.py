"""Where a sweep's stores and working files are."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from hpo.errors import InputError
from hpo.redaction import redact
from hpo.trust import Trust

# MLflow reports usage and fetches a model catalogue by default, and retries a dead server for minutes.
MLFLOW_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_LOGGING_LEVEL": "CRITICAL",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # a repeated POST could make a run twice
}
TRAINING_VIEW = "?workflowType=machine_learning"  # otherwise the UI opens on its tracing pages
DEFAULT_HOME = Path("mlruns")
ARTIFACTS = "artifacts"  # the folder in a home that holds MLflow's files
MLFLOW_PORT = 5000
DASHBOARD_PORT = 8080
MAX_PORT = 65_535
_OPTUNA_FILE = "optuna.db"
_MLFLOW_FILE = "mlflow.db"
_DEFAULT_GRACE_SECONDS = 30
_MIN_GRACE_SECONDS = 2
_HEARTBEATS_PER_GRACE = 6  # so that a few late heartbeats do not make a live worker look dead


@dataclass(frozen=True, repr=False)
class Settings:
    """The home folder and the two stores' URLs. The URLs may hold passwords, so `repr` shows no fields."""

    home: Path
    storage: str  # the URL of Optuna's database
    tracking: str  # the URL of MLflow's database or server
    grace: int  # seconds without a heartbeat before a worker counts as dead
    trust: Trust

    @classmethod
    def resolve(
        cls, home: Path, storage: str | None = None, tracking: str | None = None, allow: Sequence[str] = ()
    ) -> "Settings":
        """Return checked settings. A store that is not given is an SQLite file in the home."""
        home = home.expanduser().resolve()
        grace = _grace_from_environment()
        storage = _normalise(storage or f"sqlite:///{home / _OPTUNA_FILE}")
        tracking = _normalise(tracking or f"sqlite:///{home / _MLFLOW_FILE}")
        _check_urls(storage, tracking)
        folders = (str(Path.cwd()),) if allow else ()
        return cls(home, storage, tracking, grace, Trust(tuple(allow), folders))

    @classmethod
    def from_environment(
        cls,
        home: str | os.PathLike[str] | None = None,
        storage: str | None = None,
        tracking_uri: str | None = None,
        allow: Sequence[str] = (),
    ) -> "Settings":
        """Return checked settings, taking what is not given from the variables that the command also reads."""
        allowed = allow if isinstance(allow, str) else ",".join(allow)
        allowed = allowed or os.environ.get("HPO_ALLOW", "")
        return cls.resolve(
            home=Path(home or os.environ.get("HPO_HOME") or DEFAULT_HOME),
            storage=storage or os.environ.get("OPTUNA_STORAGE"),
            tracking=tracking_uri or os.environ.get("MLFLOW_TRACKING_URI"),
            allow=re.findall(r"[^,\s]+", allowed),
        )

    def trusting(self, more: Trust) -> "Settings":
        """Return a copy of these settings that also allows the code in `more`."""
        return replace(self, trust=more | self.trust)

    @property
    def heartbeat(self) -> float:
        """The number of seconds between a worker's heartbeats."""
        return self.grace / _HEARTBEATS_PER_GRACE

    @property
    def tracking_server(self) -> str | None:
        """The MLflow server's address without credentials, if there is one."""
        if not self.tracking.startswith("http"):
            return None
        return re.sub(r"://.*@", "://", self.tracking).rstrip("/")

    @property
    def tracking_name(self) -> str:
        """A name for the MLflow store, without credentials. A home's own is `home`, wherever the home is."""
        if sqlite_path(self.tracking) == self.home / _MLFLOW_FILE:
            return "home"
        return self.tracking_server or _database_location(self.tracking)

    @property
    def uses_only_home(self) -> bool:
        """Whether both databases are the home's own files."""
        return self.tracking_name == "home" and sqlite_path(self.storage) == self.home / _OPTUNA_FILE

    @property
    def artifact_roots(self) -> list[Path]:
        """The folders that hold MLflow's files for this home, and for the home whose `mlflow.db` is in use."""
        database = sqlite_path(self.tracking)
        homes = [database.parent, self.home] if database else [self.home]
        return [home / ARTIFACTS for home in dict.fromkeys(homes)]

    def run_url(self, experiment_id: str, run_id: str) -> str:
        """Return the address of a run's page in the MLflow UI."""
        base = os.environ.get("HPO_MLFLOW_UI") or self.tracking_server or f"http://127.0.0.1:{MLFLOW_PORT}"
        return f"{base}/#/experiments/{experiment_id}/runs/{run_id}{TRAINING_VIEW}"


def sqlite_path(url: str) -> Path | None:
    """Return the file that an SQLite URL names, or None for any other URL."""
    if not url.startswith("sqlite:///"):
        return None
    return Path(url.removeprefix("sqlite:///"))


def _grace_from_environment() -> int:
    grace = os.environ.get("HPO_GRACE", str(_DEFAULT_GRACE_SECONDS))
    if not grace.isdecimal() or int(grace) < _MIN_GRACE_SECONDS:
        raise InputError(f"HPO_GRACE must be a whole number of seconds, {_MIN_GRACE_SECONDS} or more; found {grace!r}.")
    return int(grace)


def _check_urls(storage: str, tracking: str) -> None:
    """Raise an InputError unless the URLs name two different stores of supported kinds."""
    if not storage.startswith(("sqlite:///", "postgresql")):
        raise InputError(f"OPTUNA_STORAGE must start with sqlite:/// or postgresql://; found {redact(storage)!r}.")
    if not tracking.startswith(("sqlite:///", "postgresql", "http://", "https://")):
        raise InputError(
            "MLFLOW_TRACKING_URI must start with http://, https://, sqlite:/// or postgresql://; "
            f"found {redact(tracking)!r}."
        )
    if _database_location(storage) == _database_location(tracking):
        raise InputError("OPTUNA_STORAGE and MLFLOW_TRACKING_URI name the same database. Each needs its own.")


def _normalise(url: str) -> str:
    """Return the URL with an absolute path for SQLite, or with the psycopg driver for PostgreSQL."""
    if path := sqlite_path(url):
        return f"sqlite:///{path.resolve()}"
    url = re.sub(r"^postgres(ql)?://", "postgresql+psycopg://", url)
    return url.replace("{", "%7B").replace("}", "%7D")  # Optuna treats a URL as a format string


def _database_location(url: str) -> str:
    """Return where a database is, without credentials, in a form that is the same for its usual spellings."""
    without_query = url.split("?")[0]
    location = re.sub(r"^postgresql[+\w]*://(.*@)?", "", without_query)
    return location.replace("localhost", "127.0.0.1").replace(":5432/", "/")
