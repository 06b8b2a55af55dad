"""Share a sweep's budget between its studies."""

import math
from collections import Counter
from collections.abc import Collection
from itertools import islice

import numpy as np

from hpo.search.searcher import USERS_OWN, Proposal, Study
from hpo.storage.folder import Files
from hpo.storage.records import Trial
from hpo.storage.sweep_storage import SweepStorage
from hpo.tabular.results.blend import Blender
from trainers import FAMILIES
from trainers.contract import encoding_seconds
from trainers.monitor import Array

_FLOOR = 0.15  # a study outside the blend gets up to this much weight, so that it can still catch up
_FIRST_SHARE, _LATER_SHARE = 0.18, 0.4  # of the time budget, for one trial
_N_BLENDED = 4  # leaders of each study
_MAX_ROWS = 8000


class Scheduler:
    def __init__(self, storage: SweepStorage, files: Files) -> None:
        self._storage = storage
        self._files = files
        self.spec = storage.sweep.spec
        self.after_trial = storage.clock.after_trial
        self._generation = storage.generation
        self._n_observed = 0
        self.scorer = files.scorer
        self.shape = files.table.shape(files.schema.features, len(files.schema.labels))
        self.candidates = files.schema.candidates(self.spec.selection)
        in_order = dict.fromkeys([*FAMILIES, *self.spec.models])
        models = [model for model in in_order if model in self.spec.models and model in storage.studies]
        self.studies = {model: Study(self.spec, model, self.shape, self.after_trial) for model in models}
        self._n_validated = len(files.table.validated)
        self._rows = slice(None, None, math.ceil(self._n_validated / _MAX_ROWS))
        self._blender = Blender(self.scorer, files.table.rows[files.table.validated[self._rows]])
        self._errors: dict[int, Array] = {}
        self._weights: Counter[str] = Counter()

    @property
    def is_outdated(self) -> bool:
        """Whether the sweep has changed in a way that `observe` cannot follow, so that it needs a new planner."""
        storage = self._storage
        resubmitted = storage.sweep.spec != self.spec or storage.clock.after_trial != self.after_trial
        models = storage.studies.keys() & self.spec.models.keys()
        return resubmitted or storage.generation != self._generation or models != self.studies.keys()

    def observe(self) -> None:
        changes, self._n_observed = self._storage.changes[self._n_observed :], len(self._storage.changes)
        for trial in (self._storage.trials[trial_id] for trial_id in changes):
            if trial.model in self.studies:
                self.studies[trial.model].observe(trial)

    def seconds_left(self) -> float:
        """Return the time left for training. The rest is kept for the ensemble, the last uploads and the exit."""
        clock = self._storage.clock
        if clock.seconds is None:
            return math.inf
        reserve = 0.6 + min(0.002 * clock.seconds, 2) + self._n_validated * 3e-6
        return (clock.deadline - self._storage.now() if clock.deadline else clock.seconds) - reserve

    def open_studies(self) -> list[Study]:
        """Those that may start a trial now. None are left when the budget is spent."""
        storage, limit = self._storage, self.spec.budget.trials
        if storage.clock.stopped or (limit and storage.count("complete", "pruned", "running") >= limit):
            return []
        if self.seconds_left() < 0.4:
            # However short the budget, one trial is run, so that there is a model.
            if storage.count("complete", "running"):
                return []
            if sum(t.id > self.after_trial for t in storage.having("pruned", "failed")) >= len(self.studies):
                return []
        waiting = {trial.model for trial in storage.having("waiting")}
        return [
            study
            for study in self.studies.values()
            if (not study.exhausted or study.model in waiting) and not study.broken
        ]

    def allowance(self, model: str) -> float:
        """The seconds that a trial should be sized for."""
        share = _LATER_SHARE if self.studies[model].trials or len(self.studies) == 1 else _FIRST_SHARE
        if self.spec.search.listed or self.spec.budget.trials == 1 or self.studies[model].next_first:
            share = 1  # each of these trials was asked for, and is wanted whole
        wanted, left = (self._storage.clock.seconds or math.inf) * share, self.seconds_left() * 0.9
        wanted = max(wanted, 4 * encoding_seconds(self._n_validated, len(self.shape.features)))  # or it hardly trains
        return max(0.05, left if left < 1.4 * wanted else wanted)  # a scrap of time would be no use to the next

    def choose(self, models: Collection[str], prefer_gpu: bool) -> Trial | Proposal | None:
        """A trial waiting to be run again, else a new one from the study that has given most for its time."""
        studies = [study for study in self.open_studies() if study.model in models]
        for trial in self._storage.having("waiting"):
            if any(study.model == trial.model for study in studies):
                return trial
        self._weigh()
        fallback = None
        for study in sorted(
            studies,
            key=lambda s: (prefer_gpu and not s.family.gains_from_gpu(self.shape), not s.next_first, -self._promise(s)),
        ):
            allowance = self.allowance(study.model)
            if proposal := study.propose(allowance):
                if proposal.cost * study.pace < 2 * allowance or not study.trials or proposal.start == USERS_OWN:
                    return proposal
                fallback = fallback or proposal
        # Nothing fits. Cutting a trial very short only pays if much time is left, or there is no model yet.
        return fallback if self.seconds_left() > 1.5 or not self._storage.count("complete") else None

    def _promise(self, study: Study) -> float:
        """Weight in the blend for each second spent, fading as the study's trials stop improving."""
        if not study.trials:
            return math.inf
        n_since_best = len(study.trials) - 1 - study.leaders[0].number if study.leaders else 0
        weight = 1 / len(self.studies)
        if study.leaders:
            best = min(other.best_loss for other in self.studies.values() if other.leaders)
            # The floor halves for each 12% that the study is behind, and shrinks as it uses up its chances.
            closeness = (best / study.best_loss) ** 6 if best > 0 else 1
            weight = self._weights[study.model] + _FLOOR * closeness / len(study.trials) ** 0.5 + 1e-6
        return weight / (1 + n_since_best / 30) / study.spent(timed=self.spec.budget.trials is None)

    def _weigh(self) -> None:
        """Blend the leaders whose predictions are on this machine. On other machines, others stand in."""
        leaders = [
            trial
            for study in self.studies.values()
            for trial in islice(filter(self._files.holds, study.leaders), _N_BLENDED)
        ]
        if not leaders or {trial.id for trial in leaders} == set(self._errors):
            return
        errors = {}
        for trial in leaders:
            if trial.id in self._errors:
                errors[trial.id] = self._errors[trial.id]
            else:
                errors[trial.id] = self._blender.errors(self._files.predictions(trial)["crossfit"][self._rows])
        self._errors = errors
        weights = self._blender.weights(np.stack(list(errors.values())), 3 if self.scorer.custom else 12)
        self._weights = Counter()
        for trial, weight in zip(leaders, weights, strict=True):
            self._weights[trial.model] += weight
