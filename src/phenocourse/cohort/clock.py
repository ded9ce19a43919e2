"""Time units, durations, and a table's time column."""

import math
import re
from numbers import Real

import numpy as np
import polars as pl

from phenocourse.errors import InputError, listing
from phenocourse.files.cells import as_text
from phenocourse.files.dates import (
    could_be_dates,
    elapsed_seconds,
    kind_of_time,
    read_earliest_dates,
)
from phenocourse.files.numbers import measured, numbers_in, parse
from phenocourse.files.table import Habits, Table
from phenocourse.reading_options import ReadOptions

SECONDS_IN = {
    "seconds": 1.0,
    "minutes": 60.0,
    "hours": 3600.0,
    "days": 86400.0,
    "weeks": 7 * 86400.0,
    "months": 365.25 / 12 * 86400.0,
    "years": 365.25 * 86400.0,
}
_LIFETIME = 130 * SECONDS_IN["years"]
_SHORT = {"m": "minutes", "hr": "hours", "hrs": "hours", "wk": "weeks", "yr": "years"}
_UNIT_OF_WORD = {unit: unit for unit in SECONDS_IN} | {"hrs": "hours", "yrs": "years"}
_DURATION = re.compile(r"\s*(-?\d*\.?\d+)\s*([A-Za-z]*)\s*")


def unit_named(name: str) -> str:
    """The full name of a unit such as 'h', 'min' or 'Days'."""
    typed = name.strip().lower()
    matches = [_SHORT[typed]] if typed in _SHORT else [u for u in SECONDS_IN if u.startswith(typed)]
    if len(matches) != 1 or name == "M":
        raise InputError(f"{name!r} is not a clear time unit. Use {listing(SECONDS_IN)}.")
    return matches[0]


def find_unit_in_name(column: str) -> str | None:
    """Return the one time unit that a column's name states, as in 'los_days' or 'FU (months)'.

    A unit that follows a number, as in 'time_28_days', is a limit and not the column's unit.
    """
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+|[0-9]+", column)]
    units = {
        _UNIT_OF_WORD[word]
        for previous, word in zip(["", *words], words, strict=False)
        if word in _UNIT_OF_WORD and not previous.isdecimal()
    }
    return units.pop() if len(units) == 1 else None


def duration(length: float | str, time_unit: str | None) -> float:
    """A number, or text such as '6h', in the cohort's time unit."""
    amount, unit = _split(length)
    if unit is None:
        return amount
    if time_unit is None:
        raise InputError(
            f"{length!r} means nothing until the times have a unit. "
            "Set time_unit (--time-unit), or give a plain number."
        )
    return amount * SECONDS_IN[unit] / SECONDS_IN[time_unit]


def plain_unit(length: float, time_unit: str | None) -> tuple[str | None, float]:
    """The unit in which people would speak of this duration, and its size in `time_unit`."""
    if time_unit is None:
        return None, 1.0
    seconds = length * SECONDS_IN[time_unit] * (1 + 1e-9)
    for unit, least in (
        ("years", 1),
        (time_unit, 1 if time_unit in ("months", "weeks") else math.inf),
        ("days", 3),
        ("hours", 1),
    ):
        if seconds >= least * SECONDS_IN[unit]:
            return unit, SECONDS_IN[unit] / SECONDS_IN[time_unit]
    return time_unit, 1.0


def duration_text(length: float, time_unit: str | None) -> str:
    """Such as '5 years'. One that would need decimals stays in its own unit."""
    unit, size = plain_unit(length, time_unit)
    if abs(length / size - round(length / size, 1)) > 1e-6:
        unit, size = time_unit, 1.0
    number = f"{length / size:,.0f}" if length / size >= 1000 else f"{round(length / size, 4):g}"
    return f"{number} {(unit or 'time units').removesuffix('s' if number == '1' else '')}"


def rounded_down(length: float, time_unit: str | None, digits: int = 1) -> float:
    if length <= 0:
        return 0.0
    _, size = plain_unit(length, time_unit)
    place = 10.0 ** (math.floor(math.log10(length / size) + 1e-9) + 1 - digits)
    return math.floor(length / size / place + 1e-9) * place * size


def step_width(step: float | str | None, time_unit: str | None) -> float | None:
    width = None if step is None else duration(step, time_unit)
    if width is not None and not 0 < width < math.inf:
        raise InputError(f"step must be above 0, not {step!r}.")
    return width


