"""The estimate must not flatter, however many trials it chooses among."""

import numpy as np
import pandas as pd
import pytest

from hpo.tabular.data.table import Rows
from hpo.tabular.metrics import Scorer
from hpo.tabular.results.blend import Blender
from hpo.tabular.results.estimate import build_ensemble, interval, lead
from tests.helpers import prepared, train
from trainers import FAMILIES


def two_classes(logits):
    p = 1 / (1 + np.exp(-logits))
    return np.stack([1 - p, p], -1)


def test_greedy_selection_finds_members_that_cancel_and_leaves_out_a_bad_one():
    rng = np.random.default_rng(0)
    y, error = rng.normal(size=(2, 500))
    blender = Blender(Scorer("rmse"), Rows(y))
    errors = np.stack([blender.errors(p) for p in (y + error, y - 2 * error, y + 5 * rng.normal(size=500))])
    np.testing.assert_allclose(blender.weights(errors, 30), [2 / 3, 1 / 3, 0])


def test_the_tuned_threshold_corrects_probabilities_that_are_too_low():
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=4000)
    y = (rng.random(4000) < two_classes(logits)[:, 1]).astype(int)
    shy = two_classes(logits - 1.5)
    ensemble, estimate = build_ensemble(Scorer("accuracy"), Rows(y), [1], lambda _: shy)
    assert np.log(ensemble.class_weights[1] / ensemble.class_weights[0]) == pytest.approx(1.5, abs=0.4)
    assert estimate.score > (shy.argmax(1) == y).mean() + 0.03


@pytest.mark.parametrize("metric", ["accuracy", "roc_auc"])
def test_on_noise_the_interval_holds_chance_though_the_best_trial_is_far_above_it(metric):
    rng = np.random.default_rng(0)
    scorer = Scorer(metric)
    best = []
    found = []
    for _ in range(40):
        y = rng.permutation(200) % 2
        trials = two_classes(rng.normal(size=(100, 200)))
        best.append(max(scorer.score(y, p) for p in trials))
        found.append(build_ensemble(scorer, Rows(y), range(100), trials.__getitem__)[1])
    assert np.mean(best) > 0.58
    assert np.mean([e.score for e in found]) == pytest.approx(0.5, abs=0.02)
    assert np.mean([e.low <= 0.5 <= e.high for e in found]) >= 0.85


@pytest.mark.parametrize("metric", ["rmse", "mae", "r2", "log_loss", "roc_auc", "f1"])
@pytest.mark.slow
def test_the_interval_covers_the_delivered_blends_true_score_about_95_times_in_100(metric):
    rng = np.random.default_rng(1)
    scorer = Scorer(metric)
    n = 400
    covered = []
    signal = rng.normal(size=20_000)
    trials = signal + rng.normal(size=(12, 20_000)) * np.linspace(0.4, 1, 12)[:, None]
    y = signal + rng.normal(size=20_000)
    if scorer.metric.classes:
        y = (y > 0).astype(int)
        trials = two_classes(1.5 * trials)
    for _ in range(100):
        rows = rng.choice(20_000, n)
        ensemble, estimate = build_ensemble(scorer, Rows(y[rows]), range(12), trials[:, rows].__getitem__)
        delivered = ensemble.decided(ensemble.combine(dict(enumerate(trials))))
        covered.append(estimate.low <= scorer.metric.measure(y, delivered, None) <= estimate.high)
    assert 0.88 <= np.mean(covered) <= 0.99


def test_a_perfect_score_still_has_an_interval():
    y = np.arange(50) % 2
    found = interval(Scorer("accuracy"), Rows(y), np.eye(2)[y])
    assert (found.score, round(found.low, 2), round(found.high, 2)) == (1, 0.92, 1)


@pytest.mark.slow
def test_with_real_early_stopping_on_noise_the_estimate_stays_at_chance(tmp_path):
    rng = np.random.default_rng(0)
    scorer = Scorer("roc_auc")
    scores = []
    estimates = []
    for seed in range(12):
        frame = pd.DataFrame(rng.normal(size=(200, 6)), columns=list("abcdef")).assign(y=rng.permutation(200) % 2)
        found = prepared(tmp_path, frame, metric="roc_auc")
        problem = found.table.problem(found.shape, scorer)
        crossfit = []
        cv = []
        for i in range(4):
            params = {"n_estimators": 25, "feature_fraction": 0.3, "min_data_in_leaf": 3, "learning_rate": 0.3}
            monitors = train("lightgbm", problem, tmp_path / f"{seed}-{i}", params, seed=10 * i).monitors
            crossfit.append(found.table.out_of_fold([monitor.crossfit for monitor in monitors]))
            cv.append(1 - np.mean([monitor.best_loss for monitor in monitors]))
        scores.append(max(cv))
        estimates.append(build_ensemble(scorer, Rows(problem.y), range(4), crossfit.__getitem__)[1])
    assert np.mean(scores) > 0.57
    assert np.mean([e.score for e in estimates]) == pytest.approx(0.5, abs=0.035)
    assert sum(e.low <= 0.5 <= e.high for e in estimates) >= 10


