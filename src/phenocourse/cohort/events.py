"""The events of a long table or a database, gathered a batch at a time as compact arrays."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl

from phenocourse.cohort.binning import USE_CONVERT, check_width
from phenocourse.cohort.piles import Lines, Pile, Run
from phenocourse.cohort.scratch import Store
from phenocourse.errors import InputError
from phenocourse.files.cells import as_text, factorised
from phenocourse.files.identifiers import expand_scientific
from phenocourse.files.names import fold
from phenocourse.files.numbers import LIMITS, Parsed, parse
from phenocourse.files.table import Table

MAX_EVENTS = 1_000_000_000
EVENT_BYTES = 24
# The cohort that they become takes a third as much, at the least.
_LEAST_BYTES = EVENT_BYTES + 8
# The words of a line with a blank value, and of one from a table with no values at all.
BLANK, COUNTED = "", "\0"


class Key(NamedTuple):
    """What an event is. `word` is None if it has a number; `code` is '' if the name is enough."""

    name: str
    code: str
    unit: str
    word: str | None


class Events(Pile):
    """A line's `key` is a place in `keys`. `first_seen` says where each word first stands."""

    def __init__(self, categorical: Sequence[str], store: Store) -> None:
        super().__init__(store)
        self.keys: dict[Key, int] = {}
        self.first_seen: dict[Key, str] = {}
        self._categorical = set(map(fold, categorical))
        self._size = 0

    def add(
        self,
        table: Table,
        record: np.ndarray,
        time: np.ndarray,
        feature: str,
        value: str | None = None,
        unit: str | None = None,
        word: str | None = None,
        naming: Callable[[str], tuple[str, str]] = lambda name: (name, ""),
    ) -> None:
        """Take these columns of a batch. The column `word` serves where `value` is blank.

        `naming` gives the name and code of each cell of `feature`.
        """
        self._size += len(table)
        if self._size > MAX_EVENTS and not self.store.is_on_disk:
            raise InputError(
                f"There are over {MAX_EVENTS:,} events, which is the limit in memory. {USE_CONVERT}"
            )
        self.store.check_room(self._size * _LEAST_BYTES)
        labels, named = table.coded(feature)
        features = [naming(label) for label in expand_scientific(labels)]
        check_width(len(features))
        usual = None if value else COUNTED
        key = self._places([Key(*pair, "", usual) for pair in features]).take(named)
        values = np.broadcast_to(np.nan, len(table))
        if value:
            forms = _Forms(table, value)
            if unit:
                forms.add_units(*table.coded(unit, required=False, check_damage=False))
            if word:
                forms.add_fallback(word)
            forms.add_words()
            if self._categorical:
                is_listed = np.array(
                    [not self._categorical.isdisjoint(map(fold, f)) for f in features]
                )
                forms.as_words(np.flatnonzero(is_listed[named]))
            self._add_forms(key, features, named, forms)
            values = forms.values
        self.append(Lines(record.astype(np.int32, copy=False), time, key, values))
        self.store.advance("Reading")

    def add_key(self, key: Key) -> int:
        """Return the index of `key`, which is appended to `keys` if it is new."""
        return self.keys.setdefault(key, len(self.keys))

    def lines_by_key(self) -> np.ndarray:
        counts = self.results(partial(_lines_by_key, len(self.keys)), "Listing")
        return sum(counts, np.zeros(len(self.keys), int))

    def have_numbers(self) -> np.ndarray:
        """Which keys have a value other than 0 and 1."""
        counts = self.results(partial(_numbers_by_key, len(self.keys)), "Typing")
        return sum(counts, np.zeros(len(self.keys), int)) > 0

    def records_by_column(self, column: np.ndarray, size: int) -> np.ndarray:
        """How many records have each of `size` columns, given the `column` of each key."""
        job = partial(_records_by_column, column, size)
        return sum(self.store.results(job, self.parts(), "Ranking"), np.zeros(size, int))

    def _places(self, keys: Sequence[Key]) -> np.ndarray:
        return np.array([self.keys.setdefault(key, len(self.keys)) for key in keys], np.int32)

    def _add_forms(
        self, key: np.ndarray, features: list[tuple[str, str]], named: np.ndarray, forms: _Forms
    ) -> None:
        if forms.of_line is None or not len(special := np.flatnonzero(forms.of_line)):
            return
        width = len(forms.forms)
        pairs, pair = factorised(
            pl.Series(named[special] * np.int64(width) + forms.of_line[special])
        )
        keys = [Key(*features[at // width], *forms.forms[at % width]) for at in pairs]
        key[special] = self._places(keys).take(pair)
        if new := [at for at, k in enumerate(keys) if k.word and k not in self.first_seen]:
            first = np.empty(len(keys), int)
            first[pair[::-1]] = special[::-1]
            self.first_seen |= {keys[at]: forms.table.where(forms.column, first[at]) for at in new}


def _lines_by_key(size: int, lines: Lines) -> np.ndarray:
    return np.bincount(np.asarray(lines.key), minlength=size)


def _numbers_by_key(size: int, lines: Lines) -> np.ndarray:
    value = np.asarray(lines.value)
    return np.bincount(np.asarray(lines.key)[(value != 0) & (value != 1)], minlength=size)


def _records_by_column(column: np.ndarray, size: int, part: Run) -> np.ndarray:
    pairs = [
        pl.Series(np.asarray(lines.record) * np.int64(size) + column.take(lines.key)).unique()
        for lines in part.slices()
    ]
    distinct = pl.concat(pairs).unique().to_numpy() if pairs else np.empty(0, int)
    return np.bincount(distinct % size, minlength=size)


class _Forms:
    """Each line's unit or word, as a place in `forms`. Place 0 is a bare number."""

    def __init__(self, table: Table, column: str) -> None:
        self.table, self.column = table, column
        self.forms: list[tuple[str, str | None]] = [("", None), ("", BLANK)]
        self.of_line: np.ndarray | None = None
        self._parsed = [(parse(table, column), None)]
        self.values = self._parsed[0][0].values

    def add_units(self, units: pl.Series, codes: np.ndarray) -> None:
        self._set(
            slice(None), codes, [(unit or "", None) for unit in as_text(units, ["", "n/a", "na"])]
        )

    def add_fallback(self, column: str) -> None:
        lines = np.flatnonzero(np.isnan(self.values))
        parsed = parse(self.table.take(lines), column, strict=False)
        self.values = self.values.copy()
        self.values[lines] = np.where(np.isinf(parsed.values), np.nan, parsed.values)
        self._parsed.append((parsed, lines))  # type: ignore[arg-type]

    def add_words(self) -> None:
        if (is_blank := np.isnan(self.values)).any():
            self._set(is_blank, np.zeros(1, int), [("", BLANK)])
        for parsed, lines in self._parsed:
            self._add_odd(parsed, lines)

    def as_words(self, lines: np.ndarray) -> None:
        """Numbers that are categories keep their spelling."""
        lines = lines[~np.isnan(self.values[lines])]
        distinct, codes = factorised(self.table.column(self.column).gather(lines))
        self._set(lines, codes, [("", word or BLANK) for word in as_text(distinct)])

    def _add_odd(self, parsed: Parsed, lines: np.ndarray | None) -> None:
        self.table.notes[LIMITS] += parsed.limits
        is_marked = (parsed.words.is_not_null() | parsed.units.is_not_null()).to_numpy()
        if is_marked.any():
            chosen = is_marked[parsed.codes]
            odd = parsed.odd[chosen] if lines is None else lines[parsed.odd[chosen]]
            pairs = zip(parsed.units.filter(is_marked), parsed.words.filter(is_marked), strict=True)
            codes = (np.cumsum(is_marked) - 1)[parsed.codes[chosen]]
            self._set(odd, codes, [(unit or "", word) for unit, word in pairs])

    def _set(
        self, lines: np.ndarray | slice, codes: np.ndarray, forms: list[tuple[str, str | None]]
    ) -> None:
        if self.of_line is None:
            self.of_line = np.zeros(len(self.values), np.int32)
        self.of_line[lines] = codes + len(self.forms)
        self.forms += forms
