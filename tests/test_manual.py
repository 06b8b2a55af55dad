"""The manual's commands and every file in sweeps/, as a user would run them."""

import json
import re
import shlex
import signal

import jsonschema
import numpy as np
import pandas as pd
import pytest
from ruamel.yaml import YAML
from sklearn.datasets import load_breast_cancer

from hpo.tabular.spec.json_schema import json_schema
from tests.helpers import PATIENCE, ROOT, make_frame, snippets
from trainers import checkpoint

pytestmark = pytest.mark.slow
SWEEPS = ROOT / "sweeps"
KEPT = ["HouseStyle", "ExterQual", "KitchenQual", "Neighborhood", "LotArea", "LotFrontage", "CentralAir", "Fireplaces"]


def houses(n=120):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(n, 15))).add_prefix("x")
    frame[KEPT] = rng.integers(9, size=(n, 8))
    frame[KEPT[:4]] = rng.choice(["good", "poor"], (n, 4))
    return frame.assign(Id=range(1, n + 1), SalePrice=np.exp(12 + 0.3 * frame.x0 + 0.05 * rng.normal(size=n)).round())


def cars():
    frame = make_frame(n=120).rename(columns={"id": "SaleID", "y": "price"})
    return frame.assign(regDate=20040402 + np.arange(120) % 9, creatDate=20160404 + np.arange(120) % 7)


def hpo_commands(page):
    """Return the arguments of each `hpo` command in a page's shell blocks."""
    lines = [line for block in snippets(page, "sh") for line in block.splitlines()]
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("hpo ")]


def prose(path):
    """Return a page's text without its code blocks."""
    return re.sub(r"^```.*?^```", "", path.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(path):
    """Return the anchor that GitHub gives each heading of a page."""
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *(ROOT / "docs").rglob("*.md")]:
        for link in re.findall(r"\]\((?!https?://)([^)]+)\)", prose(page)):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name} links to {link}"
            assert not anchor or anchor in anchors(target), f"{page.name} links to {link}"


def test_every_sweep_file_is_run_below_and_fits_the_json_schema():
    names = {path.stem for path in SWEEPS.glob("*.yaml")}
    assert names == {"demo", "house-prices", "house-recipe", "house-holdout", "used-cars", "polynomial", "own-models"}
    pages = [path.relative_to(ROOT) for path in (ROOT / "docs").rglob("*.md")]
    texts = [path.read_text() for path in SWEEPS.glob("*.yaml")] + [
        text for page in pages for text in snippets(page, "yaml")
    ]
    for text in texts:
        jsonschema.validate({"data": {"target": "y"}} | YAML(typ="safe").load(text), json_schema())


@pytest.mark.parametrize(
    "wrong",
    [{"modles": []}, {"metric": "rsme"}, {"models": {"lightgbn": None}}, {"models": {"mlp": {"space": {"dropout": 2}}}},
     {"models": {"xgboost": {"space": {"num_leaves": 4}}}}, {"validation": {"method": "groups"}}],
)  # fmt: skip
def test_the_json_schema_refuses_slips(wrong):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"data": {"target": "y"}} | wrong, json_schema())


def test_getting_started_prints_what_the_page_shows_and_predicts_the_right_labels(place):
    page = "docs/getting-started.md"
    place.script(snippets(page, "python")[0])
    check, run, status, predict, report, ui = hpo_commands(page)
    assert ui == ["ui"]  # the README's test runs this command

    shown = [line for line in snippets(page, "text")[0].splitlines() if line != "..."]
    assert set(shown) <= set(place.run(*check).stdout.splitlines())

    # One trial of each model in place of the time budget, so that the machine's speed does not matter.
    assert run[-2] == "--time"
    summary = place.run(*run[:-2], "--trials", 3).stdout
    assert summary.startswith("cancer: 3 complete")
    assert "Expected log_loss" in summary
    assert place.call(*status) == summary

    place.call(*predict)
    truth = load_breast_cancer(as_frame=True).target.sample(5, random_state=0)
    assert pd.read_csv(place.folder / "predictions.csv").target.tolist() == truth.tolist()

    assert "The best single model is" in place.run(*report).stdout
    assert "worst radius" in (place.folder / "cancer.html").read_text()


