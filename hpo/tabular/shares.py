"""Estimate each model's share of the ensemble while a sweep runs, so that the scheduler can favour the largest."""

import math
from collections.abc import Mapping, Sequence
from itertools import islice

import numpy as np

from hpo.storage.trials import Trial
from hpo.tabular.results.blend import Blender
from hpo.tabular.stored import StoredTable
from trainers.monitor import Array

_N_LEADERS = 4  # of each model
_MAX_ROWS = 8000
_N_ROUNDS = 12  # of greedy blending
_N_ROUNDS_FOR_OWN_METRIC = 3  # a user's function may be slow


class ShareEstimator:
    """Blends a few leaders on a sample of the rows. It keeps its last answer until the leaders change."""

    def __init__(self, stored: StoredTable) -> None:
        table = stored.table
        scorer = stored.scorer
        self._stored = stored
        self._sample = slice(None, None, math.ceil(len(table.validated) / _MAX_ROWS))
        self._blender = Blender(scorer, table.rows[table.validated[self._sample]])
        self._n_rounds = _N_ROUNDS_FOR_OWN_METRIC if scorer.custom else _N_ROUNDS
        self._errors: dict[int, Array] = {}  # by trial id
        self._shares: dict[str, float] = {}

    def shares(self, leaders: Mapping[str, Sequence[Trial]]) -> Mapping[str, float]:
        """Return each model's weight in a blend of those of its leaders whose predictions are on this machine."""
        blended: list[Trial] = []
        for trials in leaders.values():
            blended += islice(filter(self._stored.folder.holds, trials), _N_LEADERS)
        if {trial.id for trial in blended} == self._errors.keys():
            return self._shares

        self._errors = {trial.id: self._errors_of(trial) for trial in blended}
        self._shares = dict.fromkeys(leaders, 0.0)
        if blended:
            weights = self._blender.weights(np.stack(list(self._errors.values())), self._n_rounds)
            for trial, weight in zip(blended, weights, strict=True):
                self._shares[trial.model] += weight
        return self._shares

    def _errors_of(self, trial: Trial) -> Array:
        if trial.id in self._errors:
            return self._errors[trial.id]
        return self._blender.errors(self._stored.predictions(trial)["crossfit"][self._sample])
