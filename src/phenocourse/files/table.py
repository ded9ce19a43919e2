"""Lines of a user's table, with columns found by name and cells checked as they are read."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl

from phenocourse.errors import InputError
from phenocourse.files import identifiers
from phenocourse.files.cells import BLANKS, as_text, factorised, places
from phenocourse.files.names import Header

REPEATS = "lines that repeat another, used once"


@dataclass
class Habits:
    """How a file spells things: set by the user, or by the first cells that show it.

    `decimal` is the user's mark, `usual_mark` that of the file's first lines, and `marks` each
    column's; `semicolons` between cells suggest decimal commas. `date_mark` stands between day and
    month in the dates that `day_first` was learnt from. `zoned` says whether times have a zone; a
    database may `mix_zones`. `whole_column` gives all of a column's cells, in batches.
    """

    day_first: bool | None = None
    decimal: str | None = None
    usual_mark: str | None = None
    marks: dict[str, str] = field(default_factory=dict)
    zoned: bool | None = None
    mix_zones: bool = False
    semicolons: bool = False
    date_mark: str | None = None
    whole_column: Callable[[str], Iterable[pl.Series]] = field(default=lambda _: ())

    def doubts_points(self, column: str) -> bool:
        """Whether 1.200 in this column might be a thousand and two hundred."""
        mark = self.decimal or self.marks.get(column) or self.usual_mark
        return mark == "," or (mark is None and self.semicolons)


class Table(Header):
    """`row_numbers` are what messages call its rows; `notes` counts what reading changed.

    If it has `copies`, each line stands for so many of the file's.
    """

    def __init__(
        self,
        frame: pl.DataFrame,
        name: str,
        row_numbers: Any = None,
        notes: Counter[str] | None = None,
        habits: Habits | None = None,
        copies: np.ndarray | None = None,
    ) -> None:
        super().__init__(name, frame.columns)
        self.frame, self.habits, self.copies = frame, habits or Habits(), copies
        self.row_numbers = range(1, len(frame) + 1) if row_numbers is None else row_numbers
        self.notes = Counter[str]() if notes is None else notes

    def __len__(self) -> int:
        return len(self.frame)

    def __bool__(self) -> bool:
        return True

    def with_frame(self, frame: pl.DataFrame) -> Table:
        """Other columns for the same lines."""
        return Table(frame, self.name, self.row_numbers, self.notes, self.habits, self.copies)

    def having(self, column: str) -> Table:
        """The same lines, with this column at hand even if it was set aside."""
        return self

    def compact(self) -> Table:
        """A copy whose text does not keep alive all of the batch that it was taken from."""
        texts = (
            pl.Series(cells.name, cells.to_arrow(compat_level=pl.CompatLevel.oldest()))
            for cells in self.frame
            if cells.dtype == pl.String
        )
        return self.with_frame(self.frame.with_columns(texts))

    def count(self, marked: np.ndarray, lines: np.ndarray | slice = slice(None)) -> int:
        """How many of the file's lines are `marked`, among these `lines`."""
        return int(marked.sum() if self.copies is None else self.copies[lines][marked].sum())

    def hashes(self) -> pl.Series:
        return self.frame.hash_rows()

    def take(self, lines: np.ndarray) -> Table:
        numbers = _Chosen(self.row_numbers, lines)
        copies = None if self.copies is None else self.copies[lines]
        return Table(self.frame[lines], self.name, numbers, self.notes, self.habits, copies)

    def without(self, unwanted: pl.Series | np.ndarray, reason: str) -> Table:
        """The other lines. These are counted under `reason`."""
        unwanted = pl.Series(unwanted).fill_null(False)
        if not unwanted.any():
            return self
        self.notes[reason] += int(unwanted.sum())
        return self.take((~unwanted).arg_true().to_numpy())

    def without_repeats(self, key: str, problem: str) -> Table:
        """One line for each `key`. Lines may repeat, but not disagree."""
        if self.keys(key).is_unique().all():
            return self
        table = self.without(~self.hashes().is_first_distinct(), REPEATS)
        table.refuse(key, ~table.keys(key).is_first_distinct(), problem)
        return table

    @staticmethod
    def joined(tables: Sequence[Table]) -> Table:
        first = tables[0]
        if len(tables) == 1:
            return first
        numbers = _Joined([table.row_numbers for table in tables], list(map(len, tables)))
        # A column can turn from numbers to text part of the way through a file.
        texts = {
            name
            for table in tables
            for name, kind in table.frame.schema.items()
            if kind == pl.String
        }
        frames = (
            table.frame.with_columns(
                as_text(cells)
                for cells in table.frame
                if cells.name in texts and cells.dtype.is_float()
            )
            for table in tables
        )
        frame = pl.concat(frames, how="vertical_relaxed")
        return Table(frame, first.name, numbers, first.notes, first.habits)

    def column(self, column: str) -> pl.Series:
        series = self.frame[self.find(column)]
        if series.dtype.is_nested() or series.dtype in (pl.Object, pl.Binary):
            raise InputError(
                f"{self.name}, column {column!r}, holds {series.dtype}. Use numbers, text or dates."
            )
        is_text = isinstance(series.dtype, pl.Categorical | pl.Enum | pl.Null)
        return series.cast(pl.String) if is_text else series

    def where(self, column: str, line: int) -> str:
        return f"{self.name}, column {column!r}, row {self.row_numbers[line]}"

    def refuse(self, column: str, bad: pl.Series | np.ndarray, problem: str) -> None:
        """Raise for the first cell that `bad` marks, if there is one."""
        if bad.any():
            rows = pl.Series(bad).arg_true()
            cell = self.column(column)[rows[0]]
            shown = "a blank" if cell is None or cell == "" else repr(str(cell)[:40])
            others = self.count(np.ones(len(rows), bool), rows.to_numpy()) - 1
            more = f" (and {others} more)" if others else ""
            raise InputError(f"{self.where(column, rows[0])}{more}: {shown} {problem}")

    def text(self, column: str, blanks: Sequence[str] = BLANKS) -> pl.Series:
        """Cells as typed, less outer spaces; null where blank."""
        return as_text(self.column(column), blanks)

    def coded(
        self, column: str, required: bool = True, check_damage: bool = True
    ) -> tuple[pl.Series, np.ndarray]:
        """Ids or names: their text, and each line's place in it. 'NA' is sodium here, not a gap.

        With `check_damage`, cells that were rounded or turned into dates are refused.
        """
        cells = self.frame[self.find(column)]
        distinct, codes = factorised(
            cells if isinstance(cells.dtype, pl.Categorical) else self.column(column)
        )
        text = identifiers.format_identifiers(distinct)
        for is_damaged, problem in identifiers.find_damage(distinct, text) if check_damage else ():
            self.refuse_distinct(column, is_damaged, codes, problem)
        if required and text.has_nulls():
            is_blank = text.is_null().to_numpy()[codes]
            self.refuse(column, is_blank, "is not allowed. Fill it in or delete the row.")
        return text, codes

    def refuse_distinct(
        self, column: str, is_invalid: pl.Series, codes: np.ndarray, problem: str
    ) -> None:
        """Call `refuse` with a mask over distinct cells, which `codes` indexes for each row."""
        if is_invalid.any():
            self.refuse(column, is_invalid.fill_null(False).to_numpy()[codes], problem)

    def encode_ids(self, column: str, required: bool = True) -> tuple[pl.Series, np.ndarray]:
        """Return what `coded` does, with ids in float notation (12.0, 1e+05) as integers."""
        text, codes = self.coded(column, required)
        if required:
            problem = "is a missing id. Fill it in or delete the row."
            self.refuse_distinct(column, identifiers.find_missing_markers(text), codes, problem)
        return identifiers.strip_zero_fractions(identifiers.expand_scientific(text)), codes

    def numbered(self, column: str) -> tuple[pl.Series, np.ndarray]:
        """As `encode_ids`, with each id once: cells that differ only in outer spaces are one."""
        text, codes = self.encode_ids(column)
        ids = text.unique(maintain_order=True)
        return ids, places(text, ids).take(codes)

    def keys(self, column: str) -> pl.Series:
        text, codes = self.encode_ids(column)
        return text.gather(codes)


@dataclass(frozen=True)
class _Chosen:
    numbers: Any
    lines: np.ndarray

    def __getitem__(self, line: int) -> Any:
        return self.numbers[int(self.lines[line])]


@dataclass(frozen=True)
class _Joined:
    parts: Sequence[Any]
    lengths: Sequence[int]

    def __getitem__(self, line: int) -> Any:
        part = int(np.searchsorted(np.cumsum(self.lengths), line, side="right"))
        return self.parts[part][line - sum(self.lengths[:part])]
