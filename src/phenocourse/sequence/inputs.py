"""Covariates and treatments as columns of numbers, whatever their units."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from phenocourse.cohort.schema import Variable
from phenocourse.core.scores import Indicators, shared_values
from phenocourse.errors import InputError
from phenocourse.files.names import fold

_UNTREATED = ("none", "placebo", "control", "no", "0", "untreated")


@dataclass(frozen=True)
class Inputs:
    """The `kept` indicators, less `centre`, over `spread`. One category of each is the reference.

    Treatments are not centred, so that 0 stays untreated. A blank covariate is average.
    A number is pulled in to `low` and `high`, a range beyond the usual ones.
    `means` and `deviations` are of all the indicators, for simulation.
    """

    indicators: Indicators
    kept: np.ndarray
    centre: np.ndarray
    spread: np.ndarray
    low: np.ndarray
    high: np.ndarray
    means: np.ndarray
    deviations: np.ndarray

    @classmethod
    def fit(
        cls,
        variables: tuple[Variable, ...],
        values: np.ndarray,
        offsets: np.ndarray,
        person: np.ndarray,
        centred: bool,
    ) -> Inputs:
        indicators = Indicators(variables)
        columns = indicators.expand(values)
        means, deviations, sizes, low, high = np.zeros((5, columns.shape[1]))
        # The extremes of a number are a person's own, and may be slips.
        usual = shared_values(
            columns if centred else np.where(columns, columns, np.nan), offsets, person
        )
        for j, shared in enumerate(usual):
            own, (low[j], high[j]) = columns[:, j][columns[:, j] == columns[:, j]], (0, 1)
            if not len(shared):
                continue
            if variables[indicators.owners[j]].kind == "continuous":
                ends = (
                    shared[[0, -1]]
                    if centred
                    else np.array([min(shared[0], 0), max(shared[-1], 0)])
                )
                own = own.clip(*ends)
                low[j], high[j] = ends + np.array([-1, 1]) * np.ptp(ends) if centred else 2 * ends
            means[j], deviations[j], sizes[j] = (
                own.mean(),
                own.std() * (np.ptp(own) > 0),
                np.sqrt(np.mean(shared**2)),
            )
        is_kept = deviations > 0
        for j, variable in enumerate(variables):
            if variable.categories:
                is_kept[np.flatnonzero(indicators.owners == j)[reference_of(variable)]] = False
        kept = np.flatnonzero(is_kept)
        spread = deviations if centred else sizes
        return cls(
            indicators,
            kept,
            means[kept] * centred,
            spread[kept],
            low[kept],
            high[kept],
            means,
            deviations,
        )

    @property
    def names(self) -> list[str]:
        return [self.indicators.names[j] for j in self.kept]

    def __call__(self, values: np.ndarray) -> np.ndarray:
        own = self.indicators.expand(values)[:, self.kept].clip(self.low, self.high)
        return np.nan_to_num((own - self.centre) / self.spread)

    def count_far(self, values: np.ndarray) -> int:
        own = self.indicators.expand(values)[:, self.kept]
        return int(((own < self.low) | (own > self.high)).sum())

    def check_plan(self, plan: np.ndarray) -> None:
        """`plan` has stored values along its last axis, and NaN where it is silent."""
        for j, variable in enumerate(self.indicators.variables):
            given, at = (
                np.unique(plan[..., j]),
                np.flatnonzero(self.indicators.owners[self.kept] == j),
            )
            if len(given := given[given == given]) and not len(at):
                raise InputError(
                    f"{variable.name!r} did not vary among the training people, so the model "
                    "knows nothing of its effect. Drop it from the plan."
                )
            if (
                len(given)
                and not variable.categories
                and (given[0] < self.low[at[0]] or given[-1] > self.high[at[0]])
            ):
                raise InputError(
                    f"The plan's {variable.name!r} is far from any in training. Keep it well "
                    "within "
                    f"{self.low[at[0]]:.2g} to {self.high[at[0]]:.2g}."
                )

    def drawn(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Stored values, each from its own distribution in training, taken as normal."""
        values = np.empty((count, len(self.indicators.variables)))
        for j, variable in enumerate(self.indicators.variables):
            means, deviations = (
                own[self.indicators.owners == j] for own in (self.means, self.deviations)
            )
            if variable.kind == "continuous":
                values[:, j] = rng.normal(means[0], deviations[0], count)
            else:
                shares = means + 1e-12 if variable.categories else np.r_[1 - means, means]
                values[:, j] = rng.choice(len(shares), count, p=shares / shares.sum())
        return values

    def state(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "indicators"}


def reference_of(variable: Variable) -> int:
    """The category that stands for no treatment, or else the first."""
    return next(
        (at for at, label in enumerate(variable.categories) if fold(label) in _UNTREATED), 0
    )
