"""Optuna's samplers, reading an in-memory copy of one study's recent and best trials."""

import importlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
    distribution_to_json,
)
from optuna.trial import TrialState

from hpo.storage.records import Trial
from hpo.tabular.metrics import as_loss
from hpo.tabular.spec.types import TableSpec
from trainers.space import Params, Range, Space, Value, has_lookalikes, identity, nearest

N_DRAWS = 5  # from the sampler, for one that is new and affordable
_HISTORY = 100  # the sampler sees the best this many and the latest this many, so its cost stays level


class Sampler:
    def __init__(self, space: Space, spec: TableSpec) -> None:
        self._space = space
        self._spec = spec
        self._method = spec.search.method
        self.distributions: dict[str, BaseDistribution] = {}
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
        self._mirror = optuna.create_study()
        self._values: list[float | None] = []
        self._unit = 0.0  # of the losses that the Gaussian process sees
        if self._method == "gp":
            importlib.import_module("torch")  # now, rather than at the first fit, when the sweep is locked

    def _inside(self, params: Params) -> Params:
        """Return those of `params` that are searched and lie in today's space, as Optuna holds them."""
        held = {}
        for name in self.distributions:
            if name in params and identity(nearest(self._space[name], params[name])) == identity(params[name]):
                held[name] = repr(params[name]) if name in self._by_text else params[name]
        return held

    def stored_form(self, params: Params) -> dict[str, tuple[float, str]]:
        """Optuna's internal value and distribution, for each parameter that it can hold."""
        held = {name: (self.distributions[name], value) for name, value in self._inside(params).items()}
        return {name: (float(d.to_internal_repr(value)), distribution_to_json(d)) for name, (d, value) in held.items()}

    def teach(self, trial: Trial) -> None:
        if trial.state not in ("complete", "pruned") or self._method not in ("tpe", "gp"):
            return
        params = self._inside(trial.params)
        if len(params) < len(self.distributions):
            return
        metric = str(self._spec.metric)
        value = None
        stages = {}
        if trial.state == "complete":
            value = as_loss(metric, trial.score or 0.0)
            if self._method == "gp" and value:  # it squares the losses, and has fixed thresholds
                self._unit = self._unit or abs(value)
                value /= self._unit
        elif self._method == "gp":  # it ignores pruned trials, and would go on proposing them
            value = max((known for known in self._values if known is not None), default=None)
        elif not trial.reason.startswith("diverged"):  # with no stages, it ranks last of all
            stages = {i: as_loss(metric, score) for i, score in enumerate(trial.stages, 1) if score is not None}
            stages |= {} if trial.sample_loss is None else {0: trial.sample_loss}
        state = TrialState.PRUNED if value is None else TrialState.COMPLETE
        self._mirror.add_trial(
            optuna.create_trial(
                state=state, value=value, params=params, distributions=self.distributions, intermediate_values=stages
            )
        )
        self._values.append(value)

    def forget(self, leaders: Sequence[Trial], newest_first: Iterable[Trial]) -> None:
        if len(self._values) > 3 * _HISTORY:
            self._mirror, self._values = optuna.create_study(), []
            for _, trial in sorted({t.id: t for t in (*leaders[:_HISTORY], *islice(newest_first, _HISTORY))}.items()):
                self.teach(trial)

    def draw(self, seed: int) -> Iterator[Params]:
        """The method's suggestions, then random ones in case it is stuck on configurations already tried."""
        samplers: list[optuna.samplers.BaseSampler] = [optuna.samplers.RandomSampler(seed)] * N_DRAWS
        if self._method == "tpe":
            tpe = optuna.samplers.TPESampler(seed=seed, multivariate=True, n_startup_trials=3, constant_liar=False)
            samplers = [tpe] * N_DRAWS + samplers
        elif self._method == "gp":  # it would find the same optimum each time
            samplers = [optuna.samplers.GPSampler(seed=seed, n_startup_trials=5), *samplers]
        for sampler in samplers:
            self._mirror.sampler = sampler
            asked = self._mirror.ask(self.distributions)
            self._mirror.tell(asked, state=TrialState.FAIL)
            drawn = asked.params
            yield drawn | {name: choices[drawn[name]] for name, choices in self._by_text.items()}
