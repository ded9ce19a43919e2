"""The terms in which a database's module says how its tables become records and events."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl

from phenocourse.files.dates import DAY, lacks_clock, read_dates
from phenocourse.files.numbers import numbers_in
from phenocourse.files.table import Table

TOP_AGE = 90.0
DATE_ONLY = "times given as a date alone, taken as the end of that day"
PARTIAL_EVENT_DATES = "lines with a partial date, taken as the end of its month or year"
INEXACT_DATES = "placeholder or partial dates in a database's tables, taken as blank"


@dataclass(frozen=True)
class Series:
    """Events that a table's lines hold. Without `value`, they are codes to be counted.

    `naming` turns a `code` into a name and a code that is unique in the database. `word` serves
    where `value` is blank. If `is_column`, a blank or the value `missing` is no event at all.
    `is_limit` marks the lines whose value is a bound, as in <0.01.
    """

    code: pl.Expr
    naming: Callable[[str], tuple[str, str]]
    value: str | None = None
    unit: pl.Expr | None = None
    word: pl.Expr | None = None
    is_column: bool = False
    missing: int | None = None
    is_limit: pl.Expr | None = None


@dataclass(frozen=True)
class EventTable:
    """`time` gives seconds; `entered`, when a line was stored. `skip` maps reasons to lines.

    The table must have one of `time_columns`; `more` are the others that those two may read.
    If `revised`, a value replaces those entered before.
    """

    name: str
    owner: str
    time: Callable[[Table], np.ndarray]
    time_columns: Sequence[str]
    series: Sequence[Series]
    entered: Callable[[Table], np.ndarray] | None = None
    skip: Mapping[str, pl.Expr] = field(default_factory=dict)
    revised: bool = False
    more: Sequence[str] = ()


@dataclass(frozen=True)
class Database:
    """`records` has, in seconds where they are times:

    - `id`, `person`, and `owner`, which its events name;
    - `origin`, `end` (of its events), and `at_risk` (until when it is);
    - any covariates and static `outcomes`, those with a time made by `timed`.

    `links` (`id`, `owner`, `origin`) replaces those columns where a record has several owners.
    `periods` gives each dynamic outcome's `id`, `start` and `stop`; a null start means unknown.
    `revealing` are the codes that give the chosen outcomes away, whatever their names.
    The `censored` outcome is a time to event: people are lost to it when their records end.
    """

    records: pl.DataFrame
    tables: Sequence[EventTable]
    defaults: dict[str, Any]
    outcomes: Sequence[str]
    concurrent: Sequence[str] = ()
    links: pl.DataFrame | None = None
    periods: Mapping[str, Callable[[], pl.DataFrame]] = field(default_factory=dict)
    revealing: Container[str] = ()
    censored: str | None = None


def time_of(outcome: str) -> str:
    return f"{outcome} time"


def get_end_column(outcome: str) -> str:
    """Return the name of the column with the time at which a stay ended, in either way."""
    return f"{outcome} stay end"


def timed(
    outcome: str, label: pl.Expr, end: pl.Expr, is_ongoing: pl.Expr | bool = False
) -> list[pl.Expr]:
    """Return the label of a death in a stay, its time, and the stay's `end`.

    After a discharge alive the death is impossible, so its time is infinite. A stay that
    `is_ongoing` is censored at `end`.
    """
    label = label.cast(pl.Float64)
    time = pl.when((label == 1) | is_ongoing).then(end).when(label == 0).then(np.inf)
    return [label.alias(outcome), time.alias(time_of(outcome)), end.alias(get_end_column(outcome))]


def key(column: str) -> pl.Expr:
    """An id as text. A column of ids with blanks is often saved as 12.0."""
    text = pl.col(column).cast(pl.String).str.strip_chars().str.strip_suffix(".0")
    return text.replace("", None)


def text(column: str) -> pl.Expr:
    return pl.col(column).cast(pl.String).str.strip_chars().replace("", None)


def dates(table: Table, *columns: str) -> pl.Series:
    """The first of these that a line has. Placeholders and partial dates are blanks."""
    found, is_inexact = [], np.zeros(len(table), bool)
    for column in columns:
        starts, ends, is_placeholder = read_dates(table, column)
        is_partial = False if ends is None else ~np.isnan(ends)
        is_inexact |= is_placeholder | is_partial
        found.append(pl.Series(column, np.where(is_partial, np.nan, starts), nan_to_null=True))
    seconds = pl.select(pl.coalesce(found)).to_series()
    table.notes[INEXACT_DATES] += int((is_inexact & seconds.is_null().to_numpy()).sum())
    return seconds


def read_date_bounds(table: Table, *columns: str) -> tuple[pl.Series, pl.Series]:
    """Return the earliest and the latest time that each line's first date can mean.

    They differ only for a partial date, and are null for a blank or a placeholder.
    """
    earliest, latest = np.full((2, len(table)), np.nan)
    for column in columns:
        starts, ends, _ = read_dates(table, column)
        is_blank = np.isnan(earliest)
        earliest = np.where(is_blank, starts, earliest)
        latest = np.where(is_blank, starts if ends is None else np.fmax(starts, ends), latest)
    return pl.Series(earliest, nan_to_null=True), pl.Series(latest, nan_to_null=True)


def numbers(table: Table, column: str) -> pl.Series:
    return pl.Series(column, numbers_in(table, column), nan_to_null=True)


def latest_moment(
    *columns: str, midnight_is_unknown: bool = False
) -> Callable[[Table], np.ndarray]:
    """The first date that a line has, at the end of its day, month or year if it names no less.

    A placeholder is no date.
    """

    def read(table: Table) -> np.ndarray:
        seconds = np.full(len(table), np.nan)
        is_date, is_partial = np.zeros((2, len(table)), bool)
        for column in columns:
            if (is_blank := np.isnan(seconds)).any():
                starts, ends, _ = read_dates(table, column)
                if ends is not None:
                    is_partial |= is_blank & ~np.isnan(ends)
                    starts = np.fmax(starts, ends)
                seconds = np.where(is_blank, starts, seconds)
                is_date = np.where(is_blank, lacks_clock(table, column), is_date)
        is_date = (seconds % DAY == 0) if midnight_is_unknown else is_date & (seconds == seconds)
        is_date &= ~is_partial
        table.notes[PARTIAL_EVENT_DATES] += int(is_partial.sum())
        table.notes[DATE_ONLY] += int(is_date.sum())
        return seconds + DAY * is_date

    return read


def named(prefix: str, names: Mapping[str, str] | None = None) -> Callable[[str], tuple[str, str]]:
    """A code's name is in `names`. Without one, it is the code with its prefix."""
    return lambda code: ((names or {}).get(code) or f"{prefix} {code}", f"{prefix} {code}")


def dictionary(table: Table, code: pl.Expr, name: pl.Expr) -> dict[str, str]:
    return dict(table.frame.select(code.alias("code"), name.alias("name")).drop_nulls().iter_rows())
