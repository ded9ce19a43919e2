"""Kalman's filter and smoother. Records with the same gaps and blanks share their covariances."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from phenocourse.cohort.shard import Shard, offsets_of, per_record, record_adder, rows_of
from phenocourse.core.stacks import applied, inverses
from phenocourse.sequence.linear.dynamics import Moves, Pairs
from phenocourse.sequence.packing import Packed, adder_of, distinct


class System(NamedTuple):
    """The first state's mean is `start` x; features are `loadings` (z, 1), plus noise."""

    start: np.ndarray
    spread: np.ndarray
    moves: Moves
    loadings: np.ndarray
    variances: np.ndarray


class States(NamedTuple):
    """`evidence` is by record, and `means` are latents by rows.

    The covariances are by shared row: `across` is with the row before.
    """

    evidence: np.ndarray
    means: np.ndarray
    covariances: np.ndarray
    across: np.ndarray


class Moments(NamedTuple):
    """Sums of squares: of (first z, x); and for each feature, of (z, 1), and with the value."""

    first: np.ndarray
    grams: np.ndarray
    products: np.ndarray
    squares: np.ndarray


class Records:
    """`kind` says which of the system's moves leads to each row.

    `shared` packs one record of each pattern, and `like` is each row's place in it.
    """

    def __init__(self, visits: Shard, values: np.ndarray, kind: np.ndarray) -> None:
        self.packed = packed = Packed(visits.offsets)
        is_known = values == values
        visit = np.arange(len(kind)) - visits.offsets[visits.record_of_row]
        marks = distinct(np.column_stack([is_known, kind * (visit > 0), visit]))[1]
        marks = np.random.default_rng(0).integers(2**63, size=len(marks), dtype=np.uint64)[marks]
        _, models, pattern = np.unique(
            per_record(np.add, marks, visits.offsets, 0), return_index=True, return_inverse=True
        )
        self.is_shared = len(models) < 0.9 * len(visits)
        if not self.is_shared:
            models = pattern = np.arange(len(visits))
        offsets = offsets_of(visits.lengths[models])
        self.shared = Packed(offsets)
        places = self.shared.unpacked(np.arange(offsets[-1]))
        self.like = places[offsets[pattern[packed.record]] + visit[packed.rows]]
        source = rows_of(visits.offsets, models)[self.shared.rows]
        self.masks, self.shared_kind = is_known[source] * 1.0, kind[source]
        self.repeats = np.bincount(self.like, minlength=len(source)).astype(float)
        self.kind = kind[packed.rows]
        values = np.where(is_known, values, 0)
        self.values = np.ascontiguousarray(values[packed.rows].T)
        self.is_known = None if is_known.all() else is_known[packed.rows] * 1.0
        # By record and feature: the count, the sum, and the sum of squares.
        self.totals = [
            record_adder(visits.offsets) @ own for own in (is_known * 1.0, values, values**2)
        ]
        self.baseline = np.c_[np.ones(len(visits)), visits.covariates][
            packed.record[packed.first]
        ].T
        later = packed.record[packed.later]
        self.inputs = np.vstack(
            [
                np.ones(len(later)),
                visits.covariates[later].T,
                visits.treatments[packed.rows[packed.earlier]].T,
            ]
        )

    def states(self, system: System, smooth: bool) -> States:
        size, packed, shared = len(system.spread), self.packed, self.shared
        A, B = (np.ascontiguousarray(part) for part in np.split(system.moves.maps, [size], axis=2))
        loadings, levels = system.loadings[:, :size], system.loadings[:, size]
        weighted = loadings / system.variances[:, None]
        information = (
            self.masks @ (weighted[:, :, None] * loadings[:, None]).reshape(len(loadings), -1)
        ).reshape(-1, size, size)
        filtered, precisions, logs, ahead = self._covariances(system, A, information)
        predicted, means = np.empty((2, size, len(self.like)))
        predicted[:, packed.first] = system.start @ self.baseline
        predicted[:, packed.later] = _times(_of(B, self.kind[packed.later]), self.inputs)
        # Each row's values, as a pull on the state from zero.
        pulls, offsets = weighted.T @ self.values, (weighted * levels[:, None]).T @ self.masks.T
        gains = np.empty(len(self.like))
        steps = list(
            zip(
                [(packed.first, None), *packed.steps],
                [(shared.first, None), *shared.steps],
                strict=True,
            )
        )
        for (now, before), (common, _) in steps:
            like, prior = self._like(common, now), predicted[:, now]
            if before is not None:
                prior += _times(_of(A, self.kind[now]), means[:, before])
            whole = pulls[:, now] - offsets[:, common][:, like]
            pull = whole - _times(information[common][like], prior)
            np.add(prior, _times(filtered[common][like], pull), out=means[:, now])
            gains[now] = (pull * means[:, now] + whole * prior).sum(0) - logs[common][like]
        counts, sums, squares = self.totals
        misses = (squares - 2 * levels * sums + levels**2 * counts) @ (1 / system.variances)
        evidence = (
            packed.totals(gains) - misses - counts @ np.log(2 * np.pi * system.variances)
        ) / 2
        for (now, before), (common, earlier) in steps[:0:-1] if smooth else ():
            later = slice(common.start - shared.first.stop, common.stop - shared.first.stop)
            turned = precisions[common] @ ahead[later]
            # The precisions are done with, so their room serves for the covariances across rows.
            across = np.matmul(filtered[common], turned, out=precisions[common])
            # A copy, as `turned` is overwritten below. A 1 x 1 transpose is already contiguous.
            gain = turned.mT.copy()
            filtered[earlier] += gain @ np.subtract(across, ahead[later], out=turned)
            means[:, before] += _times(
                gain[self._like(common, now)], means[:, now] - predicted[:, now]
            )
        return States(evidence, means, filtered, precisions[shared.later])

    def moments(self, states: States, gaps: int) -> tuple[Moments, Pairs]:
        packed, shared, (_, means, covariances, across) = self.packed, self.shared, states
        size, (counts, sums, squares) = len(means), (own.sum(0) for own in self.totals)
        start = np.vstack([means[:, packed.first], self.baseline])
        first = start @ start.T
        first[:size, :size] += np.tensordot(
            self.repeats[shared.first], covariances[shared.first], 1
        )
        grams = np.empty((len(counts), size + 1, size + 1))
        grams[:, :size, :size] = np.tensordot(self.masks.T * self.repeats, covariances, 1)
        if self.is_known is None:
            grams[:, :size, :size] += means @ means.T
        else:
            for j, own in enumerate(means):
                grams[:, j, j:size] += ((means[j:] * own) @ self.is_known).T
                grams[:, j:size, j] = grams[:, j, j:size]
        grams[:, size, :size] = grams[:, :size, size] = (
            means.sum(1) if self.is_known is None else (means @ self.is_known).T
        )
        grams[:, size, size] = counts
        moments = Moments(first, grams, np.c_[(means @ self.values.T).T, sums], squares)

        joint = np.vstack([means[:, packed.later], means.take(packed.earlier, axis=1), self.inputs])
        if gaps == 1:
            pairs = (joint @ joint.T)[None]
        else:
            lines = np.ascontiguousarray(joint.T)
            pairs = np.stack(
                [adder_of(self.kind[packed.later], gaps, own) @ lines for own in joint], axis=1
            )
        repeats, kind = self.repeats[shared.later], self.shared_kind[shared.later]
        new = adder_of(kind, gaps, repeats)
        old = sp.csr_array((repeats, (kind, shared.earlier)), (gaps, len(covariances)))
        now, before, both = (
            (adder @ part.reshape(-1, size * size)).reshape(gaps, size, size)
            for adder, part in ((new, covariances[shared.later]), (old, covariances), (new, across))
        )
        pairs[:, : 2 * size, : 2 * size] += np.block([[now, both], [both.mT, before]])
        return moments, Pairs(np.bincount(kind, repeats, gaps).astype(float), pairs)

    def _covariances(
        self, system: System, A: np.ndarray, information: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """By shared row: the filtered one, the predicted precision, log det(I + PJ), and A P."""
        shared, turned = self.shared, np.ascontiguousarray(A.mT)
        filtered, precisions, logs = (
            np.empty_like(information),
            np.empty_like(information),
            np.empty(len(information)),
        )
        ahead = np.empty_like(information[shared.later])
        for now, before in [(shared.first, None), *shared.steps]:
            predicted, kind = system.spread[None], self.shared_kind[now]
            if before is not None:
                own = ahead[now.start - shared.first.stop : now.stop - shared.first.stop]
                np.matmul(_of(A, kind), filtered[before], out=own)
                predicted = own @ _of(turned, kind)
                predicted += _of(system.moves.noise, kind)
            precision, logs[now] = inverses(predicted)
            precisions[now] = precision
            filtered[now], more = inverses(precision + information[now])
            logs[now] += more
        return filtered, precisions, logs, ahead

    def _like(self, common: slice, now: slice) -> Any:
        """Where one visit's rows are among its shared ones, which may be one for all."""
        is_direct = common.stop - common.start == 1 or not self.is_shared
        return slice(None) if is_direct else self.like[now] - common.start


def _of(stack: np.ndarray, kind: np.ndarray) -> np.ndarray:
    return stack if len(stack) == 1 else stack[kind]


def _times(stack: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Each matrix times its column. A stack of one serves them all."""
    return (
        stack[0] @ columns if len(stack) == 1 else applied(stack, np.ascontiguousarray(columns.T)).T
    )
