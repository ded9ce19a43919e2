"""Dates that give only a month or a year, and placeholders that stand for an unknown date."""

import calendar
import re
from datetime import UTC, date, datetime, timedelta
from typing import NamedTuple

import numpy as np

_DAY = 86400.0
_UNKNOWN = re.compile(r"(?i)u[nk]|unkn?|unknown|nk|x+|dd|mmm?|yyyy|\?+|0+|99|9999")
_MONTHS = {
    name.lower(): month
    for month in range(1, 13)
    for name in (calendar.Month(month).name, calendar.Month(month).name[:3])
}
_YEAR = re.compile(r"[12][0-9]{3}")
_COMPACT = re.compile(r"((?:19|2[0-2])[0-9]{2}|0000|9999)([0-9]{2})([0-9]{2})?")
_INTERVAL = re.compile(r"([0-9]{4}-[0-9]{2}-[0-9]{2})[^/]*/([0-9]{4}-[0-9]{2}-[0-9]{2})[^/]*")


def _to_seconds(day: date) -> float:
    return datetime(day.year, day.month, day.day, tzinfo=UTC).timestamp()


def _parse_iso_dates(*dates: str) -> np.ndarray:
    return np.array([_to_seconds(date.fromisoformat(text)) for text in dates])


# Dates outside this range are placeholders, such as 0001-01-01, 1753-01-01 and 9999-12-31.
_EARLIEST, _LATEST = _parse_iso_dates("1753-01-02", "2499-12-31")
_PLACEHOLDERS = _parse_iso_dates(
    "1800-01-01", "1840-12-31", "1858-11-17", "1899-12-30", "1899-12-31", "1900-01-01"
)
# These are also real dates, so they are placeholders only if far from all other dates.
_EARLY_PLACEHOLDERS = _parse_iso_dates("1901-01-01", "1904-01-01", "1960-01-01", "1970-01-01")
_LATE_PLACEHOLDERS = _parse_iso_dates("2099-01-01", "2099-12-31", "2100-01-01", "2199-12-31")
_MIN_ISOLATION = 20 * 365.25 * _DAY


class Period(NamedTuple):
    """The seconds since 1970 from `start` up to, but not including, `end`."""

    start: float
    end: float


UNKNOWN_PERIOD = Period(-np.inf, np.inf)


def parse_partial_date(text: str, day_first: bool | None = None) -> Period | None:
    """Return the period that a partial date covers, or None if `text` is no partial date.

    A date with an unknown year gives `UNKNOWN_PERIOD`. A day is ignored if the month is unknown.
    """
    if interval := _INTERVAL.fullmatch(text):
        return _parse_interval(*interval.groups())
    # SDTM writes a hyphen for an unknown part: 2021---15, --06-15.
    text = re.sub(r"^([0-9]{4})---", r"\1-UN-", re.sub(r"^--(?=[-0-9])", "UNKN-", text))
    text = re.sub(r"[T ]00:00$", "", text)
    text = re.sub(r"(?i)^(UNK?|UK|NK|XX)([A-Z]{3}[0-9]{4})$", r"\1 \2", text)
    if compact := _COMPACT.fullmatch(text):
        tokens = [token for token in compact.groups() if token]
    else:
        tokens = re.findall(r"[0-9]+|[A-Za-z]+|\?+|[^\s./,-]", text)
    if not 1 <= len(tokens) <= 3:
        return None
    is_unknown = [bool(_UNKNOWN.fullmatch(token)) for token in tokens]
    if all(is_unknown) or any(t.upper() in ("UNKN", "YYYY", "0000") for t in tokens):
        return UNKNOWN_PERIOD
    if set(tokens) >= {"1900", "00"} or set(tokens) >= {"1900", "0"}:
        # A spreadsheet shows its day 0 as 1900-01-00.
        return UNKNOWN_PERIOD
    is_year_first = bool(_YEAR.fullmatch(tokens[0]))
    if not is_year_first and not _YEAR.fullmatch(tokens[-1]):
        return None
    year = int(tokens.pop(0 if is_year_first else -1))
    known = [(i, token) for i, token in enumerate(tokens) if not _UNKNOWN.fullmatch(token)]
    if len(known) > 1:
        return None
    if not known:
        return _get_period(year)
    index, token = known[0]
    if token.lower() in _MONTHS:
        return _get_period(year, _MONTHS[token.lower()])
    if not re.fullmatch("[0-9]{1,2}", token):
        return None
    if len(tokens) == 1:
        return _get_period(year, int(token)) if int(token) <= 12 else None
    if is_year_first:
        month_index = 0
    elif len(tokens[1]) == len("UNK"):
        month_index = 1
    else:
        # People who know the day also know the month.
        month_index = index if day_first is None else int(day_first)
    is_month = index == month_index and int(token) <= 12
    return _get_period(year, int(token) if is_month else None)


def _parse_interval(first_day: str, last_day: str) -> Period | None:
    try:
        start, last = _parse_iso_dates(first_day, last_day)
    except ValueError:
        return None
    return Period(start, last + _DAY) if start <= last else None


def _get_period(year: int, month: int | None = None) -> Period:
    start = date(year, month or 1, 1)
    day_count = calendar.monthrange(year, month)[1] if month else 365 + calendar.isleap(year)
    return Period(_to_seconds(start), _to_seconds(start + timedelta(day_count)))


def find_placeholders(seconds: np.ndarray) -> np.ndarray:
    """Mark the dates, in seconds since 1970, that stand for an unknown or open date."""
    earliest, latest = np.fmin.reduce(seconds, initial=np.inf), np.fmax.reduce(seconds, initial=0)
    if earliest >= _EARLY_PLACEHOLDERS[-1] + _DAY and latest < _LATE_PLACEHOLDERS[0]:
        return np.zeros(len(seconds), bool)
    days = np.floor(seconds / _DAY) * _DAY
    is_placeholder = (days < _EARLIEST) | (days > _LATEST) | np.isin(days, _PLACEHOLDERS)
    is_early, is_late = np.isin(days, _EARLY_PLACEHOLDERS), np.isin(days, _LATE_PLACEHOLDERS)
    others = days[~(is_placeholder | is_early | is_late | np.isnan(days))]
    if len(others):
        is_placeholder |= is_early & (days < others.min() - _MIN_ISOLATION)
        is_placeholder |= is_late & (days > others.max() + _MIN_ISOLATION)
    return is_placeholder
