"""Whether phenotypes recur: two fits to disjoint halves of the people, compared."""

from dataclasses import replace
from functools import partial
from numbers import Integral

import numpy as np

from phenocourse.cohort import Cohort
from phenocourse.core.matching import best_matches, cosines
from phenocourse.errors import InputError
from phenocourse.running.spreading import spread
from phenocourse.tensor.base import FactorModel

_FEWEST_PEOPLE = 10


def halves(cohort: Cohort, rng: np.random.Generator) -> tuple[Cohort, Cohort]:
    if not isinstance(cohort, Cohort) or len(set(cohort.persons)) < _FEWEST_PEOPLE:
        raise InputError(
            f"Comparing halves needs a Cohort of at least {_FEWEST_PEOPLE} people. Add data, or "
            "give the rank yourself."
        )
    return cohort.split(0.5, int(rng.integers(2**31)))


def likeness(one: FactorModel, other: FactorModel) -> np.ndarray:
    """Absolute cosines between phenotypes. Rows are matched by name: a half may lack a category."""
    names = {name: row for row, name in enumerate(dict.fromkeys(one.columns_ + other.columns_))}
    first, second = (np.zeros((len(names), model.rank_)) for model in (one, other))
    for V, model in ((first, one), (second, other)):
        V[[names[name] for name in model.columns_]] = model.components_
    return np.abs(cosines(first, second))


def phenotype_stability(model: FactorModel, cohort: Cohort, repeats: int) -> np.ndarray:
    """The weakest link among a phenotype and its matches in the two halves, averaged over splits.

    Each half shares data with the model, so likeness to the model alone would flatter it.
    """
    if not (isinstance(repeats, Integral) and repeats >= 1):
        raise InputError(f"repeats must be a whole number from 1, not {repeats!r}.")
    rng, scores = np.random.default_rng(model.random_state), []
    as_fitted = replace(model).set_params(**model._settled_params())
    parts = (half for _ in range(repeats) for half in halves(cohort, rng))
    fits = spread(
        partial(as_fitted._fitted_to_half, model.rank_), parts, workers=not cohort.is_stored
    )
    for one, other in zip(fits[::2], fits[1::2], strict=True):
        (in_one, to_one), (in_other, to_other) = (
            best_matches(likeness(model, half)) for half in (one, other)
        )
        scores.append(np.min([to_one, to_other, likeness(one, other)[in_one, in_other]], axis=0))
    return np.mean(scores, axis=0)
