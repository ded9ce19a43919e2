"""Detection and repair of ids and codes that were saved as numbers or dates.

Every function takes the distinct cells of a column, so the cost does not grow with the row count.
"""

from collections.abc import Iterator
from decimal import Decimal

import numpy as np
import polars as pl

from phenocourse.files.cells import as_text, places

# Spreadsheets keep, and R writes, this many significant digits.
_SIGNIFICANT_DIGITS = 15
# From this length, a spreadsheet shows an integer in scientific notation by default.
SPREADSHEET_SCIENTIFIC_LENGTH = 12
_MIN_ZERO_BITS = 12
_INTEGER = r"^-?(0|[1-9][0-9]*)$"
_ZERO_FRACTION = r"^(-?(?:0|[1-9][0-9]*))[.,]0+$"
_SCIENTIFIC = r"^[1-9]([.,][0-9]+)?[eE]\+[0-9]{1,3}$"
_MONTH = "(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
_EXPORT_AS_TEXT = "Export the table again from its source, with this column as text."
_ROUNDED = (
    "was saved as a floating-point number and may have lost digits, so that different ids or "
    f"codes now read alike. {_EXPORT_AS_TEXT}"
)
_CONVERTED_TO_DATE = f"is an id or code that a spreadsheet turned into a date. {_EXPORT_AS_TEXT}"


def format_identifiers(cells: pl.Series) -> pl.Series:
    """Return cells as text, null where blank. Whole floats are written with all their digits."""
    text = as_text(cells, [""])
    if not cells.dtype.is_float():
        return text
    integers = cells.cast(pl.Int64, strict=False).set((cells % 1 != 0).fill_null(True), None)
    return integers.cast(pl.String).fill_null(text)


def find_damage(cells: pl.Series, text: pl.Series) -> Iterator[tuple[pl.Series, str]]:
    """Yield a mask of the damaged `cells`, and the error message, for each kind of damage."""
    yield from find_rounding(cells, text)
    if cells.dtype.is_temporal():
        yield cells.is_not_null(), _CONVERTED_TO_DATE
    elif cells.dtype == pl.String and text.str.contains("-", literal=True).any():
        is_date = text.str.contains(rf"^[0-9]{{1,2}}-{_MONTH}$|^[0-9-]{{10}} 00:00:00$")
        # 'Mar-01' beside 'Ber-01' is a site and a number.
        prefixes = text.str.extract(r"^([A-Z][a-z]{2})-[0-9]{2}$")
        if prefixes.drop_nulls().n_unique() > 1 and prefixes.str.contains(_MONTH).all():
            is_date |= prefixes.is_not_null()
        yield is_date, _CONVERTED_TO_DATE


def find_rounding(
    cells: pl.Series, text: pl.Series, min_length: int = 1
) -> Iterator[tuple[pl.Series, str]]:
    """Yield masks of the `cells` of at least `min_length` digits that a float has rounded."""
    if cells.dtype.is_float():
        limit = 2.0 ** (24 if cells.dtype == pl.Float32 else 53)
        yield cells.fill_nan(None).abs() >= limit, _ROUNDED
    elif text.str.contains("+", literal=True).any():
        yield text.is_in(_find_inexact_scientific(text, min_length)), _ROUNDED
    if not (text.str.len_bytes() > _SIGNIFICANT_DIGITS).any():
        return
    whole_part = text.str.extract(_ZERO_FRACTION)
    yield whole_part.cast(pl.Float64).abs() >= 2.0**53, _ROUNDED
    integers = text.cast(pl.Int64, strict=False)
    integers = integers.set((integers < 2**53).fill_null(True), None)
    floats = integers.cast(pl.Float64)
    # By chance, each bit that a float drops is zero one time in two.
    dropped_bits = (floats.log(2).floor() - 52).sum()
    if dropped_bits >= _MIN_ZERO_BITS and (floats.cast(pl.Int64, strict=False) == integers).all():
        yield integers.is_not_null(), _ROUNDED
    tails = whole_part.fill_null(text).str.extract(
        rf"^-?[1-9][0-9]{{{_SIGNIFICANT_DIGITS - 1}}}([0-9]+)$"
    )
    # By chance, each of these digits is zero one time in ten.
    is_unlikely = tails.count() > 1 or tails.str.len_bytes().sum() > 2
    if is_unlikely and tails.str.contains("^0+$").all():
        yield (
            tails.is_not_null(),
            f"has only zeros after digit {_SIGNIFICANT_DIGITS}, like every long value in the "
            f"column: a spreadsheet has rounded them. {_EXPORT_AS_TEXT}",
        )


