"""A table in which a later line replaces one of the same record, time and code."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import polars as pl

from phenocourse.cohort.piles import Lines, Pile, Run
from phenocourse.cohort.scratch import Store
from phenocourse.files.cells import factorised
from phenocourse.files.table import Habits, Table

_SAME = ["record", "time", "key"]


class Revisions:
    """Holds the batches until all are read. In its pile, `value` is when a line was entered."""

    def __init__(self, store: Store) -> None:
        self._pile, self._hold = Pile(store), store.holder()
        self._batches: list[tuple[Callable[[], Any], str, Habits]] = []
        self._codes: dict[Any, int] = {}

    def add(self, table: Table, known: pl.DataFrame, code: pl.Expr) -> None:
        """`known` has each line's `record`, its `time`, and when it was `entered`."""
        codes, of_line = factorised(table.frame.select(code).to_series())
        key = np.array([self._codes.setdefault(own, len(self._codes)) for own in codes], np.int32)
        record, time, entered = (known[name].to_numpy() for name in ("record", "time", "entered"))
        self._pile.append(Lines(record, time, key.take(of_line), entered))
        self._batches.append(
            (self._hold((table.frame, table.row_numbers)), table.name, table.habits)
        )
        self._notes = table.notes

    def latest(self, reason: str) -> Iterator[tuple[Table, pl.DataFrame]]:
        """The batches again, less the lines that were replaced, which count under `reason`."""
        if not self._batches:
            return
        # Finding parts reorders a pile's lines, which must stay beside their tables'.
        copy = Pile(store := self._pile.store)
        for lines in self._pile.batches:
            copy.append(lines.read())
        revised = pl.concat(store.results(_revised, copy.parts(), "Revising"))
        copy.clear()
        for lines, (held, name, habits) in zip(self._pile.batches, self._batches, strict=True):
            known = _frame(lines.read()).join(revised, _SAME, "left", maintain_order="left")
            is_old = (known["value"] < known["last"]).fill_null(False)
            frame, row_numbers = held()
            table = Table(frame, name, row_numbers, self._notes, habits)
            yield table.without(is_old, reason), known.filter(~is_old)
        self._pile.clear()


def _frame(lines: Lines) -> pl.DataFrame:
    return pl.DataFrame(lines._asdict())


def _revised(part: Run) -> pl.DataFrame:
    """The few that were entered at several times, with the `last` of those."""
    entered = pl.col("value")
    ends = _frame(Lines(*part.joined())).group_by(_SAME).agg(entered.min(), last=entered.max())
    return ends.filter(entered < pl.col("last")).drop("value")
