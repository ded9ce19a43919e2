"""A long table, with a line a value. It is streamed."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from phenocourse.cohort.binning import Rows
from phenocourse.cohort.built import Expected, Ledger
from phenocourse.cohort.clock import Clock
from phenocourse.cohort.events import Events
from phenocourse.cohort.exports import EventDates, get_sdtm_unit_column, is_sdtm_time
from phenocourse.cohort.gathering import gather
from phenocourse.cohort.layouts import (
    AFTER_PREDICTION,
    BLANK_TIME,
    OF_EXCLUDED,
    UNDATED,
    UNKNOWN_TIME,
    WITHOUT_MEASUREMENT,
    Layout,
    Window,
    unit_columns,
)
from phenocourse.cohort.piles import Lines, Pile
from phenocourse.cohort.role_lines import RoleLines
from phenocourse.cohort.schema import Variable
from phenocourse.cohort.scratch import Store
from phenocourse.cohort.shard import Matrix
from phenocourse.cohort.vocabulary import Vocabulary, chosen_keys
from phenocourse.errors import InputError, listing
from phenocourse.files.names import fold, is_among
from phenocourse.files.table import Table
from phenocourse.files.tables import TableSource
from phenocourse.reading_options import ReadOptions


class Long(Layout):
    """Lines that `markers` names are no features, but do open a row."""

    def __init__(
        self,
        source: TableSource,
        roles: Sequence[str],
        options: ReadOptions,
        expected: Expected,
        ledger: Ledger,
        store: Store,
        markers: Sequence[str] = (),
    ) -> None:
        super().__init__(options, expected, ledger, store)
        self.markers = markers
        id, time, feature = (
            source.find(str(n)) for n in (options.id, options.time, options.feature)
        )
        value = options.value and source.find(options.value)
        self.unit = options.value_unit
        if self.unit and not source.has(self.unit) and is_among(self.unit, expected.optional):
            self.unit = None
        is_guessed = self.unit is None
        if is_guessed and value:
            candidates = list(unit_columns(source, [id, time, feature, value, *roles]))
            if sdtm_unit := get_sdtm_unit_column(value):
                candidates = [name for name in candidates if fold(name) == fold(sdtm_unit)]
                is_guessed = False
            self.unit = next(iter(candidates), None)
        numbers = [time, *filter(None, [None if options.categorical else value])]
        source.expect(
            numbers, [name for name in (feature, self.unit) if name and name not in roles]
        )
        self.events = Events(options.categorical or [], store)
        self._roles = RoleLines(roles, store)
        # By batch, which lines have a date alone.
        self._days: dict[tuple[Pile, int], Any] = {}
        # Records are numbered in order of first appearance.
        known: dict[str, int] = {}
        event_dates, has_clock = EventDates(source, id, time), False
        columns = [*filter(None, [id, time, feature, value, self.unit]), *roles]
        for table in map(event_dates.fill, source.batches(columns + event_dates.columns)):
            if not has_clock:
                self.clock = Clock.of(table, time, options)
            labels, codes = table.encode_ids(id)
            places = [known.setdefault(label, len(known)) for label in labels.to_list()]
            record = np.array(places, np.int32).take(codes)
            readings, is_date = self._read_times(table, time, is_sdtm_time(source, time))
            has_clock = has_clock or bool(np.isfinite(readings).any())
            if roles:
                self._keep_date_flags(self._roles, is_date)
                self._roles.add(table, record, readings)
            if not (is_event := self._find_events(table, readings, time, feature, value)).all():
                table = table.take(np.flatnonzero(is_event))
                record, readings = record[is_event], readings[is_event]
                is_date = None if is_date is None else is_date[is_event]
            if len(table):
                self._keep_date_flags(self.events, is_date)
                self.events.add(table, record, readings, feature, value, self.unit)
        if not known:
            raise source.no_rows()
        if not self.events.batches:
            raise InputError(
                f"{source.name} has no line with both {time!r} and {feature!r}. Check time "
                "(--time) and feature (--feature)."
            )
        self.ids = pl.Series(id, list(known), pl.String)
        if self.unit and is_guessed:
            self._check_units(source.name)
        self.lines, self.record_of_line = (
            self._roles.distinct() if roles else (None, np.empty(0, np.int32))
        )

    def _keep_date_flags(self, pile: Pile, is_date: np.ndarray | None) -> None:
        """Store `is_date` for the batch that is appended to `pile` next."""
        if is_date is not None:
            self._days[pile, len(pile.batches)] = self.store.keep(is_date)

    def _find_events(
        self, table: Table, readings: np.ndarray, time: str, feature: str, value: str | None
    ) -> np.ndarray:
        """Mark the rows with a time and a feature. The others must have no value to lose."""
        is_event, names = np.isfinite(readings), table.frame[feature]
        is_unnamed = names.is_null().to_numpy()
        if names.dtype == pl.String:
            is_unnamed = is_unnamed | (names == "").fill_null(False).to_numpy()
        if is_event.all() and not is_unnamed.any():
            return is_event
        is_undated = readings == UNDATED
        has_value = table.text(value).is_not_null().to_numpy() if value else ~is_unnamed
        table.refuse(time, is_undated & has_value, BLANK_TIME)
        # A value with no feature is left for `Events.add` to refuse.
        is_event &= ~is_unnamed | has_value
        self.ledger.note(WITHOUT_MEASUREMENT, (~is_event & (readings != UNKNOWN_TIME)).sum())
        return is_event

    def defer_days(self, moments: np.ndarray) -> None:
        for (pile, index), is_date in self._days.items():
            record, time = map(np.asarray, pile.batches[index][:2])
            time = self._deferred(moments[record], time, np.asarray(is_date), pile is self.events)
            pile.put(index, pile.batches[index]._replace(time=time))

    def first_readings(self) -> np.ndarray:
        return self._roles.extent(len(self.record_of_line), by="key")[0]

    def timed_lines(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        for lines in self._roles.batches:
            record, time, line, _ = lines.read()
            has_time = np.isfinite(time)
            yield record[has_time], time[has_time], line[has_time]

    def _check_units(self, table: str) -> None:
        """A column that was taken for units by its name alone could list wards."""
        units: dict[str, set[str]] = {}
        for key in self.events.keys:
            if key.unit:
                units.setdefault(fold(key.name), set()).add(fold(key.unit))
        mixed = {name: own for name, own in units.items() if len(own) > 1}
        if len(mixed) > len(units) / 2:
            name, own = next(iter(mixed.items()))
            raise InputError(
                f"{table}: {name!r} has {listing(sorted(own), 4)} in the column {self.unit!r}. If "
                f"those are units, set value_unit (--value-unit) to {self.unit!r}, which keeps "
                "them apart. If not, set it to ''."
            )

    def _marked(self) -> np.ndarray:
        return np.array([key.name in self.markers for key in self.events.keys])

    def extent(self, chosen_only: bool) -> tuple[np.ndarray, np.ndarray]:
        keys = chosen_keys(self.events, self.options) | self._marked() if chosen_only else None
        return self.events.extent(len(self.ids), keys)

    def features(self, window: Window, step: float | None) -> tuple[Rows, list[Variable], Matrix]:
        sizes = None if window.keeps_all else self.events.sizes(len(self.ids))
        if window.shifts or not window.keeps_all:
            self.events.each(partial(_narrowed, window))
        if sizes is not None:
            self.ledger.note(OF_EXCLUDED, sizes[window.place < 0].sum())
            self.ledger.note(AFTER_PREDICTION, sizes[window.place >= 0].sum() - len(self.events))
        vocabulary = Vocabulary(
            self.events, self.options, self.expected, self.ledger, self._marked()
        )
        return gather(self.events, vocabulary, window.records, step, self.ledger)


def _narrowed(window: Window, lines: Lines) -> Lines:
    record = np.asarray(lines.record)
    lines = lines._replace(time=window.since_origin(record, np.asarray(lines.time)))
    if window.keeps_all:
        return lines
    kept = lines._replace(record=record).take(window.keeps(record, lines.time))
    return kept._replace(record=window.place.take(kept.record))
