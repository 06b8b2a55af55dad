"""Share a sweep's budget between its studies: decide which trial runs next, and for how long.

A decision is a function of the stored trials and the time left. Nothing here reads a clock, a file or a database, so
every worker decides alike, and a stored sweep can be replayed.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from hpo.search.history import History
from hpo.search.plan import StudyPlan
from hpo.search.searcher import Searcher
from hpo.spec.types import Spec
from hpo.storage.trial_index import TrialIndex
from hpo.storage.trial_rows import SearchedParams
from hpo.storage.trials import USERS_OWN, Configuration, Goal, Trial

# From each model's complete trials, best first, to that model's share of the result.
Weigh = Callable[[Mapping[str, Sequence[Trial]]], Mapping[str, float]]

_FIRST_SHARE = 0.18  # of the time budget, for a study's first trial
_LATER_SHARE = 0.4  # and for each later one
_OVERRUN = 2.0  # a trial that should fit may take this many times its allowance before it is cut short
_SAFE_SHARE = 0.9  # of a limit on time, which a trial is sized for
_MIN_ALLOWANCE = 0.05  # seconds
_MIN_SECONDS_LEFT = 0.4  # to start any trial
_MIN_SECONDS_TO_CUT_SHORT = 1.5  # left, to start a trial that does not fit
_FLOOR = 0.15  # a study with no share of the result gets up to this much weight, so that it can still catch up
_PATIENCE = 30  # trials without a new best, after which a study's promise has halved


@dataclass(frozen=True)
class TimeLeft:
    """Where a sweep stands in its time budget."""

    budget: float = math.inf  # seconds in all
    seconds: float = math.inf  # still left for trials


@dataclass(frozen=True)
class Decision:
    """The trial to run next."""

    plan: StudyPlan
    configuration: Configuration  # a `Trial` if it is stored already, and waits to be run again
    searched: SearchedParams
    max_seconds: float
    limits: list[float]  # by stage, the loss above which it is pruned


class Scheduler:
    """Decides for one run of a sweep. It keeps only a cache, so a new one given the same trials decides the same.

    The trials with ids up to `after_trial` belong to an earlier run.
    """

    def __init__(self, spec: Spec, goal: Goal, plans: Sequence[StudyPlan], weigh: Weigh, after_trial: int = 0) -> None:
        self.plans = {plan.model: plan for plan in plans}
        self.after_trial = after_trial
        self._spec = spec
        self._goal = goal
        self._weigh = weigh
        self._start_over(TrialIndex())

    def _start_over(self, trials: TrialIndex) -> None:
        self._trials = trials
        self._n_changes_seen = 0
        self._searchers = {
            model: Searcher(self._spec, plan, History(plan, self._goal, self.after_trial))
            for model, plan in self.plans.items()
        }

    def _catch_up(self, trials: TrialIndex) -> None:
        if trials is not self._trials:
            self._start_over(trials)
        for trial_id in trials.changes[self._n_changes_seen :]:
            trial = trials[trial_id]
            if trial.model in self._searchers:
                self._searchers[trial.model].history.put(trial)
        self._n_changes_seen = len(trials.changes)

    def open_models(self, trials: TrialIndex, time_left: TimeLeft) -> list[str]:
        """Return the models whose studies may start a trial now. There are none once the budget is spent."""
        self._catch_up(trials)
        if self._is_spent(trials, time_left):
            return []
        waiting = {trial.model for trial in trials.having("waiting")}
        return [
            model
            for model, searcher in self._searchers.items()
            if not searcher.history.is_broken and (model in waiting or not searcher.is_exhausted)
        ]

    def _is_spent(self, trials: TrialIndex, time_left: TimeLeft) -> bool:
        max_trials = self._spec.budget.trials
        if max_trials and trials.count("complete", "pruned", "running") >= max_trials:
            return True
        if time_left.seconds >= _MIN_SECONDS_LEFT:
            return False
        # However short the budget, trials are tried until one gives a result: about one for each study.
        if trials.count("complete", "running"):
            return True
        n_in_vain = sum(trial.id > self.after_trial for trial in trials.having("pruned", "failed"))
        return n_in_vain >= len(self.plans)

    def choose(
        self, trials: TrialIndex, time_left: TimeLeft, models: Collection[str], *, prefer_gpu: bool = False
    ) -> Decision | None:
        """Return the next trial of one of `models`, or None if none should start now.

        That is a trial waiting to be run again, or else a new one from the study that has given most for its time.
        With `prefer_gpu`, the studies that gain from a GPU come first.
        """
        models = [model for model in self.open_models(trials, time_left) if model in models]
        waiting = [trial for trial in trials.having("waiting") if trial.model in models]
        if waiting:
            oldest = min(waiting, key=lambda trial: trial.id)
            return self._decide(self._searchers[oldest.model], oldest, time_left)

        too_slow = None
        for searcher in self._in_order_of_merit(models, prefer_gpu=prefer_gpu):
            allowance = self._allowance(searcher, time_left)
            proposal = searcher.propose(allowance)
            if proposal is None:
                continue
            decision = self._decide(searcher, proposal, time_left)
            fits = proposal.cost * searcher.history.pace < _OVERRUN * allowance
            if fits or len(searcher.history) == 0 or proposal.start == USERS_OWN:
                return decision
            too_slow = too_slow or decision
        # Cutting a trial very short pays only if much time is left, or there is no result yet.
        if time_left.seconds > _MIN_SECONDS_TO_CUT_SHORT or not trials.count("complete"):
            return too_slow
        return None

    def _decide(self, searcher: Searcher, configuration: Configuration, time_left: TimeLeft) -> Decision:
        allowance = self._allowance(searcher, time_left)
        should_fit = configuration.cost * searcher.history.pace <= allowance
        max_seconds = allowance * _OVERRUN if should_fit else allowance
        trial_time = self._spec.budget.trial_time or math.inf
        return Decision(
            plan=searcher.plan,
            configuration=configuration,
            searched=searcher.sampler.stored_form(configuration.params),
            max_seconds=min(max_seconds, trial_time * _SAFE_SHARE),
            limits=searcher.pruning_limits(configuration),
        )

    def _allowance(self, searcher: Searcher, time_left: TimeLeft) -> float:
        """Return the seconds that a study's next trial should be sized for."""
        if self._spec.search.listed or self._spec.budget.trials == 1 or searcher.next_first is not None:
            share = 1.0  # this trial was asked for, and is wanted whole
        elif len(searcher.history) == 0 and len(self.plans) > 1:
            share = _FIRST_SHARE
        else:
            share = _LATER_SHARE
        wanted = max(time_left.budget * share, searcher.plan.min_seconds)
        available = time_left.seconds * _SAFE_SHARE
        leaves_only_a_scrap = available < 1.4 * wanted  # which would be no use to the next trial
        return max(_MIN_ALLOWANCE, available if leaves_only_a_scrap else wanted)

    def _in_order_of_merit(self, models: Sequence[str], *, prefer_gpu: bool) -> list[Searcher]:
        searchers = [self._searchers[model] for model in models]
        if len(searchers) < 2:
            return searchers
        weights = self._weigh({model: searcher.history.leaders for model, searcher in self._searchers.items()})

        def merit(searcher: Searcher) -> tuple[bool, bool, float]:
            suits_device = searcher.plan.gains_from_gpu or not prefer_gpu
            was_asked_for = searcher.next_first is not None
            return suits_device, was_asked_for, self._promise(searcher.history, weights.get(searcher.plan.model, 0))

        return sorted(searchers, key=merit, reverse=True)

    def _promise(self, history: History, share: float) -> float:
        """Return a study's share of the result for each second spent, fading as its trials stop improving."""
        if len(history) == 0:
            return math.inf
        if history.leaders:
            # The floor shrinks as the study uses up its chances.
            weight = share + _FLOOR * self._closeness(history) / math.sqrt(len(history)) + 1e-6
            n_since_best = len(history) - 1 - history.leaders[0].number
        else:
            weight = 1 / len(self.plans)
            n_since_best = 0
        # A budget of trials must give the same sweep every time, so measured seconds have no say in it.
        spent = history.seconds_spent if self._spec.budget.trials is None else len(history)
        return weight / (1 + n_since_best / _PATIENCE) / spent

    def _closeness(self, history: History) -> float:
        """Return 1 for the study with the best trial, and half as much for each 12% that another is behind it."""
        histories = [searcher.history for searcher in self._searchers.values()]
        best_loss = min(other.loss(other.leaders[0]) for other in histories if other.leaders)
        if best_loss <= 0:
            return 1.0
        return (best_loss / history.loss(history.leaders[0])) ** 6
