"""The first rows of a table, with each column's kind, name and numbers."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import polars as pl

from phenocourse.cohort.clock import SECONDS_IN
from phenocourse.cohort.sources import holds_codes
from phenocourse.errors import InputError
from phenocourse.files.dates import elapsed_seconds, epoch_seconds, kind_of_time
from phenocourse.files.numbers import parse, truths
from phenocourse.files.table import Table

NUMERIC_KINDS = ("number", "yes or no")
_TIMESTAMP = r"\d[/:.-]\d\d?[/:.-]\d|\d:\d\d|\d{4}.*\pL{3}|\pL{3}.*\d{4}$|^(19|20)\d\d(-[01]\d)?$"
_UNIT_PATTERNS = {
    "minutes": r"\bmin(ute)?s?\b|\boffset\b",
    "hours": r"hours?\b|hrs\b|\biculos\b",
    "days": r"days?\b|^(\w\w(st|en)?|a(st|en)?|visit)dy$",
    "weeks": r"weeks?\b|\bwks?\b",
    "months": r"months?\b|\bmos?\b",
    "years": r"years?\b|yrs?\b",
}


def split_words(name: str) -> str:
    """Return a column's name as lower-case words: 'HospAdmTime2' gives 'hosp adm time 2'."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=\D)(?=\d)|(?<=\d)(?=\D)", " ", name)
    return " ".join(re.findall(r"[^\W_]+", spaced.lower()))


def select_matching(pattern: str, names: Iterable[str]) -> list[str]:
    """Return the `names` in whose words `pattern` is found."""
    return [name for name in names if re.search(pattern, split_words(name))]


def rank_by_name(patterns: Iterable[str], names: list[str]) -> list[str]:
    """Return the `names` that match any of `patterns`, those of the first pattern first."""
    matches = (name for pattern in patterns for name in select_matching(pattern, names))
    return list(dict.fromkeys(matches))


@dataclass(frozen=True)
class Sample:
    """`text` has the cells as typed. `numbers` has them as floats, null where they are not.

    Dates are in days and elapsed times in hours, which are the reader's default units.
    """

    table: Table
    text: pl.DataFrame
    numbers: pl.DataFrame
    kinds: dict[str, str]
    unnamed: set[str]

    @classmethod
    def from_table(cls, table: Table, unnamed: set[str]) -> Sample:
        """Parse every column of `table`, of which those in `unnamed` have no title."""
        kinds = {name: _infer_kind(table, name) for name in table.columns}
        numbers = (_read_numbers(table, name, kind) for name, kind in kinds.items())
        text = pl.DataFrame([table.text(name) for name in table.columns])
        return cls(table, text, pl.DataFrame(list(numbers)), kinds, unnamed)

    def select_kinds(self, kinds: Iterable[str], names: Iterable[str]) -> list[str]:
        """Return the `names` whose kind is among `kinds`."""
        return [name for name in names if self.kinds[name] in kinds]

    def count_distinct(self, name: str) -> int:
        """Return the number of distinct values in a column, blanks aside."""
        return self.text[name].drop_nulls().n_unique()

    def list_varying(self, id_column: str) -> list[str]:
        """Return the columns that have several values in some record."""
        counts = self.text.group_by(id_column).agg(pl.all().drop_nulls().n_unique())
        return [column.name for column in counts.drop(id_column) if (column > 1).any()]

    def aggregate(self, id_column: str, *columns: pl.Expr) -> pl.DataFrame:
        """Aggregate `numbers` to a row for each record, in order of first appearance."""
        frame = self.numbers.with_columns(self.text[id_column])
        return frame.group_by(id_column, maintain_order=True).agg(columns).drop(id_column)

    def infer_time_unit(self, name: str) -> str | None:
        """Return the unit that a numeric column's name states."""
        if self.kinds[name] != "number":
            return None
        for unit, pattern in _UNIT_PATTERNS.items():
            if select_matching(pattern, [name]):
                return unit
        is_age = (
            select_matching(r"^age|age$", [name]) and self.numbers[name].is_between(0, 120).all()
        )
        return "years" if is_age else None


def _infer_kind(table: Table, name: str) -> str:
    cells = table.text(name).drop_nulls()
    if cells.is_empty():
        return "empty"
    if table.column(name).dtype.is_temporal() or cells.head(20).str.contains(_TIMESTAMP).all():
        kind = kind_of_time(table, name)
        if kind != "numbers" and not select_matching(r"id\b|record(?!ed)", [name]):
            return "date" if kind == "dates" else "elapsed time"
    parsed = parse(table, name, strict=False)
    if parsed.has(truths(parsed.words).is_not_null()).sum() == len(cells):
        return "yes or no"
    if holds_codes(table, name):
        return "code"
    return "text" if 2 * parsed.is_text.sum() > len(cells) else "number"


def _read_numbers(table: Table, name: str, kind: str) -> pl.Series:
    values = np.full(len(table), np.nan)
    # The trial read reports what is wrong with a column, if that is given a role.
    with suppress(InputError):
        if kind == "date":
            values = epoch_seconds(table, name) / SECONDS_IN["days"]
        elif kind == "elapsed time":
            values = elapsed_seconds(table, name) / SECONDS_IN["hours"]
        elif kind == "yes or no":
            values = truths(table.text(name)).to_numpy()
        elif kind == "number":
            values = parse(table, name, strict=False).values
    return pl.Series(name, values, nan_to_null=True)