def _parse_scientific(cell: str) -> Decimal:
    return Decimal(cell.replace(",", "."))


def _find_inexact_scientific(text: pl.Series, min_length: int) -> list[str]:
    """Return the cells in scientific notation that need not be the integer that they show.

    R writes an integer that way only if it is exact and shorter, as in 1e+05. Other programs round
    all integers of a length, so the column then has none of that length in full.
    """
    scientific = text.filter(text.str.contains(_SCIENTIFIC)).to_list()
    full_lengths = set(text.filter(text.str.contains(_INTEGER)).str.len_bytes())
    inexact = []
    for cell in scientific:
        number = _parse_scientific(cell)
        length, digit_count = number.adjusted() + 1, len(number.normalize().as_tuple().digits)
        has_all_digits = len(number.as_tuple().digits) >= length and number < 2**53
        is_shorter = digit_count + (digit_count > 1) + len("e+05") < length
        if "e" in cell:
            is_alone = len(scientific) == 1 and bool(full_lengths)
            is_from_r = length <= _SIGNIFICANT_DIGITS and (
                digit_count == 1 or is_alone or length in full_lengths
            )
        else:
            # A spreadsheet saves R's 1e+05 as 1.00E+05.
            is_from_r = length < SPREADSHEET_SCIENTIFIC_LENGTH and length in full_lengths
        if length >= min_length and not has_all_digits and not (is_shorter and is_from_r):
            inexact.append(cell)
    return inexact


def expand_scientific(text: pl.Series) -> pl.Series:
    """Write integers in scientific notation, such as 1e+05, with all their digits."""
    if not text.str.contains("+", literal=True).any():
        return text
    numbers = {
        cell: _parse_scientific(cell) for cell in text.filter(text.str.contains(_SCIENTIFIC))
    }
    integers = {cell: str(int(number)) for cell, number in numbers.items() if number == int(number)}
    return text.replace(integers) if integers else text


def strip_zero_fractions(text: pl.Series) -> pl.Series:
    """Write 12.0 as 12 if all cells are integers. Beside 01 or 12.5, it is text and is kept."""
    if not text.str.contains("[.,]").any():
        return text
    integers = text.str.replace(_ZERO_FRACTION, "$1")
    return integers if integers.str.contains(_INTEGER).all() else text


def find_missing_markers(text: pl.Series) -> pl.Series:
    """Mark cells such as R's NA, if all the other ids are numbers. Elsewhere they are initials."""
    is_marker = text.is_in(["NA", "NaN", "nan", "NULL", "None", "#N/A", "<NA>", "."])
    if is_marker.any() and text.filter(~is_marker).cast(pl.Float64, strict=False).has_nulls():
        return is_marker & False
    return is_marker


def match_identifiers(ids: pl.Series, other_ids: pl.Series) -> tuple[np.ndarray, int]:
    """Return the index of each of `ids` in `other_ids` or -1, and a count of repaired matches.

    If only one side has leading zeros, they are ignored, unless that makes two of its ids equal.
    """
    indices = places(ids, other_ids)
    sides = ids, other_ids
    if sum(side.str.contains("^0[0-9]+$").any() for side in sides) != 1:
        return indices, 0
    stripped = [side.str.replace("^0+([0-9]+)$", "$1") for side in sides]
    if any(new.n_unique() < old.n_unique() for new, old in zip(stripped, sides, strict=True)):
        return indices, 0
    repaired = places(*stripped)
    return repaired, int((repaired != indices).sum())
