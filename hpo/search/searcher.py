"""Choose one study's next parameters: the user's own, then the portfolio, then the search method's. None repeats."""

import itertools
import math
import zlib
from collections.abc import Iterator

from hpo.search import pruners
from hpo.search.history import History
from hpo.search.plan import StudyPlan
from hpo.search.sampler import N_DRAWS, Sampler
from hpo.spec.types import Spec
from hpo.storage.trials import USERS_OWN, Configuration
from trainers.space import Params, Range, grid_values, nearest, steps

_MAX_CHEAPENING_STEPS = 40


def trial_seed(seed: int, model: str, number: int) -> int:
    """Return the seed of one trial, from the sweep's."""
    return zlib.crc32(f"{seed}/{model}/{number}".encode()) >> 2


class Searcher:
    """Proposes configurations for one study. What it proposes follows from its `history`."""

    def __init__(self, spec: Spec, plan: StudyPlan, history: History) -> None:
        self.plan = plan
        self.history = history
        self.sampler = Sampler(plan.space, spec.search.method)
        self.portfolio = [plan.moved_inside(params) for params in plan.portfolio]
        self._seed = spec.seed
        self._search = spec.search
        self._all_tried_at: int | None = None  # a version of the history, at which no cell was left

    @property
    def next_first(self) -> Params | None:
        """The next configuration that the user listed under `first`, if one has not run."""
        return next((params for params in self.plan.first if not self.history.latest_try(params)), None)

    @property
    def is_exhausted(self) -> bool:
        """Whether the space is finite, and all of it has been tried."""
        n_cells = self._count_cells()
        if self.next_first is not None or n_cells is None or len(self.history) < n_cells:
            return False
        if self._all_tried_at != self.history.version and all(map(self.history.latest_try, self._cells())):
            self._all_tried_at = self.history.version
        return self._all_tried_at == self.history.version

    def propose(self, allowance: float) -> Configuration | None:
        """Return new parameters, made as cheap as needed (and as the space allows) to take `allowance` seconds."""
        first = self.next_first
        if first is not None:
            return Configuration(params=first, cost=self.plan.cost(first), start=USERS_OWN)
        max_cost = allowance / self.history.pace
        cheapest = None
        for n_seen, (start, candidate) in enumerate(self._candidates()):
            params = candidate if self._search.listed else self._cheapened(candidate, max_cost)
            if not self.history.latest_try(params):
                proposal = Configuration(params=params, cost=self.plan.cost(params), start=start)
                # Cut short, the portfolio's first still beats a random configuration that happens to be cheap.
                is_first_trial = len(self.history) == 0
                if proposal.cost <= max_cost or self._search.listed or is_first_trial:
                    return proposal
                if cheapest is None or proposal.cost < cheapest.cost:
                    cheapest = proposal
            if cheapest and n_seen >= N_DRAWS:
                break
        return cheapest

    def pruning_limits(self, configuration: Configuration) -> list[float]:
        """Return, for each stage, the loss above which a trial of this configuration is pruned."""
        # The portfolio is there to add variety to the ensemble, so it runs to its end, as does what the user listed.
        if configuration.start is not None or self._search.listed or self._search.pruning == "none":
            return []
        return pruners.RULES[self._search.pruning](self.history.leaders, self.history.goal)

    def _candidates(self) -> Iterator[tuple[int | None, Params]]:
        """Yield configurations in order of preference, each after its place in the portfolio if it has one."""
        if self._search.method == "greedy":
            for params in self._greedy():
                yield None, params
            return
        if self._search.method != "grid":
            for start, params in enumerate(self.portfolio):
                if not self.history.has_tried_start(start):
                    yield start, params
            seed = trial_seed(self._seed, self.plan.model, len(self.history))
            for drawn in self.sampler.draw(self.history, seed):
                yield None, self.plan.space | drawn
        # A finite space is walked in order: for a grid, and when the sampler offers only repeats.
        if self._count_cells() is not None:
            for params in self._cells():
                yield None, params

    def _count_cells(self) -> int | None:
        """Return how many configurations the space has, or None if it has a range of real numbers."""
        sizes = []
        for domain in self.plan.space.values():
            if not isinstance(domain, Range):
                sizes.append(len(grid_values(domain)))
            elif domain.whole:
                sizes.append(int(domain.high - domain.low) + 1)
            else:
                return None
        return math.prod(sizes)

    def _cells(self) -> Iterator[Params]:
        space = self.plan.space
        for values in itertools.product(*map(grid_values, space.values())):
            yield dict(zip(space, values, strict=True))

    def _greedy(self) -> Iterator[Params]:
        """Vary one parameter at a time, in the order written. Each starts from the best trial of the one before."""
        best = self.plan.moved_inside({})
        for name in (None, *self.sampler.distributions):
            if name is None:
                cells = self.plan.first
            else:
                cells = [best | {name: value} for value in steps(self.plan.space[name])]
            yield from cells
            tries = [self.history.latest_try(cell) for cell in cells]
            if not all(trial and trial.finished for trial in tries):
                return
            if complete := [trial for trial in tries if trial and trial.state == "complete"]:
                best = self.plan.completed(min(complete, key=self.history.loss).params)
        yield best

    def _cheapened(self, params: Params, max_cost: float) -> Params:
        """Return `params` with the cost parameter moved until a trial fits, or as far as the space allows."""
        if self.plan.cost_parameter is None:
            return params
        name, factor = self.plan.cost_parameter
        wanted = params[name]
        for _ in range(_MAX_CHEAPENING_STEPS):
            if self.plan.cost(params) <= max_cost:
                break
            wanted *= factor
            params = params | {name: nearest(self.plan.space[name], wanted)}
        return params
