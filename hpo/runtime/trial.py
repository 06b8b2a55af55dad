"""Run one trial and decide its outcome. This runs in a training process, which knows neither store."""

import errno
import json
import math
import shutil
import time
import traceback
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from hpo import garbage
from hpo.errors import HpoError
from hpo.storage.layout import CURVES
from hpo.storage.trials import Goal, Measurements, Outcome, fields_of
from trainers import devices
from trainers.space import Params

_MAX_REASON_LENGTH = 500
_MAX_TRACEBACK_LENGTH = 20_000


class TrialPrunedError(Exception):
    """Raised by a trial to end itself as pruned. Its message is the reason that users see."""


class TrialFunction(Protocol):
    """What runs a model's trials. It is pickled and sent to a training process with each of them."""

    def load(self) -> None:
        """Import libraries and open data. This does not count towards the trial's time."""

    def __call__(self, trial: "TrialContext") -> Sequence[float]:
        """Run the trial, and return its score for each goal."""


@dataclass(frozen=True, kw_only=True)
class Job:
    """All that a training process is told about one trial."""

    function: TrialFunction
    goals: Sequence[Goal]
    params: Params
    folder: Path  # what a complete trial leaves here becomes its run's artifacts
    seed: int
    device: str = "cpu"
    n_threads: int = 1
    deadline: float = math.inf  # Unix time by which the sweep's trials should end
    max_seconds: float = math.inf
    limits: Sequence[float] = ()  # by stage, the loss above which it is pruned


class TrialContext:
    """A running trial's view of the service. Whatever it has reported is kept, however it ends."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.started = time.time()
        self.measurements = Measurements(device=job.device)  # the function may replace these, to add its own
        self.stages: list[float | None] = []
        self.curves: dict[str, list[tuple[int, float]]] = {}

    @property
    def seconds_allowed(self) -> float:
        """How long after `started` the trial should end."""
        return min(self.job.deadline - self.started, self.job.max_seconds)

    def report(self, score: float | None) -> None:
        """Record the first goal's score at the next stage, or None if it has none there."""
        self.stages.append(score)

    def should_prune(self) -> bool:
        """Return whether the latest report is clearly behind those of the study's leaders at the same stage."""
        stage = len(self.stages) - 1
        if not 0 <= stage < len(self.job.limits):
            return False
        score = self.stages[stage]
        return score is not None and self.job.goals[0].loss(score) > self.job.limits[stage]

    def log_curve(self, name: str, points: Iterable[tuple[int, float]]) -> None:
        """Add (step, value) points to a curve, which becomes a metric of the trial's MLflow run."""
        self.curves.setdefault(name, []).extend(points)


def run_trial(job: Job) -> Outcome:
    """Run a trial, and return how it ended. Only a full disk raises, since that is no fault of the trial's."""
    trial = TrialContext(job)
    try:
        scores = _run(trial)
    except TrialPrunedError as error:
        reason = str(error) or f"behind the leaders at stage {len(trial.stages) - 1}"
        return replace(_outcome_so_far(trial), state="pruned", reason=reason, train_score=None)
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            shutil.rmtree(job.folder, ignore_errors=True)
            raise HpoError(f"The disk that holds {job.folder} is full. Free some space and run again.") from None
        return replace(
            _outcome_so_far(trial),
            state="failed",
            reason=f"{type(error).__name__}: {error}"[:_MAX_REASON_LENGTH],
            traceback=traceback.format_exc()[-_MAX_TRACEBACK_LENGTH:],
            fault=None if job.device == "cpu" else devices.fault(error),
            train_score=None,
        )
    return replace(_outcome_so_far(trial), state="complete", score=scores[0], other_scores=scores[1:])


def _run(trial: TrialContext) -> list[float]:
    job = trial.job
    shutil.rmtree(job.folder, ignore_errors=True)  # an earlier try may have left files
    job.folder.mkdir(parents=True)
    try:
        job.function.load()
        garbage.resume()
        devices.reset_peak()
        trial.started = time.time()
        scores = [float(score) for score in job.function(trial)]
    finally:
        (job.folder / CURVES).write_text(json.dumps(trial.curves))
    if len(scores) != len(job.goals) or not all(map(math.isfinite, scores)):
        names = ", ".join(goal.name for goal in job.goals)
        raise ValueError(f"expected a finite score for each of {names}, found {scores}")
    return scores


def _outcome_so_far(trial: TrialContext) -> Outcome:
    measured = replace(trial.measurements, stages=trial.stages, seconds=time.time() - trial.started)
    if measured.device == "cpu":
        measured = replace(measured, peak_bytes=devices.peak_bytes())
    return Outcome("running", **fields_of(Measurements, measured))
