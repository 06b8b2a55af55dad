"""The HTML report and its tables, from real sweeps."""

import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import sync_playwright
from sklearn.linear_model import Ridge

from hpo.errors import InputError
from hpo.report.analysis import parameter_importance
from tests.helpers import QUICK_MODELS, make_frame, open_page

HOSTILE = "<script>document.title='x'</script>$\\bad$"


def read_in_browser(path):
    """Return the page's title, its text, its charts' text, and every request that it makes."""
    requests = []

    def serve_page(route):
        requests.append(route.request.url)
        route.fulfill(path=path)

    with sync_playwright() as playwright:
        page = open_page(playwright)
        page.route("**", serve_page)
        page.goto("http://127.0.0.1/report.html")
        assert page.locator("script").count() == 0
        for chart in page.locator(".charts > svg").all():
            assert chart.bounding_box()["height"] > 200
        chart_text = " ".join(page.locator("svg text").all_text_contents())
        return page.title(), page.inner_text("body"), chart_text, requests


def test_a_regression_report_opens_with_the_answer_and_its_tables_hold_the_right_values(finished, tmp_path):
    page = tmp_path / "r.html"
    predictions = tmp_path / "p.csv"
    importances = tmp_path / "i.csv"
    options = ["-o", page, "--predictions", predictions, "--importances", importances, "--learning-curve"]
    found = finished.json("report", "s", *options)
    _, text, charts, requests = read_in_browser(page)
    assert len(requests) == 1
    assert text.index("Expect rmse") < text.index("Verdict on") < text.index("Models")
    assert f"{finished.summary['estimate']['score']:.5g}" in text
    titles = [
        "Search progress",
        "Parameter importance",
        "Loss curves: mlp",
        "best epoch",
        "Validation curve",
        "Learning curve",
        "Predicted against actual",
        "Residuals",
        "by gain",
        "by permutation",
    ]
    for title in titles:
        assert title in charts
    assert len(found["leads"]) == 2

    table = make_frame()
    saved = pd.read_csv(predictions, dtype={"id": str})
    assert list(saved.id) == list(table.id)
    assert list(saved.row) == list(range(1, 301))
    np.testing.assert_allclose(saved.y, table.y)
    rmse = np.sqrt(((saved.y - saved.predicted) ** 2).mean())
    assert rmse == pytest.approx(finished.summary["estimate"]["score"], rel=0.1)
    shares = pd.read_csv(importances, index_col="column")
    assert set(shares.index) == {"a", "b", "colour", "shop"}
    assert set(shares.columns) == set(QUICK_MODELS)
    assert set(shares.idxmax()) == {"a"}
    assert "Expected rmse" in finished.mlflow_runs(kind="sweep")[0].data.tags["mlflow.note.content"]


@pytest.mark.parametrize("task", ["binary", "multiclass"])
def test_a_report_on_classes_keeps_users_text_as_text(task, place):
    sweep = place.sweep_file(task, models=["linear", "tree"], budget={"trials": 4}, metric="f1")
    frame = make_frame(task).rename(columns={"a": HOSTILE}).replace({"y": {"yes": "=1+1<b>", "top": "=1+1<b>"}})
    frame.to_csv(place.folder / "t.csv", index=False)
    place.sweep(sweep)
    place.call("report", "s", "--predictions", "p.csv")
    title, text, charts, _ = read_in_browser(place.folder / "s.html")
    assert title == "s: sweep report"
    assert HOSTILE in text
    assert all(name in charts for name in ("Confusion", "ROC", "Calibration", "=1+1<b>", HOSTILE[:20]))
    saved = pd.read_csv(place.folder / "p.csv")
    assert "'=1+1<b>" in set(saved.predicted)
    assert (saved.y == saved.predicted).mean() > 0.75


def test_a_report_never_overwrites_the_table_from_whatever_folder(finished, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="overwrite the input"):
        finished.call("report", "s", "--predictions", finished.folder / "t.csv")


