"""Which features change along the path. Each is tested on an ordering that was made without it."""

from collections.abc import Callable

import numpy as np
import scipy

from phenocourse.staging.pseudotime.curve import Places
from phenocourse.staging.pseudotime.ordering import Ordering, Samples
from phenocourse.staging.pseudotime.settings import PseudotimeSettings

FOLDS = 5
# The far tail of the test is wrong if a few people can decide it.
_FEWEST_PEOPLE, _SMALLEST_BRANCH = 20, 0.15


def cross_fitted_tests(
    samples: Samples,
    owners: np.ndarray,
    pseudotime: np.ndarray,
    settings: PseudotimeSettings,
    advance: Callable[[], object],
) -> np.ndarray:
    """For each column: its correlation, share explained and p-value, or NaN if it has no test.

    The columns of one of the `owners` stay together. The model's `pseudotime` gives signs alone.
    """
    found = np.full((len(owners), 3), np.nan)
    owner = np.unique(owners, return_inverse=True)[1]
    fold = owner % FOLDS
    # A person's rows are not independent, so each gives one. The discoveries depend on no seed.
    shuffled = np.random.default_rng(0).permutation(len(samples.person))
    rows = shuffled[np.unique(samples.person[shuffled], return_index=True)[1]]
    for number in range(FOLDS):
        is_held = fold == number
        others = samples.columns(~is_held)
        if is_held.any() and (ordering := Ordering.fit(others, settings)):
            placed = rows[~np.isnan(others.values[rows]).all(1)]
            places = ordering.place(others.values[placed])
            found[is_held] = spline_tests(samples.values[placed][:, is_held], places)
            if (places.pseudotime - places.pseudotime.mean()) @ pseudotime[placed] < 0:
                found[is_held, 0] *= -1
        advance()
    return found


def spline_tests(values: np.ndarray, places: Places) -> np.ndarray:
    """F tests of a smooth change against none. They use ranks, so any distribution will do."""
    is_known = values == values
    people = is_known.sum(0)
    ranks = scipy.stats.rankdata(values, axis=0, nan_policy="omit")
    ranks = np.where(is_known, ranks - (people + 1) / 2, 0)
    basis = _basis(places)
    size = basis.shape[1]
    pairs = (basis[:, :, None] * basis[:, None]).reshape(-1, size**2)
    gram, moments = (is_known.T @ pairs).reshape(-1, size, size), ranks.T @ basis
    inverse = np.linalg.pinv(gram, rtol=1e-10, hermitian=True)
    terms = np.linalg.matrix_rank(gram, rtol=1e-10, hermitian=True) - 1
    total, spare = np.square(ranks).sum(0), people - terms - 1
    commonest = scipy.stats.mode(np.where(is_known, ranks, np.nan), nan_policy="omit").count
    is_tested = (people >= _FEWEST_PEOPLE) & (terms > 0)
    is_tested &= people - commonest >= np.minimum(_FEWEST_PEOPLE, people / 3)
    with np.errstate(divide="ignore", invalid="ignore"):
        left = (1 - np.einsum("ji,jik,jk->j", moments, inverse, moments) / total).clip(0, 1)
        p_values = scipy.special.betainc(spare / 2, terms / 2, left)
        spread = gram[:, 1, 1] - gram[:, 0, 1] ** 2 / people
        correlation = moments[:, 1] / np.sqrt(total * spread)
        found = np.c_[correlation, 1 - left * (people - 1) / spare, p_values]
    return np.where(is_tested[:, None], found, np.nan)


def _basis(places: Places) -> np.ndarray:
    """A constant, a natural cubic spline with 3 degrees of freedom, and a slope for each branch."""
    time = scipy.stats.rankdata(places.pseudotime) / len(places.pseudotime)
    knots = np.linspace(0, 1, 4)
    cubics = (time[:, None] - knots[:-1]).clip(0) ** 3 / (1 - knots[:-1])
    sizes = np.bincount(places.branch)
    large = np.flatnonzero(sizes >= max(_FEWEST_PEOPLE, _SMALLEST_BRANCH * len(time)))
    slopes = [
        (time - time[is_on].min()) * is_on
        for is_on in (places.branch == branch for branch in large[large > 1])
    ]
    return np.column_stack([np.ones(len(time)), time, cubics[:, :2] - cubics[:, 2:], *slopes])


def q_values(p_values: np.ndarray) -> np.ndarray:
    """Benjamini and Yekutieli's, as each test's order is made from the other tests' features."""
    found, is_tested = p_values.copy(), p_values == p_values
    if is_tested.any():
        found[is_tested] = scipy.stats.false_discovery_control(p_values[is_tested], method="by")
    return found
