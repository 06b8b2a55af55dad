"""A trial validated in time delivers a model that has trained on the newest rows."""

import time
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file

from hpo.runtime.trial import run_trial
from hpo.storage.layout import CHECKPOINT
from hpo.tabular.plans import plan_studies
from hpo.tabular.trial import PREDICTIONS
from tests.helpers import prepared
from tests.search.test_large_tables import make_job
from trainers import FAMILIES, pipeline

pytestmark = pytest.mark.slow
NOISE = 0.3


def daily(jump=0.0, n=750):
    """Return a table whose target jumps on day 500. With a holdout of a fifth, that begins the last fold."""
    rng = np.random.default_rng(0)
    a = rng.normal(size=n)
    y = a + NOISE * rng.normal(size=n) + jump * (np.arange(n) >= 500)
    return pd.DataFrame({"day": pd.date_range("2020-01-01", periods=n), "a": a, "y": y})


def first_job(folder, frame, model):
    folder.mkdir(exist_ok=True)
    found = prepared(
        folder, frame, validation__method="time", validation__column="day", validation__holdout=0.2, models=[model]
    )
    [plan] = plan_studies(found.spec, found.shape, len(frame))
    return found.table, make_job(folder, found, model, params=plan.moved_inside(plan.portfolio[0]))


@pytest.mark.parametrize("model", FAMILIES)
def test_after_a_jump_in_the_newest_period_later_rows_are_predicted_near_the_noise(model, tmp_path):
    table, job = first_job(tmp_path, daily(jump=20), model)
    outcome = run_trial(job)
    stored = load_file(job.folder / PREDICTIONS)
    np.testing.assert_array_equal(stored["test"], pipeline.load(job.folder / CHECKPOINT)(table.test_x))
    assert job.function.scorer.score(table.test_y, stored["test"]) < 4 * NOISE
    # The scores come from models that had not seen the jump.
    assert outcome.fold_scores[-1] > 18
    assert stored["crossfit"].max() < 5


@pytest.mark.parametrize("model", ["lightgbm", "linear"])
def test_without_a_break_it_learns_from_the_oldest_rows_and_the_newest_but_not_from_test_rows(model, tmp_path):
    frame = daily()
    rows = np.arange(len(frame))
    kind = np.select([rows < 100, rows >= 500], [1, 2]) * (rows % 4 == 0)
    frame = frame.assign(old=(kind == 1) * 1.0, new=(kind == 2) * 1.0, y=frame.y + 1.2 * (kind > 0))
    table, job = first_job(tmp_path / "a", frame, model)
    assert run_trial(job).reason == ""
    predict = pipeline.load(job.folder / CHECKPOINT)
    for learned in (1, 2):
        chosen = kind[: len(table.y)] == learned
        assert abs(np.mean(table.y[chosen] - predict(table.x[chosen]))) < 0.5  # or else 1.2

    _, other = first_job(tmp_path / "b", frame.assign(y=frame.y + 99 * (rows >= 600)), model)
    run_trial(other)
    np.testing.assert_array_equal(pipeline.load(other.folder / CHECKPOINT)(table.x), predict(table.x))


def test_it_says_when_it_drops_the_rows_before_a_break_and_one_outlier_is_no_break(tmp_path):
    _, broken = first_job(tmp_path / "a", daily(jump=20), "linear")
    assert run_trial(broken).reason.startswith("refitted on the newest 90 rows only")
    frame = daily()
    frame.loc[505, "y"] = 30
    _, spiked = first_job(tmp_path / "b", frame, "linear")
    assert run_trial(spiked).reason == ""


def test_the_refit_has_its_share_of_the_time_and_of_the_cost(tmp_path, monkeypatch):
    _, job = first_job(tmp_path, daily(), "linear")
    deadlines = []
    fit = pipeline.fit

    def noting(key, training, candidates):
        deadlines.append(training.deadline - time.time())
        fit(key, training, candidates)

    monkeypatch.setattr(pipeline, "fit", noting)
    run_trial(replace(job, max_seconds=1e6))
    for_folds, for_all = deadlines
    assert for_all < 1e6
    assert for_folds / for_all == pytest.approx(15 / 21, rel=0.01)  # the folds train on 1 to 5 sixths of the rows

    found = prepared(tmp_path, daily(), validation__method="time", validation__column="day", models=["linear"])
    shapes = (found.shape, replace(found.shape, n_refit_rows=0))
    plans = [plan_studies(found.spec, shape, n_validated=500)[0] for shape in shapes]
    with_refit, without = (plan.cost(plan.defaults) for plan in plans)
    assert with_refit / without == pytest.approx(21 / 15)
