"""The scale on which each feature is modelled, and the way back to the user's units."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import gammaln

from phenocourse.cohort.shard import Shard, dense
from phenocourse.core.scores import Indicators, shared_values
from phenocourse.errors import InputError

WILD = "wild values, taken as not measured"
_TAIL, _WILD_RANGES = 0.005, 5
# The chance that is set aside for a wild value.
_WILD_CHANCE = 1e-6
# EM, left to itself, would shrink a variance onto a few rows.
_LEAST_VARIANCE = 1e-3
# A log must raise the log-likelihood of a value by this much.
_WORTH_A_LOG = 0.02
_SHIFTS = np.array([0.03, 0.1, 0.3, 1, 3, 10])


@dataclass(frozen=True)
class Scales:
    """A continuous column becomes (log(x + `shift`) - `centre`) / `spread`; with no shift, x does.

    Under its `knee` the log goes on as a straight line, so that any value has a likelihood.
    A `spread` of 0 is a constant, and a blank `centre` a column that too few people have. Neither
    is modelled. Other kinds stay as they are. On the model's scale: `mean` and `variance`; the
    bounds `low` and `high`, beyond which a value is wild; and the `grain`, a variance under which a
    density would only fit the rounding. Results stay between `least` and `most`.
    """

    indicators: Indicators
    kinds: Sequence[str]
    shift: np.ndarray
    knee: np.ndarray
    centre: np.ndarray
    spread: np.ndarray
    least: np.ndarray
    most: np.ndarray
    low: np.ndarray
    high: np.ndarray
    mean: np.ndarray
    variance: np.ndarray
    grain: np.ndarray

    @classmethod
    def fit(
        cls, indicators: Indicators, sample: Shard, scale: str, counts: Sequence[int]
    ) -> Scales:
        kinds = [
            "count" if j in counts else indicators.variables[j].kind for j in indicators.owners
        ]
        values = indicators.expand(dense(sample.features)).astype(float)
        samples = shared_values(values, sample.offsets, sample.person_of_record)
        columns = [
            _continuous(own, scale)
            if kind == "continuous" or not len(own)
            else _discrete(column, own if kind == "count" else None)
            for kind, own, column in zip(kinds, samples, values.T, strict=True)
        ]
        return cls(indicators, kinds, *np.array(columns).T)

    def of_kind(self, *kinds: str) -> np.ndarray:
        """Which columns are modelled, and of these kinds."""
        return np.isin(self.kinds, kinds) & self.is_modelled

    @cached_property
    def is_modelled(self) -> np.ndarray:
        return self.spread > 0

    @cached_property
    def modelled(self) -> np.ndarray:
        return np.flatnonzero(self.is_modelled)

    @cached_property
    def floor(self) -> np.ndarray:
        return np.maximum(self.grain, _LEAST_VARIANCE)

    def encoded(self, features: Any) -> np.ndarray:
        """Wild values are blank."""
        scaled = self.scaled(self._checked(features))
        scaled[(scaled < self.low) | (scaled > self.high)] = np.nan
        return scaled

    def tame(self, features: Any) -> np.ndarray:
        """The columns in the user's units, blank where they are wild or not modelled."""
        values = self.indicators.expand(dense(features))
        return np.where(np.isnan(self.encoded(features)), np.nan, values)

    def scaled(self, values: np.ndarray) -> np.ndarray:
        scaled = values.astype(float)
        if len(at := np.flatnonzero(self.shift == self.shift)):
            scaled[..., at] = _log(scaled[..., at] + self.shift[at], self.knee[at])
        scaled -= self.centre
        scaled /= np.where(self.is_modelled, self.spread, np.nan)
        return scaled

    def decoded(self, scaled: np.ndarray, columns: Any = slice(None)) -> np.ndarray:
        shift, knee, spread = self.shift[columns], self.knee[columns], self.spread[columns]
        values = np.where(spread > 0, scaled * spread, 0) + self.centre[columns]
        if len(at := np.flatnonzero(shift == shift)):
            above = values[..., at] - np.log(knee[at])
            values[..., at] = (
                knee[at] * (np.exp(above.clip(0, 200)) + above.clip(None, 0)) - shift[at]
            )
        return values.clip(self.least[columns], self.most[columns])

    def corrections(self, features: Any) -> np.ndarray:
        """For each row, what turns a log-density on the model's scale into one in the user's units.

        A wild value is charged the density of a thin, heavy tail.
        """
        values = self._checked(features)
        scaled = self.scaled(values)
        slopes = np.where(self.shift == self.shift, np.maximum(values + self.shift, self.knee), 1)
        terms = -np.log(np.where(scaled == scaled, slopes * self.spread, 1))
        row, j = np.nonzero((scaled < self.low) | (scaled > self.high))
        bound = np.where(scaled[row, j] > 0, self.high[j], -self.low[j])
        terms[row, j] += np.log(_WILD_CHANCE / 2 * bound) - 2 * np.log(np.abs(scaled[row, j]))
        return terms.sum(1)

    def independent(self, features: Any) -> np.ndarray:
        """Each row's log-likelihood, were its values drawn from their distributions in training."""
        x, means = self.encoded(features), self.mean.clip(1e-6)
        chances = means.clip(None, 1 - 1e-6)
        logs = {
            "continuous": -(x**2 + np.log(2 * np.pi)) / 2,
            "binary": x * np.log(chances) + (1 - x) * np.log1p(-chances),
            "categorical": x * np.log(chances),
            "count": x * np.log(means) - means - gammaln(np.abs(x) + 1),
        }
        return sum(
            np.nansum(own[:, self.of_kind(kind)], axis=1) for kind, own in logs.items()
        ) + self.corrections(features)

    def oddities(self, shard: Shard) -> Counter[str]:
        values = self._checked(shard.features)
        scaled = self.scaled(values)
        return Counter(
            {
                WILD: int(((scaled < self.low) | (scaled > self.high)).sum()),
                "values of features that are constant, or too rare, in training: not modelled": int(
                    (values == values)[:, ~self.is_modelled].sum()
                ),
            }
        )

    def _checked(self, features: Any) -> np.ndarray:
        values = self.indicators.expand(dense(features))
        for kind, words in (("binary", "0 or 1"), ("count", "a whole number from 0")):
            own = values[:, columns := np.flatnonzero(self.of_kind(kind))]
            is_bad = (own < 0) | (own % 1 > 0) | ((own > 1) & (kind == "binary"))
            if is_bad.any():
                name = self.indicators.names[columns[is_bad.any(0).argmax()]]
                raise InputError(
                    f"{name!r} is modelled as {words}, and has other values. Correct them or, if "
                    "a step averaged them, read the data with it in categorical."
                )
        return values

    def state(self) -> dict[str, Any]:
        return {
            name: getattr(self, name) for name in self.__dataclass_fields__ if name != "indicators"
        }


