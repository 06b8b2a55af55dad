"""What is stored with a sweep's studies and trials. Changing these changes the stored format."""

import hashlib
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from hpo.scores import Interval
from hpo.tabular.results.ensemble import Ensemble
from hpo.tabular.spec.types import TableSpec

FORMAT = 2
KEY_PATTERN = r"^[0-9a-f]+$"  # a sweep's key names a folder, so it must not be a path
MAX_RETRIES = 2  # a configuration that kills its worker is tried three times in all
State = Literal["complete", "pruned", "failed", "running", "waiting"]
Fault = Literal["memory", "context", "death"]  # what befell a trial's card or its process


class Sweep(BaseModel, frozen=True):
    format: int = FORMAT
    key: Annotated[str, Field(pattern=KEY_PATTERN)]  # tells this sweep from an earlier one of the same name
    spec: TableSpec
    data_hash: str
    n_rows: int
    n_folds: int
    baseline: float | None  # the score of a constant
    versions: dict[str, str]

    @property
    def metric(self) -> str:
        return str(self.spec.metric)

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.spec.model_dump_json().encode()).hexdigest()


class SweepIndex(BaseModel, frozen=True):
    """The identities that a sweep has given out. None is ever given twice."""

    position: float  # sweeps are listed in this order
    studies: dict[str, str] = {}  # the key of each model's study
    last_trial: int = 0  # the highest trial id so far
    revision: int = 0  # goes up when published trials change, since readers otherwise never look at those again


class Clock(BaseModel, frozen=True):
    """The latest `run` or `submit`."""

    seconds: float | None = None
    deadline: float | None = None  # Unix time by the database's clock; a submitted sweep gets it with its first trial
    stopped: bool = False
    concluded: bool = False  # no trial is left to run, and the result is stored
    after_trial: int = 0  # failures up to this trial id belong to earlier runs


class Runs(BaseModel, frozen=True):
    """The sweep's place in MLflow."""

    experiment: str
    sweep: str
    studies: dict[str, str]  # each model's parent run
    study_keys: dict[str, str]  # the key of the study that each of those runs stands for
    spec: str  # the digest of the spec last recorded there
    tracking: str | None = None  # `Settings.tracking_name`; format 1 did not record it


class Presence(BaseModel, frozen=True):
    """A worker's latest heartbeat."""

    seen: float  # Unix time by the database's clock
    slots: int
    device: str


class Lease(BaseModel, frozen=True):
    """The worker that is building the result. It lapses with that worker's presence."""

    worker: str


class Record(BaseModel, frozen=True):
    """A trial's details beyond what Optuna keeps."""

    params: dict[str, Any]
    worker: str
    owner: str  # the home folder that holds its files until they are in MLflow
    started: float
    cost: float  # the family's uncalibrated estimate
    start: int | None = None  # its place among the family's first configurations; -1 for the user's
    ended: float | None = None
    seconds: float = 0.0
    score: float | None = None
    fold_scores: list[float | None] = []
    train_score: float | None = None
    stages: list[float | None] = []
    sample_loss: float | None = None  # if it was first trained on a sample of the rows
    device: str = ""
    peak_bytes: int | None = None
    shrunk: bool = False
    reason: str = ""
    traceback: str = ""
    fault: Fault | None = None
    run_id: str | None = None
    dropped: bool = False  # `hpo gc` or `mlflow gc` took its checkpoint


class Trial(Record, frozen=True):
    id: int  # no other trial of the sweep ever has it, and later trials have higher ones
    study: str = ""  # its study's key
    model: str
    number: int
    state: State

    @property
    def name(self) -> str:
        return f"{self.model}/{self.number}"

    @property
    def finished(self) -> bool:
        return self.state not in ("running", "waiting")

    @property
    def why(self) -> str:
        return self.reason or ("its worker stopped responding" if self.state == "failed" else "")


class Result(BaseModel, frozen=True):
    n_complete: int  # the trials it was chosen from
    counts: dict[str, int] = {}  # the same by study key
    ensemble: Ensemble
    estimate: Interval | None
    test: Interval | None
    published: bool = False
