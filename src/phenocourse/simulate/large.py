"""Cohorts of any size, which are drawn a shard at a time and never held whole."""

from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse as sp
from scipy.special import expit

from phenocourse.cohort import Cohort, lazy
from phenocourse.cohort.shard import Shard, offsets_of

_SYNDROMES = 12
_CODES_A_VISIT = 6


def large(
    records: int = 100_000,
    features: int = 100,
    rows: tuple[int, int] = (24, 72),
    *,
    sparse: bool = False,
    dynamic: bool = True,
    random_state: int = 0,
) -> Cohort:
    """Hourly measurements, 70% of them blank, or `sparse` codes; twelve syndromes lie behind them.

    Its outcomes are `death`, `readmission`, `long_stay` and, if `dynamic`, `ventilated`.
    It behaves as a cohort on disk does, and `save` makes it one.
    """
    rng = np.random.default_rng(random_state)
    weights = (
        rng.integers(_SYNDROMES, size=features) == np.arange(_SYNDROMES)[:, None]
    ) * rng.uniform(0.5, 1.5, features)
    cells = (
        (rows[0] + rows[1]) // 2 * (lazy.ROW_CELLS + (2 * _CODES_A_VISIT if sparse else features))
    )
    size, like = max(lazy.SHARD_CELLS // cells, 1), _like(features, sparse, dynamic)
    sources = [
        _Drawn(
            like.shards[0],
            weights.astype(np.float32),
            rows,
            (random_state, first),
            count,
            count * cells,
        )
        for first in range(0, records, size)
        for count in [min(size, records - first)]
    ]
    return replace(like, shards=lazy.LazyShards(sources, sparse))


def _like(features: int, sparse: bool, dynamic: bool) -> Cohort:
    values = np.full((2, features), 2, np.float32)
    outcomes = {name: [0, 1] for name in ("death", "readmission", "long_stay")}
    by_row = {"ventilated": [np.arange(2)] * 2} if dynamic else {}
    return Cohort.from_arrays(
        [sp.csr_array(values) if sparse else values] * 2,
        outcomes=outcomes | by_row,
        ids=[0, 1],
        time_unit="hours",
    )


@dataclass(frozen=True, repr=False)
class _Drawn(lazy.Source):
    like: Shard
    weights: np.ndarray
    rows: tuple[int, int]
    seed: tuple[int, int]
    records: int
    cells: int

    def __call__(self) -> Shard:
        shard, activity, rng = self._drawn()
        if shard.is_sparse:
            # Each code of a visit comes from one syndrome, drawn by its activity.
            row = np.repeat(np.arange(len(activity)), _CODES_A_VISIT)
            shares = np.cumsum(activity + 0.02, axis=1)[row]
            syndrome = (shares < rng.random((len(row), 1)) * shares[:, -1:]).sum(1)
            totals = np.cumsum(self.weights + 1e-3, axis=1)
            edges = (totals / totals[:, -1:] + np.arange(_SYNDROMES)[:, None]).ravel()
            code = np.searchsorted(edges, syndrome + rng.random(len(row))) % self.weights.shape[1]
            entries = np.ones(len(row), np.float32), (row, code)
            return replace(
                shard, features=sp.csr_array(entries, shape=(len(activity), self.weights.shape[1]))
            )
        values = activity @ self.weights
        values += rng.standard_normal(values.shape, np.float32)
        values[rng.random(values.shape, np.float32) < 0.7] = np.nan
        return replace(shard, features=values)

    def outline(self) -> Shard:
        return self._drawn()[0].outline()

    def _drawn(self) -> tuple[Shard, np.ndarray, np.random.Generator]:
        rng, count = np.random.default_rng(self.seed), self.records
        lengths = rng.integers(self.rows[0], self.rows[1] + 1, count)
        offsets, record = offsets_of(lengths), np.repeat(np.arange(count), lengths)
        times = (np.arange(len(record)) - offsets[record]).astype(float)
        strengths, phases = (
            rng.gamma(0.7, 1.0, (count, _SYNDROMES)),
            rng.uniform(0, 6.3, (count, _SYNDROMES)),
        )
        activity = strengths[record].astype(np.float32) * (
            1 + np.sin((phases[record] + times[:, None] / 8).astype(np.float32))
        )
        risks = expit(strengths[:, :3] + strengths[:, 3:6] - 3.5)
        is_ventilated = rng.random(len(record)) < expit(activity[:, 0] + activity[:, 6] - 3)
        ids = np.arange(self.seed[1], self.seed[1] + count).astype(str).astype(object)
        shard = replace(
            self.like.keep_rows(np.zeros(len(self.like.times), bool)).take(np.zeros(count, int)),
            ids=ids,
            persons=ids,
            offsets=offsets,
            times=times,
            treatments=np.empty((len(record), 0)),
            static_outcomes=(rng.random(risks.shape) < risks) * 1.0,
            dynamic_outcomes=is_ventilated[:, None][:, : self.like.dynamic_outcomes.shape[1]] * 1.0,
        )
        return shard, activity, rng
