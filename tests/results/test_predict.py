"""A new file is read with the column types of training, whatever it looks like."""

import csv

import numpy as np
import pandas as pd
import pytest

import hpo
from hpo.errors import InputError
from hpo.tabular.data import delimited
from tests.helpers import QUICK_MODELS, Place, make_frame

LABELS = {"low": "=cmd|'/c calc'!A1", "mid": "<=50K", "top": "-1"}


def with_codes(frame):
    return frame.assign(
        shop=frame["shop"].str[1:].astype(int), day=[f"{13 + i % 9}/0{1 + i % 3}/2024" for i in frame.index]
    )


NEW = with_codes(make_frame("multiclass", seed=1)).drop(columns="y")


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    place = Place(tmp_path_factory.mktemp("labels"))
    file = place.sweep_file(models=QUICK_MODELS, budget={"trials": 3}, data={"categorical": ["shop"], "id": "id"})
    frame = with_codes(make_frame("multiclass")).replace({"y": LABELS})
    frame.loc[0, "y"] = "rare"  # fewer rows than folds
    frame.to_csv(place.folder / "t.csv", index=False)
    assert place.sweep(file)["trials"]["complete"] == 3
    return place


@pytest.fixture
def predict(sweep, tmp_path):
    def run(frame, *options, name="new.csv", out="out.parquet", **saving):
        if name.endswith(".parquet"):
            frame.to_parquet(tmp_path / name)
        else:
            (frame.to_excel if name.endswith(".xlsx") else frame.to_csv)(tmp_path / name, index=False, **saving)
        sweep.call("predict", "s", tmp_path / name, "-o", tmp_path / out, *options)
        return pd.read_parquet(tmp_path / out) if out.endswith(".parquet") else tmp_path / out

    return run


@pytest.mark.parametrize(
    ("change", "saving"),
    [
        (lambda f: f[f.columns[::-1]].assign(extra="x", y="?"), {}),
        (lambda f: f, {"sep": ";", "decimal": ",", "encoding": "utf-16"}),
        (lambda f: f.astype({"shop": float}), {}),
        (lambda f: f.astype({"shop": float}), {"name": "new.parquet"}),
        (lambda f: f.assign(day=pd.to_datetime(f["day"], dayfirst=True)), {"name": "new.xlsx"}),
        (lambda f: f.assign(colour=f["colour"].str.upper()).rename(columns={"a": "A"}), {}),
        (lambda f: f.assign(colour=f["colour"] + "."), {}),
    ],
    ids=["reordered and extra", "another dialect", "7.0", "parquet", "xlsx", "case", "full stop"],
)
def test_the_same_rows_in_another_form_predict_the_same(predict, change, saving):
    pd.testing.assert_frame_equal(predict(change(NEW), "--proba", **saving), predict(NEW, "--proba"))


def test_one_row_batches_and_no_header_give_the_same_rows_in_order(predict, monkeypatch):
    whole = predict(NEW, "--proba")
    assert list(whole["id"]) == list(NEW["id"])
    pd.testing.assert_frame_equal(predict(NEW[:1], "--proba"), whole[:1], atol=1e-6)
    pd.testing.assert_frame_equal(predict(NEW, "--proba", "--no-header", header=False), whole)
    monkeypatch.setattr(delimited, "_BLOCK_BYTES", 2000)
    pd.testing.assert_frame_equal(predict(NEW, "--proba"), whole, atol=1e-6)


def test_after_training_with_no_header_a_first_row_that_spells_the_names_is_still_data(place):
    x = np.random.default_rng(0).integers(1, 6, (60, 2))
    np.savetxt("t.csv", np.column_stack([x, x @ [10.5, 1]]), "%g", ",")
    place.call("run", "t.csv", "--no-header", "--target", "3", "--name", "s", "--models", "linear", "--trials", "6")
    (new := place.folder / "new.csv").write_text("2,1\n1,5\n")
    place.call("predict", "s", new, "-o", "out.csv")
    assert list(pd.read_csv("out.csv")["3"]) == list(hpo.load("s").predict(new)) == pytest.approx([22, 15.5], abs=1)
    place.call("predict", "s", new, "-o", "out.csv", "--header")
    assert list(pd.read_csv("out.csv")["3"]) == pytest.approx([53.5], abs=1)


def test_an_ambiguous_date_follows_the_order_of_training(predict):
    pd.testing.assert_frame_equal(
        predict(NEW.assign(day="01/03/2024"), "--proba"), predict(NEW.assign(day="2024-03-01"), "--proba")
    )


def test_an_empty_column_and_unseen_categories_are_missing_values(predict):
    unseen, empty = (
        predict(NEW.assign(colour="mauve", b=""), "--proba"),
        predict(NEW.assign(colour="", b="NA"), "--proba"),
    )
    pd.testing.assert_frame_equal(unseen, empty)
    np.testing.assert_allclose(unseen.drop(columns="id").sum(axis=1), 1)


def test_labels_and_ids_come_back_as_written_but_never_as_a_formula(predict):
    exact = predict(NEW)
    assert set(exact["y"]) == set(LABELS.values())
    assert (exact["y"] == make_frame("multiclass", seed=1)["y"].map(LABELS)).mean() > 0.7
    with predict(NEW, out="out.csv").open() as file:
        rows = list(csv.reader(file))
    assert (rows[0], rows[8][0]) == (["id", "y"], "0007")
    assert {row[1] for row in rows[1:]} == {"'" + LABELS["low"], "<=50K", "-1"}


@pytest.mark.parametrize(
    ("frame", "out", "message"),
    [
        (NEW.drop(columns=["a", "shop"]), "out.csv", "lacks columns .*'a', 'shop'"),
        (NEW.rename(columns={"colour": "color"}), "out.csv", "Did you mean 'color'"),
        (NEW.drop(columns="id"), "out.csv", "lacks the id column"),
        (NEW.assign(a=[*NEW["a"][:-1], "tall"]), "out.csv", "data row 300, column 'a': 'tall'"),
        (NEW.assign(id=[*NEW["id"][:-1], "Total"]), "out.csv", "data row 300, .* row of totals"),
        (NEW, "new.csv", "would overwrite the input"),
        (NEW, "out.xls", "must be a file ending in"),
    ],
    ids=range(7),
)
def test_errors_name_the_cause_and_leave_the_old_output_alone(predict, tmp_path, monkeypatch, frame, out, message):
    monkeypatch.setattr(delimited, "_BLOCK_BYTES", 2000)
    (tmp_path / "out.csv").write_text("old")
    with pytest.raises(InputError, match=message):
        predict(frame, out=out)
    assert (tmp_path / "out.csv").read_text() == "old"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["new.csv", "out.csv"]
