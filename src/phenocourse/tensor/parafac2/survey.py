"""What a fit must know of all its data before it starts, gathered part by part."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from phenocourse.cohort.schema import Variable
from phenocourse.cohort.shard import Shard, numbered
from phenocourse.core.scores import FEWEST_RECORDS
from phenocourse.running.parts import Parts
from phenocourse.tensor.parafac2.slices import Slices

# Pairs of a feature or category, and one of the first few people who have it.
Witnesses = set[tuple[int, str]]


class Survey(NamedTuple):
    """Of each part: its records' `lengths`, `counts` of known entries and sums of `squares`."""

    lengths: Sequence[np.ndarray]
    counts: Sequence[np.ndarray]
    squares: Sequence[np.ndarray]
    cells: int
    has_gaps: bool
    records_by_feature: np.ndarray
    means: np.ndarray
    typical: np.ndarray
    usual_gap: float

    @classmethod
    def of(cls, parts: Parts[Slices], robust: bool) -> Survey:
        found = zip(*parts.results(partial(_surveyed, robust)), strict=True)
        lengths, counts, squares, cells, has_gaps, records, means, typical, gaps = found
        return cls(
            lengths,
            counts,
            squares,
            sum(cells),
            any(has_gaps),
            np.sum(records, 0),
            _mean(means),
            _mean(typical),
            _median(*map(np.concatenate, zip(*gaps, strict=True))),
        )


def common_variables(variables: Sequence[Variable], shards: Parts[Shard]) -> tuple[Variable, ...]:
    """A category that few people have is no use, and may be a name."""
    kept, columns = list(variables), [j for j, own in enumerate(variables) if own.categories]
    if columns:
        found = zip(*shards.results(partial(_of_categories, columns)), strict=True)
        for j, witnesses in zip(columns, found, strict=True):
            labels = variables[j].categories
            common = np.flatnonzero(_people(witnesses, len(labels)) >= FEWEST_RECORDS)
            kept[j] = replace(variables[j], categories=tuple(labels[code] for code in common))
    return tuple(kept)


def people_by_feature(parts: Parts[Slices], persons: Parts[np.ndarray], width: int) -> np.ndarray:
    """How many people measure each feature, though counting may stop once they are enough."""
    return _people(parts.results(_of_features, persons), width)


def _surveyed(robust: bool, slices: Slices) -> tuple[object, ...]:
    record = slices.layout.record[slices.layout.real]
    sums = slices.feature_sums()
    return (
        slices.layout.lengths,
        slices.counts,
        slices.squares,
        slices.cells,
        slices.known is not None,
        slices.records_by_feature(),
        sums,
        slices.middle_sums() if robust and not slices.is_sparse else sums,
        np.unique(np.diff(slices.times)[np.diff(record) == 0], return_counts=True),
    )


def _mean(parts: Sequence[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    sums, counts = map(sum, zip(*parts, strict=True))
    return np.asarray(sums / np.maximum(counts, 1))


def _median(values: np.ndarray, counts: np.ndarray) -> float:
    if not len(values):
        return 1.0
    order, size = np.argsort(values), counts.sum()
    middle = np.searchsorted(counts[order].cumsum(), [(size - 1) // 2, size // 2], side="right")
    return float(values[order[middle]].mean())


def _of_categories(columns: Sequence[int], shard: Shard) -> list[Witnesses]:
    record = shard.record_of_row
    return [
        _witnesses(codes[codes == codes].astype(int), record[codes == codes], shard.persons)
        for codes in (shard.features[:, j] for j in columns)
    ]


def _of_features(slices: Slices, persons: np.ndarray) -> Witnesses:
    if slices.known is None:
        some = list(dict.fromkeys(persons[slices.counts > 0]))[:FEWEST_RECORDS]
        return {(j, person) for j in range(slices.values.shape[1]) for person in some}
    record, feature = np.nonzero(slices.record_sums[1])
    return _witnesses(feature, record, persons)


def _witnesses(keys: np.ndarray, record: np.ndarray, persons: np.ndarray) -> Witnesses:
    _, at = np.unique(keys * len(persons) + numbered(persons)[record], return_index=True)
    at = at[np.arange(len(at)) - np.searchsorted(keys[at], keys[at]) < FEWEST_RECORDS]
    return set(zip(keys[at].tolist(), persons[record[at]], strict=True))


def _people(witnesses: Iterable[Witnesses], size: int) -> np.ndarray:
    """One person's records may lie in several parts."""
    counts = Counter(key for key, _ in set().union(*witnesses))
    return np.array([counts[key] for key in range(size)])
