"""Records that are in two cohorts under different ids, whole or cut short."""

import math

import numpy as np
import scipy.sparse as sp

from phenocourse.cohort.shard import Shard, cells_of, per_record, record_adder
from phenocourse.evaluation.layout import LaidOut
from phenocourse.evaluation.samples import shuffled_people

# Features go together, so records are alike by chance more often than their bits suggest.
_SPARE_BITS = 12
# What more records share is a template, such as a standard set of orders.
_MOST_ALIKE = 2
_SAMPLE_ROWS, _SAMPLE_PEOPLE, _SAMPLE_CELLS = 20_000, 100_000, 2**24


def copies(new: LaidOut, known: LaidOut) -> tuple[np.ndarray, np.ndarray]:
    """Which new records begin or continue a known one, and which hold enough to tell.

    Every record is compared, a shard at a time. Only a hash of each known row is kept.
    """
    is_shared = _is_measured(new) & _is_measured(known)
    weights = (np.random.default_rng(0).random(len(is_shared)) + 1) * is_shared
    bits = (_code_bits if known.is_sparse else _value_bits)(known) * is_shared
    needed = np.log2(len(new) * len(known)) + _SPARE_BITS
    theirs, telling_ends, done = np.empty(len(known.outline.times), np.uint64), [], 0
    for _, shard in known.pieces():
        marks, ends = _marks(shard, weights)
        theirs[done : (done := done + len(marks))] = marks
        telling_ends.append(ends[_information(shard, bits) >= needed])
    theirs.sort()

    def is_known(marks: np.ndarray) -> np.ndarray:
        counts = _counts(marks, theirs)
        return (marks != 0) & (counts > 0) & (counts <= _MOST_ALIKE)

    their_ends = np.sort(np.concatenate(telling_ends))
    their_ends = their_ends[is_known(their_ends)]
    is_copy, is_telling = np.zeros((2, len(new)), bool)
    for records, shard in new.pieces():
        marks, ends = _marks(shard, weights)
        continues = per_record(np.logical_or, _counts(marks, their_ends) > 0, shard.offsets, False)
        is_telling[records] = _information(shard, bits) >= needed
        is_copy[records] = continues | (is_telling[records] & is_known(ends))
    return is_copy, is_telling


def _counts(marks: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    return np.searchsorted(ordered, marks, "right") - np.searchsorted(ordered, marks)


def _is_measured(data: LaidOut) -> np.ndarray:
    found = np.array(False)
    for _, shard in data.pieces():
        values = shard.features
        found = found | (
            np.bincount(values.indices, minlength=values.shape[1]) > 0
            if shard.is_sparse
            else (values == values).any(0)
        )
        if found.all():
            break
    return found


def _code_bits(data: LaidOut) -> np.ndarray:
    """For each code, how unlikely it is that two people share it."""
    person = shuffled_people(data.outline.persons)
    wanted, has = np.flatnonzero(person < _SAMPLE_PEOPLE), 0
    for records, shard in data.pieces(wanted):
        row, column = shard.features.nonzero()
        has = has + sp.csr_array(
            (np.ones(len(row), bool), (person[records][shard.record_of_row[row]], column)),
            (person[wanted].max() + 1, shard.features.shape[1]),
        )
    return np.log2(len(wanted) / np.maximum(sp.csr_array(has).sum(0), 1))


def _value_bits(data: LaidOut) -> np.ndarray:
    """For each feature, how unlikely it is that two people share a value."""
    done, rows = 0, []
    for _, shard in data.pieces():
        max_rows = min(_SAMPLE_ROWS, max(_SAMPLE_CELLS // max(shard.features.shape[1], 1), 1))
        every = len(data.outline.times) // max_rows + 1
        rows.append(shard.features[-done % every :: every].copy())
        done += len(shard.times)
    bits = []
    for values in np.concatenate(rows).T:
        counts = np.unique(values[values == values], return_counts=True)[1]
        alike = (counts * (counts - 1)).sum() + 1
        bits.append(np.log2(max(counts.sum() ** 2 / alike, 1)))
    return np.array(bits)


def _information(shard: Shard, bits: np.ndarray) -> np.ndarray:
    """A code counts once in a record, and a value that is repeated does not count again."""
    if shard.is_sparse:
        return ((record_adder(shard.offsets) @ shard.features) != 0) @ bits
    is_new = shard.features == shard.features
    is_new[1:] &= (shard.features[1:] != shard.features[:-1]) | (np.diff(shard.record_of_row) > 0)[
        :, None
    ]
    return record_adder(shard.offsets) @ is_new @ bits


def _marks(shard: Shard, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A hash of each record up to each row (0 for an empty row), and of each whole record."""
    row, column, value = cells_of(shard.features)
    totals = np.bincount(row, (value + math.e) * weights[column], len(shard.times))
    mixed = (totals + np.pi * shard.times).view(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(29))) * (totals != 0)
    running = np.append(np.uint64(0), np.cumsum(mixed))
    at = running[shard.offsets]
    return (running[1:] - at[shard.record_of_row]) * (totals != 0), np.diff(at)
