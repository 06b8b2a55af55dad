"""Choose one study's next parameters: first configurations, then the search method's, and never a repeat."""

import bisect
import itertools
import statistics
import zlib
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass

from hpo.search import pruners
from hpo.search.sampler import N_DRAWS, Sampler
from hpo.storage.records import MAX_RETRIES, Trial
from hpo.tabular.metrics import as_loss
from hpo.tabular.spec.spaces import family_of, first_trials, full_space
from hpo.tabular.spec.types import TableSpec
from trainers.contract import Shape
from trainers.space import Params, Range, grid_values, identity, nearest, steps

USERS_OWN = -1  # as a trial's `start`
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
    return tuple((name, identity(params[name])) for name in sorted(params))


class Study:
    """Keeps only what follows from the trials that it `observe`s. Those up to `after_trial` are an earlier run's."""

    def __init__(self, spec: TableSpec, model: str, shape: Shape, after_trial: int = 0) -> None:
        self.model, self.family, self._spec, self._shape = model, family_of(spec, model), spec, shape
        self._space = full_space(spec, model, shape)
        self._sampler, self._first = Sampler(self._space, spec), first_trials(spec, model)
        self.portfolio = [self._inside(start) for start in self.family.portfolio(shape)]
        self.trials: dict[int, Trial] = {}
        self.leaders: list[Trial] = []  # complete trials, best first
        self.exhausted = False
        self._after_trial = after_trial
        self._tried: dict[tuple[object, ...], Trial] = {}  # the latest with these parameters
        self._used_starts: set[int | None] = set()
        self._unfinished: dict[int, float] = {}  # their estimated costs
        self._seconds = 0.0
        self._paces: deque[float] = deque(maxlen=9)
        self._sample_losses: deque[float] = deque(maxlen=100)
        self._n_errors = 0  # in a row
        self._faults: Counter[tuple[object, ...]] = Counter()

    def _inside(self, wanted: Params) -> Params:
        return {name: nearest(self._space[name], value) for name, value in self.completed(wanted).items()}

    def completed(self, params: Params) -> Params:
        """Exactly the parameters that trials have now. A stored trial may be older, or forged."""
        return {name: params.get(name, param.default) for name, param in self.family.params.items()}

    def _cost(self, params: Params) -> float:
        """Return the rough seconds that a trial takes on one core, with its refit if it has one."""
        return self.family.cost(params, self._shape) / (1 - self._shape.refit_share)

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
            latest = self._tried.setdefault(key := _key(self.completed(trial.params)), trial)
            self._tried[key] = trial if trial.id >= latest.id else latest
            self._used_starts.add(trial.start)
        self._unfinished[trial.id] = trial.cost
        if not trial.finished:
            return
        del self._unfinished[trial.id]
        self._seconds += trial.seconds
        # A dead worker's trial says nothing about the study. Nor does one of several that a process took down with
        # it, until it has failed on its last try too.
        self._faults.update([_key(trial.params)] if trial.fault else [])
        innocent = trial.fault in ("context", "death") and self._faults[_key(trial.params)] <= MAX_RETRIES
        if trial.ended and trial.id > self._after_trial and not innocent:
            self._n_errors = self._n_errors + 1 if trial.state == "failed" else 0
        if trial.state == "complete":
            bisect.insort(self.leaders, trial, key=lambda leader: (self._loss(leader), leader.id))
            self._paces.append(trial.seconds * (1.5 if trial.shrunk else 1) / trial.cost)
        if trial.sample_loss is not None and trial.state != "failed":
            self._sample_losses.append(trial.sample_loss)
        self._sampler.teach(trial)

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

    @property
    def next_first(self) -> Params | None:
        """A configuration that the user listed, and that has not run."""
        return next((params for params in self._first if _key(params) not in self._tried), None)

    def propose(self, allowance: float) -> Proposal | None:
        """New parameters, made as cheap as needed (and as the space allows) to take `allowance` seconds."""
        if first := self.next_first:
            return Proposal(self.model, first, self._cost(first), USERS_OWN)
        cheapest = None
        budget = allowance / self.pace
        listed = self._spec.search.listed
        for n_seen, (start, candidate) in enumerate(self._candidates()):
            params = candidate if listed else self._cheapened(candidate, budget)
            if _key(params) not in self._tried:
                proposal = Proposal(self.model, params, self._cost(params), start)
                # Cut short, the first configuration still beats a random one that happens to be cheap.
                if proposal.cost <= budget or listed or not self.trials:
                    return proposal
                cheapest = min(cheapest or proposal, proposal, key=lambda found: found.cost)
            if cheapest and n_seen >= N_DRAWS:
                break
        self.exhausted = cheapest is None and not (self._spec.search.method == "greedy" and self._unfinished)
        return cheapest

    def _candidates(self) -> Iterator[tuple[int | None, Params]]:
        if self._spec.search.method == "greedy":
            yield from ((None, params) for params in self._greedy())
            return
        if self._spec.search.method != "grid":
            yield from ((i, start) for i, start in enumerate(self.portfolio) if i not in self._used_starts)
            self._sampler.forget(self.leaders, reversed(self.trials.values()))
            seed = trial_seed(self._spec.seed, self.model, len(self.trials))
            yield from ((None, self._space | drawn) for drawn in self._sampler.draw(seed))
        # A finite space is walked in order: for a grid, and when the sampler offers only repeats.
        if all(not isinstance(domain, Range) or domain.whole for domain in self._space.values()):
            cells = itertools.product(*map(grid_values, self._space.values()))
            yield from ((None, dict(zip(self._space, cell, strict=True))) for cell in cells)

    def _greedy(self) -> Iterator[Params]:
        """One parameter at a time, in the order written. The next starts from the best trial of this one."""
        best, names = self._inside({}), list(self._sampler.distributions)
        for name in (None, *names):
            cells = self._first if name is None else [best | {name: value} for value in steps(self._space[name])]
            yield from cells
            tried = [self._tried[_key(cell)] for cell in cells]
            if not all(trial.finished for trial in tried):
                return
            if complete := [trial for trial in tried if trial.state == "complete"]:
                best = self.completed(min(complete, key=self._loss).params)
        yield best

    def _cheapened(self, params: Params, budget: float) -> Params:
        if self.family.cost_parameter:
            name, factor = self.family.cost_parameter
            wanted = params[name]
            for _ in range(40):
                if self._cost(params) <= budget:
                    break
                wanted *= factor
                params = params | {name: nearest(self._space[name], wanted)}
        return params

    def _pruning(self, start: int | None) -> str:
        """A first configuration always runs to its end: it is there to add variety to the blend."""
        return "none" if start is not None or self._spec.search.listed else self._spec.search.pruning

    def limits(self, start: int | None) -> list[float]:
        rule = pruners.RULES.get(self._pruning(start))
        return rule(self.leaders, str(self._spec.metric)) if rule else []

    def sample_limit(self, start: int | None) -> float | None:
        """None if the trial goes straight to all rows."""
        if self._pruning(start) != "race" or self._shape.n_rows < pruners.SCREENED_ROWS or not self.leaders:
            return None
        return pruners.promotion(self._sample_losses)

    def searched(self, params: Params) -> dict[str, tuple[float, str]]:
        return self._sampler.stored_form(params)

    def spent(self, timed: bool) -> float:
        """Seconds, counting running trials and tracking; or trials, where a run must repeat exactly."""
        if not timed:
            return len(self.trials)
        return 0.3 * len(self.trials) + self._seconds + self.pace * sum(self._unfinished.values())
