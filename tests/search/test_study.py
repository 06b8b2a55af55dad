import math

import numpy as np
import pytest

from hpo.search import racing
from hpo.search.study import Study
from hpo.spec.types import Spec
from hpo.stores.records import Trial
from trainers.contract import Feature, Shape

SHAPE = Shape(10_000, 5, 0, [Feature()] * 10)


def make_study(model="lightgbm", space=None, after_trial=0, **settings):
    data = {"path": "t.csv", "target": "y"}
    return Study(
        Spec(name="s", data=data, metric="rmse", models={model: {"space": space}}, **settings),
        model,
        SHAPE,
        after_trial,
    )


def trial(number=0, state="complete", **fields):
    defaults = {"params": {}, "worker": "w", "owner": "o", "started": 0, "cost": 1, "seconds": 1}
    return Trial(id=number + 1, model="lightgbm", number=number, state=state, **defaults | fields)


def search(study, n_trials, outcome=lambda params: {"score": 1.0}, allowance=math.inf):
    trials = []
    while len(trials) < n_trials and (proposal := study.propose(allowance)):
        known = {"params": proposal.params, "start": proposal.start, "cost": proposal.cost, "seconds": proposal.cost}
        trials.append(trial(len(trials), **known | outcome(proposal.params)))
        study.observe(trials[-1])
    return trials


def test_first_configurations_come_first_and_respect_the_users_space():
    trials = search(make_study(space={"num_leaves": {"low": 2, "high": 5}, "learning_rate": 0.5}), 6)
    assert [t.start for t in trials] == [0, 1, 2, 3, None, None]
    assert all(t.params["num_leaves"] <= 5 and t.params["learning_rate"] == 0.5 for t in trials)


@pytest.mark.parametrize("method", ["tpe", "random", "grid"])
def test_a_finite_space_is_tried_once_each_and_then_exhausted(method):
    study = make_study("linear", {"alpha": [1, 2, 3, 4], "scaling": ["robust", "standard"]}, search={"method": method})
    cells = [(t.params["alpha"], t.params["scaling"]) for t in search(study, 50)]
    assert len(cells) == len(set(cells)) == 8
    assert study.exhausted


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
        study.observe(each)
    assert study.propose(math.inf).params["optimizer"] in ("adamw", "sgd")


def test_a_study_is_given_up_after_three_errors_but_not_for_an_earlier_runs():
    studies = [make_study(after_trial=after_trial) for after_trial in (0, 1)]
    for study in studies:
        for i in range(3):
            study.observe(trial(i, "failed", ended=1))
    assert [study.broken for study in studies] == [True, False]


def test_racing_compares_the_same_folds_so_an_easy_first_fold_shields_nobody():
    leaders = [trial(stages=[1.0, 2.0, 3.0]), trial(stages=[1.1, 2.0, 3.0])]
    assert racing.limits(leaders, "rmse") == pytest.approx([1.1 * 1.015 + 0.05, 2.03, 3.045])
    assert racing.limits([trial(stages=[0.9, 0.8])], "roc_auc") == pytest.approx([0.103, 0.206])
    assert racing.limits([], "rmse") == []
