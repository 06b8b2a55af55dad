"""How one study chooses its parameters."""

import math
from dataclasses import replace

import numpy as np
import pytest
from optuna.distributions import json_to_distribution

from hpo.search import pruners
from hpo.search.history import History
from hpo.search.searcher import Searcher
from hpo.storage.trials import Configuration, Goal, Trial
from hpo.tabular.plans import plan_studies
from hpo.tabular.spec.types import TableSpec
from trainers.contract import Feature, Shape

SHAPE = Shape(10_000, 5, 0, [Feature()] * 10)
RMSE = Goal("rmse")


def searcher_for(spec, after_trial=0):
    [plan] = plan_studies(spec, SHAPE, SHAPE.n_rows)
    return Searcher(spec, plan, History(plan, RMSE, after_trial))


def make_study(model="lightgbm", space=None, after_trial=0, first=(), **settings):
    data = {"path": "t.csv", "target": "y"}
    models = {model: {"space": space, "first": first}}
    return searcher_for(TableSpec(name="s", data=data, metric="rmse", models=models, **settings), after_trial)


def trial(number=0, state="complete", **fields):
    defaults = {"params": {}, "worker": "w", "owner": "o", "started": 0, "cost": 1, "seconds": 1}
    return Trial(id=number + 1, model="lightgbm", number=number, state=state, **defaults | fields)


def search(study, n_trials, outcome=lambda params: {"score": 1.0}, allowance=math.inf):
    trials = []
    while len(trials) < n_trials and (proposal := study.propose(allowance)):
        known = {"params": proposal.params, "start": proposal.start, "cost": proposal.cost, "seconds": proposal.cost}
        trials.append(trial(len(trials), **known | outcome(proposal.params)))
        study.history.put(trials[-1])
    return trials


def test_first_configurations_come_first_and_respect_the_users_space():
    trials = search(make_study(space={"num_leaves": {"low": 2, "high": 5}, "learning_rate": 0.5}), 6)
    assert [t.start for t in trials] == [0, 1, 2, 3, None, None]
    assert all(t.params["num_leaves"] <= 5 and t.params["learning_rate"] == 0.5 for t in trials)


@pytest.mark.parametrize("method", ["tpe", "gp", "random", "grid"])
def test_a_finite_space_is_tried_once_each_and_then_exhausted(method):
    study = make_study("linear", {"alpha": [1, 2, 3, 4], "scaling": ["robust", "standard"]}, search={"method": method})
    cells = [(t.params["alpha"], t.params["scaling"]) for t in search(study, 50)]
    assert len(cells) == len(set(cells)) == 8
    assert study.is_exhausted


def test_the_sampler_homes_in():
    def outcome(params):
        return {"score": 1 + abs(params["feature_fraction"] - 0.8)}

    late = search(make_study(), 60, outcome)[40:]
    assert np.median([abs(t.params["feature_fraction"] - 0.8) for t in late]) < 0.1  # at random, 0.23


def test_divergence_teaches_the_sampler():
    def outcome(params):
        return (
            {"state": "pruned", "reason": "diverged", "stages": [0.1]}
            if params["learning_rate"] > 0.01
            else {"score": 1.0}
        )

    late = search(make_study(space={"learning_rate": {"low": 1e-3, "high": 10, "log": True}}), 60, outcome)[30:]
    assert np.mean([t.state == "pruned" for t in late]) < 0.5  # at random, 0.75


@pytest.mark.parametrize("model", ["lightgbm", "xgboost", "mlp"])
def test_trials_are_sized_for_their_allowance(model):
    assert max(t.cost for t in search(make_study(model), 10)) > 6
    assert max(t.cost for t in search(make_study(model), 10, allowance=3)[:3]) <= 3


def test_history_outside_a_changed_space_is_kept_from_the_sampler_without_harm():
    old = search(make_study("mlp", {"optimizer": ["sgd", "adam"]}), 12)
    study = make_study("mlp", {"optimizer": ["adamw", "sgd"]})
    for each in old:
        study.history.put(each)
    assert study.propose(math.inf).params["optimizer"] in ("adamw", "sgd")


def test_a_study_is_given_up_after_three_errors_but_not_for_an_earlier_runs():
    studies = [make_study(after_trial=after_trial) for after_trial in (0, 1)]
    for study in studies:
        for i in range(3):
            study.history.put(trial(i, "failed", ended=1))
    assert [study.history.is_broken for study in studies] == [True, False]


def test_racing_compares_the_same_folds_so_an_easy_first_fold_shields_nobody():
    leaders = [trial(stages=[1.0, 2.0, 3.0]), trial(stages=[1.1, 2.0, 3.0])]
    assert pruners.race(leaders, RMSE) == pytest.approx([1.1 * 1.015 + 0.05, 2.03, 3.045])
    assert pruners.race([trial(stages=[0.9, 0.8])], Goal("roc_auc", maximise=True)) == pytest.approx([0.103, 0.206])
    assert pruners.race([], RMSE) == []


