"""A file as people really save it gives the same table as its clean twin, or a message."""

import bz2
import csv
import gzip
import io
import lzma
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest

from hpo.errors import InputError
from hpo.tabular.data import delimited
from hpo.tabular.stored import data_hash
from tests.helpers import prepared

HEADER = ["größe", "city", "price, net", "y"]
CITIES = ["Málaga", "A Coruña", "Zürich"]
ROWS = [[f"{i * 1.25}", CITIES[i % 3], "" if i == 4 else f"{i * 7 % 11}", f"{i * i % 17 + 0.5}"] for i in range(30)]


def text(rows=None, separator=",", **options):
    out = io.StringIO()
    csv.writer(out, delimiter=separator, **{"lineterminator": "\n"} | options).writerows(rows or [HEADER, *ROWS])
    return out.getvalue()


def zipped(*contents):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as archive:
        for i, content in enumerate(contents):
            archive.writestr(f"{i}.csv", content)
    return out.getvalue()


def workbook(**sheets):
    book = openpyxl.Workbook()
    out = io.BytesIO()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(out)
    return out.getvalue()


TYPED = [[float(a), b, int(c) if c else None, float(d)] for a, b, c, d in ROWS]
COMMAS = [HEADER, *([cell.replace(".", ",") for cell in row] for row in ROWS)]
TWINS = {
    "clean.csv": text(),
    "tabs.tsv": text(separator="\t"),
    "pipes.txt": text(separator="|"),
    "one space.txt": text(separator=" "),
    "semicolons and decimal commas.csv": text(COMMAS, ";"),
    "quoted decimal commas.csv": text(COMMAS),
    "all quoted.csv": text(quoting=csv.QUOTE_ALL),
    "bom.csv": text().encode("utf-8-sig"),
    "utf-16.csv": text(separator="\t").encode("utf-16"),
    "windows.csv": text(lineterminator="\r\n").encode("cp1252"),
    "decomposed accents.csv": text().replace("á", "a\u0301", 3),
    "old mac.csv": text(lineterminator="\r"),
    "no last newline.csv": text().rstrip(),
    "blank rows.csv": "\n" + text([HEADER, *ROWS[:5], [], [""] * 4, *ROWS[5:]]) + "  \n,,,\n\n",
    "title.csv": "Sales report, 2024\nExported for y\n\n" + text(),
    "padded title.csv": "y,,,\n,,,\n" + text(),
    "excel hint.csv": "sep=;\n" + text(separator=";"),
    "spaces.csv": text([[f" {cell} " for cell in row] for row in (HEADER, *ROWS)], ";"),
    "trailing separator.csv": text([[*row, ""] for row in (HEADER, *ROWS)]),
    "pandas index.csv": text([["", *HEADER], *([i, *row] for i, row in enumerate(ROWS))]),
    "t.csv.gz": gzip.compress(text().encode()),
    "t.csv.bz2": bz2.compress(text().encode()),
    "t.csv.xz": lzma.compress(text().encode()),
    "t.zip": zipped(text()),
    "t.parquet": pd.DataFrame(TYPED, columns=HEADER).to_parquet(),
    "t.xlsx": workbook(notes=[["Read me"]], data=[["Report"], [], HEADER, *TYPED]),
}


@pytest.mark.parametrize("name", TWINS)
def test_every_form_reads_to_the_right_values(tmp_path, name):
    found = prepared(tmp_path, TWINS[name], name=name)
    assert [column.name for column in found.schema.used] == HEADER[:3]
    assert found.schema.used[1].levels == ("A Coruña", "Málaga", "Zürich")
    expected = [[a, sorted(CITIES).index(b), np.nan if c is None else c] for a, b, c, _ in TYPED]
    np.testing.assert_array_equal(found.table.x, expected)
    assert found.table.y.tolist() == [row[3] for row in TYPED]


def test_gbk(tmp_path):
    rows = [["城市", "面积", "价格"], *([["北京", "上海", "广州"][i % 3], i * 3 % 50, i * 1.5] for i in range(30))]
    found = prepared(tmp_path, text(rows).encode("gbk"), target="价格")
    assert found.schema.used[0].levels == ("上海", "北京", "广州")


