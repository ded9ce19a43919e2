"""The limits beyond which the values of an input are outside its training range."""

import numpy as np
import scipy

from phenocourse.core.input_contract import InputContract

# Fewer people than this are judged as individuals, and not as a population.
MIN_POPULATION = 10
# The limits lie at the first normal score for a large cohort, and at the sum for one person.
_POPULATION_SCORE, _INDIVIDUAL_EXTRA_SCORE = 2.33, 2.3
# One person's limits are at least a factor from 2 to 3 beyond a positive range; the factor is
# lower for a narrow range, such as that of temperature. Any other range gains this many widths.
_MAX_INDIVIDUAL_FACTOR, _INDIVIDUAL_WIDTHS = 3.0, 10.0


def compute_limits(contract: InputContract, people: np.ndarray) -> np.ndarray:
    """Return the lower and upper limit for each input's typical value among this many `people`.

    Each end of the training range is extrapolated from the median, as a normal tail would be, to a
    score that falls as `people` grows. A positive input is extrapolated on the log scale. The
    limits for individuals also enclose the most extreme training people, with a margin.
    """
    low, median, high, scarcity = contract.low, contract.median, contract.high, people**-0.5
    score = _POPULATION_SCORE + _INDIVIDUAL_EXTRA_SCORE * scarcity
    excess = score / -scipy.special.ndtri(contract.tail) - 1
    is_individual = people < MIN_POPULATION
    outer_low = np.where(is_individual, np.fmin(low, contract.outer_low), low)
    outer_high = np.where(is_individual, np.fmax(high, contract.outer_high), high)
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        ratio = np.where(low > 0, high / low, np.inf)
        min_factor = np.minimum(1 + ratio, _MAX_INDIVIDUAL_FACTOR) ** scarcity
        lower_factor, upper_factor = (
            np.maximum(side, np.sqrt(np.nan_to_num(ratio, posinf=1))) ** excess
            for side in (median / low, high / median)
        )
        width = np.where(high > low, outer_high - outer_low, np.inf)
        margin = width * (excess / 2 + _INDIVIDUAL_WIDTHS / people)
        lower = np.minimum(low / lower_factor, outer_low / min_factor)
        upper = np.maximum(high * upper_factor, outer_high * min_factor)
    return np.array(
        [
            np.where(outer_low > 0, lower, outer_low - margin),
            np.where((low >= 0) & (median > 0), upper, outer_high + margin),
        ]
    )
