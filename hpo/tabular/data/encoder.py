"""Read new rows with a stored schema, into the features that a model takes.

A cell's value follows from the cell, the schema and what the user stated. Other cells never change it. Where they
show that the table is written another way than training's, so that a cell is in doubt, that cell is an error.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable

import numpy as np

from hpo.errors import InputError, hint
from hpo.tabular.data import dates, numbers
from hpo.tabular.data.cells import Cells, Parsed, matches
from hpo.tabular.data.dates import DAY_FIRST, MONTH_FIRST, Dates
from hpo.tabular.data.drift import DriftMonitor
from hpo.tabular.data.durations import likely_durations, parse_durations
from hpo.tabular.data.header import match_name
from hpo.tabular.data.levels import Levels
from hpo.tabular.data.numbers import OTHER_MARK, Numbers
from hpo.tabular.data.schema import Column, Schema, stack
from hpo.tabular.data.sheet import Sheet, Source
from trainers.monitor import Array

_MAX_LISTED = 10  # columns in one message


class Encoder:
    """Turns the batches of one source into features, and collects what the user should know about them."""

    def __init__(self, schema: Schema, source: Source) -> None:
        self._schema = schema
        self._source = source
        self.drift = DriftMonitor(schema)
        self._n_valueless_rows = 0
        # What earlier batches have proved. A short last batch may prove nothing itself.
        self._proven_marks: dict[str | None, set[str]] = defaultdict(set)  # by the mark of training
        self._proven_orders: dict[str, set[str]] = defaultdict(set)  # by column

    @property
    def notices(self) -> list[str]:
        """What the user should know about the rows read so far."""
        source = self._source
        notices = list(source.notices)
        if source.n_blank_rows:
            notices.append(f"Empty rows in {source.where}, which get no prediction: {source.n_blank_rows:,}.")
        if self._n_valueless_rows:
            n_rows = self._n_valueless_rows
            notices.append(f"Rows with no value that the model can use, which still get a prediction: {n_rows:,}.")
        return notices + [drift.describe() for drift in self.drift.findings()]

    def encode(self, sheet: Sheet) -> Array:
        """Return the features of a batch, as a float32 array of shape (rows, features)."""
        columns = self._schema.used
        first_is_category = any(column.name == sheet.names[0] and column.levels for column in columns)
        if not first_is_category:  # among categories, "Total" may be a level like any other
            sheet.refuse_totals_label()
        cells = self._find_cells(sheet)
        numeric = self._numeric_features(cells)

        parts = []
        valueless = np.ones(len(sheet.batch), dtype=bool)
        for column in columns:
            if column.kind == "categorical":
                levels = Levels(cells[column.name])
                values = self._codes(column, levels)
                valueless &= levels.empty
            else:
                if column.kind == "datetime":
                    values = self._dates(column, Dates(cells[column.name]))
                elif _holds_durations(column, numeric.get(column.name)):
                    values = _durations(cells[column.name])
                else:
                    values = self._feature_values(column, numeric[column.name], numeric.values())
                self.drift.count_values(column, values)
                valueless &= np.isnan(values)
            parts += column.expand(values)
        if len(columns) > 1:  # with one column, such a row is an ordinary gap
            self._n_valueless_rows += int(valueless.sum())
        return stack(parts)

    def reader_of_numbers(self, sheet: Sheet) -> Callable[[Cells], Parsed]:
        """Return a function that reads a column of numbers that is not a feature, such as the target."""
        features = self._numeric_features(self._find_cells(sheet))

        def read(cells: Cells) -> Parsed:
            return self._numbers(Column(name=cells.name, kind="numeric"), Numbers(cells), features.values())

        return read

    def _numeric_features(self, cells: dict[str, Cells]) -> dict[str, Numbers]:
        """Return the columns of numbers by name, and remember any decimal mark that they prove."""
        features = {}
        for column in self._schema.used:
            if column.kind == "numeric" and not column.duration:
                feature = Numbers(cells[column.name])
                features[column.name] = feature
                trained = self._trained_mark(column)
                is_as_in_training = feature.plain(trained or ".") is not None
                if not is_as_in_training and feature.proven_mark:
                    self._proven_marks[trained].add(feature.proven_mark)
        return features

    def _find_cells(self, sheet: Sheet) -> dict[str, Cells]:
        """Return the cells of each column that the model uses, by its name in training."""
        names = set(sheet.names)
        header = set(self._schema.header)
        spare = [name for name in sheet.names if name not in header]  # a column `a` cannot also stand in for `A`
        found = {}
        absent = []
        for column in self._schema.used:
            name = column.name if column.name in names else match_name(column.name, spare)
            if name is None:
                absent.append(column.name)
            else:
                found[column.name] = sheet.cells(name)
                spare = [other for other in spare if other != name]
        if absent:
            raise self._absent_columns_error(absent, spare, found_any=bool(found))
        return found

    def _absent_columns_error(self, absent: list[str], spare: list[str], *, found_any: bool) -> InputError:
        advice = ""
        if found_any:
            suggestion = hint(absent[0], spare)
            if suggestion.startswith("Did you mean"):
                advice = suggestion
        elif self._source.separator:
            advice = "If it has no header, say so with --no-header."
        listed = ", ".join(map(repr, absent[:_MAX_LISTED]))
        if len(absent) > _MAX_LISTED:
            listed += ", ..."
        where = self._source.where
        return InputError(f"{where} lacks columns that the model was trained on: {listed}. {advice}".strip())

    def _codes(self, column: Column, levels: Levels) -> Array:
        levels.refuse_lost_spelling(column.levels)
        codes = levels.codes(column.levels)
        self.drift.count_levels(column, levels, codes)
        if column.gap_level is not None:
            codes[levels.empty] = column.levels.index(column.gap_level)
        return codes

    def _feature_values(self, column: Column, cells: Numbers, neighbours: Iterable[Numbers]) -> Array:
        parsed = self._numbers(column, cells, neighbours)
        if len(parsed.bad):
            raise cells.cells.error(parsed.bad[0], "cannot be read, and this column held numbers in training.")
        if column.thousands_points and not cells.cells.is_text:
            _refuse_misread_thousands(column, cells.cells, parsed.values)
        return parsed.values

    def _trained_mark(self, column: Column) -> str | None:
        return column.decimal or self._schema.decimal

    def _numbers(self, column: Column, cells: Numbers, neighbours: Iterable[Numbers]) -> Parsed:
        """Read a column as numbers, choosing its decimal mark.

        Only a number such as 1,234 or 1.234 depends on that choice. Where neither training nor the column settles it,
        the `neighbours` may, which are the batch's numeric features.
        """
        stated = self._source.form.decimal
        if stated or not cells.cells.is_text:
            return cells.parse_leniently(stated or ".")
        trained = self._trained_mark(column)
        usual = trained  # the mark to assume, if any
        if not usual and self._source.separator != ";":
            usual = "."
        proven = self._proven_marks[trained]
        if usual and OTHER_MARK[usual] not in proven and cells.plain(usual) is not None:
            return cells.parse(usual)

        # The mark that these rows show. Among those that other columns or batches proved, an unusual one comes first.
        candidates = (proven - {usual}) or proven
        shown = cells.proven_mark or next(iter(candidates), None)
        for character in OTHER_MARK:
            rows = cells.ambiguous_rows(character)
            if not len(rows):
                continue
            follows_training = character == usual or (trained is not None and not self._has_another_separator)
            if follows_training and shown not in (None, usual):
                problem = f"{numbers.AMBIGUOUS}: training's decimal mark was {usual!r}, but here others have {shown!r}"
                raise cells.cells.error(rows[0], f"{problem}. {numbers.STATE_THE_MARK}")
            if not follows_training and shown is None:
                shown = next((other.proven_mark for other in neighbours if other.proven_mark), None)
                if shown is None:
                    raise cells.cells.error(rows[0], f"{numbers.AMBIGUOUS}. {numbers.STATE_THE_MARK}")
                proven.add(shown)
        return cells.parse_leniently(shown or usual or ".")

    @property
    def _has_another_separator(self) -> bool:
        """Whether this is a text file that was saved another way than training's, perhaps with another mark."""
        customary = ";" if self._schema.decimal == "," else ","
        trained = self._schema.separator or customary
        return self._source.separator not in (None, trained)

    def _dates(self, column: Column, cells: Dates) -> Array:
        """Return a column's seconds since 1970. Only a date such as 01/02/2024 needs an order to be chosen."""
        proven = self._proven_orders[column.name]
        proven.update(order for order in (DAY_FIRST, MONTH_FIRST) if len(cells.rows_proving(order)))
        order = self._source.form.dates or column.date_order or cells.customary_order or next(iter(proven), None)
        order_is_in_doubt = order is None or bool(proven - {order})
        if len(cells.ambiguous_rows) and order_is_in_doubt:
            problem = dates.AMBIGUOUS
            if order is not None:
                expected = order.replace("_", " ")
                problem += f": dates were expected with the {expected}, but others in this column are not so"
            raise cells.cells.error(cells.ambiguous_rows[0], f"{problem}. {dates.STATE_THE_ORDER}")
        parsed = cells.parse_leniently(order)
        if len(parsed.bad):
            row = parsed.bad[0]
            problem = "cannot be read, and this column held dates in training."
            is_number = matches(cells.cells.text, r"^-?\d+(\.\d+)?(e\+?\d+)?$")
            if is_number[cells.cells.index[row]]:
                problem += " A count since 1970 has no unit: write dates as text, such as 2024-01-31."
            raise cells.cells.error(row, problem)
        return parsed.values