def test_accents_after_a_long_plain_start_are_read_as_utf_8_or_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "_BLOCK_BYTES", 200)
    content = "c,y\n" + "".join(f"{'plain' if i < 50 else 'é'},{i / 2}\n" for i in range(60))
    assert prepared(tmp_path, content).schema.used[0].levels == ("plain", "é")
    with pytest.raises(InputError, match="--encoding"):
        prepared(tmp_path, content.encode("cp1252"))


WORDS = {
    "cp1252": ["Größe", "München", "Köln"],
    "cp1250": ["Łódź", "Kraków", "Gdańsk"],
    "cp1251": ["Москва", "Казань", "Самара"],
    "cp1253": ["Αθήνα", "Πάτρα", "Λάρισα"],
    "cp932": ["東京", "大阪", "名古屋"],
    "cp949": ["서울", "부산", "인천"],
}


@pytest.mark.parametrize("encoding", WORDS)
def test_a_file_that_is_not_unicode_is_read_rightly_and_its_encoding_is_named(tmp_path, encoding):
    rows = [["city", "y"], *([WORDS[encoding][i % 3], i * 1.5] for i in range(30))]
    found = prepared(tmp_path, text(rows).encode(encoding))
    assert found.schema.used[0].levels == tuple(sorted(WORDS[encoding]))
    assert found.schema.encoding == encoding
    assert f"was read as {encoding}, giving {WORDS[encoding][0]!r}" in found.notices[0]
    assert not prepared(tmp_path, text(rows)).notices


def test_accents_in_the_header_alone_are_not_taken_for_chinese(tmp_path):
    rows = [["Größe", "y"], *([i * 7 % 11, i * 1.5] for i in range(30))]
    assert prepared(tmp_path, text(rows).encode("cp1252")).schema.header == ("Größe", "y")


def test_when_the_detector_is_unsure_both_readings_are_shown(tmp_path):
    rows = [["city", "y"], *([["İstanbul", "Muğla", "Eskişehir"][i % 3], i * 1.5] for i in range(30))]
    with pytest.raises(InputError, match=r"may say 'İstanbul' \(cp1254\) or 'Ýstanbul' \(cp1252\).*--encoding"):
        prepared(tmp_path, text(rows).encode("cp1254"))


def test_two_spaces_are_a_missing_value_and_nothing_shifts(tmp_path):
    content = "a b c y\n" + "".join(f"{i * 2} {'' if i % 4 == 0 else i} {100 + i} {i / 2}\n" for i in range(24))
    x = prepared(tmp_path, content).table.x
    np.testing.assert_array_equal(x[:2], [[0, np.nan, 100], [2, 1, 101]])


def test_a_file_with_no_header_has_numbered_columns(tmp_path):
    found = prepared(tmp_path, text(ROWS), target="4", data__header=False)
    assert (len(found.table.y), found.schema.header) == (30, ("1", "2", "3", "4"))


def test_stated_settings_are_used(tmp_path):
    rows = [["a", "b", "y"], *([f"1,{i:03}", ["Łódź", "Kraków"][i % 2], i * 3] for i in range(30))]
    content = text(rows, "^").encode("cp1250")
    stated = {"data__encoding": "cp1250", "data__separator": "^"}
    found = prepared(tmp_path, content, data__decimal=",", **stated)
    assert (found.table.x[5, 0], found.schema.used[1].levels) == (np.float32(1.005), ("Kraków", "Łódź"))
    assert prepared(tmp_path, content, data__decimal=".", **stated).table.x[5, 0] == 1005
    two = workbook(old=[HEADER, *TYPED[:20]], new=[HEADER, *TYPED])
    assert len(prepared(tmp_path, two, name="t.xlsx", data__sheet="new").table.y) == 30


