"""Dates and clock times in their usual spellings."""

import re
import warnings
from collections.abc import Iterable
from datetime import UTC, datetime, time
from itertools import chain
from typing import NamedTuple

import numpy as np
import polars as pl

from phenocourse.errors import InputError
from phenocourse.files.cells import as_text, factorised, runs_of
from phenocourse.files.numbers import numbers_in, parse
from phenocourse.files.partial_dates import find_placeholders, parse_partial_date
from phenocourse.files.table import Habits, Table

DAY = 86400.0
# Not \d, which takes the digits of every script, though only these can be cast.
_ELAPSED = r"^(-?)([0-9]+):([0-5][0-9])(?::([0-5][0-9]))?$"
_DAY_AND_MONTH = r"^([0-9]{1,2})\s?([./-])\s?([0-9]{1,2})\s?[./-]\s?([0-9]{2,4})"
_FIGURES = re.compile(r"\d\d?([./-])\d\d?\1\d{4}( \d\d?:\d\d(:\d\d)?)?")
_CLOCK = r"(?i)([0-9]{1,2}):([0-9]{2})(?::([0-9]{2}(?:[.,][0-9]+)?))?(?:\s*([ap])\.?m\b\.?)?"
_COMPACT = (
    r"^((19|2[0-2])[0-9]{2}|9999)(0[1-9]|1[0-2])(0[1-9]|[12][0-9]|3[01])([0-9]{4}|[0-9]{6})?$"
)
# Among compact dates: a year, a month, or unknown parts as 00 or 99.
_COMPACT_PARTIAL = (
    r"^(0|(19|2[0-2])[0-9]{2}([0-9]{2}(00|99)?)?|0{8}|9{8}|00010101|17530101|18991230)$"
)
# SDTM's time of day with an unknown hour or minute.
_UNKNOWN_CLOCK = r"T(-|UNK?|[0-9]{2}):(-|UNK?)(:.*)?$|T(-|UNK?):[0-9].*$"
_SERIAL = r"^(1?[0-9]{5}|2958465)([.,][0-9]+)?$"
# From 1990 to 2040, in days since the end of 1899.
_SERIAL_DAYS, _DAYS_TO_1970 = (32874, 51136), 25569
_NOT_A_TIME = "is not a time. Use numbers, dates or elapsed HH:MM, one kind throughout."
# Hours from UTC. Names that several zones share, such as CST and IST, are refused.
_ZONES = {"WET": 0, "WEST": 1, "BST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "JST": 9}
_ZONES |= {"EST": -5, "EDT": -4, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7}
# Excel keeps a duration as a date this many seconds before 1970.
_EXCEL_ZERO = -2209075200.0


class Dates(NamedTuple):
    """A column's dates, in seconds since 1970.

    `starts` is NaN for a blank or a placeholder. `ends` is the end of a partial date's period, and
    NaN for other cells; it is None if the column has no partial date.
    """

    starts: np.ndarray
    ends: np.ndarray | None
    is_placeholder: np.ndarray


def kind_of_time(table: Table, column: str, compact: bool = False, serial: bool = False) -> str:
    """'numbers', 'elapsed' or 'dates', as the first cells show.

    Numbers may be `compact` dates, such as 20240131, or a spreadsheet's `serial` ones.
    """
    cells = table.column(column).drop_nulls().head(100)
    if cells.dtype.is_temporal():
        is_date = cells.dtype in (pl.Date, pl.Datetime) and not (cells.dt.year() <= 1900).all()
        return "dates" if is_date else "elapsed"
    text = as_text(cells).drop_nulls()
    if compact and _are_compact(text):
        return "dates"
    if serial and _are_serial(text):
        days = parse(table, column, strict=False).values
        if np.mean((days >= _SERIAL_DAYS[0]) & (days <= _SERIAL_DAYS[1]), where=days == days) > 0.5:
            return "dates"
    if text.head(1).str.contains(_ELAPSED).any():
        return "elapsed"
    # A year alone is a date only among dates.
    first = text.filter(~text.str.contains(r"^(19|20)\d\d$")).head(1)
    is_date = first.str.contains(
        r"\d[/:-]\d|\pL{3}|^\d+\. ?\d\d?\. ?(\d\d|\d{4})\b|^\d{4}-\D|\D[/.-]\d{4}$"
    ).any()
    return "dates" if is_date else "numbers"


def could_be_dates(cells: pl.Series) -> bool:
    if cells.dtype.is_temporal():
        return False
    text = as_text(cells.drop_nulls().head(100))
    return _are_compact(text) or _are_serial(text)


def _are_compact(text: pl.Series) -> bool:
    is_complete = text.str.contains(_COMPACT)
    return is_complete.any() and (is_complete | text.str.contains(_COMPACT_PARTIAL)).all()


def _are_serial(text: pl.Series) -> bool:
    # A formula gives 0 for a blank date.
    is_serial = text.str.contains(_SERIAL)
    return is_serial.any() and (is_serial | (text == "0")).all()


def elapsed_seconds(table: Table, column: str) -> np.ndarray:
    """Durations, or text such as 35:19, in seconds; NaN where blank."""
    cells = table.column(column)
    if cells.dtype in (pl.Duration, pl.Time):
        return cells.cast(pl.Duration("us")).dt.total_microseconds().to_numpy() / 1e6
    if cells.dtype.is_temporal():
        return cells.dt.epoch("us").to_numpy() / 1e6 - _EXCEL_ZERO
    distinct, codes = factorised(cells)
    text = as_text(distinct)
    parts = text.str.extract_groups(_ELAPSED).struct.unnest()
    if (unread := parts[:, 1].is_null() & text.is_not_null()).any():
        table.refuse(column, unread.to_numpy()[codes], _NOT_A_TIME)
    sign, hours, minutes, seconds = parts
    total = hours.cast(float) * 3600 + minutes.cast(float) * 60 + seconds.cast(float).fill_null(0)
    return (total * (1 - 2 * (sign == "-").cast(float))).to_numpy().take(codes)


def epoch_seconds(table: Table, column: str) -> np.ndarray:
    """Dates as seconds since 1970, in UTC where they carry a time zone; NaN where blank.

    A partial date gives the start of its period, and a valid placeholder gives its literal date.
    """
    starts, ends = _read_periods(table, column)
    return starts if ends is None else np.where(np.isinf(starts), np.nan, starts)


def read_dates(table: Table, column: str) -> Dates:
    """Read a column of dates, with the periods of partial dates and without placeholders."""
    starts, ends = _read_periods(table, column)
    if (is_placeholder := find_placeholders(starts)).any():
        starts = np.where(is_placeholder, np.nan, starts)
        ends = None if ends is None else np.where(is_placeholder, np.nan, ends)
    return Dates(starts, ends, is_placeholder)


def read_earliest_dates(table: Table, column: str) -> np.ndarray:
    """Return `Dates.starts`, and count the partial dates and placeholders in the table's notes."""
    dates = read_dates(table, column)
    reason = "placeholder dates, such as 1900-01-01, taken as blank"
    table.notes[reason] += table.count(dates.is_placeholder)
    if dates.ends is not None:
        reason = "partial dates outside the time column, taken as the start of their period"
        table.notes[reason] += table.count(~np.isnan(dates.ends))
    return dates.starts


def find_open_ends(table: Table, column: str) -> np.ndarray:
    """Mark the placeholders in the future, such as 9999-12-31, which mean 'not ended yet'."""
    starts = _read_periods(table, column)[0]
    return find_placeholders(starts) & (starts > DAY)


def _read_periods(table: Table, column: str) -> tuple[np.ndarray, np.ndarray | None]:
    """Return `Dates.starts` and `Dates.ends` with placeholders kept; an unknown year is -inf."""
    stamps = table.column(column)
    repeats = None
    if stamps.dtype not in (pl.Date, pl.Datetime):
        cells = stamps if stamps.dtype == pl.String else as_text(stamps)
        if _are_serial(head := cells.drop_nulls().head(100)):
            return ((numbers_in(table, column) - _DAYS_TO_1970) * DAY).round(), None
        habits = table.habits
        if (
            habits.date_mark
            and (marks := _figures(head)[1]).count()
            and habits.date_mark not in marks
        ):
            # These dates come from another system than those that showed the order.
            habits.day_first = habits.date_mark = None
        text, repeats = runs_of(cells) or (cells, None)
        if (standard := _uniform_dates(text, table.habits.day_first)) is None:
            return _spelt_dates(table, column, cells)
        stamps = standard
    seconds: np.ndarray = stamps.dt.epoch("us").to_numpy() / 1e6
    if (seconds[:1000] % DAY > 0).any():
        _agree_on_zones(table, column, {getattr(stamps.dtype, "time_zone", None) is not None})
    return seconds if repeats is None else np.repeat(seconds, repeats), None


def lacks_clock(table: Table, column: str) -> np.ndarray:
    """Which cells give a day, and no time of day."""
    cells = table.column(column)
    if cells.dtype == pl.Datetime:
        # Workbooks and frames keep a date as its midnight.
        return np.full(len(cells), (cells.dt.time().drop_nulls() == time.min).all())
    if cells.dtype.is_float():
        return np.full(len(cells), ((cells % 1).drop_nans() == 0).all())
    if cells.dtype != pl.String:
        return (
            np.full(len(cells), cells.dtype == pl.Date)
            if cells.dtype.is_temporal()
            else (cells < 10**8).fill_null(False).to_numpy()
        )
    has_clock = cells.str.contains(r"\d\d?:\d|^\d{5,6}[.,]\d*[1-9]\d*$|^\d{12}")
    return (~has_clock).fill_null(False).to_numpy()


def _uniform_dates(text: pl.Series, day_first: bool | None) -> pl.Series | None:
    """If all are in ISO 8601, or all in figures with a known order of day and month."""
    if shape := _FIGURES.fullmatch(text.head(100).drop_nulls().first() or ""):  # type: ignore[arg-type]
        if day_first is None:
            return None
        day = shape[1].join(["%d", "%m", "%Y"] if day_first else ["%m", "%d", "%Y"])
        form = day + " %H:%M" * bool(shape[2]) + ":%S" * bool(shape[3])
        stamps = text.str.to_datetime(form, time_unit="us", strict=False, cache=False)
        is_whole = stamps.null_count() == text.null_count() and (stamps.dt.year() > 1000).all()
        return stamps if is_whole else None
    import pyarrow as pa

    cells = text.to_arrow()
    for zone in (None, "UTC"):
        try:
            # Arrow goes on after a failure, slowly; the first cells spare it that.
            cells[:100].cast(pa.timestamp("us", zone))
            return pl.Series(cells.cast(pa.timestamp("us", zone)))
        except pa.ArrowInvalid:
            continue
    return None


def _spelt_dates(
    table: Table, column: str, cells: pl.Series
) -> tuple[np.ndarray, np.ndarray | None]:
    """With its clock set aside, a column has few distinct dates for dateutil to read."""
    spellings, spelling_of_cell = factorised(cells)
    # SAS writes 13JAN2024:08:00.
    text = as_text(spellings).str.replace(r"(\pL{3}\d{4}):", "$1 ").str.replace(_UNKNOWN_CLOCK, "")
    hour, minute, second, half = text.str.extract_groups(_CLOCK).struct.unnest()
    hours = hour.cast(float)
    hours = hours.zip_with(
        half.is_null(), hours % 12 + 12 * (half.str.to_lowercase() == "p").cast(float)
    )
    clock = hours * 3600 + minute.cast(float) * 60
    clock += second.str.replace(",", ".").cast(float).fill_null(0)
    is_no_clock = ((clock > DAY) | (minute.cast(float) > 59)).fill_null(False).to_numpy()
    days, day_of_spelling = factorised(text.str.replace(_CLOCK, "00:00"))

    def refuse(marked: pl.Series, problem: str, spelt: np.ndarray | bool = False) -> None:
        if (bad := marked.fill_null(False).to_numpy()[day_of_spelling] | spelt).any():
            table.refuse(column, bad[spelling_of_cell], problem)

    first, _, second, year = _figures(days)
    habits = table.habits
    if habits.day_first is None and first.count():
        if (year < 32).all() and first.n_unique() < year.n_unique() and (first > 12).any():
            refuse(year < 32, "may start with its year. Save the dates with four-digit years.")
        _learn_order(
            habits, chain([days], habits.whole_column(column) if (first != second).any() else ())
        )
    if habits.day_first is None:
        fix = "could be day/month or month/day. Set day_first (--day-first or --no-day-first)."
        refuse(first != second, fix)
    refuse(
        (second if habits.day_first else first) > 12,
        "has day and month in another order than the other dates, or than day_first says.",
    )
    periods = [day and parse_partial_date(day, habits.day_first) for day in days]
    dates = [
        _parse(day, bool(habits.day_first) and leading is not None) if day and not period else None
        for day, leading, period in zip(days, first, periods, strict=True)
    ]
    is_unread = [not (date or period) for date, period in zip(dates, periods, strict=True)]
    refuse(pl.Series(is_unread) & days.is_not_null(), _NOT_A_TIME, is_no_clock)
    zones = {date.tzinfo is not None for date in dates if date}
    if len(zones) > 1 or (zones and (clock > 0).any()):
        _agree_on_zones(table, column, zones)
    midnights = [d.replace(tzinfo=d.tzinfo or UTC).timestamp() if d else np.nan for d in dates]
    seconds = np.array(midnights)[day_of_spelling] + clock.fill_null(0).to_numpy()
    if not any(periods):
        return seconds.take(spelling_of_cell), None
    starts, ends = np.array([period or (np.nan, np.nan) for period in periods])[day_of_spelling].T
    return np.fmin(seconds, starts).take(spelling_of_cell), ends.take(spelling_of_cell)


def _figures(text: pl.Series) -> list[pl.Series]:
    """Of a date such as 31.01.2024: its first number, its mark, its second number and its last."""
    text = text.cast(pl.String).str.strip_chars()
    # Unknown parts and placeholders do not show the order of day and month.
    is_unknown = text.str.contains(r"^([0-9]+[./-])?(00?|99)[./-]|[./-](9999|0001|1899|1900)\b")
    text = text.set(is_unknown.fill_null(False), None)
    parts = text.str.extract_groups(_DAY_AND_MONTH).struct.unnest()
    return [part if at == 1 else part.cast(pl.Int64) for at, part in enumerate(parts)]


def _learn_order(habits: Habits, batches: Iterable[pl.Series]) -> None:
    for cells in batches:
        first, marks, second, _ = _figures(cells.unique())
        if ((first > 12) | (second > 12)).any():
            habits.day_first, habits.date_mark = (
                (first > 12).any(),
                marks.drop_nulls().mode().sort()[0],
            )
            return


def _agree_on_zones(table: Table, column: str, zones: set[bool]) -> None:
    habits = table.habits
    if len(zones | {habits.zoned} - {None}) > 1 and not habits.mix_zones:
        raise InputError(
            f"{table.name}, column {column!r}: there are times with and without a time zone. "
            "Give it for all or for none."
        )
    habits.zoned = max(zones)


def _parse(spelling: str, day_first: bool) -> datetime | None:
    """None unless the text gives a year, month and day: dateutil would fill them in silently."""
    from dateutil import parser

    # dateutil takes UTC+2 for two hours behind UTC.
    spelling = re.sub(r"(UTC|GMT)(?=[+-])", " ", spelling)
    zones = {name: 3600 * hours for name, hours in _ZONES.items()}
    try:
        with warnings.catch_warnings(action="error", category=parser.UnknownTimezoneWarning):
            one, other = (
                parser.parse(
                    spelling,
                    dayfirst=day_first,
                    default=datetime(2000 + shift, shift, shift),
                    tzinfos=zones,
                )
                for shift in (1, 2)
            )
    except ValueError, OverflowError, parser.UnknownTimezoneWarning:
        return None
    return one if one == other else None
