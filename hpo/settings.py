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
_DEFAULT_GRACE = 30


@dataclass(frozen=True, repr=False)
class Settings:
    home: Path
    storage: str
    tracking: str
    grace: int  # seconds without a heartbeat before a worker counts as dead
    trust: Trust

    @classmethod
    def resolve(
        cls, home: Path, storage: str | None = None, tracking: str | None = None, allow: Sequence[str] = ()
    ) -> "Settings":
        home = home.expanduser().resolve()
        grace = os.environ.get("HPO_GRACE", str(_DEFAULT_GRACE))
        if not grace.isdecimal() or int(grace) < 2:
            raise InputError(f"HPO_GRACE must be a whole number of seconds, 2 or more; found {grace!r}.")
        storage = _normalise(storage or f"sqlite:///{home / 'optuna.db'}")
        tracking = _normalise(tracking or f"sqlite:///{home / 'mlflow.db'}")
        if not storage.startswith(("sqlite:///", "postgresql")):
            raise InputError(f"OPTUNA_STORAGE must start with sqlite:/// or postgresql://; found {redact(storage)!r}.")
        if not tracking.startswith(("sqlite:///", "postgresql", "http://", "https://")):
            raise InputError(
                "MLFLOW_TRACKING_URI must start with http://, https://, sqlite:/// or postgresql://; "
                f"found {redact(tracking)!r}."
            )
        if _database(storage) == _database(tracking):
            raise InputError("OPTUNA_STORAGE and MLFLOW_TRACKING_URI name the same database. Each needs its own.")
        return cls(home, storage, tracking, int(grace), Trust(tuple(allow), (str(Path.cwd()),) if allow else ()))

    @classmethod
    def from_environment(
        cls,
        home: str | os.PathLike[str] | None = None,
        storage: str | None = None,
        tracking_uri: str | None = None,
        allow: Sequence[str] = (),
    ) -> "Settings":
        """What is not given comes from the variables that the command's options also read."""
        get = os.environ.get
        return cls.resolve(
            Path(home or get("HPO_HOME") or DEFAULT_HOME),
            storage or get("OPTUNA_STORAGE"),
            tracking_uri or get("MLFLOW_TRACKING_URI"),
            re.findall(r"[^,\s]+", ",".join([allow] if isinstance(allow, str) else allow) or get("HPO_ALLOW", "")),
        )

    def trusting(self, more: Trust) -> "Settings":
        return replace(self, trust=more | self.trust)

    @property
    def heartbeat(self) -> float:
        return self.grace / 6

    @property
    def tracking_server(self) -> str | None:
        """The MLflow server's address without credentials, if there is one."""
        return re.sub(r"://.*@", "://", self.tracking).rstrip("/") if self.tracking.startswith("http") else None

    @property
    def tracking_name(self) -> str:
        """Names the MLflow without credentials. A home's own has the same name wherever the home is."""
        if sqlite_path(self.tracking) == self.home / "mlflow.db":
            return "home"
        return self.tracking_server or _database(self.tracking)

    @property
    def uses_only_home(self) -> bool:
        """Whether both databases are the home's own files."""
        return self.tracking_name == "home" and sqlite_path(self.storage) == self.home / "optuna.db"

    @property
    def artifact_roots(self) -> list[Path]:
        """The folders that hold MLflow's files for this home, and for the home whose `mlflow.db` is in use."""
        database = sqlite_path(self.tracking)
        homes = [database.parent, self.home] if database else [self.home]
        return [home / ARTIFACTS for home in dict.fromkeys(homes)]

    def run_url(self, experiment_id: str, run_id: str) -> str:
        base = os.environ.get("HPO_MLFLOW_UI") or self.tracking_server or f"http://127.0.0.1:{MLFLOW_PORT}"
        return f"{base}/#/experiments/{experiment_id}/runs/{run_id}{TRAINING_VIEW}"


def sqlite_path(url: str) -> Path | None:
    return Path(url.removeprefix("sqlite:///")) if url.startswith("sqlite:///") else None


def _normalise(url: str) -> str:
    if path := sqlite_path(url):
        return f"sqlite:///{path.resolve()}"
    url = re.sub(r"^postgres(ql)?://", "postgresql+psycopg://", url)
    return url.replace("{", "%7B").replace("}", "%7D")  # Optuna treats a URL as a format string


def _database(url: str) -> str:
    place = re.sub(r"^postgresql[+\w]*://(.*@)?", "", url.split("?")[0])
    return place.replace("localhost", "127.0.0.1").replace(":5432/", "/")
