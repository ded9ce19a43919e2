"""A simulated cohort with its planted phenotypes, and how well a fit found them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from phenocourse.cohort import Cohort
from phenocourse.core.matching import matched_cosines


@dataclass(frozen=True)
class Simulation:
    """`phenotypes` holds weights by term, such as "lactate high"; `risks` the true risks."""

    cohort: Cohort
    phenotypes: Mapping[str, Mapping[str, float]]
    risks: np.ndarray

    def recovery(self, components: np.ndarray, columns: Sequence[str]) -> dict[str, float]:
        """Each planted phenotype's cosine with its match among a model's `components_`."""
        truth = np.array(
            [[terms.get(column, 0) for terms in self.phenotypes.values()] for column in columns]
        )
        return dict(zip(self.phenotypes, matched_cosines(truth, components).tolist(), strict=True))
