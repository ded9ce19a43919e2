"""What long and wide tables share: their records, their times, and what is kept of them."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from phenocourse.cohort.binning import Rows
from phenocourse.cohort.built import Expected, Ledger
from phenocourse.cohort.clock import Clock
from phenocourse.cohort.schema import Variable
from phenocourse.cohort.scratch import Store
from phenocourse.cohort.shard import ROUNDING, Matrix
from phenocourse.files.dates import DAY, lacks_clock, read_dates
from phenocourse.files.names import fold
from phenocourse.files.table import Table
from phenocourse.files.tables import TableSource
from phenocourse.reading_options import ReadOptions

_UNITS = re.compile(
    r"(?P<of>.*?)(units?(ofmeasure(ment)?)?|uom|(or|st)resu|einheit|unit[ée]|unidad)"
)
_WARDS = re.compile("care|ward|icu|hospital|nursing|clinical")
AFTER_PREDICTION = "lines after the prediction time, left out"
_SLACK = 1e-3
BLANK_TIME = "is no time. Fill it in or delete the row."
WITHOUT_MEASUREMENT = "lines with no time or no feature, used only for values of the whole record"
# In place of a reading: the line has no time, and so describes the whole record; or its time is
# unknown, and so may be after any other.
UNDATED, UNKNOWN_TIME = -np.inf, np.inf
OF_EXCLUDED = "lines of excluded records, left out"


@dataclass(frozen=True)
class Window:
    """What is kept of each record: its new `place` or -1, and its times up to `limits`."""

    place: np.ndarray
    origins: np.ndarray
    per_unit: float
    limits: np.ndarray

    @property
    def records(self) -> int:
        return int(self.place.max()) + 1

    @cached_property
    def shifts(self) -> bool:
        return bool(self.per_unit != 1 or self.origins.any())

    def since_origin(self, record: np.ndarray, readings: np.ndarray) -> np.ndarray:
        if not self.shifts:
            return readings
        return (readings - self.origins.take(record)) / self.per_unit

    def keeps(self, record: np.ndarray, time: np.ndarray) -> np.ndarray:
        return time <= self._last.take(record)

    @cached_property
    def _last(self) -> np.ndarray:
        return np.where(self.place < 0, -np.inf, self.limits + ROUNDING)

    @cached_property
    def keeps_all(self) -> bool:
        return bool(self.place.min() >= 0 and np.isinf(self.limits).all())


class Layout(ABC):
    """`lines` has the columns with other roles, beside each line's record.

    One of them may stand for several lines of the file, which differ in their times.
    """

    ids: pl.Series
    clock: Clock
    lines: Table | None
    record_of_line: np.ndarray

    def __init__(
        self, options: ReadOptions, expected: Expected, ledger: Ledger, store: Store
    ) -> None:
        self.options, self.expected, self.ledger, self.store = options, expected, ledger, store
        # The column that each part of a compound value came from.
        self._source_columns: dict[str, str] = {}

    def get_columns(self, features: Sequence[Variable]) -> list[str]:
        """Return the names of the columns that `features` were read from."""
        return list(dict.fromkeys(self._source_columns.get(v.name, v.name) for v in features))

    def _read_times(
        self, table: Table, column: str, is_blank_unknown: bool
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """The readings and, if a prediction time makes it matter, which are a date alone.

        A partial date gives the end of its period, before which its value may not have been known.
        A placeholder gives `UNKNOWN_TIME`, as does a blank if `is_blank_unknown`; else `UNDATED`.
        """
        is_date = None
        if self.clock.kind == "dates":
            readings, ends, is_placeholder = read_dates(table, column)
            if self.options.prediction_time is not None:
                is_date = lacks_clock(table, column)
            if ends is not None:
                is_partial = ~np.isnan(ends)
                reason = "lines with a partial date, taken as the end of its month or year"
                self.ledger.note(reason, is_partial.sum())
                readings = np.fmax(readings, ends)
                is_date = None if is_date is None else is_date & ~is_partial
            if is_placeholder.any():
                readings = np.where(is_placeholder, UNKNOWN_TIME, readings)
        else:
            readings = self.clock.readings(table, column)
        if (is_blank := np.isnan(readings)).any():
            readings = np.where(is_blank, UNKNOWN_TIME if is_blank_unknown else UNDATED, readings)
        reason = "lines with a placeholder or unknown date, left out"
        self.ledger.note(reason, np.count_nonzero(readings == UNKNOWN_TIME))
        return readings, is_date if is_date is not None and is_date.any() else None

    def _deferred(
        self,
        moments: np.ndarray,
        readings: np.ndarray,
        is_date: np.ndarray,
        is_counted: bool = True,
    ) -> np.ndarray:
        left = moments - readings
        is_unsure = is_date & (left > _SLACK) & (left < DAY - _SLACK)
        reason = "lines with no time of day on the day of prediction, taken as its end"
        self.ledger.note(reason, is_unsure.sum() if is_counted else 0)
        return np.where(is_unsure, readings + DAY, readings)

    @abstractmethod
    def defer_days(self, moments: np.ndarray) -> None:
        """A line with a date alone may come after its record's moment on that day."""

    @abstractmethod
    def first_readings(self) -> np.ndarray:
        """The earliest reading of each of `lines`, which may be `UNDATED` or `UNKNOWN_TIME`."""

    @abstractmethod
    def timed_lines(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Batches of the lines with a time: their records, readings, and places in `lines`."""

    @abstractmethod
    def extent(self, chosen_only: bool) -> tuple[np.ndarray, np.ndarray]:
        """Each record's first and last reading."""

    @abstractmethod
    def features(
        self, window: Window, step: float | None
    ) -> tuple[Rows, list[Variable], Matrix]: ...


def unit_columns(source: TableSource, spoken_for: Sequence[str]) -> dict[str, str]:
    """Those named like units of measurement, each with the start of its name; the barest first."""
    found = {
        name: _UNITS.fullmatch(fold(name)) for name in source.columns if name not in spoken_for
    }
    starts = {
        name: match["of"]
        for name, match in found.items()
        if match and not _WARDS.search(match["of"])
    }
    return dict(sorted(starts.items(), key=lambda pair: len(pair[1])))


def role_names(options: ReadOptions) -> list[str]:
    """What may name a column, other than those that lay the table out."""
    single = (
        options.person,
        options.origin,
        options.prediction_time,
        options.entry,
        options.follow_up,
        options.event,
    )
    listed = (options.covariates or []) + (options.treatments or []) + (options.outcomes or [])
    listed += [name for name in options.groups or [] if fold(name) != fold(options.time or "")]
    return [name for name in (*single, *listed) if isinstance(name, str)]
