"""Read a table's file into batches of cells. The only place that knows file formats."""

import codecs
import csv
import io
import lzma
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any

import chardet
import fsspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from hpo.data.cells import numbers_or_text
from hpo.errors import InputError, hint
from hpo.spec.types import Format

MAX_COLUMNS = 10_000
# Left to choose among all encodings, a detector misreads Western accents as Central European ones.
_DETECTION: dict[str, Any] = {
    "include_encodings": ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252", "gb18030"],
    "no_match_encoding": "utf-8",  # what starts as plain ASCII
}
_BLOCK_BYTES = 8 << 20
_BATCH_ROWS = 50_000
_HEAD_ROWS = 100  # the header is among these


class Reader:
    """Iterating yields batches whose columns are text, or numbers where the file types them.

    `wanted` are names that the header should hold. `positions` are lists of names to give a file with no
    header, if one has the right length; otherwise its columns are called 1, 2, 3 and so on.
    """

    def __init__(
        self, path: Path, form: Format, wanted: Sequence[str], positions: Sequence[Sequence[str]] = ()
    ) -> None:
        self.path, self.where, self.form, self._positions = path, str(path), form, positions
        self._wanted = {name.casefold() for name in wanted}
        self._in_parallel = False
        self.separator: str | None = None  # known once iteration starts, for text files

    def __iter__(self) -> Iterator[pa.Table]:
        if not self.path.exists() or self.path.is_dir():
            raise InputError(f"{self.path} is not a file.")
        suffix = self.path.suffix.lower()
        if suffix in (".xls", ".ods", ".numbers", ".json", ".jsonl"):
            raise InputError(f"{self.path}: {suffix} files cannot be read. Save the table as CSV, xlsx or Parquet.")
        formats = {".parquet": self._parquet, ".pq": self._parquet, ".xlsx": self._sheet, ".xlsm": self._sheet}
        try:
            for batch in formats.get(suffix, self._text)():
                yield batch if suffix in (".parquet", ".pq") else _without_blank_rows(batch)
        except (OSError, EOFError, ValueError, csv.Error, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
            undecodable = isinstance(error, UnicodeError) or "utf8" in str(error).lower()
            advice = " State its encoding with --encoding." * undecodable
            raise InputError(f"Cannot read {self.path}: {error}.{advice}") from None

    def read(self) -> pa.Table:
        """The whole table. It is parsed in parallel, which cannot number a bad row, so an error is read again."""
        try:
            self._in_parallel = True
            batches = list(self)
        except InputError:
            self._in_parallel = False
            batches = list(self)
        if not sum(map(len, batches)):
            raise InputError(f"{self.path} has no rows of data.")
        return pa.concat_tables(batches)

    def _parquet(self) -> Iterator[pa.Table]:
        from pyarrow.parquet import ParquetFile

        file = ParquetFile(self.path)
        names = self._checked(file.schema_arrow.names)
        for batch in file.iter_batches(_BATCH_ROWS):
            yield pa.table([numbers_or_text(column) for column in batch.columns], names)

    def _sheet(self) -> Iterator[pa.Table]:
        import openpyxl

        try:
            book = openpyxl.load_workbook(self.path, read_only=True, data_only=True)
        except KeyError:
            raise InputError(f"{self.path} is not an Excel workbook.") from None

        def rows_of(sheet: Any) -> Iterator[list[str]]:
            sheet.reset_dimensions()  # some writers state a wrong size, which would cut the table short
            return (["" if cell is None else str(cell) for cell in row] for row in sheet.iter_rows(values_only=True))

        sheets = [sheet for sheet in book.worksheets if self.form.sheet in (None, sheet.title)]
        if not sheets:
            raise InputError(
                f"{self.path} has no sheet {self.form.sheet!r}. {hint(str(self.form.sheet), book.sheetnames)}"
            )
        fitting = [s for s in sheets if any(map(self._n_wanted, islice(rows_of(s), _HEAD_ROWS)))] or sheets[:1]
        if len(fitting) > 1:
            titles = " and ".join(repr(sheet.title) for sheet in fitting[:2])
            raise InputError(f"{self.path}: sheets {titles} both hold a table. Choose one with --sheet.")
        rows = rows_of(fitting[0])
        head = list(islice(rows, _HEAD_ROWS))
        width = max(map(len, head), default=0)
        n_skipped, names = self._header([row + [""] * (width - len(row)) for row in head])
        rows = chain(head[n_skipped:], rows)
        while batch := list(islice(rows, _BATCH_ROWS)):
            if wide := next((row for row in batch if any(row[width:])), None):
                raise InputError(f"{self.path}: a row has cells past the last column: {wide[width:]!r:.100}")
            yield pa.table([pa.array([row[i] if i < len(row) else "" for row in batch]) for i in range(width)], names)
        book.close()

    @contextmanager
    def _open(self) -> Iterator[Any]:
        with self.path.open("rb") as file:
            if self.path.suffix.lower() == ".zip":
                with zipfile.ZipFile(file) as archive:
                    members = [n for n in archive.namelist() if not n.endswith("/") and not n.startswith("__MACOSX")]
                    if len(members) != 1:
                        raise InputError(f"{self.path} holds {len(members)} files. Unzip it and name the table.")
                    yield archive.open(members[0])
            else:
                yield fsspec.compression.compr[fsspec.utils.infer_compression(self.path.name)](file, mode="rb")

    def _text(self) -> Iterator[pa.Table]:
        import clevercsv

        with self._open() as file:
            sample = file.read(_BLOCK_BYTES)
        if not sample.strip():
            raise InputError(f"{self.path} is empty.")
        encoding = self.form.encoding or chardet.detect(sample, max_bytes=len(sample), **_DETECTION)["encoding"]
        if encoding is None:
            raise InputError(f"{self.path} does not look like text. If it is, state its encoding with --encoding.")
        head = codecs.getincrementaldecoder(encoding)().decode(sample[:1_000_000]).lstrip("\ufeff")
        if "\0" in head:
            line = head.count("\n", 0, head.index("\0")) + 1
            raise InputError(f"{self.path}, line {line}: a NUL character. The file is damaged, or needs --encoding.")
        lines = list(islice(io.StringIO(head, newline=None), _HEAD_ROWS)) or [""]
        if max(lines[0].count(mark) for mark in ",;\t") >= MAX_COLUMNS:
            raise InputError(f"{self.path} has more than the limit of {MAX_COLUMNS:,} columns.")
        if not (separator := self.form.separator):
            filled = [line for line in lines if line.strip()] or [" "]
            dialect = clevercsv.Sniffer().sniff("".join(filled[: max(5, 8000 // len(filled[-1]))]), delimiters=",;\t| ")
            separator = (dialect and dialect.delimiter) or ","
        self.separator = separator
        n_skipped, names = self._header_lines(lines, separator)
        yield from self._parse(encoding, n_skipped, names)

    def _header_lines(self, lines: list[str], separator: str) -> tuple[int, list[str]]:
        parser = csv.reader(lines, delimiter=separator, skipinitialspace=separator != " ")
        rows, ends = [], [0]
        for row in parser:
            rows.append(row)
            ends.append(parser.line_num)  # a quoted cell may span lines
        n_skipped, names = self._header(rows)
        return ends[n_skipped], names

    def _parse(self, encoding: str, n_skipped: int, names: list[str]) -> Iterator[pa.Table]:
        ragged: list[Any] = []

        def on_ragged(row: Any) -> str:
            if not row.text.strip(f"{self.separator} \t\x1a"):
                return "skip"
            ragged.append(row)
            return "error"

        # The rest of a row swallowed by a quote that never closes.
        mark = re.escape(str(self.separator))
        swallowed = rf"\n([^\n{mark}]*{mark}){{{min(len(names) - 1, 900)}}}[^\n]*\n"
        options = (
            pyarrow.csv.ReadOptions(use_threads=self._in_parallel, block_size=_BLOCK_BYTES, skip_rows=n_skipped,
                                    column_names=names, encoding=encoding),
            pyarrow.csv.ParseOptions(delimiter=self.separator, newlines_in_values=True, invalid_row_handler=on_ragged),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), null_values=[""],
                                       strings_can_be_null=True),
        )  # fmt: skip
        with self._open() as file:
            try:
                whole = pyarrow.csv.read_csv(file, *options) if self._in_parallel else None
                for batch in pyarrow.csv.open_csv(file, *options) if whole is None else whole.to_batches():
                    if cells := batch.columns[-1].filter(pc.match_substring_regex(batch.columns[-1], swallowed)):
                        raise InputError(f"{self.path}: a quote is never closed, before {cells[0].as_py()[:60]!r}.")
                    yield pa.Table.from_batches([batch])
            except pa.ArrowInvalid as error:
                if "Empty CSV" in str(error):
                    return
                if not ragged:
                    raise
                row = ragged[0]
                raise InputError(
                    f"{self.path}, row {row.number}: expected {row.expected_columns} cells separated by "
                    f"{self.separator!r}, found {row.actual_columns}: {row.text[:80]!r}. Mend or remove the row, "
                    "or state the separator with --separator."
                ) from None

    def _n_wanted(self, row: Sequence[str]) -> int:
        return sum(cell.strip().casefold() in self._wanted for cell in row)

    def _header(self, rows: list[list[str]]) -> tuple[int, list[str]]:
        """The number of rows before the data, and the column names."""
        filled = [(i, row) for i, row in enumerate(rows) if any(cell.strip() for cell in row)]
        if not filled:
            raise InputError(f"{self.path} is empty.")
        width = Counter(len(row) for _, row in reversed(filled)).most_common(1)[0][0]
        if not self.form.header:
            numbered = [str(i + 1) for i in range(width)]
            first = next(i for i, row in filled if len(row) == width)
            return first, self._checked(next((names for names in self._positions if len(names) == width), numbered))
        # Below two whole rows, a cell that matches a wanted name is data, not a heading.
        whole = [i for i, row in filled if len(row) == width > 2 and all(row)]
        filled = [(i, row) for i, row in filled if len(whole) < 2 or i <= whole[1]]
        # A title has one cell, though a spreadsheet pads it; it may even be the target's name.
        at, header = max(
            filled,
            key=lambda item: (sum(map(bool, item[1])) > 1, self._n_wanted(item[1]), len(item[1]) == width, -item[0]),
        )
        return at + 1, self._checked(header)

    def _checked(self, header: Sequence[str]) -> list[str]:
        if len(header) > MAX_COLUMNS:
            raise InputError(f"{self.path} has {len(header):,} columns; the limit is {MAX_COLUMNS:,}.")
        names = [name.strip().lstrip("\ufeff") or f"unnamed {i + 1}" for i, name in enumerate(header)]
        name, count = Counter(names).most_common(1)[0]
        if count > 1:
            advice = "Rename one." if self._n_wanted(names) else "If the file has no header, say so with --no-header."
            raise InputError(f"{self.path}: {count} columns are named {name!r}. {advice}")
        return names


def _without_blank_rows(batch: pa.Table) -> pa.Table:
    """Spreadsheets save an empty row as a line of separators."""
    blank = True
    for column in batch.columns:
        if not pa.types.is_string(column.type):
            return batch
        blank = pc.and_(blank, pc.equal(pc.utf8_trim_whitespace(column), "").fill_null(True))
        if not pc.any(blank).as_py():
            return batch
    return batch.filter(pc.invert(blank))
