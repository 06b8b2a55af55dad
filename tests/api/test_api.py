import pickle
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import hpo
from hpo.api.sweeps import new_name
from tests.helpers import PATIENCE, QUICK_LIGHTGBM, make_frame

QUICK = {"trials": 1, "models": ["linear"], "workers": 1, "verbose": False}


def test_a_frame_gives_the_same_sweep_and_predictions_as_its_file(place):
    frame, options = (
        make_frame().set_index(np.arange(300)[::-1]),
        QUICK | {"models": {"lightgbm": QUICK_LIGHTGBM}, "trials": 3},
    )
    frame.to_csv("t.csv", index=False)
    result, from_file = hpo.run(frame, target="y", name="s", **options), hpo.run("t.csv", target="y", **options)
    assert result.summary["data_hash"] == from_file.summary["data_hash"]
    assert result.estimate == from_file.estimate == hpo.load("s").estimate
    assert result.leaderboard.score[0] == result.best["score"] == result.studies["lightgbm"].best_value
    place.call("predict", "s", "t.csv", "-o", "out.csv")
    expected = pd.read_csv("out.csv").y
    for rows in (frame, frame.iloc[:, ::-1], "t.csv", frame.drop(columns="y").to_numpy(), frame.to_dict("records")):
        np.testing.assert_allclose(result.predict(rows), expected)
    assert "Expect rmse" in result.report().read_text()


@pytest.mark.parametrize("labels", [("no", "yes"), (False, True), (1, 2), ("1", "2"), (0.5, 1.5)])
def test_labels_come_back_in_their_own_type(labels, place):
    frame = make_frame("binary")
    frame["y"] = [labels[int(yes)] for yes in frame.y == "yes"]
    result = hpo.run(frame, target="y", **QUICK)
    assert [(label, type(label)) for label in result.classes.tolist()] == [(label, type(label)) for label in labels]
    assert (result.predict(frame) == frame.y).mean() > 0.85
    assert np.array_equal(result.classes[result.predict_proba(frame).argmax(1)], result.predict(frame))


def test_pandas_types_keep_their_meaning_and_an_empty_row_is_still_predicted(place):
    frame = make_frame()[["colour", "shop", "y"]].assign(
        code=pd.Categorical(np.arange(300) % 5),
        when=pd.date_range("2020-01-01", periods=300, freq="7h", tz="Europe/Paris"),
        count=pd.array([None, *np.arange(299) % 7], "Int64"),
        mixed=[1, "two", None] * 100,
        waited=pd.to_timedelta(np.arange(300) % 11, "h"),
    )
    result = hpo.run(frame, target="y", **QUICK)
    kinds = {column.name: column.kind[:3] for column in result.open_model().schema.used}
    assert kinds == {
        "colour": "cat",
        "shop": "cat",
        "code": "cat",
        "when": "dat",
        "count": "num",
        "mixed": "cat",
        "waited": "num",
    }
    assert np.isfinite(predicted := result.predict(pd.DataFrame(None, range(2), list(frame)))).all()
    assert len(predicted) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "z"}, "The data frame has no column 'z'"),
        ({"target": "y", "fold": 3}, "no option 'fold'. Did you mean 'folds'"),
        ({"target": "y", "time": "soon"}, "^time: expected a duration"),
        ({"target": "y", "models": {"mlp": {"space": {"dept": 1}}}}, "Did you mean 'depth'"),
        ({"target": "y", "metric": len}, "by its import path"),
        ({}, "predict with target"),
    ],
)
def test_errors_speak_of_pythons_arguments(options, message, place):
    with pytest.raises(hpo.InputError, match=message):
        hpo.run(make_frame(), **options)


def test_a_script_without_a_guard_keeps_its_logging_random_state_signals_and_mlflow_run(place, mlflow_server):
    make_frame().to_csv("t.csv", index=False)
    printed = place.script(f"""
        import logging, os, random, signal
        import mlflow, numpy, optuna, pandas, sklearn, torch
        import hpo

        def state():
            loggers = [logging.getLogger(name) for name in ("", "optuna", "mlflow", "alembic", "sqlalchemy")]
            return (
                [(log.level, log.disabled, len(log.handlers)) for log in loggers], random.getstate(), dict(os.environ),
                numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist(), torch.get_num_threads(),
                signal.getsignal(signal.SIGINT), mlflow.get_tracking_uri(), mlflow.active_run().info.run_id,
            )

        print("once")
        mlflow.set_tracking_uri({place.settings.tracking!r})
        with mlflow.start_run():
            before, stores = state(), dict(tracking_uri={mlflow_server.url!r}, storage="sqlite:///o.db")
            models = dict(mlp=dict(space=dict(epochs=2)), lightgbm=None)
            hpo.run(pandas.read_csv("t.csv"), target="y", name="guardless", trials=2, models=models, **stores)
            result = hpo.load("guardless", home="far", **stores)
            result.predict("t.csv", "mlp"), result.predict("t.csv", "lightgbm"), result.report(), result.studies
            assert not (changed := [(old, new) for old, new in zip(before, state()) if old != new]), changed
        import lightgbm
        lightgbm.LGBMRegressor(verbosity=-1).fit([[0], [1]], [0, 1])
        """)
    assert printed.splitlines()[0] == "once"
    assert printed.count("once") == 1


def test_in_a_notebooks_kernel_an_interrupt_keeps_the_trials_and_the_same_cell_resumes(place):
    from jupyter_client.manager import start_new_kernel

    make_frame().to_csv("t.csv", index=False)
    cell = "import hpo; result = hpo.run('t.csv', target='y', name='s', models=['lightgbm'], {})"
    manager, client = start_new_kernel()
    try:
        sent = client.execute(cell.format("time='10m'"))
        place.wait_for(lambda storage: storage.trials.count("complete"))
        manager.interrupt_kernel()
        # A kernel that starts slowly is greeted several times, and its answers to that come first.
        replies = iter(lambda: client.get_shell_msg(timeout=PATIENCE), None)
        assert (
            next(r for r in replies if r["parent_header"]["msg_id"] == sent)["content"]["ename"] == "KeyboardInterrupt"
        )
        assert not place.storage().trials.count("running")
        n_trials = place.storage().trials.count("complete", "pruned") + 1
        assert (
            client.execute(cell.format(f"trials={n_trials}"), reply=True, timeout=PATIENCE)["content"]["status"] == "ok"
        )
        assert place.storage().trials.count("complete", "pruned") == n_trials
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_an_estimator_takes_words_in_a_pipeline_and_its_pickle_outlives_the_stores(place):
    frame = make_frame("multiclass")
    x, y = frame.drop(columns="y").rename(columns={"a": "target"}), frame.y
    pipeline = make_pipeline(FunctionTransformer(), hpo.SweepClassifier(**QUICK)).fit(x, y)
    assert pipeline[-1].result().best == pipeline[-1].best_
    shutil.rmtree(place.settings.home)
    copy = pickle.loads(pickle.dumps(pipeline))
    assert copy.score(x, y) > 0.8
    assert list(copy.classes_[copy.predict_proba(x).argmax(1)]) == list(copy.predict(x))
    assert hpo.SweepClassifier(**QUICK).fit(x, y).best_["score"] == pipeline[-1].best_["score"]  # in a home made anew


def test_unnamed_sweeps_that_start_together_get_different_names():
    assert len({new_name("y") for _ in range(5000)}) == 5000
