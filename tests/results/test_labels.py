"""With a user's own metric, labels reach the expected score, or there are none."""

import json
import textwrap

import numpy as np
import pandas as pd
import pytest

from hpo.errors import InputError
from hpo.tabular.data.table import Rows
from hpo.tabular.metrics import Scorer
from hpo.tabular.results.blend import tune
from hpo.tabular.results.ensemble import Ensemble
from hpo.tabular.results.estimate import build_ensemble, interval

METRICS = """
    import math
    import numpy as np

    COSTS = np.array([[0, 1, 2], [3, 0, 1], [20, 10, 0]])  # by true class and decision

    def cost(y, p, sample_weight=None):
        return np.average(np.where(p > 0.1, 10 * (y == 0), 100 * (y == 1)), weights=sample_weight)

    def cost_from_a_tenth(y, p):
        return np.where(p >= 0.1, 10 * (y == 0), 100 * (y == 1)).mean()

    def accuracy(y, p):
        return (y == (p.argmax(1) if p.ndim == 2 else p > 0.5)).mean()

    def cheapest_decision(y, p):
        return COSTS[y, (p @ COSTS).argmin(1)].mean()

    def with_review(y, p):
        return np.where((p > 0.1) & (p < 0.9), 1, 20 * (y != (p > 0.5))).mean()

    def surprise(y, p):
        return np.mean([-math.log(q) - math.log(1 - q) / 9 for q in np.where(y, p, 1 - p)])
"""


@pytest.fixture(autouse=True)
def own_metrics(tmp_path, monkeypatch):
    (tmp_path / "deciding.py").write_text(textwrap.dedent(METRICS))
    monkeypatch.syspath_prepend(tmp_path)


def draw(n_classes, n=2000, seed=0):
    """Return classes and their true probabilities."""
    rng = np.random.default_rng(seed)
    logits = rng.normal(size=(n, n_classes)) - np.arange(n_classes)
    p = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    return (logits + rng.gumbel(size=p.shape)).argmax(1), p


@pytest.mark.parametrize(
    ("metric", "n_classes"),
    [("min:deciding.cost", 2), ("max:deciding.accuracy", 2), ("max:deciding.accuracy", 3),
     ("min:deciding.cheapest_decision", 3)],
)  # fmt: skip
def test_labels_score_on_new_rows_what_was_promised(metric, n_classes):
    scorer = Scorer(metric)
    y, p = draw(n_classes)
    ensemble, estimate = build_ensemble(scorer, Rows(y), [0], lambda _: p)
    ensemble = Ensemble.model_validate_json(ensemble.model_dump_json())
    new_y, new_p = draw(n_classes, 50_000, seed=1)
    of_labels = scorer.score(new_y, np.eye(n_classes)[ensemble.labels(new_p)])
    assert estimate.low < of_labels < estimate.high
    assert of_labels == pytest.approx(scorer.score(new_y, new_p), rel=0.04)
    assert interval(scorer, Rows(new_y), ensemble.decided(new_p)).score == of_labels


@pytest.mark.parametrize(
    ("metric", "weights", "expected"),
    [("cost", None, [0, 0, 1]), ("cost", np.arange(1.0, 2001), [0, 0, 1]), ("cost_from_a_tenth", None, [0, 1, 1])],
)
def test_the_threshold_is_exactly_the_metrics(metric, weights, expected):
    y, p = draw(2)
    ensemble = tune(Scorer(f"min:deciding.{metric}"), {0: 1.0}, Rows(y, weights), p)
    near = np.array([0.0999999, 0.1, 0.1000001])
    assert ensemble.labels(np.column_stack([1 - near, near])).tolist() == expected


@pytest.mark.parametrize(
    ("metric", "n_classes", "reason"),
    [
        ("max:sklearn.metrics.roc_auc_score", 2, "scores the probabilities themselves"),
        ("min:sklearn.metrics.brier_score_loss", 2, "scores the probabilities themselves"),
        ("min:sklearn.metrics.log_loss", 3, "scores the probabilities themselves"),
        ("min:deciding.surprise", 2, "scores the probabilities themselves"),
        ("min:deciding.with_review", 2, "the best labels found score"),
    ],
)
def test_where_no_labels_reach_the_score_there_are_none(metric, n_classes, reason):
    scorer = Scorer(metric)
    y, p = draw(n_classes, 300)
    ensemble, estimate = build_ensemble(scorer, Rows(y), [0], lambda _: p)
    assert estimate.score == pytest.approx(scorer.score(y, p))
    with pytest.raises(InputError, match=f"{reason}.*--proba"):
        ensemble.labels(p)


def test_a_recipe_of_the_first_format_gives_the_likeliest_class_and_is_stored_as_it_was():
    stored = {"members": {"3": 1.0}, "sharpness": 1.0, "class_weights": None}
    ensemble = Ensemble(**stored)
    assert ensemble.labels(np.array([[0.8, 0.2], [0.4, 0.6]])).tolist() == [0, 1]
    assert json.loads(ensemble.model_dump_json()) == stored


def test_predict_writes_the_labels_that_were_scored_or_says_why_it_cannot(place):
    sweep = place.sweep_file("binary", n=400, models=["linear"], budget={"trials": 1})
    place.run("run", sweep, "--metric", "min:deciding.cost", "--workers", 1)
    place.call("predict", "s", "t.csv", "-o", "labels.csv")
    place.call("predict", "s", "t.csv", "-o", "proba.csv", "--proba")
    probability = pd.read_csv("proba.csv")["yes"]
    is_positive = pd.read_csv("labels.csv").y == "yes"
    assert probability[is_positive].min() < 0.4  # a missed positive costs ten times a false alarm
    assert probability[is_positive].min() > probability[~is_positive].max()

    place.run("run", sweep, "--metric", "min:deciding.with_review", "--name", "review", "--workers", 1)
    for model in ("ensemble", "linear"):
        with pytest.raises(InputError, match="gives no labels"):
            place.call("predict", "review", "t.csv", "-o", "none.csv", "--model", model)
    assert not (place.folder / "none.csv").exists()
