"""What stands around a table's data: titles, a row of units, repeated headers, and totals."""

import re
from collections.abc import Sequence

import numpy as np
import polars as pl

from phenocourse.files.cells import as_text
from phenocourse.files.names import is_among
from phenocourse.files.numbers import is_unit
from phenocourse.files.table import Table

LINES_SEARCHED = 50
_LONGEST_FOOTER = 12
_TOTAL = r"(grand )?totals?|sum|mean|average|median|summe|gesamt|mittelwert|moyenne"
# These could be a patient's initials or name, and so count only beside a total.
_STATISTIC = r"s\.?d\.?|st\.?dev|std|sem?|min(imum)?|max(imum)?|n|count|iqr|range"


def header_line(rows: Sequence[Sequence[str]], key: str | None) -> int:
    """The fullest row that names `key`; failing that, the first about as full as any."""
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    if named := [at for at, row in enumerate(rows) if key and is_among(key, row)]:
        return max(named, key=filled.__getitem__)
    # A column of row numbers often has no name.
    enough = max(filled) - (max(filled) > 3)
    return next(at for at, count in enumerate(filled) if count >= enough)


def without_units(table: Table, key: str) -> Table:
    """A first line with no key and no number, and with units where the next line has numbers."""
    if len(table) < 2:
        return table
    first, second = ([str(cell or "").strip() for cell in table.frame.row(at)] for at in (0, 1))
    id = first[table.columns.index(key)]
    if (id and not is_unit(id)) or any(cell[:1].isdigit() and "/" not in cell for cell in first):
        return table
    if not any(is_unit(a) for a, b in zip(first, second, strict=True) if b[:1].isdigit()):
        return table
    return table.without(np.arange(len(table)) == 0, "rows of units under the header, skipped")


def without_fillers(table: Table, key: str) -> Table:
    """Empty rows, and repeats of the header."""
    ids = table.column(key)
    # Blanks sort before any letter or digit.
    is_text = ids.dtype == pl.String
    maybe = (
        (ids < "!") | (ids == key)
        if is_text
        else ids.is_nan()
        if ids.dtype.is_float()
        else ids.is_null()
    )
    if not len(lines := maybe.fill_null(True).arg_true().to_numpy()):
        return table
    plain = table.frame[lines].select(~pl.selectors.nested() & ~pl.selectors.duration())
    cells = pl.DataFrame([as_text(column) for column in plain])
    is_empty, is_header = np.zeros((2, len(table)), bool)
    is_empty[lines] = cells.select(pl.all_horizontal(pl.all().is_null())).to_series()
    is_title = [pl.col(name).eq_missing(name) for name in cells.columns[:2]]
    is_header[lines] = cells.select(pl.all_horizontal(is_title)).to_series()
    table = table.without(is_header, "repeats of the header, skipped")
    return table.without(is_empty[~is_header], "empty rows, skipped")


def is_footer_label(cells: Sequence[str]) -> bool:
    """Return whether a row of `cells` could be a total, a statistic or a remark."""
    label = cells[0].strip()
    is_summary = re.fullmatch(rf"({_TOTAL}|{_STATISTIC})\s*(\(.*\))?:?", label, re.IGNORECASE)
    return bool(is_summary) or (len(cells) == 1 and (" " in label or not re.search(r"\w", label)))


def footer_length(table: Table, key: str) -> int:
    """How many of the last lines are totals, or remarks such as 'Exported on Monday'."""
    tail = table.frame.tail(min(_LONGEST_FOOTER, max(len(table) - 1, 0)))
    if tail.is_empty() or (table.frame[key].dtype != pl.String and not tail[key].has_nulls()):
        return 0
    spaces_in_ids = str(table.frame[key][0]).strip().count(" ")
    ids_have_digits = any(map(str.isdecimal, str(table.frame[key][0])))
    kinds = []
    for id, row in zip(tail[key].reverse(), tail.reverse().iter_rows(), strict=True):
        filled = [str(cell).strip() for cell in row if cell is not None and str(cell).strip()]
        label = str(id or "").strip() or "".join(filled[:1])
        if re.fullmatch(rf"({_TOTAL})\s*(\(.*\))?:?", label, re.IGNORECASE):
            kinds.append("total")
        elif re.fullmatch(rf"({_STATISTIC}):?", label, re.IGNORECASE):
            kinds.append("statistic")
        elif len(filled) == 1 < tail.width - 1 and (
            label.count(" ") > spaces_in_ids
            or not any(map(str.isdecimal if ids_have_digits else str.isalnum, label))
        ):
            kinds.append("remark")
        else:
            break
    return len(kinds) if "total" in kinds else [*kinds, "statistic"].index("statistic")
