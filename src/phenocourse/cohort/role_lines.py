"""A long table's columns with other roles, which mostly repeat down each record's lines."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from phenocourse.cohort.piles import Lines, Pile
from phenocourse.cohort.scratch import Store
from phenocourse.files.cells import factorised
from phenocourse.files.table import Table


class RoleLines(Pile):
    """Holds each record's distinct lines once. In the pile, `key` is a line's place among them."""

    def __init__(self, roles: Sequence[str], store: Store) -> None:
        super().__init__(store)
        self._roles = roles
        self._tables: list[Table] = []
        self._records: list[np.ndarray] = []
        self._copies = np.empty(0, np.int64)
        # Sorted hashes of the distinct lines, and the place of each.
        self._hashes, self._places = np.empty(0, np.uint64), np.empty(0, np.int32)

    def add(self, table: Table, record: np.ndarray, time: np.ndarray) -> None:
        cells = [pl.Series(record), *map(table.column, self._roles)]
        frame = pl.DataFrame({str(n): column for n, column in enumerate(cells)})
        distinct, codes = factorised(frame.hash_rows())
        place, new = self._numbered(distinct.to_numpy())
        first = np.empty(len(place), int)
        first[codes[::-1]] = np.arange(len(codes) - 1, -1, -1)
        if len(new):
            roles = table.with_frame(table.frame.select(self._roles))
            self._tables.append(roles.take(first[new]).compact())
            self._records.append(record[first[new]])
            self._copies = np.append(self._copies, np.zeros(len(new), np.int64))
        self._copies[place] += np.bincount(codes)
        self.append(Lines(record, time, place.take(codes), np.empty(0)))

    def distinct(self) -> tuple[Table, np.ndarray]:
        """The lines in order of first appearance, and the record of each."""
        table = Table.joined(self._tables)
        table.copies = self._copies
        return table, np.concatenate(self._records)

    def _numbered(self, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The place of each of these distinct lines, and which of them are new."""
        order, known = np.argsort(hashes), len(self._hashes)
        at = np.searchsorted(self._hashes, hashes[order])
        is_known = at < known
        is_known[is_known] = self._hashes[at[is_known]] == hashes[order[is_known]]
        place, fresh = np.empty(len(hashes), np.int32), order[~is_known]
        place[order[is_known]] = self._places[at[is_known]]
        place[new := np.sort(fresh)] = known + np.arange(len(fresh))
        self._hashes = np.insert(self._hashes, at[~is_known], hashes[fresh])
        self._places = np.insert(self._places, at[~is_known], place[fresh])
        return place, new
