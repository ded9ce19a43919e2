"""A wide table whose columns of features wait on disk, and are read one at a time."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import polars as pl

from phenocourse.cohort.exports import EventDates
from phenocourse.cohort.scratch import Store
from phenocourse.files.table import Table
from phenocourse.files.tables import TableSource

_Batches = Sequence[Callable[[], pl.DataFrame]]
# The table, its columns as numbers, and the cohort's matrix.
_COPIES_IN_MEMORY = 2


def whole_table(
    source: TableSource,
    held: Sequence[str],
    others: Sequence[str],
    store: Store,
    event_dates: EventDates,
) -> Table:
    """All the lines. Of the `others`, each is to be read through `Table.having`."""
    away = [name for name in dict.fromkeys(others) if name not in held] if store.is_on_disk else []
    shelves: dict[str, list[Callable[[], pl.DataFrame]]] = {name: [] for name in away}
    tables, size, hold = [], 0.0, store.holder()
    for table in map(event_dates.fill, source.batches([*held, *others, *event_dates.columns])):
        for name in away:
            shelves[name].append(hold(table.frame[name].to_frame()))
        tables.append(table.with_frame(table.frame.drop(away)).compact() if away else table)
        size += 8 * len(table) * table.frame.width
        store.check_room(_COPIES_IN_MEMORY * size)
        store.advance("Reading")
    if not tables:
        raise source.no_rows()
    return _Shelved(Table.joined(tables), shelves, None) if away else Table.joined(tables)


class _Shelved(Table):
    """It has the `chosen` lines of the columns on the `shelves`, or all."""

    def __init__(
        self, held: Table, shelves: Mapping[str, _Batches], chosen: np.ndarray | None
    ) -> None:
        super().__init__(held.frame, held.name, held.row_numbers, held.notes, held.habits)
        self._shelves, self._chosen = shelves, chosen

    def having(self, column: str) -> Table:
        if column not in self._shelves:
            return self
        frame = Table.joined([Table(batch(), self.name) for batch in self._shelves[column]]).frame
        return self.with_frame(frame if self._chosen is None else frame[self._chosen])

    def take(self, lines: np.ndarray) -> Table:
        chosen = lines if self._chosen is None else self._chosen[lines]
        return _Shelved(super().take(lines), self._shelves, chosen)

    def hashes(self) -> pl.Series:
        hashes = super().hashes()
        for name in self._shelves:
            hashes = pl.DataFrame({"a": hashes, "b": self.having(name).hashes()}).hash_rows()
        return hashes