@pytest.mark.slow
def test_with_real_models_the_interval_covers_the_score_on_new_rows(tmp_path):
    rng = np.random.default_rng(0)
    scorer = Scorer("rmse")
    covered = []

    def draw(n):
        x = rng.normal(size=(n, 4)).astype(np.float32)
        return x, x[:, 0] + np.abs(x[:, 1]) + rng.normal(size=n)

    new_x, new_y = draw(5000)
    for seed in range(30):
        x, y = draw(400)
        found = prepared(tmp_path, pd.DataFrame(x, columns=list("abcd")).assign(y=y))
        problem = found.table.problem(found.shape, scorer)
        models = {"linear": {}, "lightgbm": {"num_leaves": 4, "learning_rate": 0.2, "n_estimators": 60}}
        runs = {i: (m, train(m, problem, tmp_path / f"{seed}{m}", p)) for i, (m, p) in enumerate(models.items())}
        crossfit = [found.table.out_of_fold([each.crossfit for each in run.monitors]) for _, run in runs.values()]
        ensemble, estimate = build_ensemble(scorer, Rows(y), [0, 1], crossfit.__getitem__)
        delivered = ensemble.combine({i: FAMILIES[m].load(run.folder)(new_x) for i, (m, run) in runs.items()})
        covered.append(estimate.low <= scorer.score(new_y, delivered) <= estimate.high)
    assert sum(covered) >= 25


@pytest.mark.parametrize("time_ordered", [False, True])
def test_the_interval_holds_when_errors_come_in_groups_or_periods_and_would_not_by_rows(time_ordered):
    rng = np.random.default_rng(0)
    scorer = Scorer("mse")
    groups = np.arange(2000) // 50
    covered = []
    for _ in range(100):
        y = rng.normal(size=40)[groups] + 0.3 * rng.normal(size=2000)
        ways = (Rows(y, groups=groups, time_ordered=time_ordered), Rows(y))
        found = [interval(scorer, rows, np.zeros(2000)) for rows in ways]
        covered.append([each.low <= 1.09 <= each.high for each in found])
    aware, naive = np.mean(covered, 0)
    assert aware >= 0.87
    assert naive < 0.4


def test_a_group_has_no_say_in_the_blend_that_predicts_it():
    rng = np.random.default_rng(0)
    groups = np.arange(500) // 50
    scores = []
    for _ in range(30):  # each trial's error is one number for each group, so choosing on its other rows would flatter
        y = np.zeros(500)
        trials = rng.normal(size=(60, 10))[:, groups]
        ways = (Rows(y, groups=groups), Rows(y))
        scores.append([build_ensemble(Scorer("mse"), rows, range(60), trials.__getitem__)[1].score for rows in ways])
    aware, naive = np.mean(scores, 0)
    assert aware > 1 / 30  # the least that 30 independent picks can expect
    assert naive < aware / 5


def test_in_time_the_blend_that_predicts_a_period_is_chosen_before_it():
    times = np.arange(120)
    y = np.zeros(120)
    trials = [np.where(times < 20, 0.0, 1.0), np.where(times < 20, 9.0, 0.0)]  # the second is perfect, but only later
    _, estimate = build_ensemble(
        Scorer("mae"), Rows(y, groups=times, time_ordered=True), [0, 1], trials.__getitem__, times >= 20
    )
    assert estimate.score == 1


def test_a_lead_is_paired_so_a_small_steady_one_is_clear_and_an_equal_model_is_not():
    rng = np.random.default_rng(0)
    scorer = Scorer("mae")
    y, error, other = rng.normal(size=(3, 500))
    steady = lead(scorer, Rows(y), y + error, y + 1.01 * error)
    assert steady.score == pytest.approx(0.01 * np.abs(error).mean())
    assert steady.low > 0
    equal = lead(scorer, Rows(y), y + error, y + other)
    assert equal.low < 0 < equal.high


@pytest.mark.parametrize("metric", ["rmse", "mae", "r2"])
@pytest.mark.parametrize("unit", [1e300, 1e-300])
def test_the_blend_its_interval_and_a_lead_follow_the_targets_unit(metric, unit):
    rng = np.random.default_rng(0)
    scorer = Scorer(metric)
    y = rng.normal(size=200)
    trials = y + 0.5 * rng.normal(size=(3, 200))
    ensemble, estimate = build_ensemble(scorer, Rows(y), range(3), trials.__getitem__)
    scaled_ensemble, scaled = build_ensemble(scorer, Rows(y * unit), range(3), (trials * unit).__getitem__)
    assert scaled_ensemble == ensemble
    ahead = lead(scorer, Rows(y), trials[0], trials[1])
    scaled_ahead = lead(scorer, Rows(y * unit), trials[0] * unit, trials[1] * unit)
    factor = 1 if metric == "r2" else unit
    for plain, changed in ((estimate, scaled), (ahead, scaled_ahead)):
        assert {name: value / factor for name, value in changed} == pytest.approx(dict(plain))


@pytest.mark.parametrize("unit", [1e300, 1e-300])
def test_an_mse_that_no_float_can_hold_is_refused(unit):
    with pytest.raises(ValueError, match="Use the metric rmse"):
        Scorer("mse").check_target(np.arange(5) * unit)
