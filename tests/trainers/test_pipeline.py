import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from hpo.tabular.metrics import Scorer
from tests.helpers import prepared
from trainers import FAMILIES, pipeline, selection
from trainers.contract import FitContext

METHODS = ["correlation", "lasso", "tree"]


def wide(folder, n=200, signal=1.0, classes=False, **flags):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(n, 60))).add_prefix("x").assign(kind=rng.choice(list("abc"), n))
    y = signal * (frame.x7 - frame.x21 + 2.5 * (frame.kind == "a")) + 0.3 * rng.normal(size=n)
    found = prepared(folder, frame.assign(y=y > y.median() if classes else np.exp(y / 2)), **{"selection": {}} | flags)
    return found.table.problem(found.shape, Scorer(found.spec.metric)), found.schema.candidates(found.spec.selection)


def fit(model, problem, candidates, folder, **params):
    folder.mkdir()
    context = FitContext(problem, {name: p.default for name, p in FAMILIES[model].params.items()} | params, folder)
    pipeline.fit(model, context, candidates)
    return context


@pytest.mark.parametrize("classes", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_each_method_finds_the_columns_that_matter(method, classes, tmp_path):
    problem, candidates = wide(tmp_path, 600, classes=classes)
    assert selection.choose(problem, 0, candidates, method, 3) == [7, 21, 60]


def test_the_top_numbers_are_those_of_pandas_and_kept_columns_come_on_top(tmp_path):
    problem, candidates = wide(tmp_path, selection={"among": "numeric", "keep": ["x7", "x0"]})
    rows = problem.folds[2].train
    strongest = pd.DataFrame(problem.x[rows, :60]).corrwith(pd.Series(problem.y[rows])).abs().drop([0, 7]).nlargest(10)
    assert selection.choose(problem, 2, candidates, "correlation", 10) == sorted([0, 7, *strongest.index])


@pytest.mark.parametrize("method", METHODS)
def test_validation_rows_have_no_say_in_their_folds_columns(method, tmp_path):
    problem, candidates = wide(tmp_path, signal=0)
    y = problem.y.copy()
    valid = problem.folds[0].valid
    y[valid] = problem.x[valid, 33] * 100
    chosen = [[selection.choose(p, k, candidates, method, 4) for k in (0, 1)] for p in (problem, replace(problem, y=y))]
    assert chosen[0][0] == chosen[1][0]
    assert 33 in chosen[1][1]  # a fold that trains on those rows does see it


@pytest.mark.parametrize("model", ["linear", "mlp", "lightgbm"])
def test_a_checkpoint_applies_each_folds_columns_and_undoes_the_log(model, tmp_path):
    problem, candidates = wide(tmp_path)
    context = fit(model, problem, candidates, tmp_path / "m", log_target=True, select_by="correlation", select_top=5)
    for k, (fold, monitor) in enumerate(zip(problem.folds, context.monitors, strict=True)):
        with pipeline.one_fold(context.folder, k) as alone:
            np.testing.assert_allclose(pipeline.load(alone)(problem.x[fold.valid]), monitor.predictions, rtol=2e-2)
        assert (
            monitor.best_loss
            == problem.loss(problem.y[fold.valid], monitor.predictions, None)
            < problem.y[fold.valid].std()
        )


def test_the_log_helps_a_multiplicative_target(tmp_path):
    problem, candidates = wide(tmp_path)
    plain, logged = (fit("linear", problem, candidates, tmp_path / str(log), log_target=log) for log in (False, True))
    assert sum(w.best_loss for w in logged.monitors) < 0.7 * sum(w.best_loss for w in plain.monitors)


def test_a_newer_checkpoint_is_refused(tmp_path):
    (tmp_path / pipeline.LABEL).write_text(json.dumps({"format": pipeline.FORMAT + 1}))
    with pytest.raises(pipeline.NewerFormatError, match="newer version"):
        pipeline.load(tmp_path)
