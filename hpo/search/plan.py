"""What the search needs to know about one study."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from trainers.space import Params, Space, nearest


def _one_second(params: Params) -> float:
    return 1.0


@dataclass(frozen=True, kw_only=True)
class StudyPlan:
    """An objective's description of one study. Only the first three fields are required."""

    model: str  # its name under `models`
    space: Space  # every parameter; one that is not searched has a single value
    defaults: Params  # for every parameter
    first: Sequence[Params] = ()  # the user's own configurations, which run before any other, exactly as given
    portfolio: Sequence[Params] = ()  # strong configurations, cheapest first, which run before the sampler's
    cost: Callable[[Params], float] = _one_second  # rough seconds on one core; the search calibrates it
    cost_parameter: tuple[str, float] | None = None  # multiplying this parameter by this factor lowers the cost
    min_seconds: float = 0.0  # a trial that gets less time than this achieves little
    gains_from_gpu: bool = False

    def completed(self, params: Params) -> Params:
        """Return exactly the parameters that trials have now. A stored trial may be older, or forged."""
        return {name: params.get(name, default) for name, default in self.defaults.items()}

    def moved_inside(self, params: Params) -> Params:
        """Return the complete configuration in the space that is nearest to `params`."""
        return {name: nearest(self.space[name], value) for name, value in self.completed(params).items()}
