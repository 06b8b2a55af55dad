"""A sweep's trials in memory."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

from hpo.storage.trials import State, Trial


class TrialIndex(Mapping[int, Trial]):
    """Trials by id, with lookups whose cost does not grow with the sweep. It knows nothing of the database."""

    def __init__(self, trials: Iterable[Trial] = ()) -> None:
        self.changes: list[int] = []  # trial ids, in the order that they were added or replaced
        self._by_id: dict[int, Trial] = {}
        self._by_state: defaultdict[State, dict[int, Trial]] = defaultdict(dict)
        self._unpublished: dict[int, Trial] = {}
        self._n_complete: Counter[str] = Counter()  # by study key
        for trial in trials:
            self.put(trial)

    def __getitem__(self, trial_id: int) -> Trial:
        return self._by_id[trial_id]

    def __iter__(self) -> Iterator[int]:
        return iter(self._by_id)

    def __len__(self) -> int:
        return len(self._by_id)

    def put(self, trial: Trial) -> None:
        """Add a trial, or replace the one with its id."""
        if before := self._by_id.get(trial.id):
            del self._by_state[before.state][trial.id]
            if before.state == "complete":
                self._n_complete[before.study] -= 1
        self._by_id[trial.id] = trial
        self._by_state[trial.state][trial.id] = trial
        if trial.state == "complete":
            self._n_complete[trial.study] += 1
        if trial.finished and trial.run_id is None:
            self._unpublished[trial.id] = trial
        else:
            self._unpublished.pop(trial.id, None)
        self.changes.append(trial.id)

    def having(self, *states: State) -> list[Trial]:
        """Return the trials in these states."""
        return [trial for state in states for trial in self._by_state[state].values()]

    def count(self, *states: State) -> int:
        """Return how many trials are in these states."""
        return sum(len(self._by_state[state]) for state in states)

    def count_complete(self, study_key: str) -> int:
        """Return how many of one study's trials are complete."""
        return self._n_complete[study_key]

    def unpublished(self) -> list[Trial]:
        """Return the finished trials that MLflow does not have yet, oldest first."""
        return [self._unpublished[trial_id] for trial_id in sorted(self._unpublished)]