def _holds_durations(column: Column, cells: Numbers | None) -> bool:
    """Return whether a numeric column holds durations. `cells` is None where the schema says that it does."""
    if cells is None:
        return True
    # An older schema does not say, so the cells decide.
    return column.duration is None and cells.plain(".") is None and likely_durations(cells.cells)


def _durations(cells: Cells) -> Array:
    parsed = parse_durations(cells)
    if len(parsed.bad):
        problem = "cannot be read, and this column held durations in training."
        advice = "A bare number has no unit: write durations as text, such as '2 days 03:04:05' or 'PT90S'."
        raise cells.error(parsed.bad[0], f"{problem} {advice}")
    return parsed.values


def _refuse_misread_thousands(column: Column, cells: Cells, values: Array) -> None:
    """Raise if training wrote 1234 as 1.234, and another program seems to have read such text as a number near 1."""
    low, high = column.extremes or (-np.inf, np.inf)
    outside = (values < low) | (values > high)
    inside_as_thousands = (values * 1000 >= low) & (values * 1000 <= high)
    rows = np.flatnonzero(outside & inside_as_thousands)
    if len(rows):
        problem = "is a thousandth of this column's values in training, where the point marked thousands."
        raise cells.error(rows[0], f"{problem} Write it without that point, or give the column as text.")
