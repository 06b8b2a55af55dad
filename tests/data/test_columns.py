"""How columns, targets and folds are understood."""

import numpy as np
import pandas as pd
import pytest

from hpo.display import views
from hpo.errors import InputError
from hpo.tabular.data import folds
from hpo.tabular.data.report import describe_table
from hpo.tabular.memory import trials_that_fit
from hpo.tabular.spec.types import Validation
from tests.helpers import make_frame, prepared

NAN = np.nan


def column(tmp_path, cells, **flags):
    """Return the column that holds `cells` over and over, and its features for the first round of them."""
    n = 10 * len(cells)
    found = prepared(tmp_path, pd.DataFrame({"c": cells * 10, "k": np.arange(n) % 3, "y": np.arange(n) / 2}), **flags)
    return found.schema.columns[0], found.table.x[: len(cells), :-1]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1.5", "-", "?", "", "#DIV/0!", "NA", " 2 "], [1.5, NAN, NAN, NAN, NAN, NAN, 2]),
        (["1,234", "12", "1,234,567.5"], [1234, 12, 1234567.5]),
        (["1.234,5", "7", "2.000"], [1234.5, 7, 2000]),
        (["1 234", "1'000", "2\u00a0500,5"], [1234, 1000, 2500.5]),
        (["$1,200.50", "-$3", "($45.00)", "€ 7", "8 EUR"], [1200.5, -3, -45, 7, 8]),
        (["\uff12\uff12\uff0e5", "3"], [22.5, 3]),
        (["12%", "0.5 %", "100%"], [0.12, 0.005, 1]),
        (["inf", "-Infinity", "1e400", "1e300", "2"], [NAN, NAN, NAN, 1e30, 2]),
        (["\u22125", "1e3", "+2", ".5", "3-"], [-5, 1000, 2, 0.5, -3]),
        (["20000000", "19500000"], [20_000_000, 19_500_000]),
        (["9000000001", "9000000003"], [0, 2]),
    ],
    ids=lambda value: str(value[0]),
)
def test_numbers_stay_numbers(tmp_path, cells, expected):
    found, x = column(tmp_path, cells)
    assert found.kind == "numeric"
    np.testing.assert_array_equal(x[:, 0], np.array(expected, np.float32))


@pytest.mark.parametrize(("scale", "shift"), [(1e-50, 0), (1e-300, 0), (1e300, 0), (1e-3, 1.7e9), (1e290, -1e300)])
@pytest.mark.parametrize("outlier", [[], [0.0]])
def test_numbers_of_any_size_keep_their_differences_as_features(tmp_path, scale, shift, outlier):
    values = np.random.default_rng(0).normal(size=50)
    _, x = column(tmp_path, [*(values * scale + shift), *outlier])
    assert np.corrcoef(x[:50, 0], values)[0, 1] > 0.999_999
    assert 1e-4 < x[:50, 0].std() < 1e12


def test_a_compact_timestamp_can_put_rows_in_time_order(tmp_path):
    days = pd.date_range("2014-05-02", periods=60)[::-1]
    frame = pd.DataFrame({"date": days.strftime("%Y%m%dT000000"), "y": np.arange(60) / 7})
    table = prepared(tmp_path, frame, validation__method="time", validation__column="date").table
    assert table.groups.tolist() == list(range(60))[::-1]


def test_codes_too_long_for_a_float_can_be_classes_and_round_amounts_stay_numbers(tmp_path):
    codes = ["1234567890123456001", "1234567890123456002"]
    found = prepared(tmp_path, pd.DataFrame({"a": [10**18, 3 * 10**18] * 15, "y": codes * 15}))
    assert found.schema.labels == tuple(codes)
    assert found.schema.used[0].kind == "numeric"


def test_na_and_none_among_words_are_categories(tmp_path):
    found, _ = column(tmp_path, ["NA", "None", "Gd", ""])
    assert (found.levels, found.missing) == (("Gd", "NA", "None"), 10)
    assert column(tmp_path, ["1", "2", "3", "4+"])[0].levels == ("1", "2", "3", "4+")


