"""Choose one study's next parameters: first configurations, then Optuna's sampler, and never a repeat."""

import bisect
import itertools
import statistics
import zlib
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
    distribution_to_json,
)
from optuna.trial import TrialState

from hpo.metrics import as_loss
from hpo.search import racing
from hpo.spec.spaces import full_space, grid_values
from hpo.spec.types import Spec
from hpo.stores.records import Trial
from trainers import FAMILIES
from trainers.contract import Shape
from trainers.space import Params, Range, nearest

_N_DRAWS = 5  # from the sampler, for one that is new and affordable
_HISTORY = 100  # the sampler sees the best this many and the latest this many, so its cost stays level
_COST_EXPONENT = 0.002  # to the sampler, ten times the seconds is as bad as 0.5% more loss
_MAX_FIRST_FAILURES = 3
_MAX_LATER_FAILURES = 10


@dataclass(frozen=True)
class Proposal:
    model: str
    params: Params
    cost: float
    start: int | None = None


def trial_seed(seed: int, model: str, number: int) -> int:
    return zlib.crc32(f"{seed}/{model}/{number}".encode()) >> 2


def _key(params: Params) -> tuple[object, ...]:
    return tuple(sorted(params.items()))


class Study:
    """Keeps only what follows from the trials that it `observe`s. Those up to `after_trial` are an earlier run's."""

    def __init__(self, spec: Spec, model: str, shape: Shape, after_trial: int = 0) -> None:
        self.model, self.family, self._spec, self._shape = model, FAMILIES[model], spec, shape
        self._space = full_space(spec, model, shape)
        self._distributions: dict[str, BaseDistribution] = {}
        for name, domain in self._space.items():
            if isinstance(domain, tuple):
                self._distributions[name] = CategoricalDistribution(domain)
            elif isinstance(domain, Range) and domain.whole:
                self._distributions[name] = IntDistribution(int(domain.low), int(domain.high), log=domain.log)
            elif isinstance(domain, Range):
                self._distributions[name] = FloatDistribution(domain.low, domain.high, log=domain.log)
        self.starts = [self._inside(start) for start in self.family.starts(shape)]
        self.trials: dict[int, Trial] = {}
        self.leaders: list[Trial] = []  # complete trials, best first
        self.exhausted = False
        self._after_trial = after_trial
        self._tried: set[tuple[object, ...]] = set()
        self._used_starts: set[int | None] = set()
        self._unfinished: dict[int, float] = {}  # their estimated costs
        self._seconds = 0.0
        self._paces: deque[float] = deque(maxlen=9)
        self._n_errors = 0  # in a row
        self._mirror, self._n_mirrored = optuna.create_study(), 0

    def _inside(self, wanted: Params) -> Params:
        defaults = {name: param.default for name, param in self.family.params.items()}
        return {name: nearest(domain, (defaults | wanted)[name]) for name, domain in self._space.items()}

    def _loss(self, trial: Trial) -> float:
        return as_loss(str(self._spec.metric), trial.score or 0.0)

    def observe(self, trial: Trial) -> None:
        """Take in a new trial, or a change to one."""
        before, self.trials[trial.id] = self.trials.get(trial.id), trial
        if before and before.state == trial.state:
            return
        if before and before.state == "complete":  # its files were lost
            self.leaders = [leader for leader in self.leaders if leader.id != trial.id]
        if trial.state != "failed" or trial.id > self._after_trial:  # what failed in an earlier run may work now
            self._tried.add(_key(trial.params))
            self._used_starts.add(trial.start)
        self._unfinished[trial.id] = trial.cost
        if not trial.finished:
            return
        del self._unfinished[trial.id]
        self._seconds += trial.seconds
        if trial.ended and trial.id > self._after_trial:  # a dead worker's trial says nothing about the study
            self._n_errors = self._n_errors + 1 if trial.state == "failed" else 0
        if trial.state == "complete":
            bisect.insort(self.leaders, trial, key=lambda leader: (self._loss(leader), leader.id))
            self._paces.append(trial.seconds * (1.5 if trial.shrunk else 1) / trial.cost)
        self._teach(trial)

    def _forget(self) -> None:
        if self._n_mirrored > 3 * _HISTORY:
            self._mirror, self._n_mirrored = optuna.create_study(), 0
            latest = itertools.islice(reversed(self.trials.values()), _HISTORY)
            for _, trial in sorted({t.id: t for t in (*self.leaders[:_HISTORY], *latest)}.items()):
                self._teach(trial)

    def _teach(self, trial: Trial) -> None:
        """Copy a trial into the in-memory study that the sampler reads, if it lies in today's space."""
        if trial.state not in ("complete", "pruned") or self._spec.search.method != "tpe":
            return
        params = {name: trial.params.get(name) for name in self._distributions}
        if any(value is None or nearest(self._space[name], value) != value for name, value in params.items()):
            return
        value, stages = None, {}
        if trial.state == "complete":
            timed = self._spec.budget.trials is None
            value = self._loss(trial) * (max(trial.seconds, 0.1) ** _COST_EXPONENT if timed else 1)
        elif not trial.reason.startswith("diverged"):  # with no stages, it ranks last of all
            stages = {i: as_loss(str(self._spec.metric), v) for i, v in enumerate(trial.stages) if v is not None}
        state = TrialState.PRUNED if value is None else TrialState.COMPLETE
        self._mirror.add_trial(
            optuna.create_trial(
                state=state, value=value, params=params, distributions=self._distributions, intermediate_values=stages
            )
        )
        self._n_mirrored += 1

    @property
    def broken(self) -> bool:
        """Its trials keep raising errors, so more of them would only waste the budget."""
        return self._n_errors >= (_MAX_LATER_FAILURES if self.leaders else _MAX_FIRST_FAILURES)

    @property
    def best_loss(self) -> float:
        return self._loss(self.leaders[0])

    @property
    def pace(self) -> float:
        """Real seconds for each second of the family's cost estimate."""
        return statistics.median(self._paces or [1.0])

    def propose(self, allowance: float) -> Proposal | None:
        """New parameters, made as cheap as needed (and as the space allows) to take `allowance` seconds."""
        cheapest, budget = None, allowance / self.pace
        for n_seen, (start, candidate) in enumerate(self._candidates()):
            params = candidate if self._spec.search.method == "grid" else self._cheapened(candidate, budget)
            if _key(params) not in self._tried:
                proposal = Proposal(self.model, params, self.family.cost(params, self._shape), start)
                # Cut short, the first configuration still beats a random one that happens to be cheap.
                if proposal.cost <= budget or self._spec.search.method == "grid" or not self.trials:
                    return proposal
                cheapest = min(cheapest or proposal, proposal, key=lambda found: found.cost)
            if cheapest and n_seen >= _N_DRAWS:
                break
        self.exhausted = cheapest is None
        return cheapest

    def _candidates(self) -> Iterator[tuple[int | None, Params]]:
        method = self._spec.search.method
        if method != "grid":
            yield from ((i, start) for i, start in enumerate(self.starts) if i not in self._used_starts)
            self._forget()
            seed = trial_seed(self._spec.seed, self.model, len(self.trials))
            self._mirror.sampler = optuna.samplers.RandomSampler(seed)
            if method == "tpe":
                self._mirror.sampler = optuna.samplers.TPESampler(
                    seed=seed, multivariate=True, n_startup_trials=3, constant_liar=False
                )
            for draw in range(2 * _N_DRAWS):
                if draw == _N_DRAWS:  # the sampler is stuck on configurations already tried
                    self._mirror.sampler = optuna.samplers.RandomSampler(seed)
                asked = self._mirror.ask(self._distributions)
                self._mirror.tell(asked, state=TrialState.FAIL)
                yield None, self._space | asked.params
        # A finite space is walked in order: for a grid, and when the sampler offers only repeats.
        if all(not isinstance(domain, Range) or domain.whole for domain in self._space.values()):
            cells = itertools.product(*map(grid_values, self._space.values()))
            yield from ((None, dict(zip(self._space, cell, strict=True))) for cell in cells)

    def _cheapened(self, params: Params, budget: float) -> Params:
        if self.family.thrift:
            name, factor = self.family.thrift
            wanted = params[name]
            for _ in range(40):
                if self.family.cost(params, self._shape) <= budget:
                    break
                wanted *= factor
                params = params | {name: nearest(self._space[name], wanted)}
        return params

    def limits(self, start: int | None) -> list[float]:
        """A first configuration always runs to its end: it is there to add variety to the blend."""
        if start is not None or not self._spec.search.pruning or self._spec.search.method == "grid":
            return []
        return racing.limits(self.leaders[: racing.N_LEADERS], str(self._spec.metric))

    def searched(self, params: Params) -> dict[str, tuple[float, str]]:
        """The searched parameters in the form that Optuna stores."""
        return {
            name: (float(distribution.to_internal_repr(params[name])), distribution_to_json(distribution))
            for name, distribution in self._distributions.items()
        }

    def spent(self, timed: bool) -> float:
        """Seconds, counting running trials and tracking; or trials, where a run must repeat exactly."""
        if not timed:
            return len(self.trials)
        return 0.3 * len(self.trials) + self._seconds + self.pace * sum(self._unfinished.values())