def test_the_readmes_commands_and_python(place):
    houses().to_csv(place.folder / "train.csv", index=False)
    houses().drop(columns="SalePrice").to_csv(place.folder / "test.csv", index=False)
    commands = hpo_commands("README.md")
    assert commands[0][-2:] == ["--time", "60s"]
    commands[0][-2:] = ["--trials", "1"]
    assert [command[0] for command in commands] == ["run", "predict", "report", "export", "ui"]
    place.run(*commands[0])
    for command in commands[1:-1]:
        place.call(*command)
    assert list(pd.read_csv(place.folder / "submission.csv")) == ["Id", "SalePrice"]
    ui = place.start(*commands[-1])
    assert "http://127.0.0.1" in ui.stdout.readline()
    ui.send_signal(signal.SIGINT)
    assert ui.wait(PATIENCE) == 130
    code = "".join(snippets("README.md", "python") + snippets("docs/python.md", "python"))
    assert place.script(code.replace('time="60s"', "trials=1") + "print(len(predictions))").endswith("120\n")


def test_the_demo_and_the_house_sweeps(place):
    houses().to_csv(place.folder / "t.csv", index=False)
    for name, target in (("demo", ["--target", "CentralAir"]), ("house-prices", []), ("house-holdout", [])):
        assert place.sweep(SWEEPS / f"{name}.yaml", "--data", "t.csv", "--trials", 2, *target)["estimate"]


def test_the_house_recipe_is_that_network_on_those_columns(place):
    houses().to_csv(place.folder / "t.csv", index=False)
    run_id = place.json("run", SWEEPS / "house-recipe.yaml", "--data", "t.csv", "--time", "6s")["best"]["run_id"]
    (state,) = checkpoint.load_folds(
        place.settings.home / "artifacts/house-recipe" / run_id / "artifacts/checkpoint/fold0"
    )
    assert [state[f"w{i}"].shape for i in range(5)] == [(128, 10 + 4 + 8), (256, 128), (128, 256), (64, 128), (1, 64)]


def test_the_used_car_sweep_starts_with_the_given_trial_and_runs_every_model(place):
    cars().to_csv(place.folder / "t.csv", index=False)
    summary = place.sweep(SWEEPS / "used-cars.yaml", "--data", "t.csv", "--trials", 7, "--folds", 2)
    first = place.storage("used-cars").trials[1]
    assert (first.name, first.params["num_leaves"], first.params["lambda_l1"]) == ("lightgbm/0", 64, 0.5)
    assert all(model["best"] for model in summary["models"])
    place.call("predict", "used-cars", "t.csv", "-o", "out.csv")
    assert list(pd.read_csv(place.folder / "out.csv")) == ["SaleID", "price"]


def test_the_polynomial_example(place):
    place.script(snippets("docs/examples/polynomial.md", "python")[0])
    found = {}
    for name, table in (("many", "polynomial.csv"), ("few", "polynomial-30.csv")):
        place.sweep(SWEEPS / "polynomial.yaml", "--data", table, "--name", name)
        found[name] = {trial["params"]["degree"]: trial for trial in json.loads(place.call("trials", name, "--json"))}
    assert [found["many"][degree]["fit"] for degree in (1, 2, 3)] == ["underfit", "underfit", "good fit"]
    assert [found["few"][degree]["fit"] for degree in (1, 3, 15)] == ["underfit", "good fit", "overfit"]
    assert found["many"][3]["score"] == pytest.approx(0.01, rel=0.15)
    terms = json.loads(place.call("report", "many", "--model", f"linear/{found['many'][3]['number']}", "--json"))[
        "coefficients"
    ]
    assert list(terms) == ["(intercept)", "x", "x^2", "x^3"]
    np.testing.assert_allclose(np.ravel([*terms.values()]), [5, 1.2, -3.4 / 2, 5.6 / 6], atol=0.02)


def test_users_own_models_and_metric_get_the_same_folds_tracking_and_prediction(place):
    (frame := make_frame()).to_csv(place.folder / "t.csv", index=False)
    summary = place.json("run", SWEEPS / "own-models.yaml", "--data", "t.csv", "--trials", 3, "--folds", 2)
    assert all(model["best"]["score"] < summary["baseline"] / 2 for model in summary["models"])
    run = next(run for run in place.mlflow_runs("own-models") if run.data.tags["model"] == "net")
    assert len(place.mlflow.get_metric_history(run.info.run_id, "fold1/valid_loss")) >= 16
    for model in ("net", "catboost"):
        place.run("predict", "own-models", "t.csv", "-o", "out.csv", "--model", model)
        assert np.corrcoef(pd.read_csv(place.folder / "out.csv").y, frame.y)[0, 1] > 0.9
    assert (SWEEPS / "own_net.py").read_text() in snippets("docs/own-models.md", "python")
