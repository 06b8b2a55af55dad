"""Mix commands, copies, moves and the UIs' edits in any order, and compare the homes with a simple model of them.

The seed is fixed. To search further: HPO_TEST_SEED=7 HPO_TEST_EXAMPLES=20 pytest tests/storage/test_any_sequence.py
"""

import copy
import itertools
import json
import os
from dataclasses import dataclass, field

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from hpo.errors import InputError
from tests.helpers import Place
from tests.servers import edit_in_dashboard
from tests.storage.tools import MODELS, contents, tables_in

NAMES = ("s", "t")
MAX_HOMES = 3
choices = st.integers(0, 59)  # an index into whatever there is to choose from


@dataclass
class ExpectedSweep:
    data_seed: int
    n_trials: int
    members: set  # the models in its ensemble
    predictions: list | None  # None once the ensemble has lost a member
    studies: dict  # the present name of each model's study


@dataclass
class ExpectedHome:
    place: Place
    sweeps: dict = field(default_factory=dict)
    contents: dict | None = None  # None while a step is allowed to change it


class Homes(RuleBasedStateMachine):
    def __init__(self, template, folder, run):
        super().__init__()
        self._run = run
        self._paths = (folder / f"home{number}" for number in itertools.count())
        self._new_names = (f"renamed{number}" for number in itertools.count())
        self._old_paths = []
        self._homes = [ExpectedHome(template.copy(next(self._paths)))]
        self._remember(self._homes[0], "s", data_seed=0)

    def _remember(self, home, name, data_seed):
        """Record a sweep's new result, which must be made of its own trials."""
        storage = home.place.storage(name)
        predictions = home.place.predict(name)
        assert all(abs(value - 1000 * data_seed) < 500 for value in predictions)
        home.sweeps[name] = ExpectedSweep(
            data_seed=data_seed,
            n_trials=storage.trials.count("complete"),
            members={storage.trials[member].model for member in storage.result.ensemble.members},
            predictions=predictions,
            studies={model: study.name for model, study in storage.studies.items()},
        )

    def _change_home(self, choice):
        home = self._homes[choice % len(self._homes)]
        home.contents = None
        return home

    def _sweeps(self):
        return [(home, name) for home in self._homes for name in home.sweeps]

    def _change_sweep(self, choice):
        home, name = self._sweeps()[choice % len(self._sweeps())]
        home.contents = None
        return home, name, home.sweeps[name]

    def _resume_or_start(self, home, name, data_seed):
        known = home.sweeps.get(name)
        n_trials = (known.n_trials if known else 2) + 2
        taken = {study for sweep in home.sweeps.values() for study in sweep.studies.values()}
        needed = {f"{name}/{model}" for model in MODELS if not known or model not in known.studies}
        if (known and known.data_seed != data_seed) or needed & taken:
            with pytest.raises(InputError, match=r"the data differs|already has a study"):
                self._run(home.place, name, n_trials, data_seed)
            return
        storage = self._run(home.place, name, n_trials, data_seed)
        assert self._run.said == []
        assert storage.trials.count("complete") == n_trials
        assert storage.result.published
        run_names = [run.info.run_name for run in home.place.mlflow.search_runs([storage.runs.experiment])]
        assert len(run_names) == len(set(run_names))
        self._remember(home, name, data_seed)

    @rule(choice=choices, name=st.sampled_from(NAMES), data_seed=st.integers(0, 1))
    def run(self, choice, name, data_seed):
        self._resume_or_start(self._change_home(choice), name, data_seed)

    @precondition(_sweeps)
    @rule(choice=choices)
    def resume(self, choice):
        home, name, sweep = self._change_sweep(choice)
        self._resume_or_start(home, name, sweep.data_seed)

    @precondition(lambda self: len(self._homes) < MAX_HOMES)
    @rule(choice=choices)
    def copy_home(self, choice):
        original = self._homes[choice % len(self._homes)]
        self._homes.append(ExpectedHome(original.place.copy(next(self._paths)), copy.deepcopy(original.sweeps)))

    @rule(choice=choices)
    def move_home(self, choice):
        home = self._change_home(choice)
        self._old_paths.append(home.place.folder)
        home.place = home.place.move(next(self._paths))

    @precondition(_sweeps)
    @rule(choice=choices)
    def gc(self, choice):
        home, name, sweep = self._change_sweep(choice)
        if sweep.predictions:
            home.place.call("gc", name, "--keep", 1)
        else:
            with pytest.raises(InputError, match="missing from Optuna"):
                home.place.call("gc", name, "--keep", 1)

    @precondition(_sweeps)
    @rule(choice=choices)
    def delete(self, choice):
        home, name, _ = self._change_sweep(choice)
        home.place.call("delete", name, "--yes")
        del home.sweeps[name]

    @precondition(_sweeps)
    @rule(choice=choices, model=st.sampled_from(MODELS))
    def delete_study(self, choice, model):
        home, _, sweep = self._change_sweep(choice)
        if model in sweep.studies:
            edit_in_dashboard(home.place, sweep.studies.pop(model))
            if model in sweep.members:
                sweep.predictions = None

    @precondition(_sweeps)
    @rule(choice=choices, model=st.sampled_from(MODELS), like=st.tuples(*map(st.sampled_from, (NAMES, MODELS))))
    def rename_study(self, choice, model, like):
        """Give a study the name of any sweep's study, if that is free."""
        home, _, sweep = self._change_sweep(choice)
        taken = {study for other in home.sweeps.values() for study in other.studies.values()}
        new_name = next(self._new_names) if "/".join(like) in taken else "/".join(like)
        if model in sweep.studies:
            edit_in_dashboard(home.place, sweep.studies[model], new_name)
            sweep.studies[model] = new_name

    @precondition(_sweeps)
    @rule(choice=choices, run_choice=choices, edit=st.sampled_from(["delete", "rename"]))
    def edit_run(self, choice, run_choice, edit):
        home, name, _ = self._change_sweep(choice)
        client = home.place.mlflow
        runs = client.search_runs([home.place.storage(name).runs.experiment], order_by=["tags.kind", "run_name"])
        if runs and edit == "delete":
            client.delete_run(runs[run_choice % len(runs)].info.run_id)
        elif runs:
            client.update_run(runs[run_choice % len(runs)].info.run_id, name=next(self._new_names))

    @precondition(_sweeps)
    @rule(choice=choices, edit=st.sampled_from(["delete", "rename"]))
    def edit_experiment(self, choice, edit):
        home, name, _ = self._change_sweep(choice)
        client = home.place.mlflow
        experiment = client.get_experiment(home.place.storage(name).runs.experiment)
        if experiment.lifecycle_stage == "active" and edit == "delete":
            client.delete_experiment(experiment.experiment_id)
        elif experiment.lifecycle_stage == "active":
            client.rename_experiment(experiment.experiment_id, next(self._new_names))

    @invariant()
    def only_the_named_home_changed_and_every_sweep_predicts_as_before(self):
        assert not any(path.exists() for path in self._old_paths)
        for home in self._homes:
            if home.contents is not None:
                assert contents(home.place) == home.contents
            self._check_sweeps(home)
            home.contents = contents(home.place)

    def _check_sweeps(self, home):
        assert {found["sweep"] for found in json.loads(home.place.call("list", "--json"))} == set(home.sweeps)
        assert len(tables_in(home.place.folder)) == 2 * len(home.sweeps)  # in `work`, and in MLflow
        for name, sweep in home.sweeps.items():
            if sweep.predictions:
                assert home.place.predict(name) == sweep.predictions
            else:
                with pytest.raises(InputError, match="missing from Optuna"):
                    home.place.predict(name)


def test_any_sequence_of_commands_and_edits_loses_nothing(template, tmp_path_factory, run, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))

    @seed(int(os.environ.get("HPO_TEST_SEED", "0")))
    def machine():
        return Homes(template, tmp_path_factory.mktemp("homes"), run)

    options = settings(
        max_examples=int(os.environ.get("HPO_TEST_EXAMPLES", "3")),
        stateful_step_count=15,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(machine, settings=options)
