"""One sheet of an Excel or OpenDocument workbook."""

import io
import logging
import zipfile
from collections.abc import Sequence
from typing import Any

import polars as pl

from phenocourse.errors import InputError, listing, suggestion
from phenocourse.files.archives import File, check_unpacked
from phenocourse.files.margins import LINES_SEARCHED, header_line
from phenocourse.files.names import is_among, positions
from phenocourse.files.numbers import has_decimal_commas, unmarked

WORKBOOK_ENDINGS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def read_sheet(
    file: File, needed: Sequence[str], sheet: str | None, option: str
) -> tuple[pl.DataFrame, list[str], int, str]:
    """The cells, the header, the number of rows above it, and the sheet's name.

    Unless the `option` named a `sheet`, it is the one with the most of the `needed` columns.
    """
    import fastexcel

    # It logs a line for each empty column.
    logging.getLogger("fastexcel").setLevel(logging.ERROR)
    content = file.whole()
    try:
        if zipfile.is_zipfile(
            packed := io.BytesIO(content) if isinstance(content, bytes) else content
        ):
            with zipfile.ZipFile(packed) as parts:
                check_unpacked(
                    file.name, sum(p.file_size for p in parts.infolist()), file.packed_size
                )
        book = fastexcel.read_excel(content)
        names = book.sheet_names
        if sheet is not None:
            (position,) = positions([sheet], names)
            if position < 0:
                raise InputError(f"{file.name} has no sheet {sheet!r}. {suggestion(sheet, names)}")
            names = [names[position]]
        headers = {}
        for name in names:
            top = book.load_sheet(
                name, header_row=None, skip_rows=0, n_rows=LINES_SEARCHED, dtypes="string"
            ).to_polars()
            if rows := top.fill_null("").rows():
                above = header_line(rows, needed[0] if needed else None)
                headers[name] = above, list(rows[above])
        name = _best(file, {name: header for name, (_, header) in headers.items()}, needed, option)
        above, header = headers[name]
        return _cells(book, name, above + 1), header, above, name
    except (fastexcel.FastExcelError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{file.name} is not a whole workbook, or has a password. Save it again."
        ) from error


def _cells(book: Any, sheet: str, start: int) -> pl.DataFrame:
    import fastexcel

    def load(**options: Any) -> pl.DataFrame:
        found = book.load_sheet(
            sheet, header_row=None, skip_rows=start, schema_sample_rows=None, **options
        )
        return found.to_polars()

    try:
        cells = load()
    except fastexcel.UnsupportedColumnTypeCombinationError:
        cells = load(dtypes="string")
    if mixed := [column.name for column in cells if has_decimal_commas(column)]:
        # Only true numbers can be read as Booleans.
        numbers = load(dtypes="boolean")
        cells = cells.with_columns(unmarked(cells[n], numbers[n].is_not_null()) for n in mixed)
    return cells


def _best(file: File, headers: dict[str, list[str]], needed: Sequence[str], option: str) -> str:
    if not headers:
        raise InputError(f"{file.name} is empty. Export the table again.")
    scores = {
        name: sum(is_among(column, header) for column in needed)
        if needed
        else sum(map(bool, header)) > 1
        for name, header in headers.items()
    }
    best = [name for name, score in scores.items() if score == max(scores.values())]
    if len(best) > 1:
        flag = option.replace("_", "-")
        raise InputError(
            f"{file.name} has the sheets {listing(best)}. Choose one with {option} (--{flag})."
        )
    return best[0]
