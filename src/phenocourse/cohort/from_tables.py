"""Long and wide tables to a cohort's arrays, by the roles of their columns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from phenocourse.cohort.binning import Rows, bins
from phenocourse.cohort.built import Built, Column, Expected, Ledger, Records
from phenocourse.cohort.clock import step_width
from phenocourse.cohort.design import Study
from phenocourse.cohort.event_codes import DEATH_NAME
from phenocourse.cohort.layouts import UNDATED, Layout, Window, role_names
from phenocourse.cohort.long_table import Long
from phenocourse.cohort.missing_codes import MissingCodePolicy
from phenocourse.cohort.schema import ROLES, categorical, names
from phenocourse.cohort.scratch import IN_MEMORY, Store
from phenocourse.cohort.shard import ROUNDING, carried_forward
from phenocourse.cohort.sources import (
    Sources,
    habits_of,
    in_years,
    open_records,
)
from phenocourse.cohort.timeline import Timeline
from phenocourse.cohort.wide_table import Wide
from phenocourse.errors import InputError, suggestion, within_memory
from phenocourse.files.names import Header, fold, is_among
from phenocourse.files.tables import TableSource
from phenocourse.reading_options import ReadOptions


@within_memory()
def build(
    table: Any,
    records: Any,
    options: ReadOptions,
    expected: Expected | None = None,
    markers: Sequence[str] = (),
    timed_by: Mapping[str, str] | None = None,
    store: Store = IN_MEMORY,
) -> Built:
    """Read a long table if `options.feature` is set, else a wide one.

    The lines of a long table that `markers` names are no features, but do open a row.
    `timed_by` names, for outcomes other than `event`, the column of their times.
    """
    options.refuse("unit all_stays lookback tables split layer", "is not for a plain table")
    if options.id is None:
        raise InputError(
            "Name the column that identifies a record with id (--id). 'phenocourse inspect' "
            "proposes the options for a table."
        )
    if options.feature and not options.time:
        raise InputError("A long table needs time (--time): the column of times.")
    if options.value and not options.feature:
        raise InputError("value needs feature (--feature): the column that names each value.")
    if options.event and options.follow_up is None:
        raise InputError(
            "event needs follow_up (--follow-up): when it happened, or follow-up ended."
        )
    if not options.event and not (expected and expected.schema):
        options.refuse("censor_code", "is for an event (--event)")
    builder = _Builder(table, records, options, expected or Expected(), markers, store)
    return builder.build(timed_by or {})


class _Builder:
    def __init__(
        self,
        table: Any,
        records: Any,
        options: ReadOptions,
        expected: Expected,
        markers: Sequence[str],
        store: Store,
    ) -> None:
        self.ledger, self.optional = Ledger(), set(map(fold, expected.optional))
        listed = options.features if isinstance(options.features, list) else []
        needed = [options.id, options.time, options.feature, options.value, *listed]
        self.source = source = TableSource(
            table,
            [name for name in needed if name],
            habits=habits_of(options, expected.date_mark),
            encoding=options.encoding,
            sheet=options.sheet,
            is_frugal=store.is_on_disk,
        )
        records = table if records is None and options.records_sheet else records
        by_record = open_records(records, str(options.id), options, self.ledger)

        def in_records(name: str) -> bool:
            return bool(by_record and by_record.has(name))

        def has_own(name: str) -> bool:
            """A follow-up called 'Time' must not find the column 'time'."""
            return source.has(name) and (
                source.find(name) == name or source.find(name) != options.time
            )

        absent = {
            role: None
            for role in ("person", "entry", "follow_up", "event")
            if isinstance(name := getattr(options, role), str)
            and fold(name) in self.optional
            and not (has_own(name) or in_records(name))
        }
        self.asked, self.options = options, replace(options, **absent)
        self.expected = expected
        roles = [source.find(n) for n in role_names(options) if source.has(n) and not in_records(n)]
        if options.event and source.has(options.event) and not in_records(options.event):
            # Such a column can show what the event's codes mean.
            roles += [
                name
                for name in source.columns
                if DEATH_NAME.search(fold(name)) and not is_among(name, filter(None, needed))
            ]
        common = source, list(dict.fromkeys(roles)), options, expected, self.ledger, store
        self.taken = self._roles(lambda n: by_record if by_record and in_records(n) else source)
        self.layout: Layout = Long(*common, markers) if options.feature else Wide(*common)
        layout = self.layout
        self.sources = Sources(
            self.options,
            self.ledger,
            layout.ids,
            source,
            layout.lines,
            layout.record_of_line,
            by_record,
        )
        self.timeline = Timeline(layout, self.sources, expected, self.ledger)
        self.clock = self.timeline.clock
        self.step = step_width(options.step, self.clock.unit)

    def build(self, timed_by: Mapping[str, str]) -> Built:
        options, sources = self.options, self.sources
        static, dynamic = self._outcomes()
        records = Records(
            sources.ids.to_numpy(),
            sources.persons(options.person),
            self._covariates(),
            static,
            self._groups(),
        )
        study = Study(records, self.clock.unit, self.ledger)
        window = self.timeline.apply_design(
            study, timed_by, keeps_later=bool(dynamic or options.dynamic)
        )
        rows, features, values = self.layout.features(window, self.step)
        by_row = _ByRow(rows, window, self.layout)
        dynamic = [(variable, by_row.latest(labels)) for variable, labels in dynamic]
        built = Built.of(study, rows, features, values, self._treatments(by_row), dynamic)

        codes = [variable.code for variable in features]
        known = [*self.taken, *(options.groups or []), *names(features), *codes, *self.optional]
        for name in (options.categorical or []) + (options.dynamic or []):
            if not is_among(name, known):
                raise InputError(f"{name!r} is listed, but has no role. {suggestion(name, known)}")
        MissingCodePolicy(options.missing_codes, self.expected.schema).check_names(
            [*known, *names(built.schema.covariates)]
        )
        self.ledger.notes.update(self.source.notes)
        self.ledger.lines = {"table": self.source.lines} | self.ledger.lines
        # New data is then read alike, whatever other columns or spellings it has.
        variables = [variable for role in ROLES for variable in built.schema.of(role)]
        settled = replace(
            self.asked,
            time_unit=self.clock.unit,
            day_first=self.source.habits.day_first,
            dynamic=names(built.schema.dynamic_outcomes) or None,
            features=options.features if options.feature else self.layout.get_columns(features),
            categorical=[variable.name for variable in variables if variable.categories] or None,
            value_unit=getattr(self.layout, "unit", None) or options.value_unit,
            numeric_dates=self.layout.clock.kind == "dates",
            censor_code=self.timeline.censor_code,
            sheet=None,
            encoding=None,
        )
        return replace(built, options=settled, date_mark=self.source.habits.date_mark)

    def _present(self, wanted: Sequence[str] | None) -> list[str]:
        return [n for n in wanted or [] if self.sources.has(n) or fold(n) not in self.optional]

    def _roles(self, header_for: Callable[[str], Header]) -> dict[str, str]:
        options = self.options
        listed = [(role, getattr(options, role)) for role in ("id", "time", "feature", "value")]
        for role in ("outcomes", "treatments", "covariates"):
            listed += [(role, name) for name in getattr(options, role) or []]
        if not (options.event and is_among(options.event, options.outcomes or [])):
            listed.append(("event", options.event))
        if isinstance(options.features, list) and not options.feature:
            listed += [("features", name) for name in options.features]
        listed.append(("follow_up", options.follow_up))
        taken: dict[str, str] = {}
        for role, name in listed:
            if isinstance(name, str):
                # Only the table can tell 'Time' and 'time' apart, where it has both.
                name = header_for(name).find(name) if header_for(name).has(name) else name
                if name in taken:
                    raise InputError(
                        f"{name!r} is given as {taken[name]} and again as {role}. Give it one role."
                    )
                taken[name] = role
        return taken

    def _covariates(self) -> list[Column]:
        sources, columns = self.sources, []
        parts = [
            (name, column)
            for name in self.options.covariates or []
            for column in sources.read_parts(name, self.expected)
        ]
        for name, (variable, values) in parts:
            constant = sources.constant(
                name, values, "Keep a covariate constant, or make it a feature."
            )
            if not sources.in_records(name) and (
                self.timeline.prediction_times is not None or np.isnan(values).any()
            ):
                # Earlier rows would otherwise see a value from their future.
                given_at = np.where(np.isnan(values), np.nan, self.layout.first_readings())
                first = self.timeline.compute_elapsed(self.layout.extent(chosen_only=True)[0])
                first = first if self.step is None else bins(first, self.step) * self.step
                first = np.fmin(
                    first,
                    np.nan
                    if self.timeline.prediction_times is None
                    else self.timeline.prediction_times,
                )
                is_late = (
                    self.timeline.compute_elapsed(sources.extent(given_at)[0]) > first + ROUNDING
                )
                reason = "covariates first given after the record's first row, left blank"
                self.ledger.note(reason, is_late.sum())
                constant = np.where(is_late, np.nan, constant)
            columns.append((variable, constant))
        return columns

    def _groups(self) -> list[Column]:
        def group(name: str) -> Column:
            if fold(name) != fold(self.options.time or "") or self.clock.kind != "dates":
                return self.sources.group(name)
            return in_years(name, self.timeline.origins)

        return list(map(group, self._present(self.options.groups)))

    def _outcomes(self) -> tuple[list[Column], list[Column]]:
        """Static outcomes by record, and dynamic ones by line."""
        options, static, dynamic = self.options, [], []
        wanted, event = self._present(options.outcomes), options.event
        if event and not is_among(event, wanted):
            wanted.append(event)
        for name in wanted:
            if event and fold(name) == fold(event):
                static.append(self.timeline.read_event(name))
                continue
            variable, values = self.sources.read_values(name, self.expected)
            constant = self.sources.by_record(name, values)
            by_row = is_among(name, options.dynamic or [])
            if by_row and self.sources.in_records(name):
                raise InputError(
                    f"The dynamic outcome {name!r} must be in the table that has the times."
                )
            if by_row or constant is None:
                dynamic.append((variable, values))
            else:
                static.append((variable, constant))
        return static, dynamic

    def _treatments(self, by_row: _ByRow) -> list[Column]:
        columns, rule, offsets = [], self.options.missing_treatment, by_row.rows.offsets
        for name in self._present(self.options.treatments):
            variable, values = self.sources.read_values(name, self.expected, infer=False)
            constant = self.sources.by_record(name, values)
            if constant is not None and (
                self.sources.in_records(name) or not np.isnan(values).any()
            ):
                given = np.repeat(constant[by_row.window.place >= 0], np.diff(offsets))
            else:
                given = by_row.latest(values)
                if constant is not None:
                    # A value on an undated line, such as a trial arm, holds for the whole record.
                    undated = np.where(self.layout.first_readings() == UNDATED, values, np.nan)
                    baseline = self.sources.extent(undated)[0][by_row.window.place >= 0]
                    given = np.fmin(given, np.repeat(baseline, np.diff(offsets)))
            if rule == "carry":
                given = carried_forward(given[:, None], offsets)[:, 0]
            if blanks := np.isnan(given).sum():
                if rule is None:
                    raise InputError(
                        f"The treatment {name!r} is blank in {blanks} rows. Set missing_treatment "
                        "to 'none' (not treated) or 'carry' (as in the row before)."
                    )
                if variable.categories:
                    variable, given = categorical(
                        variable.name, variable.labels(given).fill_null("none")
                    )
                given = np.nan_to_num(given)
            columns.append((variable, given))
        return columns


class _ByRow:
    """Brings a value a line to a value a row. Lines that fall in no row are passed over."""

    def __init__(self, rows: Rows, window: Window, layout: Layout) -> None:
        self.rows, self.window, self.layout = rows, window, layout

    def latest(self, values: np.ndarray) -> np.ndarray:
        """The last value given in each row. Ties go to the largest, whatever the lines' order."""
        rows, window = self.rows, self.window
        last, found = np.full((2, len(rows.times)), -np.inf)
        for record, readings, line in self.layout.timed_lines():
            time, value = window.since_origin(record, readings), values[line]
            chosen = np.flatnonzero(window.keeps(record, time) & (value == value))
            record, time, value = window.place[record[chosen]], time[chosen], value[chosen]
            row, is_inside = rows.find(record, time)
            row, time, value = row[is_inside], time[is_inside], value[is_inside]
            found[row[time > last[row]]] = -np.inf
            np.maximum.at(last, row, time)
            is_last = time == last[row]
            np.maximum.at(found, row[is_last], value[is_last])
        return np.where(np.isinf(last), np.nan, found)