class Clock:
    """Reads a time column of numbers, elapsed times or dates, and settles the time unit.

    Its readings are in that unit, but for dates, which are seconds since 1970.
    """

    def __init__(
        self, kind: str, unit: str | None, step: float | str | None, numeric_dates: bool = False
    ) -> None:
        self.kind, self._numeric_dates = kind, numeric_dates
        step_unit = None if step is None else _split(step)[1]
        usual = {"numbers": None, "elapsed": step_unit or "hours", "dates": step_unit or "days"}
        self.unit = unit_named(unit) if unit else usual[kind]
        self.per_unit = SECONDS_IN[str(self.unit)] if kind == "dates" else 1.0
        self._unit_is_unsaid = kind == "dates" and unit is None and self.unit != "days"

    @classmethod
    def of(cls, table: Table, column: str, options: ReadOptions) -> Clock:
        """Numbers that look like dates are dates, unless their unit makes them plausible."""
        _refuse_visit_labels(table, column)
        unit, said = options.time_unit and unit_named(options.time_unit), options.numeric_dates
        compact = unit not in ("seconds", "minutes") if said is None else said
        serial = unit in (None, "days") if said is None else said
        is_numeric = could_be_dates(table.column(column))
        kind = "dates" if said and is_numeric else kind_of_time(table, column, compact, serial)
        return cls(kind, unit, options.step, kind == "dates" and is_numeric)

    def readings(self, table: Table, column: str) -> np.ndarray:
        """NaN for a blank or a placeholder date; the start of the period for a partial date."""
        if self.kind == "numbers":
            parsed = parse(table, column)
            table.refuse(column, parsed.is_text, "is not a number, as other times are.")
            readings = measured(table, column, parsed)
        elif self.kind == "elapsed":
            readings = elapsed_seconds(table, column) / SECONDS_IN[str(self.unit)]
        else:
            readings = read_earliest_dates(table, column)
        return readings

    def fixed(self, text: str, option: str, habits: Habits) -> float:
        """The reading of one time that an option gives."""
        try:
            cell = Table(pl.DataFrame({"": [text]}), "", habits=habits)
            readings = self.readings(cell, "")
            cell.refuse("", np.isnan(readings), "is a blank or a placeholder.")
            return float(readings[0])
        except InputError as error:
            raise InputError(
                f"{option} {text!r} is neither a column nor a time like those in the table. "
                "Name a column, or spell a date as 2024-01-31."
            ) from error

    def moments(self, table: Table, column: str) -> tuple[np.ndarray, bool]:
        """Another column of times; and whether they are readings, or else time since the origin."""
        is_dated = self.kind == "dates"
        kind = kind_of_time(
            table, column, is_dated, self._numeric_dates or (is_dated and self.unit == "days")
        )
        if kind == self.kind or table.column(column).is_null().all():
            return self.readings(table, column), True
        if kind != "numbers":
            raise InputError(
                f"{table.name}, column {column!r}, holds another kind of time than the records' "
                "rows. Give both as dates, or both as numbers."
            )
        if self._unit_is_unsaid:
            raise InputError(
                f"{table.name}, column {column!r}, holds numbers with no unit. Set time_unit "
                "(--time-unit), or give dates."
            )
        elapsed = numbers_in(table, column)
        if is_dated and _are_years(elapsed):
            problem = f"may be a year or a number of {self.unit}. Spell a year as 2024-UN-UN."
            table.refuse(column, ~np.isnan(elapsed), problem)
        fix = f"is neither a date nor a likely number of {self.unit}. Spell dates as 2024-01-31."
        table.refuse(column, elapsed * SECONDS_IN[str(self.unit)] > _LIFETIME, fix)
        return elapsed, False

    def is_duration(self, given: float | str) -> bool:
        """Beside dates, 20240131 is one too."""
        if isinstance(given, str) and not _DURATION.fullmatch(given):
            return False
        cell = Table(pl.DataFrame({"": [str(given).removesuffix(".0")]}), "")
        return (
            self.kind != "dates"
            or kind_of_time(cell, "", True, self._numeric_dates) != "dates"
            or _split(given)[1] is not None
        )


def _refuse_visit_labels(table: Table, column: str) -> None:
    """Refuse a time column whose first cells are mostly labels, such as bl, m06 or 'Week 4'."""
    cells = table.column(column)
    if cells.dtype != pl.String:
        return
    label = r"^\pL[\pL\s_.-]*([0-9]{1,3}([\s_.-][\pL\s_]*[0-9]{0,2})?)?$"
    is_label = as_text(cells.drop_nulls().head(100)).str.contains(label)
    if is_label.sum() > is_label.count() / 2:
        text = table.text(column)
        is_month = text.str.contains(
            r"(?i)^(jan|feb|mar|apr|may|ju[nl]|aug|sep|oct|nov|dec)\pL*\W\d\d$"
        )
        problem = "could be a month with its day or with its year. Save it with a four-digit year."
        table.refuse(column, is_month.fill_null(False), problem)
        table.refuse(
            column,
            text.str.contains(label).fill_null(False),
            "is a label, not a time. Set time (--time) to a column of dates or numbers, such as "
            "the visit's date or its months since baseline.",
        )


def _are_years(numbers: np.ndarray) -> bool:
    """Return whether `numbers` are too many, and too close together, to be durations."""
    given = numbers[~np.isnan(numbers)]
    is_year = (given >= 1950) & (given <= 2050) & (given % 1 == 0)
    return len(given) >= 5 and bool(is_year.all()) and given.min() < given.max()


def _split(length: float | str) -> tuple[float, str | None]:
    if isinstance(length, Real) and not math.isnan(length):
        return float(length), None
    match = _DURATION.fullmatch(length) if isinstance(length, str) else None
    if not match:
        raise InputError(f"{length!r} is not a duration. Write a number, or text such as '6h'.")
    return float(match[1]), unit_named(match[2]) if match[2] else None
