"""Write tables and pages, whole or not at all, and never over an input."""

import csv
import os
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from hpo.errors import InputError

# Text that a spreadsheet would run. Labels such as "-1", "+" and "<=50K" are not, and stay as they are.
_FORMULA = r"^([=@]\S|[=@]\s+\S|[-+].*[(|!])"
TABLE_SUFFIXES = (".csv", ".tsv", ".parquet")


def check_output(out: Path, inputs: Iterable[str | Path | None], suffixes: Collection[str] = TABLE_SUFFIXES) -> None:
    """Raise unless `out` can be written, so that the work for it is not done in vain."""
    existing = [path for path in inputs if path and Path(path).exists()]
    if out.exists() and any(out.samefile(path) for path in existing):
        raise InputError(f"The output would overwrite the input table {out}. Choose another name.")
    if out.suffix.lower() not in suffixes or out.is_dir():
        raise InputError(f"The output must be a file ending in {', '.join(suffixes)}; found {out}.")
    if not out.parent.is_dir():
        raise InputError(f"The output's folder {out.parent} does not exist.")
    if not os.access(out.parent, os.W_OK | os.X_OK):
        raise InputError(
            f"User {os.getuid()} cannot write to the output's folder {out.parent.resolve()}, "
            f"which belongs to user {out.parent.stat().st_uid}. Choose another folder."
        )


@contextmanager
def drafted(out: Path) -> Iterator[Path]:
    """Yield a path to write to. It replaces `out` only if the block ends without an error."""
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=".hpo") as scratch:
        draft = Path(scratch, out.name)
        yield draft
        draft.replace(out)


def write_table(out: Path, first: pa.Table, rest: Iterable[pa.Table] = ()) -> None:
    """Write batches of rows as one file, in the format that the suffix of `out` names."""
    write = _write_parquet if out.suffix.lower() == ".parquet" else _write_csv
    with drafted(out) as draft:
        write(draft, first.schema, chain([first], rest))


def _csv_cells(column: pa.Array) -> list[object]:
    """Return a column's values, with a quote before any text that a spreadsheet would run as a formula."""
    if pa.types.is_string(column.type):
        column = pc.replace_substring_regex(column, _FORMULA, r"'\1")
    return list(column.to_pylist())


def _write_csv(path: Path, schema: pa.Schema, batches: Iterator[pa.Table]) -> None:
    delimiter = "\t" if path.suffix.lower() == ".tsv" else ","
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n", delimiter=delimiter)
        writer.writerow(_csv_cells(pa.array(schema.names)))
        for batch in batches:
            columns = [_csv_cells(column) for column in batch.columns]
            writer.writerows(zip(*columns, strict=True))


def _write_parquet(path: Path, schema: pa.Schema, batches: Iterator[pa.Table]) -> None:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        for batch in batches:
            writer.write_table(batch)
