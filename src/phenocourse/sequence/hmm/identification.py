"""Which parameters of a hidden Markov model the training data identifies."""

import numpy as np

from phenocourse.sequence.hmm.engine import Chain

# Of a log rate or ratio. Beyond it, a 95% interval spans a factor of over 350.
MAX_STANDARD_ERROR = 1.5
# Of the posterior precision of an effect.
_MAX_PRIOR_SHARE = 0.5
# That of a log rate under its prior alone.
_FLAT_VARIANCE = 1e3


def compute_edge_covariance(chain: Chain) -> np.ndarray:
    """Return the covariance of the edges' weights or, if there is none, a diagonal lower bound.

    It is zero for a model file that holds neither, so that every parameter counts as identified.
    """
    covariance, min_variances, _ = chain.uncertainty
    if covariance.size:
        # A variance that is not positive comes from a direction in which the likelihood is flat.
        is_flat = ~(covariance.diagonal() > 0)
        return np.where(is_flat | is_flat[:, None], np.diag(_FLAT_VARIANCE * is_flat), covariance)
    if min_variances is None:
        return np.zeros((chain.parameters.edges.size,) * 2)
    return np.diag(min_variances.ravel())


def find_identified_rates(chain: Chain) -> np.ndarray:
    """Return whether each edge's rate or, in discrete time, its probability is identified."""
    variances, transitions = _compute_edge_variances(chain)[:, 0], chain.form.transitions
    is_identified: np.ndarray = variances <= MAX_STANDARD_ERROR**2
    if transitions.is_continuous:
        return is_identified
    # A probability near zero is an estimate, provided that its state was occupied.
    source = transitions.edges[0]
    return np.isin(source, source[is_identified])


def find_identified_effects(chain: Chain) -> np.ndarray:
    """Return whether each effect is identified, as moves to another state by inputs."""
    variances, transitions = _compute_edge_variances(chain)[:, 1:], chain.form.transitions
    source, target = transitions.edges
    if not transitions.is_continuous:
        # The ratio is of the odds of moving against staying.
        variances = np.maximum(variances, variances[source == target][source])
    max_variance = min(MAX_STANDARD_ERROR**2, _MAX_PRIOR_SHARE / transitions.ridge)
    is_identified: np.ndarray = variances[source != target] <= max_variance
    return is_identified


def _compute_edge_variances(chain: Chain) -> np.ndarray:
    return compute_edge_covariance(chain).diagonal().reshape(chain.parameters.edges.shape)