@pytest.mark.parametrize(
    "cells",
    [
        ["2023-12-25", "2024-01-02"], ["2023/12/25", "2024/1/2"], ["25/12/2023", "02/01/2024"], ["12/25/23", "1/2/24"],
        ["25.12.2023", "2.1.2024"], ["25 Dec 2023", "2 Jan 2024"], ["December 25, 2023", "January 2, 2024"],
        ["25-Dec-23", "02-Jan-24"], ["20231225", "20240102"], ["2023年12月25日", "2024年1月2日"],
        ["20231225T000000", "20240102T0000"], ["20231225T00:00:00Z", "20240102T010000+0100"],
        ["20231225 000000.000", "20240102T00"], ["2023-12-25T02:00:00+02:00", "2024-01-02 00:00:00"],
        ["2023-12-25T00:00:00Z", "2024-01-02T01:00:00+01:00"],
    ],
    ids=lambda cells: cells[0],
)  # fmt: skip
def test_dates_become_days_month_day_and_weekday(tmp_path, cells):
    found, x = column(tmp_path, [*cells, ""])
    assert found.kind == "datetime"
    np.testing.assert_array_equal(x, [[0, 12, 25, 0], [8, 1, 2, 1], [NAN] * 4])


def test_times_and_dates_with_no_month(tmp_path):
    assert column(tmp_path, ["2024-01-02 18:30", "2024-01-03 06:00"])[1][:, 4].tolist() == [18.5, 6]
    assert column(tmp_path, ["20070009", "20070415"])[1][:, :3].tolist() == [[0, 1, 9], [96, 4, 15]]


def test_ambiguous_dates_need_a_setting(tmp_path):
    cells = ["01/02/2024", "03/04/2024"]
    with pytest.raises(InputError, match="'01/02/2024' may have the day or the month first"):
        column(tmp_path, cells)
    assert column(tmp_path, cells, data__dates="day_first")[1][:, 1].tolist() == [2, 4]
    assert column(tmp_path, cells, data__dates="month_first")[1][:, 1].tolist() == [1, 3]


def test_a_slip_among_numbers_is_pointed_at(tmp_path):
    frame = make_frame().astype(object)
    frame.loc[6, "a"] = "1..5"
    with pytest.raises(InputError, match=r"data row 7, column 'a': '1\.\.5' is not a number"):
        prepared(tmp_path, frame)


def test_numbers_beside_many_lettered_codes_are_codes(tmp_path):
    found, _ = column(tmp_path, [*map(str, range(200, 400)), *(f"V{i}" for i in range(12))])
    assert (found.kind, len(found.levels)) == ("categorical", 212)


def notes(found):
    return {column.name: column.note or column.kind for column in found.schema.columns}


def test_ids_constants_and_free_text_are_set_aside_unless_the_user_says_otherwise(tmp_path):
    frame = make_frame()[["id", "a", "y"]].assign(n=range(1, 301), same=4, void="", zip=[10, 20, 30] * 100)
    frame["remark"] = [f"a long remark about row {i}" for i in range(300)]
    found = prepared(tmp_path, frame)
    assert notes(found) == {"id": "row id", "a": "numeric", "n": "row id", "same": "constant", "void": "empty",
                            "zip": "numeric", "remark": "free text"}  # fmt: skip
    assert found.schema.id == "id"
    found = prepared(
        tmp_path,
        frame,
        data__id="remark",
        data__features=["n", "ZIP", "a"],
        data__categorical=["zip"],
        data__drop=["a"],
    )
    assert [(used.name, used.kind) for used in found.schema.used] == [("n", "numeric"), ("zip", "categorical")]
    assert found.schema.id == "remark"


@pytest.mark.parametrize("task", ["regression", "binary", "multiclass"])
def test_a_column_that_gives_the_target_away_is_a_likely_leak(tmp_path, task):
    frame = make_frame(task)
    frame["leak"] = frame["y"] * 2 + 1 if task == "regression" else frame["y"] + "!"
    frame["a"] = np.random.default_rng(0).normal(size=300)
    columns = describe_table(prepared(tmp_path, frame))["columns"]
    assert [name for name, found in columns.items() if found["likely_leak"]] == ["leak"]
    assert columns["leak"]["correlation"] == pytest.approx(1)
    assert abs(columns["shop"]["correlation"]) < 0.3


@pytest.mark.parametrize(
    ("cells", "flags", "task", "labels"),
    [
        (["no", "yes", "yes"], {}, "binary", ("no", "yes")),
        (["churn", "stay", "stay"], {}, "binary", ("stay", "churn")),
        (["churn", "stay", "stay"], {"data__positive": "stay"}, "binary", ("churn", "stay")),
        (["TRUE", "FALSE"], {}, "binary", ("FALSE", "TRUE")),
        (["2", "1", "1.0"], {}, "binary", ("1", "2")),
        (["10", "9", "007"], {}, "multiclass", ("007", "9", "10")),
        (["None", "Mild", "NA"], {}, "multiclass", ("Mild", "NA", "None")),
        (["10", "9", "7"], {"task": "regression"}, "regression", ()),
        (["10", "9", "7"], {"metric": "mae"}, "regression", ()),
        (["1.5", "2", "7"], {}, "regression", ()),
    ],
)
def test_targets(tmp_path, cells, flags, task, labels):
    found = prepared(
        tmp_path, pd.DataFrame({"a": np.arange(10 * len(cells) + 20) % 7, "Y": [*cells, "", "?"] * 10}), **flags
    )
    assert (found.schema.task, found.schema.labels, found.schema.target, found.n_unlabelled) == (task, labels, "Y", 20)
    assert len(found.table.y) == 10 * len(cells)


