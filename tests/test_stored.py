"""What earlier versions stored still opens. tests/stored/README.md says how each archive was made."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

from tests.helpers import ROOT


def unpack(archive, place):
    shutil.unpack_archive(ROOT / f"tests/stored/{archive}.tar.xz", place.folder, filter="data")


@pytest.mark.parametrize("archive", ["format-1", "format-2"])
def test_a_stored_sweep_opens_and_predicts(bare, archive):
    unpack(archive, bare)
    assert len(json.loads(bare.call("trials", "s", "--json"))) == 7
    expected = pd.read_csv("expected.csv")
    for model in expected:
        bare.call("predict", "s", "t.csv", "-o", "out.csv", "--model", model)
        np.testing.assert_allclose(pd.read_csv("out.csv").y, expected[model], rtol=1e-4)
    assert len(bare.mlflow_runs()) == 7


def test_a_sweep_in_format_1_reads_new_rows_in_the_encoding_that_it_was_given(bare):
    unpack("format-1-untidy", bare)
    assert json.loads(bare.call("predict", "cities", "cities.csv", "-o", "out.csv", "--json"))["drift"] == []
    np.testing.assert_allclose(pd.read_csv("out.csv").y, pd.read_csv("expected.csv").y, rtol=1e-6)


def test_a_sweep_in_format_1_resumes_on_its_own_folds_unless_copies_flattered_them(bare):
    unpack("format-1-untidy", bare)
    data_hash = bare.storage("few").sweep.data_hash
    resumed = bare.json("run", "few.yaml", "--trials", 2, "--workers", 1)
    assert (resumed["trials"]["complete"], resumed["data_hash"]) == (2, data_hash)
    assert "100 rows are copies" in bare.run("submit", "many.yaml", code=2).stderr

    pd.read_csv("few.csv").assign(a=lambda frame: frame.a + 1).to_csv("few.csv", index=False)
    assert "the data differs" in bare.run("submit", "few.yaml", code=2).stderr
