"""Conventions of REDCap exports and CDISC SDTM tables, recognised by their column names."""

import re

import polars as pl

from phenocourse.files.names import Header, fold
from phenocourse.files.table import Table

_EVENT, _INSTRUMENT = "redcap_event_name", "redcap_repeat_instrument"
_DATE_COLUMN = re.compile(r"(?i)date|time|(^|_)(dt|dat|d)(_|$)")
_SDTM_TIME = re.compile(r"(?i)[A-Z]{2}(ST|EN)?(DY|DTC)|AD(Y|TM?)")
_SDTM_RESULT = re.compile(r"(?i)([A-Z]{2})(OR(?=RES$)|ST(?=RES[NC]$))RES[NC]?")


def find_redcap_metadata(header: Header) -> set[str]:
    """Return the columns that REDCap adds to an export, which hold no measurements."""
    if not (header.has(_EVENT) or header.has(_INSTRUMENT)):
        return set()
    return {n for n in header.columns if n.startswith("redcap_") or n.endswith("_complete")}


def is_sdtm_time(header: Header, column: str) -> bool:
    """Return whether `column` is an SDTM date or study day, which is blank where it is unknown."""
    return header.has("USUBJID") and _SDTM_TIME.fullmatch(column) is not None


def get_sdtm_unit_column(value_column: str) -> str | None:
    """Return the unit column that belongs to an SDTM result: --ORRESU or --STRESU."""
    match = _SDTM_RESULT.fullmatch(value_column)
    return f"{match[1]}{match[2]}RESU" if match else None


class EventDates:
    """Gives the rows of REDCap's repeating instruments the date of their event.

    REDCap writes that date once, in the event's first row. A row with a value in another date
    column may be from another day, and is left as it is. `columns` must be read with each batch.
    """

    def __init__(self, header: Header, id_column: str, time_column: str | None) -> None:
        self._id_column, self._time_column = id_column, time_column
        self._dates: pl.DataFrame | None = None
        self._other_dates: list[str] = []
        self.columns: list[str] = []
        if time_column and header.has(_EVENT) and header.has(_INSTRUMENT):
            self._other_dates = [
                name
                for name in header.columns
                if _DATE_COLUMN.search(name) and fold(name) != fold(time_column)
            ]
            self.columns = [header.find(_EVENT), header.find(_INSTRUMENT), *self._other_dates]

    def fill(self, table: Table) -> Table:
        """Return the next batch of the table, with the dates filled in."""
        if not (self.columns and self._time_column):
            return table
        times = table.column(self._time_column)
        rows = pl.DataFrame(
            {"id": table.keys(self._id_column), "event": table.text(_EVENT), "time": times}
        )
        has_time = table.text(self._time_column).is_not_null()
        is_repeat = table.text(_INSTRUMENT).is_not_null()
        dates = rows.filter(has_time & ~is_repeat)
        if self._dates is not None:
            dates = pl.concat([self._dates, dates], how="vertical_relaxed")
        self._dates = dates.unique(["id", "event"], keep="last")
        event_times = rows.drop("time").join(
            self._dates, ["id", "event"], "left", maintain_order="left"
        )["time"]
        is_filled = is_repeat & ~has_time & event_times.is_not_null()
        for name in self._other_dates:
            is_filled &= table.text(name).is_null()
        reason = "lines of a repeating instrument, given the date of their event"
        table.notes[reason] += int(is_filled.sum())
        filled = pl.when(is_filled).then(event_times).otherwise(times).alias(times.name)
        return table.with_frame(table.frame.with_columns(filled))
