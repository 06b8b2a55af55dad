"""A sweep's life: its phases, and every change from one to another.

    start            first trial          finish                 MLflow has it all
   ------> WAITING --------------> RUNNING ------> PUBLISHING -------------------> FINISHED
                                    |   |            ^   ^
                               stop |   | deadline   |   |
                                    |   +-> OVERDUE -+   | finish
                                    +-> STOPPING --------+

`start` leads back from any phase, and `reopen` from the last two. The phase itself is not stored: it follows from the
stored clock, trials and result, so it stays true when a worker dies or someone deletes a study. The functions that
change it need the sweep's lock.
"""

from enum import Enum, auto

from hpo.storage.folder import SweepFolder
from hpo.storage.records import Clock, Result
from hpo.storage.sweep_storage import SweepStorage


class Phase(Enum):
    """Where a sweep stands, as seen from one home."""

    WAITING = auto()  # its time budget starts with its first trial
    RUNNING = auto()
    STOPPING = auto()  # it was told to stop, so running trials are handed back
    OVERDUE = auto()  # its deadline has passed and a trial is complete, so running trials are dropped
    PUBLISHING = auto()  # it has its result, and this home has more for MLflow
    FINISHED = auto()

    @property
    def takes_trials(self) -> bool:
        """Whether a trial may start."""
        return self in (Phase.WAITING, Phase.RUNNING)

    @property
    def has_result(self) -> bool:
        """Whether the result is stored, and takes in every complete trial."""
        return self in (Phase.PUBLISHING, Phase.FINISHED)


def phase_of(folder: SweepFolder) -> Phase:
    """Return the phase of a folder's sweep, as it was last read."""
    storage = folder.storage
    clock = storage.clock
    has_complete_trial = storage.trials.count("complete") > 0
    # A worker that kept to the deadline may have left other workers' last trials out of the result.
    result_is_current = storage.result is not None or not has_complete_trial
    if clock.concluded and result_is_current and not has_trials_in_flight(folder):
        return Phase.PUBLISHING if mlflow_is_behind(folder) else Phase.FINISHED
    # Trials shrink to meet the deadline. One that still misses it is waited for only if it is the sole hope.
    if clock.deadline and storage.now() > clock.deadline and has_complete_trial:
        return Phase.OVERDUE
    if clock.stopped:
        return Phase.STOPPING
    if clock.seconds and not clock.deadline:
        return Phase.WAITING
    return Phase.RUNNING


def has_trials_in_flight(folder: SweepFolder) -> bool:
    """Return whether a trial is running, or has its files only on another machine, where they may yet be lost."""
    trials = folder.storage.trials
    return trials.count("running") > 0 or not all(map(folder.holds, trials.unpublished()))


def mlflow_is_behind(folder: SweepFolder) -> bool:
    """Return whether this home can give MLflow something that it lacks. That may be so in any phase."""
    storage = folder.storage
    if folder.can_get_inputs and not storage.runs_are_current:
        return True
    if folder.unpublished():
        return True
    result = storage.result
    return result is not None and not result.published


def start(storage: SweepStorage, seconds_used: float | None) -> None:
    """Begin a run with a fresh budget. If `seconds_used` is None, its time starts only with its first trial."""
    seconds = storage.sweep.spec.seconds
    deadline = None
    if seconds and seconds_used is not None:
        deadline = storage.now() + seconds - seconds_used
    storage.put("clock", Clock(seconds=seconds, deadline=deadline, after_trial=max(storage.trials, default=0)))


def start_clock(storage: SweepStorage) -> None:
    """Go from WAITING to RUNNING."""
    _change_clock(storage, deadline=storage.now() + (storage.clock.seconds or 0))


def stop(storage: SweepStorage) -> None:
    """Go to STOPPING. A finished sweep goes there only if its result must be built again."""
    if storage.result_lost_members:
        reopen(storage)
    _change_clock(storage, stopped=True)


def finish(storage: SweepStorage, result: Result | None, clock: Clock) -> None:
    """Store the result, if there is a new one, and go to PUBLISHING.

    `clock` is as it was before the result was built. If the sweep has been started again since, it goes on running.
    """
    if result and not storage.result:
        storage.put("result", result)
    if storage.clock == clock:
        _change_clock(storage, concluded=True)


def reopen(storage: SweepStorage) -> None:
    """Discard the result, so that a worker builds another."""
    storage.put("result", None)
    _change_clock(storage, concluded=False)


def _change_clock(storage: SweepStorage, **changes: float | bool) -> None:
    storage.put("clock", storage.clock.model_copy(update=changes))
