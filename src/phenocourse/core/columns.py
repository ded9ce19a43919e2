"""The ways in which features become the columns that a model factorises."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse as sp

from phenocourse.cohort.shard import Matrix, Shard, dense, latest_rows
from phenocourse.core.penalties import usual_gap
from phenocourse.core.scores import FEWEST_RECORDS, Indicators, NormalScores

# A "measured" column fades by this share for each usual gap between rows, but never to "never".
_FADE = 0.16
_FRESH, _STALE = 1.2, 0.4


@dataclass(frozen=True)
class ScoreColumns:
    """Normal scores, with gaps left as they are."""

    indicators: Indicators
    scores: NormalScores

    @property
    def means(self) -> np.ndarray:
        """Of the training values on the model's scale, where zero is the middle."""
        return np.zeros(len(self.indicators.owners))

    def scale(self, values: Matrix) -> np.ndarray:
        """Features on the scale on which the model compares them."""
        return self.scores.apply(self.indicators.expand(values))

    def unscale(self, scaled: np.ndarray) -> np.ndarray:
        return self.indicators.collapse(self.scores.invert(scaled))

    def bounded(self, values: Matrix) -> Matrix:
        """Indicators in the user's units, with absurd values pulled in for taking means."""
        return np.clip(self.indicators.expand(values), *self.scores.ranges)

    def oddities(self, shard: Shard) -> Counter[str]:
        absurd = self.scores.count_absurd(self.indicators.expand(shard.features))
        return Counter({"absurd values, taken as the highest or lowest usual value": absurd})

    def state(self) -> dict[str, Any]:
        return {"scores": self.scores.state()}


@dataclass(frozen=True)
class HighLowColumns(ScoreColumns):
    """Normal scores carried forward, as blocks of "high", "low" and "measured" columns.

    Strengths are non-negative, so a signed score would lose its direction.
    """

    has_gaps: np.ndarray
    usual_gap: float

    @classmethod
    def fit(cls, indicators: Indicators, sample: Shard) -> HighLowColumns:
        values = indicators.expand(sample.features)
        # "Measured" says nothing if it is always so, and one of a feature's categories can say it.
        has_gaps = np.isnan(values).any(0) & (np.diff(indicators.owners, prepend=-1) > 0)
        return cls(
            indicators,
            NormalScores.fit(values, sample.offsets, sample.person_of_record),
            has_gaps,
            usual_gap(sample),
        )

    def labels(self) -> list[tuple[int, str]]:
        """Each column's place among the indicators, and its direction."""
        is_flag = [
            self.indicators.variables[owner].kind != "continuous"
            for owner in self.indicators.owners
        ]
        blocks = [("high", "present"), ("low", "absent"), ("measured", "measured")]
        return [(j, words[flag]) for words in blocks for j, flag in enumerate(is_flag)]

    def prepare(self, shard: Shard) -> tuple[Matrix, np.ndarray | None]:
        """The columns, and which of their entries are known."""
        return high_low(*self.carried(shard))

    def carried(self, shard: Shard) -> tuple[np.ndarray, np.ndarray]:
        """Each feature's latest score, which is NaN before its first, and its "measured" column."""
        scored = self.scale(shard.features)
        width = scored.shape[1]
        latest = latest_rows(scored == scored, shard.offsets)
        carried = scored.ravel().take(latest * np.int64(width) + np.arange(width))
        age = ((shard.times[:, None] - shard.times.take(latest)) / self.usual_gap).astype(
            np.float32
        )
        recency = _STALE + (_FRESH - _STALE) * np.exp(-_FADE * np.minimum(age, 100))
        recency *= (carried == carried) & self.has_gaps
        return carried, recency

    def scaled_from(self, prepared: np.ndarray) -> np.ndarray:
        high, low, _ = np.split(prepared, 3, axis=1)
        return high - low

    def state(self) -> dict[str, Any]:
        return super().state() | {"has_gaps": self.has_gaps, "usual_gap": self.usual_gap}


def high_low(carried: Any, recency: Any) -> tuple[Any, Any]:
    """For NumPy or JAX arrays."""
    xp, known = carried.__array_namespace__(), carried == carried
    columns = xp.concat([xp.fmax(carried, 0), xp.fmax(-carried, 0), recency], axis=-1)
    return columns, xp.concat([known, known, xp.ones_like(known)], axis=-1)


@dataclass(frozen=True)
class AmountColumns:
    """Features as given, or as log(1 + x); gaps are unknown, and sparse data stays sparse.

    A feature measured in too few people has a mean of NaN, and counts as never measured.
    """

    indicators: Indicators
    logged: bool
    means: np.ndarray

    @classmethod
    def fit(cls, indicators: Indicators, sample: Shard, logged: bool) -> AmountColumns:
        values, known = cls(indicators, logged, np.zeros(len(indicators.owners))).prepare(sample)
        if known is None:
            return cls(indicators, logged, values.sum(0, dtype=float) / values.shape[0])
        people = sample.people_with(known)
        means = values.sum(0, dtype=float) / np.maximum(known.sum(0), 1)
        return cls(indicators, logged, np.where(people >= FEWEST_RECORDS, means, np.nan))

    def labels(self) -> list[tuple[int, str]]:
        return [(j, "high") for j in range(len(self.indicators.owners))]

    def prepare(self, shard: Shard) -> tuple[Matrix, np.ndarray | None]:
        if shard.is_sparse:
            return (shard.features.log1p() if self.logged else shard.features).astype(
                np.float32
            ), None
        values = self.scale(shard.features)
        known = values == values
        # The mean is where an encoder's search for an unknown entry starts.
        return np.where(known, values, np.nan_to_num(self.means)).astype(np.float32), known

    def scale(self, values: Matrix) -> np.ndarray:
        columns = self.indicators.expand(dense(values))
        columns, is_ignored = np.log1p(columns) if self.logged else columns, np.isnan(self.means)
        return np.where(is_ignored, np.nan, columns) if is_ignored.any() else columns

    def scaled_from(self, prepared: np.ndarray) -> np.ndarray:
        return prepared

    def unscale(self, scaled: np.ndarray) -> np.ndarray:
        return self.indicators.collapse(np.expm1(np.maximum(scaled, 0)) if self.logged else scaled)

    def bounded(self, values: Matrix) -> Matrix:
        return values if sp.issparse(values) else self.indicators.expand(values)

    def oddities(self, shard: Shard) -> Counter[str]:
        is_ignored = np.isnan(self.means)
        if shard.is_sparse or not is_ignored.any():
            return Counter()
        values = np.count_nonzero(~np.isnan(self.indicators.expand(shard.features)[:, is_ignored]))
        reason = f"values ignored, as under {FEWEST_RECORDS} training records have their feature"
        return Counter({reason: int(values)})

    def state(self) -> dict[str, Any]:
        return {"logged": self.logged, "means": self.means}


Columns = HighLowColumns | AmountColumns


def columns_from_state(indicators: Indicators, state: dict[str, Any]) -> Any:
    if "logged" in state:
        return AmountColumns(indicators, **state)
    kind = HighLowColumns if "has_gaps" in state else ScoreColumns
    return replace(kind(indicators, **state), scores=NormalScores(**state["scores"]))
