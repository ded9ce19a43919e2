"""A plain table's times by record: origin, entry, prediction time, follow-up and event."""

from collections.abc import Mapping

import numpy as np
import polars as pl

from phenocourse.cohort.built import Column, Expected, Ledger
from phenocourse.cohort.clock import SECONDS_IN, Clock
from phenocourse.cohort.design import Study
from phenocourse.cohort.event_codes import DEATH_NAME, NO_CENSORING, EventContext, decode_event
from phenocourse.cohort.layouts import Layout, Window
from phenocourse.cohort.schema import Variable
from phenocourse.cohort.sources import (
    Sources,
    holds_dates,
    typed,
)
from phenocourse.errors import InputError
from phenocourse.files.dates import find_open_ends, kind_of_time, read_dates
from phenocourse.files.names import fold

_TWO_DIGIT_YEAR = r"^\d\d?[./ -]?(\d\d?|\pL{3})[./ -]\d\d(\s|$)"


class Timeline:
    """Reads the columns and options of the study design, and applies them to a `Study`.

    `origins` are readings of `clock`. The other times count from the origin, in its unit.
    """

    def __init__(
        self, layout: Layout, sources: Sources, expected: Expected, ledger: Ledger
    ) -> None:
        self.layout, self.sources, self.expected, self.ledger = layout, sources, expected, ledger
        self.options = options = sources.options
        self.censor_code = options.censor_code
        self.clock = layout.clock if options.time else self._build_baseline_clock()
        self.origins = self._read_origins()
        self.entry_times = self.sources.moment("entry", self.clock, self.origins)
        self.follow_up = self._read_follow_up()
        self.prediction_times = self.sources.moment("prediction_time", self.clock, self.origins)
        if (
            self.prediction_times is None
            and options.time is None
            and self.options.follow_up is not None
        ):
            # The one row is a baseline, measured on entry.
            is_delayed = self.entry_times is not None and np.any(self.entry_times)
            self.prediction_times = self.entry_times if is_delayed else 0.0
        if self.prediction_times is not None:
            layout.defer_days(self.origins + self.prediction_times * self.clock.per_unit)

    def _read_follow_up(self) -> float | np.ndarray | None:
        """Return the end of follow-up, with NaN for missing-value codes such as -1 and 9999."""
        name, sources = str(self.options.follow_up), self.sources
        follow_up = sources.moment("follow_up", self.clock, self.origins)
        if not (isinstance(follow_up, np.ndarray) and sources.has(name)):
            return follow_up
        table = sources.table_with(name)
        if self.clock.kind == "dates" and holds_dates(table, table.find(name)):
            return self._bound_partial_dates(name, follow_up)
        values = table.column(name).cast(pl.Float64, strict=False).to_numpy()
        column = Variable(table.find(name)), values
        is_code = np.isnan(sources.mask_codes(name, column, Expected(), True)[1]) & ~np.isnan(
            values
        )
        if not is_code.any():
            return follow_up
        return np.where(sources.constant(name, is_code * 1.0, "") == 1, np.nan, follow_up)

    def _bound_partial_dates(self, name: str, follow_up: np.ndarray) -> np.ndarray:
        """Return `follow_up`, with an end in the month or year of entry moved to after entry."""
        period_ends = read_dates(self.sources.table_with(name), name).ends
        if period_ends is None:
            return follow_up
        latest = (self.sources.constant(name, period_ends, "") - self.origins) / self.clock.per_unit
        earliest = np.fmax(0, np.nan if self.entry_times is None else self.entry_times)
        includes_entry = (follow_up <= earliest) & (earliest < latest)
        reason = "partial ends of follow-up in the period of entry, taken as the middle of its rest"
        self.ledger.note(reason, includes_entry.sum())
        return np.where(includes_entry, (earliest + latest) / 2, follow_up)

    def _correct_centuries(self, name: str, origins: np.ndarray) -> np.ndarray:
        """Return `origins`, a century earlier where a two-digit year falls long after the rows."""
        cells = self.sources.table_with(name).column(name).cast(pl.String)
        if not (self.options.time and cells.str.contains(_TWO_DIGIT_YEAR).any()):
            return origins
        is_late = origins > self.layout.extent(False)[1] + SECONDS_IN["years"]
        reason = "origins with a two-digit year, taken to be in the previous century"
        self.ledger.note(reason, is_late.sum())
        dates = pl.Series(origins * 1000, nan_to_null=True).cast(pl.Int64).cast(pl.Datetime("ms"))
        return np.where(is_late, dates.dt.offset_by("-100y").dt.epoch("s").to_numpy(), origins)

    def _build_baseline_clock(self) -> Clock:
        """For a table with no time column, whose origin or entry may be a date."""
        options, sources = self.options, self.sources
        start = options.origin or options.entry
        if not isinstance(start, str):
            return self.layout.clock
        if sources.has(start):
            table = sources.table_with(start)
            is_dated = holds_dates(table, table.find(start))
        else:
            is_dated = not self.layout.clock.is_duration(start)
        return Clock("dates", options.time_unit, options.step) if is_dated else self.layout.clock

    def _read_origins(self) -> np.ndarray:
        origin, sources = self.options.origin, self.sources
        if origin is None and not self.options.time and self.clock.kind == "dates":
            origin = str(self.options.entry)
        if origin is None:
            if self.clock.kind != "dates":
                return np.zeros(len(sources.ids))
            first = self.layout.extent(chosen_only=True)[0]
            return (
                np.where(np.isnan(first), self.layout.extent(False)[0], first)
                if np.isnan(first).any()
                else first
            )
        if not sources.has(origin):
            return np.full(len(sources.ids), self.clock.fixed(origin, "origin", sources.habits))
        readings = self.clock.readings(sources.table_with(origin), origin)
        origins = sources.constant(origin, readings, "Give each record one origin.")
        if missing := np.isnan(origins).sum():
            raise InputError(
                f"The origin {origin!r} is blank, or a placeholder such as 1900-01-01, for "
                f"{missing} records. Fill it in."
            )
        return self._correct_centuries(origin, origins) if self.clock.kind == "dates" else origins

    def compute_elapsed(self, readings: np.ndarray) -> np.ndarray:
        """For a reading a record. Without a time column, each row is at time zero."""
        if not self.options.time:
            return readings
        return (readings - self.origins) / self.clock.per_unit

    def apply_design(self, study: Study, timed_by: Mapping[str, str], keeps_later: bool) -> Window:
        options, sources, clock = self.options, self.sources, self.clock
        is_retrospective = sources.is_retrospective and self.prediction_times is None
        study.predict_at(self.prediction_times, options.gap, options.horizon, is_retrospective)
        follow_up, first_times, last_times = self.follow_up, None, None
        if study.design.is_timed and options.time:
            first_times, last_times = map(self.compute_elapsed, self.layout.extent(False))
        study.set_entry(self.entry_times, first_times)
        outcome_times = {
            variable.name: sources.constant(
                column, sources.table_with(column).column(column).to_numpy(), ""
            )
            for variable, _ in study.records.static_outcomes
            if (column := timed_by.get(variable.name))
        }
        if follow_up is None:
            ends = None if last_times is None else study.ends_of_data(last_times)
        elif isinstance(follow_up, float):
            ends = np.full(len(sources.ids), np.nextafter(follow_up, np.inf))
        else:
            ends = follow_up
            if options.event:
                ends = follow_up = self._censor_open_ends(follow_up, study, last_times)
                event = sources.table_with(options.event).find(options.event)
                outcome_times[event] = follow_up
                study.follow(event, follow_up, is_competing=self.censor_code == NO_CENSORING)
        limits = study.times
        is_kept = study.settle(ends, outcome_times, keeps_later)
        new_index = np.where(is_kept, np.cumsum(is_kept) - 1, -1).astype(np.int32)
        origins = self.origins if options.time else np.zeros(len(new_index))
        return Window(new_index, origins, clock.per_unit, limits if study.cuts else limits + np.inf)

    def _censor_open_ends(
        self, follow_up: np.ndarray, study: Study, last_times: np.ndarray | None
    ) -> np.ndarray:
        """Return `follow_up` with a time for the censored records whose end is 9999-12-31.

        They are event-free at the latest date in the data.
        """
        column, sources = str(self.options.follow_up), self.sources
        if self.clock.kind != "dates" or not sources.has(column) or not np.isnan(follow_up).any():
            return follow_up
        table = sources.table_with(column)
        if kind_of_time(table, column, compact=True, serial=True) != "dates":
            return follow_up
        is_open = sources.by_record(column, np.where(find_open_ends(table, column), 1, np.nan)) == 1
        (labels,) = (
            values
            for variable, values in study.records.static_outcomes
            if fold(variable.name) == fold(str(self.options.event))
        )
        is_open &= np.isnan(follow_up) & (labels == 0)
        reason = "records with an open end of follow-up, censored at the latest date in the data"
        self.ledger.note(reason, is_open.sum())
        origins = self.origins / self.clock.per_unit
        known_until = np.fmax(follow_up, 0 if last_times is None else last_times)
        ends = np.fmax.reduce(origins + known_until) - origins
        return np.where(is_open, ends, follow_up)

    def read_event(self, name: str) -> Column:
        sources, model_schema = self.sources, self.expected.schema
        column = typed(sources.table_with(name), name, [])
        # The event's other numbers may be kinds of event, or its censor_code.
        variable, values = sources.mask_codes(name, column, self.expected, infer=False)
        values = sources.constant(name, values, "Give each record one event.")
        follow_up = np.zeros(len(values)) + (np.nan if self.follow_up is None else self.follow_up)
        context = EventContext(
            follow_up,
            self.censor_code,
            self.clock.unit,
            str(self.options.follow_up),
            self._find_deaths(name) if np.nanmin(values, initial=np.inf) == 1 else None,
            model_schema.event if model_schema else None,
        )
        column, self.censor_code = decode_event((variable, values), context, self.ledger)
        return column

    def _find_deaths(self, event: str) -> np.ndarray | None:
        """Return each record's value in a 0/1 column beside `event` that is named for death."""
        table = self.sources.table_with(event)
        for name in table.columns:
            if DEATH_NAME.search(fold(name)) and name != table.find(event):
                values = table.column(name).cast(pl.Float64, strict=False).to_numpy()
                if Variable.numeric(name, values).kind == "binary":
                    return self.sources.by_record(name, values)
        return None
