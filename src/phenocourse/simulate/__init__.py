"""Cohorts with a known truth."""

from phenocourse.core.matching import factor_match, matched_cosines
from phenocourse.simulate.courses import Courses, medicated, pkpd
from phenocourse.simulate.horizons import Progression, progression
from phenocourse.simulate.icu import icu
from phenocourse.simulate.large import large
from phenocourse.simulate.paths import Paths, paths
from phenocourse.simulate.planted import planted
from phenocourse.simulate.staged import Staged, staged
from phenocourse.simulate.tensor import PlantedTensor, tensor
from phenocourse.simulate.treated import Treated, claims, confounded, tumour
from phenocourse.simulate.truth import Simulation

__all__ = [
    "Courses",
    "Paths",
    "PlantedTensor",
    "Progression",
    "Simulation",
    "Staged",
    "Treated",
    "claims",
    "confounded",
    "factor_match",
    "icu",
    "large",
    "matched_cosines",
    "medicated",
    "paths",
    "pkpd",
    "planted",
    "progression",
    "staged",
    "tensor",
    "tumour",
]
