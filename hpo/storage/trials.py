"""A trial's fields, each declared once. They are part of the stored format.

A trial is its `Configuration`, a worker's `Claim` on it, and the `Measurements` from its run. These are plain
dataclasses, so that a training process can use them without importing a database library.
"""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Literal

State = Literal["complete", "pruned", "failed", "running", "waiting"]
Fault = Literal["memory", "context", "death"]  # what befell a trial's card or its process
MAX_RETRIES = 2  # a configuration that kills its worker is tried three times in all
USERS_OWN = -1  # the `start` of a configuration that the user listed under `first`


@dataclass(frozen=True)
class Goal:
    """A score that trials report, and which way is better."""

    name: str
    maximise: bool = False

    def loss(self, score: float) -> float:
        """Return the score turned so that lower is better. For a share such as accuracy, 0 is then perfect."""
        return 1 - score if self.maximise else score


@dataclass(frozen=True, kw_only=True)
class Configuration:
    """What the scheduler chose."""

    params: dict[str, Any]
    cost: float  # the objective's rough estimate of its seconds
    start: int | None = None  # its place in the portfolio, or USERS_OWN; None if the search method chose it


@dataclass(frozen=True, kw_only=True)
class Claim:
    """Who runs a trial."""

    worker: str
    owner: str  # the home that holds its files until they are in MLflow
    started: float  # Unix time


@dataclass(frozen=True, kw_only=True)
class Measurements:
    """What running a trial found."""

    score: float | None = None  # for the first goal, which ranks the trials
    other_scores: list[float] = field(default_factory=list)  # for any further goals
    stages: list[float | None] = field(default_factory=list)  # the scores reported on the way, on which it is pruned
    fold_scores: list[float | None] = field(default_factory=list)  # the parts of the score, if it is a mean
    train_score: float | None = None
    sample_loss: float | None = None  # only in trials stored by 0.1.0, which could first train on a sample
    seconds: float = 0.0
    device: str = ""
    peak_bytes: int | None = None
    shrunk: bool = False  # it did less work than its parameters ask for, to end in time
    reason: str = ""  # why it was pruned or failed, or a remark on a complete trial
    traceback: str = ""
    fault: Fault | None = None


@dataclass(frozen=True)
class Outcome(Measurements):
    """How one run of a trial ended. `waiting` means that it should run again, through no fault of its own."""

    state: State


@dataclass(frozen=True, kw_only=True)
class Record(Configuration, Claim, Measurements):
    """What is stored with a trial, beyond what Optuna keeps."""

    ended: float | None = None  # Unix time
    run_id: str | None = None  # set once its MLflow run is whole
    dropped: bool = False  # `hpo gc` or `mlflow gc` took its checkpoint


@dataclass(frozen=True, kw_only=True)
class Trial(Record):
    """A stored trial."""

    id: int  # no other trial of the sweep ever has it, and later trials have higher ones
    study: str = ""  # its study's key
    model: str
    number: int
    state: State

    @property
    def name(self) -> str:
        """What users call it, such as `lightgbm/3`."""
        return f"{self.model}/{self.number}"

    @property
    def finished(self) -> bool:
        """Whether it is complete, pruned or failed."""
        return self.state not in ("running", "waiting")

    @property
    def why(self) -> str:
        """The reason for its state. A failed trial with none stored lost its worker."""
        if self.state == "failed" and not self.reason:
            return "its worker stopped responding"
        return self.reason


def fields_of(part: type[Configuration | Claim | Measurements], source: object) -> dict[str, Any]:
    """Return the values that `source` has for the fields of `part`, by name."""
    return {each.name: getattr(source, each.name) for each in dataclasses.fields(part)}
