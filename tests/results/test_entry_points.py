"""A row means the same through every entry point, alone or in any batch, or it is refused with the cause."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from hpo.errors import InputError
from hpo.tabular.data import delimited
from tests.entry_points import RefusedError, TrainedModel
from tests.helpers import prepared


def by_level(levels, n=60):
    """Return a table whose target is 0, 100, 200, ... by the level in `c`."""
    rng = np.random.default_rng(0)
    which = np.arange(n) % len(levels)
    x = rng.normal(size=n).round(3)
    return pd.DataFrame({"x": x, "c": pd.Series(levels).iloc[which].array, "y": which * 100 + rng.normal(size=n) / 9})


def rows(*cells):
    """Return a frame to predict, with these cells in the column `c`."""
    return pd.DataFrame({"x": 0.5, "c": list(cells)})


def csv(*cells, separator=","):
    """Return CSV text to predict, with these cells in the column `c`."""
    return pd.DataFrame({"x": 1, "c": list(cells)}).to_csv(index=False, sep=separator)


def about(*values):
    return pytest.approx(values, abs=1)


@pytest.mark.parametrize("levels", [[False, True], [0, 1], ["FALSE", "TRUE"], ["0.0", "1.0"]])
@pytest.mark.parametrize("categorical", [[], ["c"]])
def test_true_and_1_are_the_same(tmp_path, levels, categorical):
    trained = TrainedModel(tmp_path, by_level(levels), data__categorical=categorical)
    for cells in ([1, 0], [1.0, 0.0], [True, False], ["true", "False"], ["1.00", 0]):
        assert trained.predict_frame(rows(*cells)) == about(100, 0)
        assert trained.predict_file(csv(*cells)) == about(100, 0)


def test_true_and_1_in_one_training_column_or_target_are_one_level(tmp_path):
    frame = by_level(["False", "True"]).assign(c=["False", "True", "0", "TRUE", "false", "1.0"] * 10)
    assert TrainedModel(tmp_path, frame).predict_frame(rows(True, 0)) == about(100, 0)
    found = prepared(tmp_path, frame, target="c")
    assert found.schema.labels == ("False", "True")
    assert found.table.y.tolist() == [0, 1] * 30


def test_a_gap_that_turns_long_codes_into_floats_changes_no_other_row(tmp_path):
    codes = [40_000_000_010, 40_000_000_011, 40_000_000_012]
    trained = TrainedModel(tmp_path, by_level(codes), data__categorical=["c"])
    for entry_point, predictions in trained.predict_every_way(rows(*codes, None)).items():
        assert predictions[:3] == about(0, 100, 200), entry_point


def test_codes_too_long_for_a_float_are_levels_and_are_refused_once_rounded(tmp_path):
    codes = [1234567890123456001, 1234567890123456002, 1234567890123456003]
    trained = TrainedModel(tmp_path, by_level(codes))
    assert trained.model.schema.used[1].levels == tuple(map(str, codes))
    for entry_point, predictions in trained.predict_every_way(rows(*codes)).items():
        assert predictions == about(0, 100, 200), entry_point
    assert trained.predict_frame({"x": [0, 0], "c": [codes[2], None]})[:1] == about(200)
    assert trained.predict_frame(pl.DataFrame({"x": [0, 0], "c": [codes[2], None]}))[:1] == about(200)
    with pytest.raises(InputError, match="has lost its last digits"):
        trained.predict_frame(rows(codes[2], np.nan))
    with pytest.raises(RefusedError, match="has lost its last digits"):
        trained.post(f"x,c\n0,{codes[2]}\n0,\n", "text/csv")


def test_columns_named_by_numbers_are_matched_by_name_and_nameless_ones_by_position(tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 2)), columns=[2021, 2022])
    trained = TrainedModel(tmp_path, frame.assign(y=100 * frame[2021]))
    backwards = pd.DataFrame([[1, 2]], columns=pd.RangeIndex(2022, 2020, -1))
    assert trained.predict_frame(backwards) == trained.predict_frame({2022: 1, 2021: 2}) == about(200)
    assert trained.predict_frame(pl.DataFrame({"2022": [1], "2021": [2]})) == about(200)
    assert (
        trained.predict_frame(np.array([[1, 2]]))
        == trained.predict_frame(pd.DataFrame([[1, 2]]))
        == trained.predict_frame([[1, 2]])
        == about(100)
    )
    with pytest.raises(InputError, match=r"lacks columns .*'2021'"):
        trained.predict_frame(pd.DataFrame([[1, 2]], columns=pd.RangeIndex(2022, 2024)))


def test_a_column_does_not_stand_in_for_another_that_differs_in_case(tmp_path):
    trained = TrainedModel(tmp_path, by_level(["a", "b"]).assign(X=np.arange(60) % 7))
    with pytest.raises(InputError, match=r"lacks columns .*'X'"):
        trained.predict_frame(rows("a"))


def test_plain_python_rows_work_or_say_why_not(tmp_path):
    trained = TrainedModel(tmp_path, by_level(["a", "b"]))
    for one in ({"c": "b", "x": 1}, {"c": ["b"], "x": [1]}, [{"c": "b", "x": 1}], rows("b").iloc[0]):
        assert trained.predict_frame(one) == about(100)
    with pytest.raises(InputError, match=r"this dict cannot be read as a table: .*same length"):
        trained.predict_frame({"c": ["a", "b"], "x": [1]})
    assert trained.post({"inputs": {"c": ["a", "b"], "x": ["1", "2"]}}) == about(0, 100)


def by_month(spelling):
    """Return a table with dates in this spelling, whose target is 100 times the month."""
    days = pd.date_range("2020-01-01", periods=120, freq="3D")
    return pd.DataFrame({"x": np.arange(120) % 2, "c": days.strftime(spelling), "y": days.month * 100.0 + 0.5})


@pytest.mark.parametrize("stated", [{}, {"dates": "month_first"}])
def test_an_ambiguous_date_is_read_as_in_training_in_any_batch(tmp_path, stated):
    trained = TrainedModel(tmp_path, by_month("%m.%d.%Y"))
    assert trained.predict_file(csv("03.04.2020"), **stated) == about(300)
    assert trained.predict_file(csv("03.04.2020", "12.25.2020"), **stated) == about(300, 1200)
    assert trained.predict_file(csv("25.12.2020"), **stated) == about(1200)
    assert trained.predict_file(csv("03.04.2020", "25.12.2020"), dates="day_first") == about(400, 1200)
    with pytest.raises(InputError, match=r"'03\.04\.2020' may have the day .*expected with the month first.*--dates"):
        trained.predict_file(csv("03.04.2020", "25.12.2020"), **stated)
    assert trained.post({"inputs": {"x": [1], "c": ["03.04.2020"]}, "params": {"dates": "day_first"}}) == about(400)


def test_after_training_on_iso_dates_another_form_needs_proof_and_earlier_batches_give_it(tmp_path, monkeypatch):
    trained = TrainedModel(tmp_path, by_month("%Y-%m-%d"))
    with pytest.raises(InputError, match="may have the day or the month first"):
        trained.predict_file(csv("03/04/2020"))
    monkeypatch.setattr(delimited, "_BLOCK_BYTES", 100)
    assert trained.predict_file(csv("25/12/2020", *["03/04/2020"] * 40))[-1:] == about(400)


def test_a_stated_order_beats_the_custom_for_dates_with_points(tmp_path):
    frame = pd.DataFrame({"c": [f"0{i % 9 + 1}.1{i % 2}.2020" for i in range(36)], "y": np.arange(36) / 7})
    assert TrainedModel(tmp_path, frame, data__dates="month_first").prepared.table.x[2, 1:3].tolist() == [3, 10]


def test_dates_counted_from_1970_are_refused_with_the_cause(tmp_path):
    trained = TrainedModel(tmp_path, by_month("%Y-%m-%d"))
    with pytest.raises(RefusedError, match=r"column 'c': 1583280000000 .*count since 1970"):
        trained.post({"dataframe_records": [{"x": 1, "c": 1583280000000}]})


def amounts(cells):
    """Return a table whose target is the number in `c`, which `cells` spells."""
    values = np.arange(60) * 50.5
    return pd.DataFrame({"x": np.arange(60) % 2, "c": [cells(value) for value in values], "y": values})


def test_after_decimal_commas_an_ambiguous_number_has_one_too(tmp_path):
    trained = TrainedModel(tmp_path, amounts(float).to_csv(index=False, sep=";", decimal=","))
    for cells in (["1,234"], ["1,234", "2,5"]):
        predictions = [trained.predict_frame(rows(*cells)), trained.post(csv(*cells), "text/csv")]
        predictions += [trained.predict_file(csv(*cells, separator=separator)) for separator in ",;\t"]
        assert [each[0] for each in predictions] == about(*[1.234] * 5)
    assert trained.predict_file(csv("1.234", "2.5")) == about(1.234, 2.5)
    assert trained.predict_frame(rows(1.234, 2.5)) == about(1.234, 2.5)
    workbook = io.BytesIO()
    rows(1.234, "2,5").to_excel(workbook, index=False)
    assert trained.predict_file(workbook.getvalue(), "new.xlsx") == about(1.234, 2.5)
    assert (
        trained.predict_file(csv("1.234", separator=";"))
        == trained.predict_file(csv("1,234"), decimal=".")
        == about(1234)
    )
    with pytest.raises(InputError, match=r"'1\.234' may have a decimal mark or a thousands mark\. Say which"):
        trained.predict_file(csv("1.234"))
    with pytest.raises(InputError, match=r"'1,234' may have .*training's decimal mark was ','"):
        trained.predict_file(csv("1,234", "2.5"))


def test_after_decimal_points_a_file_saved_with_commas_is_read_if_it_proves_them(tmp_path):
    trained = TrainedModel(tmp_path, amounts(float))
    assert trained.predict_file(csv("1,234")) == about(1234)
    assert trained.predict_file(csv("1,234", "2,5", separator=";")) == about(1.234, 2.5)
    assert trained.predict_file("x;c\n0,5;1,234\n") == about(1.234)
    for unclear in ("x;c\n1;1,234\n", "x;c\n0,5;1.234\n", csv("1,234", "2,5")):
        with pytest.raises(InputError, match="--decimal"):
            trained.predict_file(unclear)


def test_a_thousands_point_that_a_server_read_as_a_decimal_point_is_refused(tmp_path):
    frame = amounts(lambda value: f"{value + 1000:_.1f}".replace(".", ",").replace("_", "."))
    trained = TrainedModel(tmp_path, frame.to_csv(index=False, sep=";", decimal=","))
    assert trained.post({"dataframe_records": [{"x": 1, "c": "1.234"}]}) == about(234)
    with pytest.raises(RefusedError, match="the point marked thousands"):
        trained.post("x,c\n1,1.234\n", "text/csv")


def test_served_csv_keeps_leading_zeros_and_the_level_na(tmp_path):
    frame = by_level(["1", "001", "2"]).assign(region=["EU", "NA"] * 30)
    frame["y"] += (frame["region"] == "NA") * 50
    trained = TrainedModel(tmp_path, frame, data__categorical=["c"])
    for entry_point, predictions in trained.predict_every_way(
        rows("001", "2", "1").assign(region=["EU", "NA", "NA"])
    ).items():
        assert predictions == about(100, 250, 50), entry_point
    with pytest.raises(InputError, match="1 could be the level '001' or the level '1'"):
        trained.predict_frame(pd.read_csv(io.StringIO("x,c,region\n0,001,EU\n")))


@pytest.mark.parametrize("other", [None, "None"])
def test_served_csv_is_refused_where_a_gap_could_be_either_of_two_things(tmp_path, other):
    trained = TrainedModel(tmp_path, by_level(["EU", "NA", other]))
    records = [{"x": 0, "c": cell} for cell in ("EU", "NA", other)]
    assert trained.post({"dataframe_records": records}) == trained.post({"instances": records}) == about(0, 100, 200)
    assert trained.post({"dataframe_records": records[2:]}) == about(200)
    assert trained.post(csv("EU"), "text/csv") == about(0)
    for cells in (["NA"], ["EU", "NA"]):
        with pytest.raises(RefusedError, match=r"may have been the level 'NA'.*as JSON"):
            trained.post(csv(*cells), "text/csv")


def test_a_stated_encoding_is_remembered_and_unicode_still_works(tmp_path):
    cities = ["Уфа", "Омск", "Тула"]
    trained = TrainedModel(tmp_path, by_level(cities).to_csv(index=False).encode("cp1251"), data__encoding="cp1251")
    assert trained.predict_file(csv(*cities).encode("cp1251")) == about(0, 100, 200)
    assert "was read as cp1251, like the training table" in trained.notices[0]
    for encoding in ("utf-8", "utf-16"):
        assert trained.predict_file(csv(*cities).encode(encoding)) == about(0, 100, 200)
        assert not trained.notices


def test_durations_read_the_same_in_every_spelling_and_a_bare_number_is_refused(tmp_path):
    waits = pd.to_timedelta(np.arange(-10, 50) * 4321, "s")
    trained = TrainedModel(
        tmp_path, pd.DataFrame({"x": np.arange(60) % 2, "c": waits, "y": waits.total_seconds() / 60 + 0.1})
    )
    spelled = ["1 days 02:00:00", "1 day, 2:00:00", "26:00:00", "P1DT2H", "PT26H", "PT93600.0S"]
    assert trained.predict_file(csv(*spelled)) == about(*[1560] * 6)
    assert trained.predict_file(csv("-1 days +23:00:00", "-1 day, 23:00:00", "-1:00:00", "-PT1H")) == about(*[-60] * 4)
    for entry_point, predictions in trained.predict_every_way(rows(pd.Timedelta("26h"), pd.Timedelta("-1h"))).items():
        assert predictions == about(1560, -60), entry_point
    with pytest.raises(RefusedError, match="A bare number has no unit"):
        trained.post({"dataframe_records": [{"x": 1, "c": 93_600_000}]})


@pytest.mark.parametrize(
    "values",
    [*(pd.period_range("2020", periods=3, freq=f) for f in "MQYWD"), pd.interval_range(0.0, 1.5, 3)],
    ids=lambda values: str(values.dtype),
)  # fmt: skip
def test_periods_and_intervals_read_the_same_from_a_frame_and_from_its_files(tmp_path, values):
    frame = by_level(values)
    trained = TrainedModel(tmp_path, frame.to_parquet(), name="t.parquet")
    new = frame[:3]
    for predictions in (
        trained.predict_frame(new),
        trained.predict_frame(new.astype({"c": "category"})),
        trained.predict_file(new.to_csv()),
    ):
        assert predictions == pytest.approx([0, 100, 200], abs=2)


def test_drift_names_the_column_with_new_values_beside_known_ones(tmp_path):
    trained = TrainedModel(tmp_path, by_level(["red", "green"]))
    trained.predict_frame(
        pd.DataFrame({"x": [None] * 10 + [0.0] * 10, "c": ["rouge"] * 12 + ["vert"] * 3 + ["red"] * 5})
    )
    assert trained.notices == [
        "Column 'c': 75% of the rows have a level that is new, and count as missing: 'rouge', 'vert'. "
        "Training had levels like 'green', 'red'.",
        "Column 'x': 50% of the rows have no value, against 0% in training.",
    ]
    trained.predict_frame(rows("red").assign(x=5000))
    assert "far outside training's range of -2.325 to 1.96, such as '5000'" in trained.notices[0]


def test_gaps_and_new_levels_as_common_as_training_suggests_are_not_drift(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"c": [f"s{i}" for i in rng.zipf(1.3, 4000)], "y": rng.normal(size=4000)})
    frame["x"] = np.where(rng.random(4000) < 0.3, np.nan, rng.normal(size=4000))
    trained = TrainedModel(tmp_path, frame[:2000])
    assert (~frame["c"][2000:].isin(frame["c"][:2000])).mean() > 0.1
    for first, last in ((2000, 4000), *((row, row + 1) for row in range(2000, 2020))):
        trained.predict_frame(frame[first:last])
        assert not trained.notices


def test_a_row_of_placeholders_is_predicted_and_pointed_out(tmp_path):
    trained = TrainedModel(tmp_path, by_level(["a", "b"]))
    assert len(trained.predict_file("x,c\n-,\n" + "1,a\n" * 30)) == 31
    assert trained.notices == ["Rows with no value that the model can use, which still get a prediction: 1."]


def test_empty_rows_that_get_no_prediction_are_counted(tmp_path):
    trained = TrainedModel(tmp_path, by_level(["a", "b"]))
    assert trained.predict_file("x,c\n1,a\n,\n1,b\n") == about(0, 100)
    assert trained.notices[0].endswith("which get no prediction: 1.")


def column_of(values, dtype):
    """Return a strategy for a few distinct values and their pandas type."""
    return st.tuples(st.lists(values, min_size=2, max_size=5, unique=True), st.just(dtype))


WORDS = ["red", "dark red", "a,b", 'say "hi"', "x;y", "Zoë", "東京", "4+", "#1", "-", "007x"]
COLUMNS = st.one_of(
    column_of(st.integers(-(10**6), 10**6).map(lambda n: n / 1000), "float64"),
    column_of(st.integers(-50, 50), "Int64"),
    column_of(st.integers(4 * 10**10, 4 * 10**10 + 9), "Int64"),
    column_of(st.booleans(), "boolean"),
    column_of(st.sampled_from(WORDS), "str"),
    column_of(st.sampled_from(WORDS), "category"),
    column_of(st.sampled_from(["1", "01", "001", "2", "x"]), "str"),
    column_of(st.integers(0, 10**9).map(lambda n: pd.Timestamp(n, unit="s")), "datetime64[us]"),
    column_of(st.integers(0, 10**9).map(lambda n: pd.Timestamp(n, unit="s", tz="UTC")), "datetime64[us, Asia/Tokyo]"),
    column_of(st.integers(0, 10**9).map(lambda n: f"{pd.Timestamp(n, unit='s'):%Y%m%dT%H%M%S}"), "str"),
    column_of(st.integers(-(10**6), 10**6).map(lambda n: pd.Timedelta(seconds=n)), "timedelta64[us]"),
)
NAMES = st.lists(st.sampled_from(["a", "b c", "2021", "größe", "x:y", "n,m", "%"]), min_size=2, max_size=5, unique=True)


@settings(max_examples=12, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck),
          phases=[Phase.generate])  # fmt: skip
@given(names=NAMES, data=st.data(), seed=st.integers(0, 2**16))
def test_generated_tables_predict_the_same_through_every_entry_point(tmp_path_factory, names, data, seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"k": rng.normal(size=40).round(3)})
    y = rng.normal(size=40)
    categorical = []
    for name in names:
        values, dtype = data.draw(COLUMNS)
        which = np.arange(40) % len(values)
        rng.shuffle(which)
        gaps = rng.random(40) < data.draw(st.sampled_from([0, 0.2]))
        frame[name] = pd.Series([values[i] for i in which]).astype(dtype).mask(gaps)
        y += rng.normal(size=len(values))[which] * 10
        if "001" in values or (dtype in ("Int64", "boolean", "float64") and data.draw(st.booleans())):
            categorical.append(name)
    table = frame.assign(y=y)
    content, name = data.draw(
        st.sampled_from([(table.to_csv(index=False), "t.csv"), (table.to_parquet(), "t.parquet")])
    )
    trained = TrainedModel(tmp_path_factory.mktemp("model"), content, name=name, data__categorical=categorical)

    expected = trained.model.predict(trained.prepared.table.x)  # of the rows as training read them
    for n_rows in (1, data.draw(st.integers(2, 40))):
        chosen = rng.permutation(40)[:n_rows]
        batch = frame.iloc[chosen, rng.permutation(frame.shape[1])]
        for entry_point, predictions in trained.predict_every_way(batch).items():
            np.testing.assert_allclose(predictions, expected[chosen], rtol=1e-6, atol=1e-6, err_msg=entry_point)
