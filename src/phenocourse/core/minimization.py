"""L-BFGS for the regressions, with convergence judged by the gradient."""

from collections.abc import Callable

import numpy as np
from scipy.optimize import minimize

# In standard deviations of the score: the solution is about this many standard errors from optimal.
_SCORE_TOLERANCE = 0.05


def minimize_loss(
    objective: Callable[[np.ndarray], tuple[float, np.ndarray]],
    start: np.ndarray,
    observation_count: int,
) -> tuple[np.ndarray, bool]:
    """Return the minimiser of a negative log-likelihood, and whether its gradient is near zero.

    SciPy's `success` is not used: it is also true when a collapsed step leaves the loss unchanged.

    Parameters
    ----------
    objective : callable
        Returns the total loss and its gradient, for weights of standardised inputs.
    start : ndarray
        Initial weights.
    observation_count : int
        Number of informative observations, which sets the scale of the gradient.
    """
    scale = max(observation_count, 1)

    def compute_mean_loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        loss, gradient = objective(weights)
        return loss / scale, gradient / scale

    result = minimize(compute_mean_loss, start, jac=True, method="L-BFGS-B", tol=1e-10)
    is_stationary = np.abs(result.jac).max() * np.sqrt(scale) <= _SCORE_TOLERANCE
    return result.x, bool(np.isfinite(result.fun) and is_stationary)