def _log(values: np.ndarray, knee: Any) -> np.ndarray:
    return np.log(np.maximum(values, knee)) + np.minimum(values / knee - 1, 0)


def _discrete(values: np.ndarray, counts: np.ndarray | None) -> list[float]:
    high = np.inf if counts is None else 2 * _WILD_RANGES * (counts[-1] + 2)
    values = values[values <= high]
    return [np.nan, np.nan, 0, 1, 0, np.inf, -np.inf, high, values.mean(), values.var(), 0]


def _continuous(sample: np.ndarray, scale: str) -> list[float]:
    """`sample` is sorted, and has no person's extreme value."""
    if not len(sample) or sample[0] == sample[-1]:
        centre = sample[0] if len(sample) else np.nan
        return [np.nan, np.nan, centre, 0, -np.inf, np.inf, -np.inf, np.inf, 0, 1, 1]
    tail = int(_TAIL * len(sample))
    usual = sample[tail : len(sample) - tail]
    usual = usual if usual[0] < usual[-1] else sample
    is_amount = scale != "none" and usual[0] >= 0
    if is_amount and usual[0] > 0 and sample[-1] > usual[-1] + _WILD_RANGES * np.ptp(usual):
        # Rare but real peaks, as of troponin, are near on a log scale. A pH of 735 is not.
        usual = sample[tail:][
            np.log(sample[tail:] / usual[-1]) <= _WILD_RANGES * np.log(usual[-1] / usual[0])
        ]
    shift = _shift(usual, scale == "log") if is_amount else np.nan
    knee, most = (usual[0] + shift) / 2, np.inf
    if shift == shift:
        # Over years, a drift in the logs would reach values that nobody lives to have.
        most = sample[-1] + np.ptp(usual)
        sample, usual = _log(sample + shift, knee), np.log(usual + shift)
    margin = _WILD_RANGES * (usual[-1] - usual[0]) if scale != "none" else np.inf
    low, high = usual[0] - margin, usual[-1] + margin
    sample = sample[(sample >= low) & (sample <= high)]
    centre, spread = sample.mean(), sample.std()
    # A score of whole numbers would otherwise get spikes, whose density has no bound.
    grain = np.median(np.diff(np.unique(sample))) / spread
    bounds = (low - centre) / spread, (high - centre) / spread
    return [
        shift,
        knee,
        centre,
        spread,
        0 if is_amount else -np.inf,
        most,
        *bounds,
        0,
        1,
        min(grain**2 / (2 * np.pi), 1),
    ]


def _shift(values: np.ndarray, is_plain: bool) -> float:
    """The one whose log is most nearly normal; NaN if the values are about as normal themselves.

    Shifts count from the lowest value, so that units with another zero give the same model.
    """
    values = values[np.linspace(0, len(values) - 1, min(len(values), 2000)).astype(int)]
    above = values[values > values[0]] - values[0]
    if is_plain:
        return 0.0 if values[0] > 0 else float(np.quantile(above, 0.1))
    # A tiny shift would make a spike of the values that lie at the lowest.
    shifts = np.maximum(_SHIFTS * np.median(above), np.quantile(above, 0.1)) - values[0]
    logs = np.log(values + shifts[:, None])
    gains = np.log(values.std() / logs.std(1)) - logs.mean(1)
    return float(shifts[gains.argmax()]) if gains.max() > _WORTH_A_LOG else np.nan
