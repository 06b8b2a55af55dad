"""What is stored with a sweep's studies and trials. Changing these changes the stored format."""

import hashlib
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from hpo.results.interval import Interval
from hpo.results.recipe import Recipe
from hpo.spec.types import Spec

FORMAT = 1
MAX_RETRIES = 2  # a configuration that kills its worker is tried three times in all
State = Literal["complete", "pruned", "failed", "running", "waiting"]
Fault = Literal["memory", "context", "death"]  # what befell a trial's card or its process


class Sweep(BaseModel, frozen=True):
    format: int = FORMAT
    key: Annotated[str, Field(pattern=r"^[0-9a-f]+$")]  # tells this sweep from an earlier one of the same name
    spec: Spec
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


class Clock(BaseModel, frozen=True):
    """The latest `run` or `submit`."""

    seconds: float | None = None
    deadline: float | None = None  # Unix time; a submitted sweep gets it with its first trial
    stopped: bool = False
    concluded: bool = False  # no trial is left to run, and the result is stored
    after_trial: int = 0  # failures up to this trial id belong to earlier runs


class Runs(BaseModel, frozen=True):
    """The sweep's place in MLflow."""

    experiment: str
    sweep: str
    studies: dict[str, str]
    spec: str  # the digest of the spec last recorded there


class Presence(BaseModel, frozen=True):
    seen: float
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
    dropped: bool = False  # `hpo gc` took its checkpoint


class Trial(Record, frozen=True):
    id: int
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
    recipe: Recipe
    estimate: Interval | None
    test: Interval | None
    published: bool = False
