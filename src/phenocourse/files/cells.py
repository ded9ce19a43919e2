"""Columns as text, and as codes for their distinct cells."""

from collections.abc import Sequence

import numpy as np
import polars as pl

BLANKS = ["", "na", "n/a", "nan", "null", "#n/a", "."]


def as_text(series: pl.Series, blanks: Sequence[str] = BLANKS) -> pl.Series:
    """Any cells as text. 12.0 in a numeric column is '12', as it would be in a CSV file."""
    if series.dtype.is_float():
        return series.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
    if series.dtype.is_integer():
        return series.cast(pl.String)
    text = series.cast(pl.String).str.strip_chars()
    return text.set((text.str.to_lowercase() if any(blanks) else text).is_in(list(blanks)), None)


def factorised(cells: pl.Series) -> tuple[pl.Series, np.ndarray]:
    """The distinct cells in order of first appearance, null among them, and each cell's place.

    Careful reading of text is slow, so it is done on the distinct cells alone.
    """
    if runs := runs_of(cells):
        distinct, codes = factorised(runs[0])
        return distinct, np.repeat(codes, runs[1])
    if cells.dtype.is_numeric() or cells.dtype.is_temporal():
        distinct = cells.unique(maintain_order=True)
        return distinct, places(cells, distinct)
    if not isinstance(cells.dtype, pl.Categorical):
        cells = cells.cast(pl.String).cast(pl.Categorical(pl.Categories.random()))
    coded = cells.to_physical().cast(pl.Int32)
    codes = (coded + 1).fill_null(0).to_numpy() if coded.has_nulls() else coded.to_numpy()
    first = np.full(codes.max(initial=-1) + 1, len(codes), np.int32)
    first[codes[::-1]] = np.arange(len(codes) - 1, -1, -1, dtype=np.int32)
    order = np.argsort(first)
    if (np.diff(order) < 0).any():
        codes = np.argsort(order).astype(np.int32).take(codes)
    first = first[order]
    return cells.gather(first[first < len(codes)]).cast(pl.String), codes


def runs_of(cells: pl.Series) -> tuple[pl.Series, np.ndarray] | None:
    """A cell and a length for each run of equal cells, if the first cells come in runs."""
    head = cells.head(1000)
    if len(cells) <= 1000 or 3 * head.ne_missing(head.shift()).sum() > len(head):
        return None
    cells = cells.rechunk()
    starts = np.append(0, cells[1:].ne_missing(cells[:-1]).arg_true().to_numpy() + 1)
    return cells.gather(starts), np.diff(starts, append=len(cells))


def places(cells: pl.Series, distinct: pl.Series) -> np.ndarray:
    """Each cell's place among `distinct`, or -1."""
    if distinct.is_empty():
        return np.full(len(cells), -1, np.int32)
    order = pl.int_range(len(distinct), dtype=pl.Int32, eager=True)
    return cells.replace_strict(distinct, order, default=-1, return_dtype=pl.Int32).to_numpy()
