"""Ragged records in order of visit, so that one array operation takes a step in all of them."""

import numpy as np
import scipy.sparse as sp

from phenocourse.cohort.shard import offsets_of, record_runs

# Gaps within this ratio share a transition while fitting.
_LIKE_GAPS = 1.01


class Packed:
    """All the first rows, then all the second rows, and so on; the longest records come first.

    `rows` are their places in the shard, and `record` their records. `steps` has the rows of each
    visit, and those before them. The `later` rows follow the `earlier` ones.
    """

    def __init__(self, offsets: np.ndarray) -> None:
        lengths = np.diff(offsets)
        order = np.argsort(-lengths, kind="stable")
        counts = np.cumsum(np.bincount(lengths, minlength=2)[::-1])[::-1][1:]
        starts = offsets_of(counts)
        visit = np.repeat(np.arange(len(counts)), counts)
        place = np.arange(len(visit)) - starts[visit]
        self.records, self.record = len(lengths), order[place]
        self.rows = offsets[self.record] + visit
        self.first, self.later = slice(0, counts[0]), slice(counts[0], None)
        self.earlier = (starts[visit - 1] + place)[self.later]
        spans = zip(starts[1:].tolist(), starts.tolist(), counts[1:].tolist(), strict=False)
        self.steps = [(slice(now, now + n), slice(before, before + n)) for now, before, n in spans]

    def unpacked(self, values: np.ndarray) -> np.ndarray:
        result = np.empty(values.shape, values.dtype)
        result[self.rows] = values
        return result

    def totals(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.record, values, self.records)


def even_runs(lengths: np.ndarray, rows: int) -> list[np.ndarray]:
    """Runs of whole records, with at most about so many rows."""
    total = int(lengths.sum())
    runs = record_runs(offsets_of(lengths), 1, total // max(-(-total // rows), 1) + 1)
    return [run for run in runs if len(run)]


def like_lengths(ids: np.ndarray, lengths: np.ndarray, rows: int) -> list[np.ndarray]:
    """Records of like length together, which takes the fewest steps."""
    order = np.lexsort((ids.astype(str), lengths))
    return [order[run] for run in even_runs(lengths[order], rows)]


def adder_of(place: np.ndarray, places: int, weights: np.ndarray | None = None) -> sp.csc_array:
    """The sparse matrix whose product with lines is their weighted sum in each place."""
    weights = np.ones(len(place)) if weights is None else np.ascontiguousarray(weights)
    return sp.csc_array((weights, place, np.arange(len(place) + 1)), (places, len(place)))


def distinct(lines: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The place of one of each distinct line, and a number for each line."""
    key = np.einsum("nj,j->n", lines, np.random.default_rng(0).random(lines.shape[1]) + 1)
    return np.unique(key, return_index=True, return_inverse=True)[1:]


def gap_classes(gaps: np.ndarray) -> np.ndarray:
    """One number for gaps that are all but equal."""
    return np.round(np.log(gaps) / np.log(_LIKE_GAPS))


def pooled(gaps: np.ndarray) -> np.ndarray:
    """Each gap as the mean of its class."""
    like = np.unique(gap_classes(gaps), return_inverse=True)[1]
    return (np.bincount(like, gaps) / np.bincount(like))[like]
