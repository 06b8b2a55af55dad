"""One study's trials, arranged for the questions that the search asks."""

import bisect
import itertools
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable

from hpo.search.plan import StudyPlan
from hpo.storage.trials import MAX_RETRIES, Goal, Trial
from trainers.space import Params, identity

_N_TIMED = 9  # the latest complete trials, which give the pace
_SHRUNK_SLOWDOWN = 1.5  # a trial that was cut short would have taken about this many times as long
_TRACKING_SECONDS = 0.3  # for each trial
_MAX_FIRST_FAILURES = 3  # in a row, before any trial has completed
_MAX_LATER_FAILURES = 10


def ending_order(trial: Trial) -> tuple[float, int]:
    """Return the key that sorts finished trials by when they ended."""
    return trial.ended or trial.started, trial.id


class History:
    """Every answer follows from the trials' present states, whatever the order in which they were seen.

    The trials with ids up to `after_trial` belong to an earlier run. What failed then may work now.
    """

    def __init__(self, plan: StudyPlan, goal: Goal, after_trial: int = 0) -> None:
        self.goal = goal
        self.leaders: list[Trial] = []  # the complete trials, best first
        self.finished: list[Trial] = []  # in `ending_order`
        self.unfinished: dict[int, Trial] = {}
        self._plan = plan
        self._after_trial = after_trial
        self._trials: dict[int, Trial] = {}
        self._tries: defaultdict[Hashable, dict[int, Trial]] = defaultdict(dict)  # by parameters, and then by id
        self._n_by_start: Counter[int | None] = Counter()
        self._microseconds = 0  # of the finished trials; a sum of floats would depend on their order
        self.version = 0  # goes up with every change

    def __len__(self) -> int:
        return len(self._trials)

    def put(self, trial: Trial) -> None:
        """Take in a new trial, or a trial's new state."""
        before = self._trials.get(trial.id)
        if before and before.state == trial.state:
            return
        if before:
            self._remove(before)
        self._add(trial)
        self.version += 1

    def _add(self, trial: Trial) -> None:
        self._trials[trial.id] = trial
        self._tries[self._key(trial.params)][trial.id] = trial
        if self._counts_as_tried(trial):
            self._n_by_start[trial.start] += 1
        if not trial.finished:
            self.unfinished[trial.id] = trial
            return
        self._microseconds += _microseconds(trial)
        bisect.insort(self.finished, trial, key=ending_order)
        if trial.state == "complete":
            bisect.insort(self.leaders, trial, key=lambda leader: (self.loss(leader), leader.id))

    def _remove(self, trial: Trial) -> None:
        if self._counts_as_tried(trial):
            self._n_by_start[trial.start] -= 1
        if not trial.finished:
            del self.unfinished[trial.id]
            return
        # A finished trial changes only if its files were lost.
        self._microseconds -= _microseconds(trial)
        self.finished.remove(trial)
        if trial.state == "complete":
            self.leaders.remove(trial)

    def _key(self, params: Params) -> Hashable:
        return tuple(identity(value) for value in self._plan.completed(params).values())

    def _counts_as_tried(self, trial: Trial) -> bool:
        return trial.state != "failed" or trial.id > self._after_trial

    def loss(self, trial: Trial) -> float:
        """Return a complete trial's score, turned so that lower is better."""
        return self.goal.loss(trial.score or 0.0)

    def latest_try(self, params: Params) -> Trial | None:
        """Return the latest trial with these parameters, or None if they are still to be tried."""
        tries = self._tries.get(self._key(params), {}).values()
        return max(filter(self._counts_as_tried, tries), key=lambda trial: trial.id, default=None)

    def has_tried_start(self, start: int) -> bool:
        """Return whether the configuration at this place in the portfolio has been tried."""
        return self._n_by_start[start] > 0

    @property
    def pace(self) -> float:
        """The real seconds that a trial takes for each second of its estimated cost."""
        newest_first = (trial for trial in reversed(self.finished) if trial.state == "complete")
        paces = []
        for trial in itertools.islice(newest_first, _N_TIMED):
            seconds = trial.seconds * _SHRUNK_SLOWDOWN if trial.shrunk else trial.seconds
            paces.append(seconds / trial.cost)
        return statistics.median(paces) if paces else 1.0

    @property
    def seconds_spent(self) -> float:
        """The time that the study has taken, with that of tracking and what its unfinished trials should take."""
        expected = self.pace * math.fsum(trial.cost for trial in self.unfinished.values())
        return self._microseconds / 1e6 + expected + _TRACKING_SECONDS * len(self)

    @property
    def is_broken(self) -> bool:
        """Whether its latest trials all raised errors, so that more of them would only waste the budget."""
        limit = _MAX_LATER_FAILURES if self.leaders else _MAX_FIRST_FAILURES
        latest = list(itertools.islice(filter(self._is_evidence, reversed(self.finished)), limit))
        return len(latest) == limit and all(trial.state == "failed" for trial in latest)

    def _is_evidence(self, trial: Trial) -> bool:
        """Return whether how a trial ended says anything about whether the study works now."""
        if trial.id <= self._after_trial or trial.ended is None:  # the second lost its worker
            return False
        if trial.fault not in ("context", "death"):
            return True
        # It may be one of several that a process took down with it, so only its last try counts.
        tries = self._tries[self._key(trial.params)].values()
        n_faults = sum(other.fault is not None and other.id <= trial.id for other in tries)
        return n_faults > MAX_RETRIES


def _microseconds(trial: Trial) -> int:
    return round(trial.seconds * 1e6)
