"""The `LinearStateSpace` estimator: it checks input, calls the mathematics and names results."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import polars as pl

from phenocourse.cohort import Cohort
from phenocourse.core.ascent import AscentResult
from phenocourse.sequence.base import SequenceModel
from phenocourse.sequence.linear.engine import Linear, Parameters
from phenocourse.sequence.linear.fitting import fitted
from phenocourse.sequence.preparation import SequencePreparation
from phenocourse.sequence.settings import LinearStateSpaceSettings
from phenocourse.sequence.visits import Visits

_USUAL_MOST = 8
_SIZES = (1, 2, 3, 4, 6, 8, 12, 16)


@dataclass(eq=False, repr=False)
class LinearStateSpace(LinearStateSpaceSettings, SequenceModel):
    """A few continuous latents that move linearly, fitted exactly with any gaps and times.

    After `fit`: `latent_` (their number), `result_` and, if `latent` was "auto", `search_`.
    """

    size_name: ClassVar[str] = "latent"
    if TYPE_CHECKING:
        _engine: Linear = field(init=False)

    @property
    def latent_(self) -> int:
        self.require_fit()
        return len(self._engine.parameters.start)

    def loadings(self) -> pl.DataFrame:
        """For each feature: its `scale`, each latent's loading, and the `noise` of a measurement.

        They are in the feature's standard deviations, on that scale.
        """
        size, scales, at = self.latent_, self.preparation_.columns, self._engine.modelled
        spreads = np.sqrt(scales.variance[at].clip(1e-3))
        loadings = self._engine.parameters.loadings[:, :size] / spreads[:, None]
        loadings = loadings.round(12) + 0.0
        return pl.DataFrame(
            {
                "feature": np.array(scales.indicators.names)[at],
                "scale": np.where(np.isnan(scales.shift[at]), "as given", "log"),
            }
            | {f"latent_{n}": own for n, own in enumerate(loadings.T, 1)}
            | {"noise": np.sqrt(self._engine.variances) / spreads}
        )

    def _get_column_weights(self) -> dict[str, float]:
        loadings = self.loadings()
        sizes = np.linalg.norm(loadings.select("^latent_.*$").to_numpy(), axis=1)
        return dict(zip(loadings["feature"], sizes.tolist(), strict=True))

    def _prepared(self, cohort: Cohort, rng: np.random.Generator) -> SequencePreparation:
        return SequencePreparation.fit(cohort, self, rng)

    def _sizes(self, cohort: Cohort) -> Sequence[int]:
        return _SIZES if self.latent == "auto" else ()

    def _fit_engine(self, visits: Visits, rng: np.random.Generator) -> tuple[Linear, AscentResult]:
        size = int(self.latent or min(self.preparation_.columns.is_modelled.sum() + 1, _USUAL_MOST))
        return fitted(self.preparation_, visits, size, self, rng)

    def _restored_engine(self, state: dict[str, Any]) -> Linear:
        return Linear(self.preparation_, Parameters(**state))

    def _facts(self) -> dict[str, str]:
        return super()._facts() | {"latents": str(self.latent_)}
