"""A stored sweep's code runs only where its operator allowed it."""

import pytest

from hpo.errors import InputError
from hpo.tabular.spec.code import check_code, trust_of
from hpo.tabular.spec.load import load_spec
from hpo.trust import NotAllowedError, Trust
from tests.helpers import Place
from trainers.custom import load_object

MINE = """
import os
from os import getcwd
from sklearn.linear_model import Ridge

open(f"imported-by-{os.environ.get('WHO')}", "w").close()

class Mine(Ridge):
    pass

def closeness(y, predicted):
    return -abs(y - predicted).mean()
"""
OWN = {"own": {"estimator": "mine.Mine", "space": {"alpha": [1.0, 2.0]}}}


def elsewhere(place, **env):
    settings = place.settings
    return Place(
        place.folder,
        {"HPO_HOME": "other", "OPTUNA_STORAGE": settings.storage, "MLFLOW_TRACKING_URI": settings.tracking} | env,
    )


@pytest.mark.parametrize("settings", [{"models": OWN}, {"metric": "max:mine.closeness"}], ids=["model", "metric"])
def test_a_worker_refuses_code_until_it_is_allowed(settings, place):
    (place.folder / "mine.py").write_text(MINE)
    place.run("submit", place.sweep_file(budget={"trials": 2}, **settings))
    assert "--allow mine" in place.run("worker", "s", "--allow", "min,sklearn", code=2, WHO="worker").stderr
    assert not (place.folder / "imported-by-worker").exists()
    said = place.run("worker", "s", HPO_ALLOW="mine").stderr
    assert [line for line in said.splitlines() if not line.startswith(("Worker ", "s/"))] == []  # none of Optuna's
    summary = place.json("status", "s")
    assert summary["trials"]["complete"] == 2
    assert summary["best"]["score"] == (max if "metric" in settings else min)(t.score for t in place.storage().ranked())
    assert summary["estimate"]["low"] < summary["estimate"]["score"] < summary["estimate"]["high"]


def test_a_worker_runs_what_it_may_and_a_reader_elsewhere_must_allow_the_rest(place):
    (place.folder / "mine.py").write_text(MINE)
    sweep = place.sweep_file(budget={"trials": 2}, models=OWN | {"linear": None})
    place.run("submit", sweep)
    assert "not allowed here" in place.run("worker", "s", WHO="stranger").stderr
    assert {trial.model for trial in place.storage().ranked()} == {"linear"}
    place.run("run", sweep, "--trials", 3)
    other, predict = elsewhere(place, WHO="stranger"), ["predict", "s", "t.csv", "-o", "out.csv", "--model", "own"]
    assert "--allow mine" in other.run(*predict, code=2).stderr
    assert not (place.folder / "imported-by-stranger").exists()
    other.run(*predict, "--allow", "mine")


def test_an_allowed_module_is_no_door_to_others(bare, monkeypatch):
    (bare.folder / "mine.py").write_text(MINE)
    monkeypatch.syspath_prepend(bare.folder)
    for path in ("mine.getcwd", "mine.os.getcwd"):
        with pytest.raises(ImportError):
            load_object(path)
    with pytest.raises(NotAllowedError):
        Trust(("mine",)).require(["mine_too.Model"])


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"estimator": "sklearn.linear_model.Rigde"}, "Cannot import sklearn.linear_model.Rigde"),
        ({"estimator": "sklearn.linear_model.Ridge", "space": {"alhpa": 1}}, "Did you mean 'alpha'"),
        ({"trainer": "sklearn.linear_model.Ridge"}, "no method state"),
        ({"estimator": "Ridge"}, "line 1: models.own.estimator: expected an import path"),
        ({"estimator": "a.B", "space": {"sizes": [[1, 2]]}}, "models.own.space.sizes: expected a number"),
    ],
)
def test_slips_are_errors_before_any_training(model, message, bare):
    path = bare.folder / bare.sweep_file(models={"own": model}, task="regression")

    def check():
        spec = load_spec(path, {"task": "regression"})
        check_code(spec, trust_of(spec, path))

    with pytest.raises(InputError, match=message):
        check()
