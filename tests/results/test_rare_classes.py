"""Where a class is rare, an interval either covers the true score or is withheld with the reason."""

import numpy as np
import pandas as pd
import pytest

from hpo.scores import Interval, spell_interval
from hpo.tabular.data.table import Rows
from hpo.tabular.metrics import Scorer
from hpo.tabular.results.estimate import build_ensemble, interval, lead
from tests.helpers import prepared, train

BY_CLASS = ["roc_auc", "average_precision", "balanced_accuracy", "f1"]


def draw(counts, rng):
    """Return classes in these numbers, and the probabilities of a good model."""
    y = np.repeat(np.arange(len(counts)), counts)
    logits = 2 * (rng.normal(size=(len(y), len(counts))) + 2 * np.eye(len(counts))[y])
    p = np.exp(logits) * counts
    return y, p / p.sum(1, keepdims=True)


@pytest.mark.parametrize("metric", [*BY_CLASS, "log_loss", "accuracy"])
@pytest.mark.parametrize("counts", [(200, 3), (100, 100, 3)])
def test_three_rows_give_no_interval_where_the_score_rests_on_them(metric, counts):
    y, p = draw(counts, np.random.default_rng(0))
    rests_on_them = metric in BY_CLASS or (metric == "log_loss" and len(counts) == 2)
    for found in (interval(Scorer(metric), Rows(y), p), lead(Scorer(metric), Rows(y), p, p[::-1])):
        assert (found.low is None) == (found.high is None) == rests_on_them
        assert found.reason == ("a class has 3 of the 10 independent rows needed" if rests_on_them else None)


@pytest.mark.parametrize("metric", BY_CLASS)
@pytest.mark.parametrize("counts", [(200, 10), (100, 100, 10)])
def test_from_ten_rows_the_interval_covers(metric, counts):
    rng = np.random.default_rng(0)
    scorer = Scorer(metric)
    truth = scorer.metric.measure(*draw(np.array(counts) * 200, rng), None)
    covered = []
    for _ in range(50):
        y, p = draw(counts, rng)
        found = interval(scorer, Rows(y), p)
        covered.append(found.low <= truth <= found.high)
    assert np.mean(covered) >= 0.88


def test_repeats_groups_and_one_heavy_weight_do_not_make_a_class_common():
    y, p = draw((200, 12), np.random.default_rng(0))
    positions = np.arange(len(y))
    scorer = Scorer("roc_auc")
    assert interval(scorer, Rows(y), p).reason is None
    assert interval(scorer, Rows(y, groups=positions % 5), p).reason is None
    assert "has 3 of" in interval(scorer, Rows(y, groups=positions // 4), p).reason
    assert "worth 1 of" in interval(scorer, Rows(y, np.where(positions == 211, 100.0, 1)), p).reason


def test_with_two_positives_the_folds_calibrations_do_not_drag_the_auc_down(tmp_path):
    x = np.random.default_rng(0).normal(size=150)
    found = prepared(tmp_path, pd.DataFrame({"x": x, "y": (x >= np.sort(x)[-2]) * 1}), metric="roc_auc")
    table = found.table
    scorer = Scorer("roc_auc")
    monitors = train("linear", table.problem(found.shape, scorer), tmp_path / "m", {"alpha": 100.0}).monitors
    crossfit = table.out_of_fold([monitor.crossfit for monitor in monitors])
    _, estimate = build_ensemble(scorer, table.validated_rows, [0], lambda _: crossfit)
    assert scorer.score(table.y, crossfit) < 0.5
    assert estimate.score > 0.97
    assert (estimate.low, estimate.high) == (None, None)


def test_a_withheld_interval_is_stored_logged_and_written():
    withheld = Interval.model_validate_json(Interval(score=0.5, low=None, high=None, reason="why").model_dump_json())
    assert withheld.model_dump() == {"score": 0.5, "low": None, "high": None, "reason": "why"}
    assert list(withheld) == [("score", 0.5)]
    assert spell_interval(withheld.model_dump()) == "0.5 (no interval: why)"
    whole = {"score": 2.0, "low": 1.0, "high": 3.0}
    assert Interval(**whole).model_dump() == dict(Interval(**whole)) == whole
