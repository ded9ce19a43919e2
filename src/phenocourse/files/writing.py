"""Tables of results, written so that no text can be taken for a spreadsheet formula."""

import io
from pathlib import Path

import polars as pl

from phenocourse.errors import InputError
from phenocourse.files.disk import write_atomically

# Excel's limits. The header takes one row, and text is measured in UTF-16 code units.
_MAX_SHEET_ROWS, _MAX_SHEET_COLUMNS, _MAX_CELL_LENGTH = 2**20 - 1, 2**14, 2**15 - 1


def write_table(frame: pl.DataFrame, path: Path) -> None:
    """A workbook or Parquet file if the name ends so, and otherwise CSV."""
    content = io.BytesIO()
    if path.suffix.lower() == ".xlsx":
        _check_sheet_limits(frame, path)
        _write_workbook(frame, content)
    elif path.suffix.lower() == ".parquet":
        frame.write_parquet(content)
    else:
        content.write(csv_text(frame).encode())
    write_atomically(path, content.getvalue())


def csv_text(frame: pl.DataFrame) -> str:
    def defused(text: pl.Series) -> pl.Series:
        is_number = text.str.contains(r"^[+-]?\d+(\.\d+)?$")
        return text.zip_with(is_number.fill_null(True), text.str.replace(r"^([=+\-@\t\r])", "'$1"))

    columns = [defused(column) if column.dtype == pl.String else column for column in frame]
    names = defused(pl.Series(frame.columns))
    return pl.DataFrame(dict(zip(names, columns, strict=True))).write_csv()


def _check_sheet_limits(frame: pl.DataFrame, path: Path) -> None:
    """XlsxWriter skips or truncates what exceeds a limit, and raises no error."""
    fix = "Write a .csv or .parquet file instead."
    for count, limit, unit in (
        (frame.height, _MAX_SHEET_ROWS, "rows"),
        (frame.width, _MAX_SHEET_COLUMNS, "columns"),
    ):
        if count > limit:
            raise InputError(
                f"Can't write {path}: {count:,} {unit} are too many for an Excel sheet, which "
                f"holds {limit:,}. {fix}"
            )
    texts = {"the header": pl.Series(frame.columns, dtype=pl.String)} | {
        f"column {column.name[:80]!r}": column.cast(pl.String)
        for column in frame.select(pl.selectors.by_dtype(pl.String, pl.Categorical, pl.Enum))
    }
    for location, text in texts.items():
        lengths = text.str.len_chars() + text.str.count_matches("[\U00010000-\U0010ffff]")
        if len(excess := lengths.filter(lengths > _MAX_CELL_LENGTH)):
            raise InputError(
                f"Can't write {path}: {location} has text of {excess[0]:,} characters, and an "
                f"Excel cell holds {_MAX_CELL_LENGTH:,}. {fix}"
            )


def _write_workbook(frame: pl.DataFrame, content: io.BytesIO) -> None:
    from xlsxwriter import Workbook

    # Unless it works in memory, it keeps the patients' data in temporary files.
    with Workbook(content, {"in_memory": True, "nan_inf_to_errors": True}) as book:
        sheet = book.add_worksheet()
        for row, cells in enumerate([frame.columns, *frame.iter_rows()]):
            for column, cell in enumerate(cells):
                (sheet.write_string if isinstance(cell, str) else sheet.write)(row, column, cell)