@pytest.mark.parametrize(
    "validation",
    [
        {"method": "leave_one_out"},
        {"method": "repeated_kfold", "folds": 2, "repeats": 2},
        {"method": "group", "column": "shop", "folds": 3, "holdout": 0.2},
        {"method": "time", "column": "id", "folds": 3, "holdout": 0.2},
    ],
    ids=lambda validation: validation["method"],
)
def test_each_validation_method_goes_through_run_report_and_predict(validation, place):
    is_leave_one_out = validation["method"] == "leave_one_out"
    n = 40 if is_leave_one_out else 300
    models = {"lightgbm": {"space": {"n_estimators": 9}}, "linear": None}
    sweep = place.sweep_file(
        n=n, data={"weight": "w", "drop": "shop"}, validation=validation, models=models, search={"method": "grid"}
    )
    frame = make_frame(n=n).assign(w=1 + np.arange(n) % 4)
    frame.to_csv(place.folder / "t.csv", index=False)
    summary = place.sweep(sweep)
    assert summary["estimate"]["low"] < summary["estimate"]["score"] < summary["baseline"] * 0.6
    assert bool(summary["test"]) == ("holdout" in validation)
    report = json.loads(
        place.call("report", "s", "--model", "linear", "--predictions", "p.csv", "--learning-curve", "--json")
    )
    x = frame[["a", "b"]].assign(gap=frame.b.isna()).fillna(frame.b.mean()).join(pd.get_dummies(frame.colour))
    slope = Ridge().fit(x.assign(a=x.a / x.a.std()), frame.y, frame.w / frame.w.mean()).coef_[0] / x.a.std()
    assert report["coefficients"]["a"] == [pytest.approx(slope, abs=0.5)]
    saved = pd.read_csv(place.folder / "p.csv")
    saved["w"] = frame.w[saved.row - 1].to_numpy()
    saved["squared_error"] = (saved.y - saved.predicted) ** 2
    folds = [saved] if is_leave_one_out else [fold for _, fold in saved.groupby("fold")]
    fold_scores = [np.average(fold.squared_error, weights=fold.w) ** 0.5 for fold in folds]
    score = json.loads(place.call("best", "s", "--model", "linear", "--json"))["score"]
    assert score == pytest.approx(np.mean(fold_scores))
    place.call("predict", "s", "t.csv", "-o", "out.csv")
    assert np.corrcoef(pd.read_csv(place.folder / "out.csv").y, frame.y)[0, 1] > 0.85


def test_in_time_with_a_huge_unit_coefficients_are_the_users_and_rare_levels_stay_private(place):
    rng = np.random.default_rng(0)
    n = 600
    frame = pd.DataFrame({"t": np.arange(n), "a": rng.normal(size=n), "colour": rng.choice(["red", "blue"], n)})
    frame["email"] = [f"person{i}@example.org" for i in rng.integers(100, size=n)]
    frame["late"] = rng.normal(size=n) * (frame.t >= 500)  # only the refit can learn it
    frame["y"] = 1e300 * (7 + 3 * frame.a + frame.late + 0.1 * rng.normal(size=n))
    sweep = place.sweep_file(
        data={"categorical": ["email"], "drop": ["t"]},
        validation={"method": "time", "column": "t"},
        models=["linear", "tree"],
        search={"method": "grid"},
    )
    frame.to_csv(place.folder / "t.csv", index=False)
    summary = place.sweep(sweep)
    assert 0 < summary["estimate"]["low"] < summary["estimate"]["high"] < summary["baseline"] < 4e300
    printed = place.call("report", "s", "--importances", "i.csv", "--json")
    terms = json.loads(printed)["coefficients"]
    assert terms["a"] == [pytest.approx(3e300, rel=0.02)]
    assert terms["late"] == [pytest.approx(1e300, rel=0.1)]
    assert terms["(intercept)"] == [pytest.approx(7e300, rel=0.02)]
    assert "colour = red" in terms
    assert "example.org" not in printed + (place.folder / "s.html").read_text()
    # Permutation uses a model that did not train on the shuffled rows, and that one has never seen `late` vary.
    assert pd.read_csv(place.folder / "i.csv", index_col="column").linear["late"] == 0


def test_a_report_on_a_rare_class_claims_no_interval_and_tells_1_from_1_point_0(place):
    own = {
        "estimator": "sklearn.tree.DecisionTreeClassifier",
        "space": {"max_features": [1, 0.5, 1.0], "max_depth": [1, 2]},
    }
    sweep = place.sweep_file(models={"linear": None, "own": own}, search={"method": "grid"}, metric="roc_auc")
    frame = make_frame(n=150)
    frame.assign(y=(frame.a.rank() > 147).astype(int)).to_csv(place.folder / "t.csv", index=False)
    estimate = place.sweep(sweep)["estimate"]
    assert (estimate["low"], estimate["high"]) == (None, None)
    assert place.mlflow_runs(kind="sweep")[0].data.metrics == {"estimate/score": estimate["score"]}
    logged = [run.data.params.get("max_features") for run in place.mlflow_runs()]
    assert sorted(filter(None, logged)) == ["0.5", "0.5", "1", "1", "1.0", "1.0"]
    assert {trial.params["max_features"] for trial in place.optuna_trials("own")} == {"1", "0.5", "1.0"}
    report = json.loads(place.call("report", "s", "--model", "own/5", "--json"))
    assert "no interval: a class has 3 of the 10" in report["answer"][0]
    assert "cannot be told from noise" in report["answer"][1]
    assert "<td>max_features</td><td>1.0</td>" in (place.folder / "s.html").read_text()


def test_importance_names_only_parameters_that_every_trial_has_however_many_there_are():
    rng = np.random.default_rng(0)
    trials = [
        SimpleNamespace(params=dict(zip("abc", rng.random(3).tolist(), strict=True)), score=i) for i in range(1000)
    ]
    del trials[1].params["c"]  # importance looks at every second trial
    assert set(parameter_importance(trials, "rmse")) == {"a", "b"}
