"""Read a table's file, in any of its formats, into batches of cells."""

import csv
import lzma
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from hpo.errors import InputError, hint
from hpo.tabular.data.cells import from_arrow, from_objects
from hpo.tabular.data.delimited import DelimitedFile
from hpo.tabular.data.header import HEAD_ROWS, Expected, HeaderFinder
from hpo.tabular.spec.types import Format

_BATCH_ROWS = 50_000
_WORKBOOKS = (".xlsx", ".xlsm")
_PARQUET = (".parquet", ".pq")
_UNSUPPORTED = (".xls", ".ods", ".numbers", ".json", ".jsonl")
_READING_ERRORS = (OSError, EOFError, ValueError, csv.Error, zlib.error, lzma.LZMAError, zipfile.BadZipFile)


class Reader:
    """A file as a `Source`. Its columns are text, or numbers and durations where the file types them."""

    def __init__(self, path: Path, form: Format, expected: Expected) -> None:
        self.path = path
        self.where = str(path)
        self.form = form
        self._expected = expected
        self._headers = HeaderFinder(self.where, expected, has_header=form.header)
        self.has_fixed_types = path.suffix.lower() not in _WORKBOOKS
        # These are known once reading starts.
        self.separator: str | None = None
        self.encoding: str | None = None
        self.notices: list[str] = []
        self.n_blank_rows = 0

    def __iter__(self) -> Iterator[pa.Table]:
        return self._batches(whole=False)

    def read(self) -> pa.Table:
        """Return the whole table."""
        try:
            batches = list(self._batches(whole=True))
        except InputError:
            list(self)  # reading in order is slower, but its error gives the row's number
            raise
        if not sum(map(len, batches)):
            raise InputError(f"{self.path} has no rows of data.")
        return pa.concat_tables(batches)

    def _batches(self, *, whole: bool) -> Iterator[pa.Table]:
        if not self.path.exists() or self.path.is_dir():
            raise InputError(f"{self.path} is not a file.")
        suffix = self.path.suffix.lower()
        if suffix in _UNSUPPORTED:
            raise InputError(f"{self.path}: {suffix} files cannot be read. Save the table as CSV, xlsx or Parquet.")
        try:
            if suffix in _PARQUET:
                yield from self._parquet()
            elif suffix in _WORKBOOKS:
                yield from map(self._without_blank_rows, self._workbook(whole=whole))
            else:
                yield from map(self._without_blank_rows, self._delimited(whole=whole))
        except _READING_ERRORS as error:
            undecodable = isinstance(error, UnicodeError) or "utf8" in str(error).lower()
            advice = " State its encoding with --encoding." if undecodable else ""
            raise InputError(f"Cannot read {self.path}: {error}.{advice}") from None

    def _delimited(self, *, whole: bool) -> Iterator[pa.Table]:
        file = DelimitedFile(self.path, self.form, self._headers, self._expected.encoding)
        self.separator = file.separator
        self.encoding = file.encoding.name
        self.notices = [file.encoding.notice] if file.encoding.notice else []
        return file.batches(in_parallel=whole)

    def _parquet(self) -> Iterator[pa.Table]:
        from pyarrow.parquet import ParquetFile

        file = ParquetFile(self.path)
        if any(_has_pandas_type(field) for field in file.schema_arrow):
            import pandas as pd

            # This makes pandas tell Arrow about periods and intervals, which are otherwise read as bare numbers.
            pa.array(pd.period_range("2000", periods=1).array)
            file = ParquetFile(self.path)
        names = self._headers.checked(file.schema_arrow.names)
        for batch in file.iter_batches(_BATCH_ROWS):
            yield pa.table([from_arrow(column) for column in batch.columns], names)

    def _workbook(self, *, whole: bool) -> Iterator[pa.Table]:
        import openpyxl

        try:
            book = openpyxl.load_workbook(self.path, read_only=True, data_only=True)
        except KeyError:
            raise InputError(f"{self.path} is not an Excel workbook.") from None
        rows = _rows_of(self._choose_sheet(book))
        head = list(islice(rows, HEAD_ROWS))
        width = max(map(len, head), default=0)
        n_skipped, names = self._headers.find([_as_text(_padded(row, width)) for row in head])
        rows = chain(head[n_skipped:], rows)
        # A whole table is one batch, because a column's type follows from all of its cells.
        batch_size = None if whole else _BATCH_ROWS
        while batch := list(islice(rows, batch_size)):
            for row in batch:
                if any(_as_text(row[width:])):
                    raise InputError(f"{self.path}: a row has cells past the last column: {row[width:]!r:.100}")
            columns = zip(*(_padded(row, width) for row in batch), strict=True)
            yield pa.table([from_objects(column) for column in columns], names)
        book.close()

    def _choose_sheet(self, book: Any) -> Any:
        """Return the stated sheet, or else the one that holds the wanted columns."""
        sheets = [sheet for sheet in book.worksheets if self.form.sheet in (None, sheet.title)]
        if not sheets:
            advice = hint(str(self.form.sheet), book.sheetnames)
            raise InputError(f"{self.path} has no sheet {self.form.sheet!r}. {advice}")

        def holds_table(sheet: Any) -> bool:
            return any(self._headers.count_wanted(_as_text(row)) for row in islice(_rows_of(sheet), HEAD_ROWS))

        fitting = list(filter(holds_table, sheets)) or sheets[:1]
        if len(fitting) > 1:
            titles = " and ".join(repr(sheet.title) for sheet in fitting[:2])
            raise InputError(f"{self.path}: sheets {titles} both hold a table. Choose one with --sheet.")
        return fitting[0]

    def _without_blank_rows(self, batch: pa.Table) -> pa.Table:
        """Drop and count the rows that hold nothing. Spreadsheets save such a row as a line of separators."""
        blank = True
        for column in batch.columns:
            if pa.types.is_string(column.type):
                empty = pc.equal(pc.utf8_trim_whitespace(column), "").fill_null(True)
            else:
                empty = column.is_null()
            blank = pc.and_(blank, empty)
            if not pc.any(blank).as_py():
                return batch
        self.n_blank_rows += pc.sum(blank).as_py()
        return batch.filter(pc.invert(blank))


def _has_pandas_type(field: pa.Field) -> bool:
    metadata = field.metadata or {}
    return b"pandas." in metadata.get(b"ARROW:extension:name", b"")


def _rows_of(sheet: Any) -> Iterator[Sequence[object]]:
    sheet.reset_dimensions()  # some writers state a wrong size, which would cut the table short
    yield from sheet.iter_rows(values_only=True)


def _padded(row: Sequence[object], width: int) -> list[object]:
    """Return exactly `width` cells of a row, with None for those that it lacks."""
    padding = [None] * (width - len(row))
    return [*row[:width], *padding]


def _as_text(row: Sequence[object]) -> list[str]:
    return ["" if cell is None else str(cell) for cell in row]
