"""Draw parameters with Optuna's samplers, which read an in-memory copy of a study's best and latest trials."""

import itertools
from collections.abc import Iterator

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
    distribution_to_json,
)
from optuna.trial import TrialState

from hpo.search.history import History, ending_order
from hpo.storage.database import quieten_optuna
from hpo.storage.trial_rows import SearchedParams
from hpo.storage.trials import Goal, Trial
from trainers.space import Params, Range, Space, Value, has_lookalikes, identity, nearest

N_DRAWS = 5  # from the sampler, for one that is new and affordable
_WINDOW = 100  # trials; see `_trials_to_learn_from`


def _trials_to_learn_from(history: History) -> list[Trial]:
    """Return the finished trials that the sampler sees, in the order that they ended.

    In a long study those are the latest 100 to 200 and the best 100 before them, so the cost of a draw stays
    level. The selection moves on once in 100 trials; in between, new ones are added at its end.
    """
    finished = history.finished
    if len(finished) < 3 * _WINDOW:
        return list(finished)
    n_old = (len(finished) // _WINDOW - 1) * _WINDOW
    first_recent = ending_order(finished[n_old])
    old_leaders = (trial for trial in history.leaders if ending_order(trial) < first_recent)
    best = itertools.islice(old_leaders, _WINDOW)
    return sorted(best, key=ending_order) + finished[n_old:]


class Sampler:
    """Draws from one space. The draws follow from the history and the seed; all that is kept here is a cache."""

    def __init__(self, space: Space, method: str) -> None:
        quieten_optuna()
        self._space = space
        self._method = method
        self.distributions: dict[str, BaseDistribution] = {}  # of the parameters that are searched
        # Optuna finds a choice with ==, so choices such as 1 and 1.0 are given to it as text.
        self._by_text: dict[str, dict[str, Value]] = {}
        for name, domain in space.items():
            if isinstance(domain, tuple) and has_lookalikes(domain):
                self._by_text[name] = {repr(choice): choice for choice in domain}
                self.distributions[name] = CategoricalDistribution(list(self._by_text[name]))
            elif isinstance(domain, tuple):
                self.distributions[name] = CategoricalDistribution(domain)
            elif isinstance(domain, Range) and domain.whole:
                self.distributions[name] = IntDistribution(int(domain.low), int(domain.high), log=domain.log)
            elif isinstance(domain, Range):
                self.distributions[name] = FloatDistribution(domain.low, domain.high, log=domain.log)
        self._drawn_for: tuple[list[int], int] | None = None  # the ids of the trials, and the seed
        self._draws: Iterator[Params] = iter(())
        self._empty_mirror()
        if method == "gp":
            import torch  # noqa: F401  # now, rather than at the first fit, when the sweep is locked

    def stored_form(self, params: Params) -> SearchedParams:
        """Return Optuna's internal value and distribution for each parameter that it can hold."""
        stored = {}
        for name, value in self._as_optuna_holds(params).items():
            distribution = self.distributions[name]
            stored[name] = (float(distribution.to_internal_repr(value)), distribution_to_json(distribution))
        return stored

    def draw(self, history: History, seed: int) -> Iterator[Params]:
        """Yield the method's suggestions, and then random ones in case it is stuck on what has been tried."""
        trials = _trials_to_learn_from(history)
        trial_ids = [trial.id for trial in trials]
        if self._drawn_for != (trial_ids, seed):
            self._drawn_for = (trial_ids, seed)
            self._update_mirror(trials, history.goal)
            self._draws = self._ask(seed)
        self._draws, replay = itertools.tee(self._draws)
        return replay

    def _ask(self, seed: int) -> Iterator[Params]:
        samplers: list[optuna.samplers.BaseSampler] = []
        if self._method == "tpe":
            tpe = optuna.samplers.TPESampler(seed=seed, multivariate=True, n_startup_trials=3, constant_liar=False)
            samplers += [tpe] * N_DRAWS
        elif self._method == "gp":  # once, as it would find the same optimum each time
            samplers += [optuna.samplers.GPSampler(seed=seed, n_startup_trials=5)]
        samplers += [optuna.samplers.RandomSampler(seed)] * N_DRAWS
        for sampler in samplers:
            self._mirror.sampler = sampler
            asked = self._mirror.ask(self.distributions)
            self._mirror.tell(asked, state=TrialState.FAIL)  # samplers ignore failed trials
            drawn = asked.params
            yield drawn | {name: choices[drawn[name]] for name, choices in self._by_text.items()}

    def _empty_mirror(self) -> None:
        self._mirror = optuna.create_study()
        self._mirrored_ids: list[int] = []
        self._worst_value: float | None = None
        self._unit = 0.0  # of the losses that the Gaussian process sees

    def _update_mirror(self, trials: list[Trial], goal: Goal) -> None:
        """Make the in-memory study hold these trials, in this order."""
        if [trial.id for trial in trials[: len(self._mirrored_ids)]] != self._mirrored_ids:
            self._empty_mirror()
        for trial in trials[len(self._mirrored_ids) :]:
            self._mirrored_ids.append(trial.id)
            if trial.state != "failed" and self._method in ("tpe", "gp"):
                self._add_to_mirror(trial, goal)

    def _add_to_mirror(self, trial: Trial, goal: Goal) -> None:
        params = self._as_optuna_holds(trial.params)
        if len(params) < len(self.distributions):
            return
        value = None
        stages = {}
        if trial.state == "complete":
            value = goal.loss(trial.score or 0.0)
            if self._method == "gp" and value:  # it squares the losses, and has fixed thresholds
                self._unit = self._unit or abs(value)
                value /= self._unit
            self._worst_value = value if self._worst_value is None else max(value, self._worst_value)
        elif self._method == "gp":  # it ignores pruned trials, and would go on proposing them
            value = self._worst_value
        elif not trial.reason.startswith("diverged"):  # with no stages, it ranks last of all
            stages = {i: goal.loss(score) for i, score in enumerate(trial.stages, 1) if score is not None}
        frozen = optuna.create_trial(
            state=TrialState.PRUNED if value is None else TrialState.COMPLETE,
            value=value,
            params=params,
            distributions=self.distributions,
            intermediate_values=stages,
        )
        self._mirror.add_trial(frozen)

    def _as_optuna_holds(self, params: Params) -> Params:
        """Return those of `params` that are searched and lie in today's space, as Optuna holds them."""
        held = {}
        for name in self.distributions:
            if name not in params:
                continue
            value = params[name]
            if identity(nearest(self._space[name], value)) == identity(value):
                held[name] = repr(value) if name in self._by_text else value
        return held
