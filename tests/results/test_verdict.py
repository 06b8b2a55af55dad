from types import SimpleNamespace

import pytest

from hpo.tabular.verdict import judge


def trial(train, valid):
    return SimpleNamespace(train_score=train, score=valid, fold_scores=[valid - 0.01, valid + 0.01])


@pytest.mark.parametrize(
    ("metric", "constant", "best", "scores", "expected"),
    [
        ("rmse", 10, (1, 2), (1, 2), "good fit"),
        ("rmse", 10, (1, 2), (2.9, 3), "underfit"),
        ("rmse", 10, (1, 2), (0.1, 3), "overfit"),
        ("rmse", 10, (1, 9), (1, 9), "overfit"),
        ("rmse", 10, (9.8, 9.9), (9.8, 9.9), "underfit"),
        ("roc_auc", 0.5, (0.95, 0.9), (0.95, 0.9), "good fit"),
        ("roc_auc", 0.5, (0.95, 0.9), (0.8, 0.79), "underfit"),
        ("roc_auc", 0.5, (0.95, 0.9), (1, 0.79), "overfit"),
    ],
)
def test_verdicts(metric, constant, best, scores, expected):
    assert judge(trial(*scores), trial(*best), metric, constant) == expected
