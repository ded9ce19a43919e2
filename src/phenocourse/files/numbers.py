"""Numbers as people type them: either decimal mark, thousands marks, `<0.01`, `45%`, yes and no."""

from typing import NamedTuple

import numpy as np
import polars as pl

from phenocourse.errors import InputError, listing
from phenocourse.files.cells import as_text, factorised
from phenocourse.files.names import fold
from phenocourse.files.table import Habits, Table

TRUTH = {"yes": 1.0, "y": 1.0, "true": 1.0, "no": 0.0, "n": 0.0, "false": 0.0}
LIMITS = "values given as a limit, such as <0.01, taken as that limit"
NO_RESULTS = "remarks in place of a number, such as 'pending', taken as not measured"
NO_UNIT = "values with no unit, taken to be in their feature's only unit"
STRAY_TEXT = "other text among numbers, taken as not measured"
_NO_RESULT = (
    r"(?i)^([-\u2013\u2014?_*./]+|#[\w/!?]+|n\.?[dr]\.?|qns|tnp|unk|unknown|missing|error|invalid|rejected|refused"
    r"|(not|test not|no) (done|measured|available|performed|reported|recorded|tested|result|sample)"
    r"|see (note|comment|report|below)s?"
    r"|.*\b(ha?emoly|clotted|cancel|pending|insufficient|lipa?emic).*)$"
)
_UNIT = r"%|°[CF]?|[\pL%]+[\d^*]*(?:/[\pL\d.^*]+)+|(?i:[kmcµμnpf]?[glm]|mmhg|bpm|lbs?|sec|min|kpa)"
_PARTS = (
    r"^(?<limit>[<>]=?|[≤≥])?\s*(?<digits>[+-]?[0-9.,]*[0-9](?:[eE][+-]?[0-9]+)?)"
    rf"\s*(?<unit>{_UNIT})?$"
)
_SPACED_THOUSANDS = r"(\d)[\s'\u2019](\d{3})\b"
_WITH_POINT = r"^[+-]?([0-9]*|[1-9][0-9]{0,2}(,[0-9]{3})+)(\.[0-9]+)?([eE][+-]?[0-9]+)?$"
_WITH_COMMA = r"^[+-]?([0-9]*|[1-9][0-9]{0,2}(\.[0-9]{3})+)(,[0-9]+)?([eE][+-]?[0-9]+)?$"


class Parsed(NamedTuple):
    """`values` is NaN but for numbers. The `odd` lines hold more, or else, than a plain one.

    Line `odd[i]` has the word, or the unit, at `codes[i]`; either may be null.
    """

    values: np.ndarray
    odd: np.ndarray = np.empty(0, int)
    codes: np.ndarray = np.empty(0, int)
    words: pl.Series = pl.Series([], dtype=pl.String)
    units: pl.Series = pl.Series([], dtype=pl.String)
    limits: int = 0

    def has(self, marked: pl.Series) -> np.ndarray:
        """Which lines have a word or unit that is `marked`."""
        found = np.zeros(len(self.values), bool)
        found[self.odd] = marked.fill_null(False).to_numpy()[self.codes]
        return found

    @property
    def is_text(self) -> np.ndarray:
        return self.has(self.words.is_not_null())


def parse(table: Table, column: str, strict: bool = True) -> Parsed:
    """Unless `strict`, what may or may not be a number is a word."""
    cells = table.column(column)
    if cells.dtype.is_temporal():
        cells = cells.cast(pl.String) if cells.dtype != pl.Duration else cells.dt.to_string()
    doubts_points = table.habits.doubts_points(column)
    if cells.dtype == pl.String and doubts_points:
        parsed = _with_odd(table, column, np.empty(len(cells)), np.arange(len(cells)), strict)
    else:
        numbers = cells.cast(pl.Float64, strict=False)
        parsed = Parsed(numbers.to_numpy())
        if numbers.null_count() > cells.null_count():
            is_odd = numbers.is_null() & cells.is_not_null()
            if cells.filter(is_odd).str.contains(",").any():
                is_odd |= cells.str.contains(".", literal=True).fill_null(False)
            parsed = _with_odd(table, column, parsed.values, is_odd.arg_true().to_numpy(), strict)
    head = parsed.values[:1000]
    if not doubts_points and (np.floor(head) < head).any():
        table.habits.marks.setdefault(column, ".")
    if strict:
        fix = "is infinite. Give a number, or leave it blank."
        table.refuse(column, np.isinf(parsed.values), fix)
    return parsed


def measured(table: Table, column: str, parsed: Parsed) -> np.ndarray:
    """The values of a column that is taken as numeric, and so has one unit."""
    units = {fold(unit): unit for unit in parsed.units.drop_nulls()}
    if len(units) > 1:
        raise InputError(
            f"{table.name}, column {column!r}, is in {listing(units.values())}. Convert it to one "
            "unit."
        )
    table.notes[LIMITS] += parsed.limits
    if units:
        is_bare = ~parsed.has(parsed.units.is_not_null()) & ~np.isnan(parsed.values)
        if "%" in units and (parsed.values[is_bare] < 1).all():
            fix = "may be a share, among percentages. Write all alike."
            table.refuse(column, is_bare & (parsed.values > 0), fix)
        table.notes[NO_UNIT] += table.count(is_bare)
    return parsed.values