@pytest.mark.parametrize(
    ("y", "flags", "message"),
    [
        (["a", "b", "c"], {"task": "binary"}, "has 3 classes"),
        (["a", "b"], {"metric": "rmse"}, "regression needs numbers"),
        ([1.5, 2.5, 3], {"metric": "roc_auc", "task": "regression"}, "does not fit a regression"),
        ([-1.5, 2, 3], {"metric": "rmsle"}, "goes down to -1.5"),
        ([4], {}, "nothing to learn"),
        (["yes", "Yes", "no"], {}, "only in case"),
        ([f"c{i}" for i in range(1001)], {}, "from 2 to 1,000"),
        ([1.5, 2, 3], {"validation__folds": 50}, "at least 100 rows"),
        ([1.5, 2, 3], {"data__drop": ["a"]}, "no column to learn from"),
        ([1.5, 2, 3], {"data__drop": ["aa"]}, "Did you mean 'a'"),
    ],
    ids=range(10),
)
def test_bad_targets_and_settings(tmp_path, y, flags, message):
    with pytest.raises(InputError, match=message):
        prepared(tmp_path, pd.DataFrame({"a": np.arange(10 * len(y)) % 7, "y": y * 10}), **flags)


@pytest.mark.parametrize("seed", range(10))
def test_folds_and_holdout_are_stratified_and_a_class_of_one_row_is_kept(seed):
    rng = np.random.default_rng(seed)
    y = np.append(rng.choice(3, 500, p=[0.8, 0.15, 0.05]), 3)
    fold = folds.assign_folds(y, Validation(folds=4, holdout=0.2), seed, classes=True)[0]
    assert (fold == folds.TEST).sum() == 100
    for label in range(3):
        assert np.ptp(np.bincount(fold[(y == label) & (fold >= 0)])) <= 1
        assert abs((fold[y == label] == folds.TEST).sum() - 0.2 * (y == label).sum()) <= 1


def test_a_large_table_gets_one_split_unless_folds_are_given():
    y = np.zeros(100_000)
    by_default = folds.assign_folds(y, Validation(), seed=0, classes=False)[0]
    assert (by_default == folds.TRAIN_ONLY).sum() == 90_000
    assert (by_default == 0).sum() == 10_000
    two_folds = folds.assign_folds(y, Validation(folds=2), seed=0, classes=False)[0]
    assert np.bincount(two_folds).tolist() == [50_000, 50_000]


def test_holdout_rows_are_not_in_the_training_table(tmp_path):
    table = prepared(tmp_path, make_frame(), validation__holdout=0.2).table
    assert (len(table.y), len(table.test_y)) == (240, 60)
    assert not set(table.y) & set(table.test_y)


def test_a_network_that_cannot_fit_is_refused_before_training(tmp_path):
    found = prepared(tmp_path, make_frame())
    assert [trials_that_fit(found, n * 2**30) for n in (1, 4)] == [2, 10]
    huge = found.spec.model_validate(found.spec.model_dump() | {"models": {"mlp": {"space": {"layers": "9000-9000"}}}})
    with pytest.raises(InputError, match=r"One mlp trial needs about 10\.\d GB, and there are 1.0 GB"):
        trials_that_fit(type(found)(huge, found.schema, found.table, 0), 2**30)


def test_column_names_stay_text_in_the_terminal(tmp_path):
    frame = make_frame().rename(columns={"a": "[bold]x[/nope]", "b": "\x1b]0;title\x07"})
    shown = views.columns(describe_table(prepared(tmp_path, frame)))
    assert "[bold]x[/nope]" in shown
    assert "\\x1b]0;title\\x07" in shown


def test_levels_that_differ_only_in_spelling_are_kept_apart_and_pointed_out(tmp_path):
    found, _ = column(tmp_path, ["male", "Male", "female"])
    assert (found.levels, found.note) == (("Male", "female", "male"), "'Male' and 'male' are different levels")
    assert not column(tmp_path, ["male", "female"])[0].note
