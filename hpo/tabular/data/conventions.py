"""Find how a training table writes its numbers and dates. Prediction applies what is found here."""

import pyarrow as pa

from hpo.tabular.data import dates, numbers
from hpo.tabular.data.cells import Cells, Parsed, matches
from hpo.tabular.data.dates import Dates
from hpo.tabular.data.numbers import Numbers
from hpo.tabular.data.sheet import Sheet

_HEAD_ROWS = 500  # these vote on the file's decimal mark


class Conventions:
    """A training table's decimal marks and date orders: as stated, or as its cells prove."""

    def __init__(self, sheet: Sheet, date_order: str | None = None) -> None:
        """Find the sheet's decimal mark. A `date_order` is used in place of the one that the user stated."""
        self._form = sheet.source.form
        self._stated_order = date_order or self._form.dates
        self._has_semicolons = sheet.source.separator == ";"
        customary = "." if sheet.source.separator in (",", None) else None
        self.decimal = self._form.decimal or self._proven_decimal(sheet) or customary  # of the file as a whole

    def _proven_decimal(self, sheet: Sheet) -> str | None:
        """Return the mark that most columns prove."""
        head = Sheet(sheet.source, sheet.batch[:_HEAD_ROWS])
        columns = [cells for cells in map(head.cells, head.names) if cells.is_text]
        if not columns:
            return None
        # One pass over all cells spares most files a look at each column.
        text = pa.concat_arrays([chunk for cells in columns for chunk in cells.column.chunks]).drop_null()
        if not self._has_semicolons and not matches(text, r"\d,\d|\d\.\d{3}\.").any():
            return None
        votes = [mark for cells in columns for mark in Numbers(cells).proven_marks]
        return max(".,", key=votes.count) if votes else None

    def numbers(self, cells: Cells) -> Parsed:
        """Read a column as numbers. Raise if nothing says what a mark in it means."""
        return self.numbers_and_mark(cells)[0]

    def numbers_and_mark(self, cells: Cells) -> tuple[Parsed, str | None]:
        """Read a column as numbers, and return its decimal mark too, unless nothing has settled that."""
        column = Numbers(cells)
        if self.decimal:
            is_stated = self._form.decimal is not None
            if is_stated or column.plain(self.decimal) is not None:
                return column.parse(self.decimal), self.decimal
        elif column.plain(".") is not None:
            if not column.has("."):
                return column.parse("."), None
            if not self._has_semicolons:
                return column.parse("."), "."
        mark = column.proven_mark or self.decimal
        parsed = column.parse(mark or ".")
        if mark is None and not len(parsed.bad):
            self._refuse_ambiguous(column)
        return parsed, mark

    def _refuse_ambiguous(self, column: Numbers) -> None:
        """Raise for a number such as 1,234. A point is taken for a decimal mark, except between semicolons."""
        doubtful_marks = ".," if self._has_semicolons else ","
        for character in doubtful_marks:
            rows = column.ambiguous_rows(character)
            if len(rows):
                raise column.cells.error(rows[0], f"{numbers.AMBIGUOUS}. {numbers.STATE_THE_MARK}")

    def date_order(self, column: Dates) -> str | None:
        """Return a column's date order, or None if it needs none. Raise if it needs one that nothing gives."""
        order = column.proven_order or self._stated_order or column.customary_order
        if order is None and len(column.ambiguous_rows):
            raise column.cells.error(column.ambiguous_rows[0], f"{dates.AMBIGUOUS}. {dates.STATE_THE_ORDER}")
        return order