def numbers_in(table: Table, column: str) -> np.ndarray:
    parsed = parse(table, column)
    fix = "is not a number. Correct it, or leave it blank."
    table.refuse(
        column, parsed.has(parsed.words.is_not_null() & ~says_no_result(parsed.words)), fix
    )
    return measured(table, column, parsed)


def is_unit(text: str) -> bool:
    return (
        bool(text)
        and pl.Series([text]).str.contains(rf"^(?:-|\(.+\)|\[.+\]|{_UNIT})$").any()
        and fold(text) != "n/a"
    )


def truths(words: pl.Series) -> pl.Series:
    """1 for yes, 0 for no, and null for any other word."""
    return pl.Series([TRUTH.get(word and word.lower()) for word in words], dtype=pl.Float64)


def says_no_result(words: pl.Series) -> pl.Series:
    """What a laboratory writes where it has no number."""
    return words.str.contains(_NO_RESULT).fill_null(False)


def are_categories(words: pl.Series) -> bool:
    """Of a column with no numbers. Yes and no are numbers, but beside 'unknown' they are not."""
    is_answer, is_remark = truths(words).is_not_null(), says_no_result(words)
    is_class = words.is_not_null() & ~is_answer & ~is_remark
    return is_class.any() or (is_answer.any() and words.str.contains(r"(?i)^unk").any())


def unmarked(text: pl.Series, is_number: pl.Series) -> pl.Series:
    """Among text with decimal commas, true numbers are respelt with no mark: 1.25 as 125e-2."""
    whole, decimals = text.str.extract_groups(r"^(-?[0-9]+)\.([0-9]+)$").struct.unnest()
    respelt = whole + decimals + "e-" + decimals.str.len_chars().cast(pl.String)
    return respelt.zip_with(is_number & respelt.is_not_null(), text).alias(text.name)


def has_decimal_commas(cells: pl.Series) -> bool:
    return cells.dtype == pl.String and cells.str.contains(r"^[<>=\s-]*[\d.]+,\d+\s*$").any()


def usual_mark(frame: pl.DataFrame, more: pl.Series) -> str | None:
    """The decimal mark that a table's text shows for sure, commas first."""
    columns = frame.head(max(20_000 // max(frame.width, 1), 100)).select(pl.col(pl.String))
    points, commas = _readable(pl.concat([more, *columns.get_columns()]).unique().str.strip_chars())
    return "," if (commas & ~points).any() else "." if (points & ~commas).any() else None


def _readable(digits: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Which are numbers if the decimal mark is a point, and which if it is a comma."""
    points, commas = (digits.str.contains(p).fill_null(False) for p in (_WITH_POINT, _WITH_COMMA))
    return points, commas


def _decimal_mark(
    digits: pl.Series, points: pl.Series, commas: pl.Series, habits: Habits, column: str
) -> tuple[str, pl.Series]:
    """The mark, and which numbers it leaves in doubt."""
    only = {".": points & ~commas, ",": commas & ~points}
    shown = next((mark for mark, marked in only.items() if marked.any()), None)
    if own := habits.decimal or habits.marks.get(column) or shown:
        habits.marks[column] = own
    mark = own or habits.usual_mark
    unsure = only["." if mark == "," else ","]
    if not habits.decimal:
        # 1,200 and 1.020 are numbers under either mark.
        is_either = points & commas
        if mark is None or (mark == "." and habits.semicolons):
            unsure |= is_either & digits.str.contains(",")
        if not own and habits.doubts_points(column):
            unsure |= is_either & digits.str.contains(".", literal=True)
    return mark or ".", unsure.fill_null(False)


def _with_odd(
    table: Table, column: str, values: np.ndarray, odd: np.ndarray, strict: bool
) -> Parsed:
    cells = table.column(column)
    distinct, codes = factorised(cells if len(odd) == len(cells) else cells.gather(odd))
    text = as_text(distinct)
    tidy = text.str.normalize("NFKC").str.replace("\u2212", "-")
    for _ in range(2):
        tidy = tidy.str.replace_all(_SPACED_THOUSANDS, "$1$2")
    limit, digits, unit = tidy.str.extract_groups(_PARTS).struct.unnest()
    points, commas = _readable(digits)
    mark, unsure = _decimal_mark(digits, points, commas, table.habits, column)
    if strict and unsure.any():
        table.take(odd).refuse(
            column,
            unsure.to_numpy()[codes],
            "has a decimal or thousands mark that can't be told for sure. Save all numbers with "
            "the same decimal mark, or set decimal.",
        )
    bare = digits.str.replace_all("," if mark == "." else ".", "", literal=True)
    numbers = bare.str.replace(",", ".").cast(pl.Float64, strict=False)
    numbers = numbers.set(unsure | ~(points | commas), None)
    plain = text.cast(pl.Float64, strict=False).set(digits.is_not_null(), None)
    numbers = numbers.fill_null(plain)
    values = values.copy()
    values[odd] = numbers.to_numpy()[codes]
    limits = table.count((limit.is_not_null() & numbers.is_not_null()).to_numpy()[codes], odd)
    words, units = text.set(numbers.is_not_null(), None), unit.set(numbers.is_null(), None)
    return Parsed(values, odd, codes, words, units, limits)
