"""Whether other people would have given the same order and the same branches."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from phenocourse.staging.pseudotime.ordering import Ordering, Samples, rank_correlation
from phenocourse.staging.pseudotime.settings import PseudotimeSettings


def bootstrap_agreement(
    samples: Samples,
    ordering: Ordering,
    settings: PseudotimeSettings,
    rng: np.random.Generator,
    advance: Callable[[], object],
) -> np.ndarray:
    """For each refit to resampled people: the agreement of order and of branches, and its ends.

    Agreement is on the people that the refit did not see. A refit that fails has none.
    """
    found, people = np.zeros((settings.refits, 3)), samples.person.max() + 1
    own, roots = ordering.place(samples.values), samples.roots
    for line in found:
        copies = np.bincount(rng.integers(people, size=people), minlength=people)[samples.person]
        drawn = samples.rows(np.repeat(np.arange(len(copies)), copies))
        drawn = replace(drawn, roots=roots[rng.integers(max(len(roots), 1), size=len(roots))])
        if (is_left := copies == 0).any() and (refit := Ordering.fit(drawn, settings)):
            other = refit.place(samples.values[is_left])
            order = rank_correlation(own.pseudotime[is_left], other.pseudotime)
            line[:] = (
                order if len(roots) else abs(order),
                _adjusted_rand(own.branch[is_left], other.branch),
                refit.curve.ends,
            )
        advance()
    return found


def _adjusted_rand(one: np.ndarray, other: np.ndarray) -> float:
    from sklearn.metrics import adjusted_rand_score

    return float(adjusted_rand_score(one, other))
