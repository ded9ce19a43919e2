"""A wide table, with a column a feature."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from phenocourse.cohort.binning import Rows, extent
from phenocourse.cohort.built import Column, Expected, Ledger
from phenocourse.cohort.clock import Clock
from phenocourse.cohort.exports import EventDates, find_redcap_metadata, is_sdtm_time
from phenocourse.cohort.layouts import (
    AFTER_PREDICTION,
    BLANK_TIME,
    OF_EXCLUDED,
    UNDATED,
    WITHOUT_MEASUREMENT,
    Layout,
    Window,
    role_names,
    unit_columns,
)
from phenocourse.cohort.missing_codes import MissingCodePolicy
from phenocourse.cohort.schema import Variable
from phenocourse.cohort.scratch import Store
from phenocourse.cohort.shard import Matrix
from phenocourse.cohort.shelved import whole_table
from phenocourse.cohort.sources import holds_codes, split_compound_column, typed
from phenocourse.cohort.vocabulary import BEYOND_VOCABULARY
from phenocourse.cohort.wide_rows import pooled
from phenocourse.errors import InputError, listing
from phenocourse.files.names import fold, is_among
from phenocourse.files.numbers import Parsed, is_unit, parse, truths
from phenocourse.files.table import Table
from phenocourse.files.tables import BATCH_LINES, TableSource
from phenocourse.reading_options import ReadOptions


class Wide(Layout):
    lines: Table

    def __init__(
        self,
        source: TableSource,
        roles: Sequence[str],
        options: ReadOptions,
        expected: Expected,
        ledger: Ledger,
        store: Store,
    ) -> None:
        options.refuse(
            "count_codes" + " value_unit" * bool(options.value_unit), "is for a long table"
        )
        super().__init__(options, expected, ledger, store)
        id, time = source.find(str(options.id)), options.time and source.find(options.time)
        # A column that the records table also has is still no feature.
        spoken_for = {id, time, *(source.find(n) for n in role_names(options) if source.has(n))}
        not_free = spoken_for | source.unnamed | find_redcap_metadata(source)
        self.free = [name for name in source.columns if name not in not_free]
        listed = options.features if isinstance(options.features, list) else None
        self.listed = listed and [
            source.find(n) for n in listed if source.has(n) or not is_among(n, expected.optional)
        ]
        wanted = self.free if self.listed is None else self.listed
        for name in source.repeated if self.listed is None else ():
            source.find(name)
        self.units = (
            unit_columns(source, list(filter(None, spoken_for)))
            if options.value_unit is None
            else {}
        )
        categories = set(map(fold, options.categorical or []))
        source.expect([name for name in wanted if fold(name) not in categories], may_be_codes=True)
        held = [*filter(None, [id, time]), *roles, *self.units]
        self.lines = whole_table(source, held, wanted, store, EventDates(source, id, time))
        ledger.note(
            "columns with no name, not used", len(source.unnamed - spoken_for - set(wanted))
        )
        if not time:
            fix = "is a repeated id. Name the column of times with time (--time)."
            self.lines = self.lines.without_repeats(id, fix)
        self.ids, self.record_of_line = self.lines.numbered(id)
        if time:
            self.clock = Clock.of(self.lines, time, options)
            self.readings, self._is_date = self._read_times(
                self.lines, time, is_sdtm_time(source, time)
            )
            if not np.isfinite(self.readings).any():
                self.lines.refuse(time, np.isinf(self.readings), BLANK_TIME)
        else:
            self.clock = Clock("numbers", options.time_unit, options.step)
            self.readings, self._is_date = np.zeros(len(self.lines)), None

    def defer_days(self, moments: np.ndarray) -> None:
        if self._is_date is not None:
            own = moments[self.record_of_line]
            self.readings = self._deferred(own, self.readings, self._is_date)

    def first_readings(self) -> np.ndarray:
        return self.readings

    def timed_lines(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        for start in range(0, len(self.lines), BATCH_LINES):
            line = np.arange(start, min(start + BATCH_LINES, len(self.lines)))
            line = line[np.isfinite(self.readings[line])]
            yield self.record_of_line[line], self.readings[line], line

    def extent(self, chosen_only: bool) -> tuple[np.ndarray, np.ndarray]:
        readings = np.where(np.isinf(self.readings), np.nan, self.readings)
        return extent(self.record_of_line, readings, len(self.ids))

    def features(self, window: Window, step: float | None) -> tuple[Rows, list[Variable], Matrix]:
        record, time = self.record_of_line, window.since_origin(self.record_of_line, self.readings)
        has_time, is_excluded = np.isfinite(self.readings), window.place[record] < 0
        is_kept = window.keeps(record, time) & has_time
        self.ledger.note(WITHOUT_MEASUREMENT, np.count_nonzero(self.readings == UNDATED))
        self.ledger.note(OF_EXCLUDED, (is_excluded & has_time).sum())
        self.ledger.note(AFTER_PREDICTION, (~is_kept & ~is_excluded & has_time).sum())
        if not is_kept.any():
            raise InputError("No line comes before the prediction time. Check prediction_time.")
        table = self.lines if is_kept.all() else self.lines.take(np.flatnonzero(is_kept))
        record, time = window.place[record[is_kept]], time[is_kept]
        # On disk, a run of records must be a slice of each column.
        is_sorted = not self.store.is_on_disk or (record[1:] >= record[:-1]).all()
        order = slice(None) if is_sorted else np.argsort(record, kind="stable")
        policy = MissingCodePolicy(self.options.missing_codes, self.expected.schema)
        masked = map(partial(policy.mask, records=record, ledger=self.ledger), self._columns(table))
        record, time, put = record[order], time[order], self.store.shelf()
        columns = [(variable, put(values[order])) for variable, values in masked]
        columns = self._most_frequent(columns, record)
        width = 1 if self.store.is_on_disk else len(columns)
        rows, row = Rows.place(record, time, window.records, step, width)
        model = self.expected.schema.features if self.expected.schema else ()
        return rows, *pooled(columns, rows, record, row, time, self.store, self.ledger, model)

    def _columns(self, table: Table) -> Iterator[Column]:
        """One at a time, since the table may be on disk."""
        options, categories = self.options, self.options.categorical or []
        if (
            self.listed is None
            and options.features is None
            and (options.outcomes or options.treatments or options.event)
        ):
            numeric = [name for name, _, _ in self._candidates(table)]
            raise InputError(
                "Choose the features (--features): other columns can give an outcome away. "
                f"Name some of {listing(numeric, 60)}, or say 'all'."
            )
        self._check_units(table, self.listed or [])
        model_names = self.expected.numeric_names
        chosen, undated = [], self.lines.take(np.flatnonzero(self.readings == UNDATED))
        for name, own, parsed in self._candidates(table):
            chosen.append(name)
            if len(undated):
                undated.refuse(
                    str(options.time),
                    undated.having(name).text(name).is_not_null(),
                    f"is no time, but the row has a value of the feature {name!r}. Fill in the "
                    f"time, delete the row, or make {name!r} a covariate.",
                )
            parts = split_compound_column(own, name, options, model_names, self.ledger)
            self._source_columns |= {variable.name: name for variable, _ in parts}
            yield from parts or [typed(own, name, categories, options.stray_text, parsed)]
        if not chosen:
            raise InputError(
                f"{table.name} has none of the features. Name its numeric columns in features."
            )
        if self.listed is None:
            self._check_units(table, chosen)
        used = set(chosen)
        unused = [name for name in self.free if name not in used]
        self.ledger.note("columns with no role, not used", len(unused), unused)

    def _candidates(self, table: Table) -> Iterator[tuple[str, Table, Parsed | None]]:
        """Each feature's name, a table that has it, and any reading of it that stands."""
        names = self.free if self.listed is None else self.listed
        job = partial(self._candidate, table)
        in_threads = self.listed is None and not self.store.is_on_disk
        for found in self.store.results(job, names, "") if in_threads else map(job, names):
            self.store.advance("Typing", len(names))
            if found:
                yield found

    def _candidate(self, table: Table, name: str) -> tuple[str, Table, Parsed | None] | None:
        table = table.having(name)
        if self.listed is not None:
            return name, table, None
        if table.frame[name].dtype.is_nested():
            return None
        own = parse(table, name, strict=False)
        # Mostly numbers: a stray word is then reported, and does not hide the column.
        if not is_among(name, self.options.categorical or []) and (
            2 * own.has(own.words.is_not_null() & truths(own.words).is_null()).sum()
            > (~np.isnan(own.values) | own.is_text).sum()
            or holds_codes(table, name)
        ):
            lenient = replace(self.options, stray_text="blank")
            is_compound = split_compound_column(table, name, lenient, (), Ledger())
            return (name, table, None) if is_compound else None
        # A lenient reading stands unless it met something that a strict one might refuse.
        return name, table, None if own.words.count() or np.isinf(own.values).any() else own

    def _check_units(self, table: Table, chosen: Sequence[str]) -> None:
        """A column such as 'glucose unit' is about glucose; one called 'unit' may be about any."""
        for column, about in self.units.items():
            units = {
                fold(unit): unit
                for unit in table.text(column).drop_nulls().unique().sort().head(50)
                if is_unit(unit)
            }
            if len(units) > 1 and (not about or is_among(about, chosen)):
                raise InputError(
                    f"{table.name}, column {column!r}, has {listing(units.values(), 4)}. Convert "
                    "the values to one unit. If no feature is in these units, set value_unit to ''."
                )

    def _most_frequent(self, columns: list[Column], record: np.ndarray) -> list[Column]:
        most = self.options.max_features
        if not most or len(columns) <= most or self.expected.schema:
            return columns
        # A column with no gaps is a count or a flag, which a record has if it is not 0.
        read = (np.asarray(values) for _, values in columns)
        had = (v == v if np.isnan(v).any() else v != 0 for v in read)
        records = [len(np.unique(record[is_had])) for is_had in had]
        self.ledger.note(BEYOND_VOCABULARY, len(columns) - most)
        return [columns[at] for at in np.sort(np.argsort(-np.array(records), kind="stable")[:most])]
