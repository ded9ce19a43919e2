"""A cohort's two tables, joined by id, and the reading of one column for a role."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from phenocourse.cohort.binning import extent
from phenocourse.cohort.built import Column, Expected, Ledger
from phenocourse.cohort.clock import SECONDS_IN, Clock, duration, find_unit_in_name
from phenocourse.cohort.design import END_OF_RECORD
from phenocourse.cohort.missing_codes import MissingCodePolicy
from phenocourse.cohort.schema import YEAR, Variable, categorical
from phenocourse.errors import InputError, suggestion
from phenocourse.files import identifiers
from phenocourse.files.cells import as_text, factorised
from phenocourse.files.compounds import (
    SINGLE_NUMBERS,
    SPLIT_VALUES,
    check_category_count,
    find_compound,
)
from phenocourse.files.dates import DAY, kind_of_time, read_earliest_dates
from phenocourse.files.names import fold, is_among
from phenocourse.files.numbers import (
    NO_RESULTS,
    STRAY_TEXT,
    Parsed,
    are_categories,
    measured,
    parse,
    says_no_result,
    truths,
)
from phenocourse.files.table import Habits, Table
from phenocourse.files.tables import TableSource
from phenocourse.reading_options import ReadOptions


class Sources:
    """Columns of the `main` table's `lines`, and of the optional table with a line a record.

    `lines` has only the columns with a role, and may be None.
    """

    def __init__(
        self,
        options: ReadOptions,
        ledger: Ledger,
        ids: pl.Series,
        main: Table | TableSource,
        lines: Table | None,
        record_of_line: np.ndarray,
        records: Table | None,
    ) -> None:
        self.options, self.ids, self.main, self.record_of_line = options, ids, main, record_of_line
        self.lines, self.records = lines, records
        self.habits, self._ledger = main.habits, ledger
        if records:
            records.habits.zoned, records.habits.mix_zones = (
                self.habits.zoned,
                self.habits.mix_zones,
            )
            id = records.find(str(options.id))
            self.records, self._line_of_record = _match_ids(ids, records, id, main.name, ledger)

    def has(self, name: str) -> bool:
        return self.main.has(name) or self.in_records(name)

    def in_records(self, name: str) -> bool:
        return self.records is not None and self.records.has(name)

    def table_with(self, name: str) -> Table:
        table = self.records if self.in_records(name) else self.lines
        if not (table and table.has(name)):
            known = [*self.main.columns, *(self.records.columns if self.records else [])]
            where = f"or in {self.records.name}" if self.records else "(no records table was given)"
            raise InputError(
                f"No column {name!r} in {self.main.name} {where}. {suggestion(name, known)}"
            )
        return table

    def read(self, name: str) -> Column:
        """A column with a value for each line of its table."""
        options = self.options
        return typed(self.table_with(name), name, options.categorical or [], options.stray_text)

    def read_values(self, name: str, expected: Expected, infer: bool = True) -> Column:
        """Return what `read` does, with NaN for known and, if `infer`, evident codes."""
        return self.mask_codes(name, self.read(name), expected, infer)

    def read_parts(self, name: str, expected: Expected) -> list[Column]:
        """Return `read_values` of a column or, if it holds compound values, of each part."""
        table, options = self.table_with(name), self.options
        columns = split_compound_column(table, name, options, expected.numeric_names, self._ledger)
        return [self.mask_codes(name, c, expected, True) for c in columns or [self.read(name)]]

    def mask_codes(self, name: str, column: Column, expected: Expected, infer: bool) -> Column:
        """Return `column`, read from the column `name`, with NaN for its missing-value codes."""
        records = np.arange(len(column[1])) if self.in_records(name) else self.record_of_line
        policy = MissingCodePolicy(self.options.missing_codes, expected.schema)
        return policy.mask(column, records, self._ledger, infer)

    def group(self, name: str) -> Column:
        """A value for each record; of dates, its first, as a year with decimals."""
        table = self.table_with(name)
        name = table.find(name)
        if not is_among(name, self.options.categorical or []) and holds_dates(table, name):
            seconds = read_earliest_dates(table, name)
            is_listed = self.in_records(name)
            return in_years(
                name, self.constant(name, seconds, "") if is_listed else self.extent(seconds)[0]
            )
        variable, values = self.read(name)
        return variable, self.constant(name, values, "Give each record one group.")

    def by_record(self, name: str, values: np.ndarray) -> np.ndarray | None:
        """A column's one value for each record; None if it changes inside any."""
        if self.in_records(name):
            return np.append(values, np.nan)[self._line_of_record]
        low, high = self.extent(values)
        return None if (low < high).any() else low

    def constant(self, name: str, values: np.ndarray, fix: str) -> np.ndarray:
        """As `by_record`, for a column that may not change."""
        found = self.by_record(name, values)
        if found is None:
            differs = values > self.extent(values)[0][self.record_of_line]
            self.table_with(name).refuse(
                name, differs, f"differs from the record's other lines. {fix}"
            )
        return np.asarray(found)

    def extent(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The least and the greatest value of each record's lines."""
        return extent(self.record_of_line, values, len(self.ids))

    def persons(self, name: str | None) -> np.ndarray:
        if name is None:
            return self.ids.to_numpy()
        people, codes = self.table_with(name).numbered(name)
        person = self.constant(name, codes.astype(float), "A record belongs to one person.")
        if blanks := np.isnan(person).sum():
            raise InputError(f"{blanks} records have no {name!r}. Add them to the records table.")
        return people.to_numpy()[person.astype(int)]

    @property
    def is_retrospective(self) -> bool:
        """Whether prediction_time asks for whole records. A column named 'end' takes precedence."""
        given = str(self.options.prediction_time)
        return fold(given) == END_OF_RECORD and not self.has(given)

    def moment(self, option: str, clock: Clock, origins: np.ndarray) -> float | np.ndarray | None:
        """Time since the origin, from an option that is a column, a duration or a date."""
        given = getattr(self.options, option)
        if given is None:
            return None
        if isinstance(given, str) and self.has(given):
            times, are_readings = clock.moments(self.table_with(given), given)
            times = self.constant(given, times, f"Give each record one {option}.")
            unit = clock.unit or find_unit_in_name(self.options.time or "")
            stated_unit = find_unit_in_name(given)
            is_numeric = clock.kind == "numbers" or not are_readings
            if is_numeric and unit and stated_unit not in (None, unit):
                reason = f"records whose {option} was converted from {stated_unit} to {unit}"
                self._ledger.note(reason, np.count_nonzero(~np.isnan(times)))
                times = times * SECONDS_IN[str(stated_unit)] / SECONDS_IN[unit]
            return (times - origins) / clock.per_unit if are_readings else times
        if option == "prediction_time" and self.is_retrospective:
            return None
        if clock.is_duration(given):
            return duration(given, clock.unit)
        return (
            clock.fixed(str(given).removesuffix(".0"), option, self.habits) - origins
        ) / clock.per_unit


def holds_dates(table: Table, name: str) -> bool:
    """Not a site such as 'North' or 'ward 3-1', which has no year in it."""
    cells = table.column(name).drop_nulls().head(100)
    has_year = r"\b(19|2[0-2])\d\d\b|^\d\d?[./-]\w+[./-]\d\d\b|^\d{8}$|^\d\d?\pL{3}\d{4}\b"
    if cells.dtype == pl.String and cells.str.contains(has_year).sum() <= len(cells) / 2:
        return False
    return kind_of_time(table, name, compact=True) == "dates"


def in_years(name: str, seconds: np.ndarray) -> Column:
    """Dates as years with decimals, such as 2019.5."""
    dates = pl.Series(seconds * 1000, nan_to_null=True).cast(pl.Int64).cast(pl.Datetime("ms"))
    elapsed = (dates - dates.dt.truncate("1y")).dt.total_seconds() / DAY
    years = dates.dt.year() + elapsed / (365 + dates.dt.is_leap_year().cast(int))
    return Variable(name, unit=YEAR), years.to_numpy()


def habits_of(options: ReadOptions, date_mark: str | None = None) -> Habits:
    return Habits(options.day_first, options.decimal, date_mark=date_mark)


def open_records(records: Any, id: str, options: ReadOptions, ledger: Ledger) -> Table | None:
    if records is None:
        return None
    source = TableSource(
        records,
        [id, *(options.covariates or []), *(options.outcomes or []), *(options.groups or [])],
        "The records table",
        habits=habits_of(options),
        encoding=options.encoding,
        sheet=options.records_sheet,
        sheet_option="records_sheet",
    )
    table = source.whole()
    ledger.lines["records table"] = source.lines
    ledger.notes.update(source.notes)
    # What is noted from here on goes straight into the account.
    table.notes = ledger.notes
    return table


def joined_records(own: Table, records: Any, options: ReadOptions) -> Table:
    """A format's own table of records, with the columns of the user's table beside its own."""
    id, ledger = str(options.id), Ledger(own.notes)
    if isinstance(records, Table) or records is None:
        theirs = records
    else:
        theirs = open_records(
            records, id if TableSource(records).has(id) else "id", options, ledger
        )
    if theirs is None:
        return own
    their_id = theirs.find(id if theirs.has(id) else "id")
    theirs, lines = _match_ids(own.keys(id), theirs, their_id, own.name, ledger)
    columns = theirs.frame.select(pl.exclude(their_id).gather(pl.Series(lines).replace(-1, None)))
    ours = own.frame.drop(own.find(name) for name in columns.columns if own.has(name))
    return Table(ours.hstack(columns), theirs.name, notes=own.notes)


def typed(
    table: Table,
    name: str,
    categories: Sequence[str],
    stray_text: str | None = None,
    parsed: Parsed | None = None,
) -> Column:
    """A column as numbers, or as categories if all are words or codes; never a mixture."""
    name = table.find(name)
    if table.column(name).dtype.is_temporal():
        raise InputError(f"{table.name}, column {name!r}, holds dates. Turn them into numbers.")
    if is_among(name, categories) or holds_codes(table, name):
        _check_codes(table, name)
        return categorical(name, table.text(name), table.copies)
    parsed = parsed or parse(table, name)
    answers, values = truths(parsed.words), parsed.values
    if parsed.words.count():
        if np.isnan(values).all() and are_categories(parsed.words):
            column = categorical(name, table.text(name), table.copies)
            check_category_count(name, column[0].categories)
            return column
        if (values * (1 - values) != 0)[values == values].any():
            # Beside 40, N is not a no.
            answers = answers.clear(len(answers))
        is_remark = says_no_result(parsed.words)
        is_stray = parsed.has(parsed.words.is_not_null() & answers.is_null() & ~is_remark)
        if stray_text != "blank":
            fix = f"Correct it, list {name!r} in categorical, or set stray_text to 'blank'."
            table.refuse(name, is_stray, f"is text, but {name!r} is numeric. {fix}")
        table.notes[NO_RESULTS] += table.count(parsed.has(is_remark))
        table.notes[STRAY_TEXT] += table.count(is_stray)
    values = measured(table, name, parsed)
    if answers.count():
        values = values.copy()
        values[parsed.odd] = np.fmax(values[parsed.odd], answers.to_numpy()[parsed.codes])
    variable = Variable.numeric(name, values)
    if units := parsed.units.drop_nulls().to_list():
        variable = replace(variable, unit=units[0], code=name)
    return variable, values


def split_compound_column(
    table: Table, name: str, options: ReadOptions, model_names: Collection[str], ledger: Ledger
) -> list[Column]:
    """Return a column for each number in cells such as 128/82; none if they are not compound."""
    name = table.find(name)
    cells = table.column(name)
    if is_among(name, options.categorical or []):
        return []
    if not model_names or fold(name) in model_names:
        # Most columns of text are numbers, and their first cells show it.
        head = as_text(cells.drop_nulls().head(1000))
        if cells.dtype != pl.String or not head.str.contains("[/:]|^[Ee]").any():
            return []
    distinct, codes = factorised(cells)
    text, counts = as_text(distinct), np.bincount(codes, table.copies, len(distinct))
    is_number = text.cast(pl.Float64, strict=False).is_not_null().to_numpy()
    is_word = text.is_not_null().to_numpy() & ~is_number
    number_count = int(counts[is_number].sum())
    compound = find_compound(name, text.filter(is_word), counts[is_word], number_count, model_names)
    if compound is None:
        return []
    is_matched, is_remark = compound.matches(text), says_no_result(text).to_numpy()
    is_stray = is_word & ~is_matched & ~is_remark
    if options.stray_text != "blank":
        problem = (
            f"is not like the other values of {name!r}. Correct it, list {name!r} in categorical, "
            "or set stray_text to 'blank'."
        )
        table.refuse(name, is_stray[codes], problem)
    values = compound.split(text)
    if len(compound.part_names) == 1:
        values = np.fmax(values, text.cast(pl.Float64, strict=False).to_numpy()[:, None])
    else:
        ledger.note(SINGLE_NUMBERS, number_count)
    ledger.note(SPLIT_VALUES, counts[is_matched].sum(), [name])
    ledger.note(NO_RESULTS, counts[is_remark].sum())
    ledger.note(STRAY_TEXT, counts[is_stray].sum())
    return [
        (Variable(part), part_values[codes])
        for part, part_values in zip(compound.part_names, values.T, strict=True)
    ]


def _check_codes(table: Table, name: str) -> None:
    """Refuse long codes that were rounded. A short number such as 1.5E+05 is a valid category."""
    distinct, codes = factorised(table.column(name))
    text = identifiers.format_identifiers(distinct)
    min_length = identifiers.SPREADSHEET_SCIENTIFIC_LENGTH
    for is_rounded, problem in identifiers.find_rounding(distinct, text, min_length):
        table.refuse_distinct(name, is_rounded, codes, problem)


def holds_codes(table: Table, name: str) -> bool:
    """Whole numbers with leading zeros, such as 0389, would lose them as numbers."""
    cells = table.column(name)
    if cells.dtype != pl.String or not (from_zero := cells.str.starts_with("0")).any():
        return False
    return cells.filter(from_zero).str.contains(r"^0\d{2,}(\.\d+)?$").any()


def _match_ids(
    ids: pl.Series, records: Table, id: str, source: str, ledger: Ledger
) -> tuple[Table, np.ndarray]:
    """`records` with each id once, and each id's line in it or -1. Mismatches are counted."""
    records = records.without_repeats(id, "is a duplicate id. Keep one line a record.")
    lines, repaired_count = identifiers.match_identifiers(ids, records.keys(id))
    ledger.note("ids with leading zeros in only one table, matched without them", repaired_count)
    if not (matched := np.count_nonzero(lines >= 0)):
        raise InputError(
            f"{source} and {records.name} have no id in common. Check that they belong "
            "together and spell their ids alike."
        )
    ledger.note(
        "records absent from the records table, left without its columns", len(ids) - matched
    )
    # Taking them in would let a table that also lists the test records into the training data.
    reason = "lines of the records table with no data for their id, left out"
    ledger.note(reason, len(records) - matched)
    return records, lines
