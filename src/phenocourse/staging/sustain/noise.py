"""How far markers lie from what their stage says. A model that denies its noise invents
subtypes.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from phenocourse.staging.sustain import kernels
from phenocourse.staging.sustain.chain import Fit
from phenocourse.staging.sustain.likelihood import Likelihood
from phenocourse.staging.sustain.preparation import Preparation
from phenocourse.staging.sustain.search import Runner, advanced

_ROUNDS, _STEPS = {"zscore": 5, "ordinal": 15}, 6
# In people: how firmly each level's errors are held to those that were assumed at first.
_PRIOR = 3


@dataclass(frozen=True)
class Sample:
    """People's z-scores, and how they are read."""

    preparation: Preparation
    z: np.ndarray

    @cached_property
    def likelihood(self) -> Likelihood:
        return self.preparation.likelihood(self.z)

    def __reduce__(self) -> tuple[type[Sample], tuple[Preparation, np.ndarray]]:
        return Sample, (self.preparation, self.z)

    def squared_residuals(self, fit: Fit) -> np.ndarray:
        """People by markers, averaged over their stages, in units of the noise. NaN if no
        z-score.
        """
        events = self.likelihood.events
        chances, means = self._stages(fit)
        means = means[:, events.links[: len(events.maxima), kernels.COLUMN]]
        z = np.where(np.isnan(events.maxima), np.nan, self.z / events.spreads)
        return z**2 - 2 * z * (chances @ means) + chances @ means**2

    def refitted(self, fit: Fit, kinds: list[str]) -> Sample:
        """A step of EM for the markers of these kinds. A z-score's noise is at least the
        controls'.
        """
        events, markers = self.likelihood.events, list(self.preparation.markers)
        squares, (chances, means) = self.squared_residuals(fit), self._stages(fit)
        for b, marker in enumerate(markers):
            if marker.kind not in kinds or not (is_known := ~np.isnan(self.z[:, b])).any():
                continue
            if marker.kind == "zscore":
                noise = marker.noise * np.sqrt(squares[is_known, b].mean())
                markers[b] = replace(marker, noise=max(round(float(noise), 2), 1.0))
                continue
            reached = (
                chances[is_known] @ means[:, events.links[events.markers == b, kernels.COLUMN]]
            )
            levels = -np.diff(reached, prepend=1, append=0)
            counts = levels.T @ np.eye(len(marker.scores))[marker.levels(self.z[is_known, b])]
            counts += _PRIOR * replace(marker, errors=None).chances
            markers[b] = replace(marker, errors=(counts / counts.sum(1, keepdims=True)).tolist())
        return Sample(replace(self.preparation, markers=markers), self.z)

    def _stages(self, fit: Fit) -> tuple[np.ndarray, np.ndarray]:
        """Each person's chance of each subtype and stage, and the columns' means there."""
        places = self.likelihood.events.places(fit.orderings)
        table, totals, _ = self.likelihood.table(places, fit.fractions)
        return (table / totals).T, self.likelihood.means(places).reshape(len(table), -1)


def with_fitted_noise(
    sample: Sample, runners: list[Runner], kinds: list[str]
) -> tuple[Sample, list[Runner]]:
    """By stochastic EM."""
    present = {marker.kind for marker in sample.preparation.markers}
    for _ in range(max((_ROUNDS[kind] for kind in kinds if kind in present), default=0)):
        sample = sample.refitted(runners[0].draws.at(-1), kinds)
        runners = advanced(sample.likelihood, [runner.chain for runner in runners], _STEPS)
    return sample, runners