WORDS_LAST = [["y", "a", "b"], *([i / 2, i * 3 % 7, "word"] for i in range(30))]
BROKEN = {
    "row 4: expected 4 cells .* found 3": text([HEADER, *ROWS[:2], ROWS[2][:3], *ROWS[3:]]),
    "row 4: expected 4 cells .* found 5": text([HEADER, *ROWS[:2], [*ROWS[2], "x"], *ROWS[3:]]),
    "row 2: expected 4 cells .* found 5": text([HEADER, *([*row, "1"] for row in ROWS)]),
    "2 columns are named 'city'": text([["city", *HEADER[1:]], *ROWS]),
    "data row 1, column .* units": text([HEADER, ["cm", "", "EUR", "kg"], *ROWS]),
    "data row 31, column 'größe': 'Total' marks a row of totals": text([HEADER, *ROWS, ["Total", "", "", "3"]]),
    "data row 31, column 'y'.* total of the rows": text([HEADER, *ROWS, ["", "", "", sum(row[3] for row in TYPED)]]),
    "data row 6, column 'y': 'y' is not a number": text([HEADER, *ROWS[:5], HEADER, *ROWS[5:]]),
    "column 'a': '1,000' may have a decimal mark": text([["a", "y"], *([f"1,{i:03}", i * 3] for i in range(30))], ";"),
    "column 'a': '1.000' may have": text([["a", "y"], *([f"{i % 3 + 1}.{i:03}", i * 3] for i in range(30))], ";"),
    "quote is never closed": text(WORDS_LAST[:15]) + '1,2,"word\n' + text(WORDS_LAST[15:]),
    "no column 'y'.*--no-header": text(ROWS[1:]),
    "line 2: a NUL": text().replace("Málaga", "Má\0laga", 1),
    "is empty": "\n",
    "has no rows": text([HEADER]),
    "limit of 10,000 columns": ",".join(f"c{i}" for i in range(20_000)) + ",y\n",
}


@pytest.mark.parametrize("message", BROKEN)
def test_what_is_broken_or_ambiguous_gets_a_message(tmp_path, message):
    with pytest.raises(InputError, match=message):
        prepared(tmp_path, BROKEN[message])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", None, "is not a file"),
        ("t.csv.gz", gzip.compress(text().encode())[:-30], "Cannot read"),
        ("t.parquet", text(), "Cannot read"),
        ("t.xlsx", text(), "Cannot read"),
        ("t.zip", zipped(text(), text()), "holds 2 files"),
        ("t.xlsx", workbook(a=[HEADER, *TYPED], b=[HEADER, *TYPED]), "--sheet"),
        ("t.csv", np.random.default_rng(0).bytes(5000), "encoding"),
    ],
    ids=range(7),
)
def test_unreadable_files(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        prepared(tmp_path, content, name=name)


def test_a_data_cell_that_matches_the_target_is_not_taken_for_the_header(tmp_path):
    with pytest.raises(InputError, match="no column 'Zürich'"):
        prepared(tmp_path, text(), target="Zürich")


@pytest.mark.parametrize("seed", range(60))
def test_writing_a_random_table_in_a_random_form_changes_nothing(tmp_path, seed, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(delimited, "_BLOCK_BYTES", int(rng.choice([3000, 1 << 20])))

    def pick(*options):
        return options[rng.integers(len(options))]

    words = [
        "NA",
        "None",
        "a,b",
        'say "hi"',
        "x;y",
        "two words",
        "München Köln",
        "line\nbreak",
        "#1",
        "it's",
        "50%-off",
    ]
    names = rng.permutation(["a b", "x:y", "[q]", "n°", 'in"ch', "%", "a,b;c", "{z}"])[: rng.integers(2, 7)].tolist()
    n = int(rng.integers(25, 80))
    columns = {}
    for name in names:
        values = pick(rng.normal(size=n).round(2) * 1e3, rng.integers(-9, 9, n), rng.choice(words, n)).tolist()
        columns[name] = [
            None if rng.random() < 0.1 else round(v, 4) + 0.25 if isinstance(v, float) else v for v in values
        ]
    columns["y"] = (rng.integers(1000, size=n) + 0.5).tolist()
    rows = [list(columns), *map(list, zip(*columns.values(), strict=True))]
    expected = prepared(tmp_path, pd.DataFrame(columns).to_parquet(), name="t.parquet")

    separator = pick(",", ";", "\t", "|")
    name, compress = pick(("t.csv", bytes), ("t.csv.gz", gzip.compress))
    mark = pick(".", ",")
    spelt = [[str(cell).replace(".", mark) if isinstance(cell, float) else cell for cell in row] for row in rows]
    options = {"lineterminator": pick("\n", "\r\n"), "quoting": pick(csv.QUOTE_MINIMAL, csv.QUOTE_ALL)}
    title = pick("", "Monthly report\n\n")
    encoding = pick("utf-8", "utf-8-sig", "utf-16", "cp1252")
    content = (title + text(spelt, separator, **options)).encode(encoding)
    for found in (
        prepared(tmp_path, compress(content), name=name),
        prepared(tmp_path, workbook(s=rows), name="t.xlsx"),
    ):
        assert data_hash(found.table, found.schema) == data_hash(expected.table, expected.schema)