def test_the_median_rule_waits_for_five_trials():
    trials = [trial(stages=[float(i), i + 1.0]) for i in range(5)]
    assert (pruners.median(trials[:4], RMSE), pruners.median(trials, RMSE)) == ([], [2, 3])
    for pruning, expected in (("median", [2, 3]), (False, [])):
        study = make_study(search={"pruning": pruning})
        for i, each in enumerate(trials):
            study.history.put(replace(each, id=i, score=1.0))
        assert study.pruning_limits(Configuration(params={}, cost=1)) == expected


def test_the_gaussian_process_homes_in():
    study = make_study(
        "linear", {"alpha": {"low": 1e-3, "high": 1e3, "log": True}}, search={"method": "gp"}, budget={"trials": 12}
    )
    late = search(study, 12, lambda params: {"score": 1 + (math.log10(params["alpha"]) + 1) ** 2})[8:]
    assert np.median([abs(math.log10(t.params["alpha"]) + 1) for t in late]) < 0.2  # at random, 1.5


def test_greedy_tunes_one_parameter_at_a_time_in_order_and_keeps_the_best():
    study = make_study(
        space={"max_depth": [3, 5, 7], "num_leaves": [10, 30, 90], "lambda_l1": {"low": 0, "high": 1}},
        search={"method": "greedy"},
    )
    trials = search(
        study, 99, lambda p: {"score": abs(p["max_depth"] - 5) + abs(p["num_leaves"] - 80) + abs(p["lambda_l1"] - 0.7)}
    )
    assert [(t.params["max_depth"], t.params["num_leaves"], t.params["lambda_l1"]) for t in trials] == [
        (3, 30, 0), (5, 30, 0), (7, 30, 0), (5, 10, 0), (5, 90, 0),
        (5, 90, 0.25), (5, 90, 0.5), (5, 90, 0.75), (5, 90, 1)
    ]  # fmt: skip
    assert study.propose(math.inf) is None


def test_greedy_waits_for_a_parameters_trials_before_it_moves_on():
    study = make_study(space={"max_depth": [3, 5], "num_leaves": [10, 30]}, search={"method": "greedy"})
    running = search(study, 99, lambda params: {"state": "running"})
    assert len(running) == 2
    for each, score in zip(running, (2.0, 1.0), strict=True):
        study.history.put(replace(each, state="complete", score=score))
    assert study.propose(math.inf).params == running[1].params | {"num_leaves": 10}


def test_the_users_first_configurations_run_first_exactly_as_given_and_once():
    study = make_study(space={"max_bin": 63}, first=[{"num_leaves": 2000, "eta": 0.001}, {"subsample": 0.5}])
    trials = search(study, 6, allowance=0.01)
    wanted = {"num_leaves": 2000, "learning_rate": 0.001, "max_bin": 63, "lambda_l2": 0, "feature_fraction": 1}
    assert wanted.items() <= trials[0].params.items()
    assert [t.params["bagging_fraction"] == 0.5 for t in trials] == [False, True, False, False, False, False]
    assert "num_leaves" not in study.sampler.stored_form(
        trials[0].params
    )  # Optuna cannot hold a value outside its range


@pytest.mark.parametrize("method", ["tpe", "gp", "random", "grid", "greedy"])
def test_one_as_a_whole_number_a_fraction_and_a_truth_are_three_values_for_an_own_model(method):
    choices = [1, 0.5, 1.0, True]
    forest = {"estimator": "sklearn.ensemble.RandomForestRegressor", "space": {"max_features": [*choices, 1.0]}}
    spec = TableSpec(
        name="s",
        data={"path": "t.csv", "target": "y"},
        metric="rmse",
        models={"own": forest},
        search={"method": method},
    )
    study = searcher_for(TableSpec.model_validate_json(spec.model_dump_json()))
    trials = search(study, 20)
    assert sorted(repr(t.params["max_features"]) for t in trials) == sorted(map(repr, choices))
    for each in trials:
        position, distribution = study.sampler.stored_form(each.params)["max_features"]
        shown = json_to_distribution(distribution).to_external_repr(position)
        assert shown == repr(each.params["max_features"])


@pytest.mark.parametrize(
    ("space", "relative"),
    [
        ({"penalty": "lasso"}, True),
        ({"penalty": "lasso", "alpha": 0.1}, False),
        ({"alpha": 0.1, "penalty": "lasso"}, False),
    ],
)
def test_the_built_in_lasso_range_has_no_unit_and_a_users_alpha_keeps_its_own(space, relative):
    assert make_study("linear", space).propose(math.inf).params["relative_alpha"] is relative
