"""Read delimited text, such as CSV, into batches of cells."""

import codecs
import csv
import io
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import fsspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from hpo.errors import InputError
from hpo.tabular.data.decoding import Encoding, find_encoding
from hpo.tabular.data.header import HEAD_ROWS, MAX_COLUMNS, HeaderFinder
from hpo.tabular.spec.types import Format

_BLOCK_BYTES = 8 * 2**20
_HEAD_BYTES = 1_000_000
_SNIFFED_CHARACTERS = 8000  # about this many are given to the sniffer, which is slow
_MIN_SNIFFED_LINES = 5
_MAX_COUNTED_SEPARATORS = 900  # the regular expression engine counts only to 1,000


class DelimitedFile:
    """A text file whose encoding, separator and header have been settled from its start."""

    def __init__(self, path: Path, form: Format, headers: HeaderFinder, usual_encoding: str | None) -> None:
        self._path = path
        with self._open() as file:
            sample = file.read(_BLOCK_BYTES)
        if not sample.strip():
            raise InputError(f"{path} is empty.")
        self.encoding = Encoding(form.encoding) if form.encoding else find_encoding(sample, str(path), usual_encoding)
        lines = self._first_lines(sample)
        self.separator = form.separator or _sniff_separator(lines)
        self._n_skipped_lines, self._names = self._find_header(lines, headers)

    @contextmanager
    def _open(self) -> Iterator[Any]:
        """Open the file for reading bytes, decompressed as its suffix says."""
        with self._path.open("rb") as file:
            if self._path.suffix.lower() != ".zip":
                compression = fsspec.utils.infer_compression(self._path.name)
                yield fsspec.compression.compr[compression](file, mode="rb")
                return
            with zipfile.ZipFile(file) as archive:
                members = [name for name in archive.namelist() if _is_saved_file(name)]
                if len(members) != 1:
                    raise InputError(f"{self._path} holds {len(members)} files. Unzip it and name the table.")
                yield archive.open(members[0])

    def _first_lines(self, sample: bytes) -> list[str]:
        decoder = codecs.getincrementaldecoder(self.encoding.name)()  # the sample may end inside a character
        head = decoder.decode(sample[:_HEAD_BYTES]).lstrip("\ufeff")
        if "\0" in head:
            line = head.count("\n", 0, head.index("\0")) + 1
            raise InputError(f"{self._path}, line {line}: a NUL character. The file is damaged, or needs --encoding.")
        lines = list(islice(io.StringIO(head, newline=None), HEAD_ROWS)) or [""]
        if max(lines[0].count(mark) for mark in ",;\t") >= MAX_COLUMNS:
            raise InputError(f"{self._path} has more than the limit of {MAX_COLUMNS:,} columns.")
        return lines

    def _find_header(self, lines: list[str], headers: HeaderFinder) -> tuple[int, list[str]]:
        """Return the number of lines before the data, and the column names."""
        parser = csv.reader(lines, delimiter=self.separator, skipinitialspace=self.separator != " ")
        rows = []
        last_lines = [0]  # a quoted cell may span lines
        for row in parser:
            rows.append(row)
            last_lines.append(parser.line_num)
        n_skipped_rows, names = headers.find(rows)
        return last_lines[n_skipped_rows], names

    def batches(self, *, in_parallel: bool) -> Iterator[pa.Table]:
        """Yield the rows as text. In parallel, the file is read whole, and an error cannot number its row."""
        ragged: list[Any] = []

        def on_ragged(row: Any) -> str:
            is_blank = not row.text.strip(f"{self.separator} \t\x1a")  # DOS ends a file with \x1a
            if is_blank:
                return "skip"
            ragged.append(row)
            return "error"

        options = (
            pyarrow.csv.ReadOptions(
                use_threads=in_parallel,
                block_size=_BLOCK_BYTES,
                skip_rows=self._n_skipped_lines,
                column_names=self._names,
                encoding=self.encoding.name,
            ),
            pyarrow.csv.ParseOptions(delimiter=self.separator, newlines_in_values=True, invalid_row_handler=on_ragged),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(self._names, pa.string()), null_values=[""], strings_can_be_null=True
            ),
        )
        with self._open() as file:
            try:
                if in_parallel:
                    batches = pyarrow.csv.read_csv(file, *options).to_batches()
                else:
                    batches = pyarrow.csv.open_csv(file, *options)
                for batch in batches:
                    self._refuse_open_quote(batch)
                    yield pa.Table.from_batches([batch])
            except pa.ArrowInvalid as error:
                if ragged:
                    raise self._ragged_error(ragged[0]) from None
                if "Empty CSV" not in str(error):
                    raise

    def _refuse_open_quote(self, batch: pa.RecordBatch) -> None:
        """Raise if a cell of the last column holds whole rows, which happens when a quote is never closed."""
        mark = re.escape(self.separator)
        n_marks = min(len(self._names) - 1, _MAX_COUNTED_SEPARATORS)
        whole_row = rf"\n([^\n{mark}]*{mark}){{{n_marks}}}[^\n]*\n"
        last_column = batch.columns[-1]
        swallowing = last_column.filter(pc.match_substring_regex(last_column, whole_row))
        if len(swallowing):
            raise InputError(f"{self._path}: a quote is never closed, before {swallowing[0].as_py()[:60]!r}.")

    def _ragged_error(self, row: Any) -> InputError:
        return InputError(
            f"{self._path}, row {row.number}: expected {row.expected_columns} cells separated by "
            f"{self.separator!r}, found {row.actual_columns}: {row.text[:80]!r}. Mend or remove the row, "
            "or state the separator with --separator."
        )


def _is_saved_file(name: str) -> bool:
    """Return whether an entry of a zip archive is neither a folder nor the metadata that macOS adds."""
    return not name.endswith("/") and not name.startswith("__MACOSX")


def _sniff_separator(lines: list[str]) -> str:
    import clevercsv

    filled = [line for line in lines if line.strip()] or [" "]
    n_lines = max(_MIN_SNIFFED_LINES, _SNIFFED_CHARACTERS // len(filled[-1]))
    dialect = clevercsv.Sniffer().sniff("".join(filled[:n_lines]), delimiters=",;\t| ")
    return str(dialect.delimiter) if dialect and dialect.delimiter else ","  # one column has no separator
