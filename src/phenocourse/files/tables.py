"""A table in a file or a frame, read a batch of lines at a time."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from phenocourse.errors import InputError, notice
from phenocourse.files.archives import File
from phenocourse.files.delimited import Csv
from phenocourse.files.disk import existing
from phenocourse.files.margins import footer_length, without_fillers, without_units
from phenocourse.files.names import Header, is_among
from phenocourse.files.numbers import has_decimal_commas, unmarked, usual_mark
from phenocourse.files.parquet import PartFiles, parquet_frames, parquet_header
from phenocourse.files.table import Habits, Table
from phenocourse.files.workbooks import WORKBOOK_ENDINGS, read_sheet

PARQUET_ENDINGS = (".parquet", ".pq")
TABLE_ENDINGS = (".csv", ".tsv", ".txt", *PARQUET_ENDINGS, *WORKBOOK_ENDINGS)
BATCH_LINES, _BATCH_CELLS = 2**20, 2**23

_SHEET_ROWS, _SHEET_COLUMNS = 2**20, 2**14

_Frames = Callable[[Sequence[int]], Iterator[pl.DataFrame]]


class TableSource(Header):
    """A path, a `File`, `PartFiles` or a frame. The first of the `needed` columns is its key.

    `unnamed` are the columns with no title or a `repeated` one: 'column 1' and so on.
    If it `is_frugal`, it gives up some speed to hold less.
    """

    def __init__(
        self,
        source: Any,
        needed: Sequence[str] = (),
        name: str = "The table",
        *,
        habits: Habits | None = None,
        encoding: str | None = None,
        sheet: str | None = None,
        sheet_option: str = "sheet",
        is_frugal: bool = False,
    ) -> None:
        self.notes: Counter[str] = Counter()
        self.habits, self.lines = habits or Habits(), 0
        self._first_row, self._numbers, self._separator = 1, None, ","
        self._first_cells = pl.Series(dtype=pl.String)
        self._hints: dict[int, pl.DataType] = {}
        self._csv: Csv | None = None
        self._frames: _Frames
        if isinstance(source, Table):
            name, self.notes, self._numbers = source.name, source.notes, source.row_numbers
            source = source.frame
        if is_frame(source):
            if not isinstance(source, pl.DataFrame | pl.LazyFrame):
                source, header = _from_pandas(source)
            else:
                header = source.collect_schema().names()
            self._frames = partial(_frames_of, source)
        else:
            if not isinstance(source, PartFiles):
                file = source if isinstance(source, File) else File.at(existing(source))
                source = PartFiles(file.name, [file])
            name, file, above = source.name, source.files[0], 0
            if file.kind in WORKBOOK_ENDINGS:
                cells, header, above, title = read_sheet(file, needed, sheet, sheet_option)
                name, self._first_row = f"{name}, sheet {title!r}", above + 2
                self._frames, self._separator = partial(_frames_of, cells), ""
            elif sheet is not None:
                raise InputError(f"{name} is not a workbook. Drop {sheet_option}.")
            elif file.kind in PARQUET_ENDINGS:
                header, files = parquet_header(file), source.files
                self._frames = lambda wanted: parquet_frames(
                    files, [header[at] for at in wanted], _batch_lines(wanted), is_frugal
                )
            else:
                text = self._csv = Csv(file, needed[0] if needed else None, encoding, self.notes)
                header, above, self._separator = text.header, text.above, text.separator
                self._first_row, self._first_cells = above + 2, text.first_cells
                self._frames = lambda wanted: text.blocks(wanted, self._hints, self._first_row)
            self.notes["lines above a header, skipped"] += above
        titles = [" ".join(title.split()) for title in header]
        self.repeated = [title for title, count in Counter(titles).items() if title and count > 1]
        columns = [
            title
            if title and title not in self.repeated and not title.startswith("Unnamed: ")
            else f"column {at}"
            for at, title in enumerate(titles, 1)
        ]
        self.unnamed, self._places = (
            set(columns) - set(titles),
            {n: at for at, n in enumerate(columns)},
        )
        super().__init__(name, columns)
        self.key = self.find(needed[0]) if needed else None
        for column in filter(self.has, needed):
            self.find(column)
        self.habits.semicolons, self.habits.whole_column = (
            self._separator == ";",
            self._whole_column,
        )
        self._learn_mark(pl.DataFrame())

    def has(self, column: str) -> bool:
        return super().has(column) or is_among(column, self.repeated)

    def find(self, column: str) -> str:
        if is_among(column, self.repeated):
            raise InputError(f"{self.name} has two columns named {column!r}. Rename one.")
        return super().find(column)

    def expect(
        self, numbers: Sequence[str], names: Sequence[str] = (), may_be_codes: bool = False
    ) -> None:
        """Speeds up CSV, which then gives these columns as numbers and as categories, not as text.

        If whole numbers `may_be_codes`, they stay text, so that no leading zero is lost.
        """
        for name in map(self.find, numbers):
            at = self._places[name]
            if (
                self._csv
                and self._csv.starts_with_numbers(at, may_be_codes)
                and not self.habits.doubts_points(name)
            ):
                self._hints[at] = pl.Float64()
        for name in map(self.find, names):
            self._hints[self._places[name]] = pl.Categorical(pl.Categories.random())

    def batches(self, columns: Sequence[str] | None = None) -> Iterator[Table]:
        """Some or all columns, less the lines that are no data. `lines` counts all that are met."""
        names = list(dict.fromkeys(map(self.find, columns or self.columns)))
        frames = self._frames([self._places[name] for name in names])
        key = self.key if self.key in names else None
        self.lines = 0
        # The next batch is read while the caller works on this one.
        with ThreadPoolExecutor(1) as reader:
            coming = reader.submit(next, frames, None)
            while (frame := coming.result()) is not None:
                coming = reader.submit(next, frames, None)
                frame.columns = names
                start, self.lines = self.lines, self.lines + len(frame)
                numbers = _Offset(self._numbers, start, self._first_row)
                table = Table(frame, self.name, numbers, self.notes, self.habits)
                if not start:
                    self._learn_mark(frame)
                if key:
                    table = without_fillers(table if start else without_units(table, key), key)
                    if (footer := footer_length(table, key)) and coming.result() is None:
                        is_footer = np.arange(len(table)) >= len(table) - footer
                        reason = "lines of totals or remarks at the foot, skipped"
                        table = table.without(is_footer, reason)
                if len(table):
                    yield table
        self._check_sheet_limits()

    def _check_sheet_limits(self) -> None:
        """Give notice of a file that fills a sheet exactly: Excel drops what does not fit."""
        if self._first_row == 1:
            return
        for count, limit, unit in (
            (self.lines + self._first_row - 1, _SHEET_ROWS, "rows"),
            (len(self.columns), _SHEET_COLUMNS, "columns"),
        ):
            if count == limit:
                self.notes[f"tables with Excel's maximum number of {unit}, possibly cut short"] = 1
                notice(
                    f"{self.name} has exactly {limit:,} {unit}, which is Excel's limit. If it was "
                    "ever opened in a spreadsheet, the rest is lost: use the original export."
                )

    def whole(self, columns: Sequence[str] | None = None) -> Table:
        if not (tables := list(self.batches(columns))):
            raise self.no_rows()
        return Table.joined(tables)

    def no_rows(self) -> InputError:
        return InputError(f"{self.name} has no rows. Check the export.")

    def _learn_mark(self, frame: pl.DataFrame) -> None:
        mark = usual_mark(frame, self._first_cells)
        # Where commas separate the cells, 1,3 is likelier a list than a number.
        self.habits.usual_mark = None if mark == self._separator else mark

    def _whole_column(self, column: str) -> Iterator[pl.Series]:
        frames = self._frames([self._places[self.find(column)]]) if self.has(column) else ()
        return (frame.to_series() for frame in frames)


class _Offset:
    def __init__(self, numbers: Any, start: int, first_row: int) -> None:
        self.numbers, self.start, self.first_row = numbers, start, first_row

    def __getitem__(self, line: int) -> Any:
        line += self.start
        return line + self.first_row if self.numbers is None else self.numbers[line]


def is_frame(source: Any) -> bool:
    return type(source).__module__.startswith(("polars", "pandas"))


def _frames_of(
    source: pl.DataFrame | pl.LazyFrame, wanted: Sequence[int]
) -> Iterator[pl.DataFrame]:
    chosen = source.select(pl.nth(wanted))
    size = _batch_lines(wanted)
    if isinstance(chosen, pl.LazyFrame):
        return iter(chosen.collect_batches(chunk_size=size))
    return chosen.iter_slices(size)


def _batch_lines(columns: Sequence[int]) -> int:
    return min(BATCH_LINES, _BATCH_CELLS // len(columns) + 1)


def _from_pandas(source: Any) -> tuple[pl.DataFrame, list[str]]:
    source = source.reset_index([n for n in source.index.names if n and n not in source.columns])
    header = [str(name) for name in source.columns]
    source = source.set_axis([str(position) for position in range(len(header))], axis=1)
    # Columns of mixed Python objects become text, to be checked cell by cell like a CSV file's.
    kinds = {name: dtype.name.split("[")[0] for name, dtype in source.dtypes.items()}
    as_text = [name for name, kind in kinds.items() if kind in ("object", "period", "interval")]
    frame = pl.from_pandas(source.astype(dict.fromkeys(as_text, "string")))
    for name in as_text:
        if has_decimal_commas(frame[name]):
            is_number = pl.Series([isinstance(cell, float) for cell in source[name]])
            frame = frame.with_columns(unmarked(frame[name], is_number))
    return frame, header
