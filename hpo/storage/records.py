"""The documents that are stored for a whole sweep. Changing these changes the stored format."""

import hashlib
from functools import cached_property
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, model_validator
from pydantic_core import to_json

from hpo.scores import Interval
from hpo.spec.types import Spec

FORMAT = 2
KEY_PATTERN = r"^[0-9a-f]+$"  # a sweep's key names a folder, so it must not be a path


class Sweep(BaseModel, frozen=True, extra="allow", serialize_by_alias=True):
    """A sweep as it was last submitted. Any further keys are its objective's."""

    format: int = FORMAT
    key: Annotated[str, Field(pattern=KEY_PATTERN)]  # tells this sweep from an earlier one of the same name
    whole_spec: dict[str, Any] = Field(alias="spec")  # with the objective's own keys
    versions: dict[str, str]

    @cached_property
    def spec(self) -> Spec:
        """The settings that every sweep has."""
        return Spec.model_validate(self.whole_spec, extra="ignore")

    @model_validator(mode="after")
    def _has_valid_spec(self) -> Self:
        _ = self.spec
        return self

    @property
    def metric(self) -> str:
        """The name of the score that ranks the trials."""
        return str(self.spec.metric)

    @cached_property
    def digest(self) -> str:
        """A hash that changes with any of the settings."""
        return hashlib.sha256(to_json(self.whole_spec)).hexdigest()


class SweepIndex(BaseModel, frozen=True):
    """The identities that a sweep has given out. None is ever given twice."""

    position: float  # sweeps are listed in this order
    studies: dict[str, str] = {}  # the key of each model's study
    last_trial: int = 0  # the highest trial id so far
    revision: int = 0  # goes up when published trials change, since readers otherwise never look at those again


class Clock(BaseModel, frozen=True):
    """The time budget of the latest `run` or `submit`, and how far it has got. `hpo.runtime.lifecycle` changes it."""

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


class StoredEnsemble(BaseModel, frozen=True, extra="allow"):
    """The trials that make up a delivered model. Any further keys tell its objective how to combine them."""

    members: dict[int, float]  # trial id -> weight


class Result(BaseModel, frozen=True, validate_by_name=True, serialize_by_alias=True):
    """What a finished sweep delivers."""

    n_complete: int  # the trials it was chosen from
    counts: dict[str, int] = {}  # the same by study key
    ensemble: StoredEnsemble = Field(validation_alias="recipe", serialization_alias="recipe")
    estimate: Interval | None = None
    test: Interval | None = None
    published: bool = False
