import pytest
from sklearn.utils.estimator_checks import check_estimator

import hpo


@pytest.mark.parametrize("kind", [hpo.SweepRegressor, hpo.SweepClassifier])
def test_scikit_learns_estimator_checks_pass(kind, place):
    results = check_estimator(kind(trials=1, models=["linear"], folds=2, workers=1), on_fail=None, on_skip=None)
    assert {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"} == {}
    assert sum(r["status"] == "passed" for r in results) > 45
