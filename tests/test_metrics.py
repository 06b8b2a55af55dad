import numpy as np
import pytest
from sklearn import metrics as sk

from hpo.tabular.metrics import METRICS, Scorer, as_loss

NUMBERS = {"rmse": sk.root_mean_squared_error, "mse": sk.mean_squared_error, "mae": sk.mean_absolute_error,
           "rmsle": sk.root_mean_squared_log_error, "r2": sk.r2_score}  # fmt: skip


def class_scores(y, p, **weights):
    two = p.shape[1] == 2
    labels = p.argmax(1)
    truth, score = (y, p[:, 1]) if two else (np.eye(p.shape[1])[y], p)
    return {
        "log_loss": sk.log_loss(y, p, **weights),
        "roc_auc": sk.roc_auc_score(truth, score, **weights),
        "average_precision": sk.average_precision_score(truth, score, **weights),
        "accuracy": sk.accuracy_score(y, labels, **weights),
        "balanced_accuracy": sk.balanced_accuracy_score(y, labels, **weights),
        "f1": sk.f1_score(y, labels, average="binary" if two else "macro", **weights),
    }


@pytest.mark.parametrize("transform", ["none", "log", "log1p"])
@pytest.mark.parametrize("name", NUMBERS)
def test_regression_metrics_match_scikit_learn_in_the_original_units(name, transform):
    y, predicted = np.random.default_rng(0).gamma(2, 50, size=(2, 200))
    scorer = Scorer(name, transform)
    assert scorer.score(scorer.to_training(y), scorer.to_training(predicted)) == pytest.approx(
        NUMBERS[name](y, predicted)
    )


@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize("seed", range(5))
def test_class_metrics_match_scikit_learn_ties_included(n_classes, seed):
    rng = np.random.default_rng(seed)
    y = rng.integers(n_classes, size=200)
    p = rng.integers(1, 6, size=(200, n_classes))
    p = p / p.sum(1, keepdims=True)
    expected = class_scores(y, p)
    assert {name: METRICS[name].measure(y, p, None) for name in expected} == pytest.approx(expected)
    assert set(expected) | set(NUMBERS) == set(METRICS)


@pytest.mark.parametrize("name", METRICS)
def test_a_better_prediction_has_the_better_score_and_the_lower_stopping_loss(name):
    rng = np.random.default_rng(0)
    scorer = Scorer(name)
    y = rng.integers(2, size=300)
    noise = rng.random(300)
    good, bad = (y * (1 - share) + noise * share for share in (0.6, 0.95))
    if scorer.metric.classes:
        good, bad = (np.column_stack([1 - p, p]) for p in (good, bad))
    assert as_loss(name, scorer.score(y, good)) < as_loss(name, scorer.score(y, bad))
    assert scorer.stopping_loss(y, good) < scorer.stopping_loss(y, bad)


@pytest.mark.parametrize(("name", "at_least"), [("f1", 0.2), ("balanced_accuracy", 0.65)])
def test_a_rare_class_is_not_scored_at_a_threshold_of_one_half(name, at_least):
    rng = np.random.default_rng(0)
    p = np.minimum(rng.beta(1, 12, 5000), 0.49)
    assert Scorer(name).score((rng.random(5000) < p).astype(int), np.column_stack([1 - p, p])) > at_least


@pytest.mark.parametrize("n_classes", [0, 2, 4])
def test_weighted_metrics_match_scikit_learn(n_classes):
    rng = np.random.default_rng(0)
    w = rng.gamma(1, size=200)
    if n_classes:
        y = rng.integers(n_classes, size=200)
        p = rng.dirichlet(np.ones(n_classes), 200)
        expected = class_scores(y, p, sample_weight=w)
    else:
        y, p = rng.gamma(2, 50, size=(2, 200))
        expected = {name: measure(y, p, sample_weight=w) for name, measure in NUMBERS.items()}
    assert {name: METRICS[name].measure(y, p, w) for name in expected} == pytest.approx(expected)


def test_a_users_metric_gets_original_units_or_the_positive_probability():
    y = np.array([0, 1, 1])
    p = np.array([[0.9, 0.1], [0.4, 0.6], [0.2, 0.8]])
    assert Scorer("min:sklearn.metrics.brier_score_loss").score(y, p) == pytest.approx(0.07)
    assert Scorer("min:sklearn.metrics.max_error", "log").score(np.log([1, 10]), np.log([2, 14])) == pytest.approx(4)
    assert as_loss("max:a.b", 5) < as_loss("max:a.b", 4)
