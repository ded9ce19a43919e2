"""One status for a sequence model, whose dynamics, hazard and outcome heads are fitted in turn."""

from collections.abc import Sequence

from phenocourse.core.ascent import AscentResult
from phenocourse.core.regression import Regression
from phenocourse.core.training import FitResult
from phenocourse.sequence.hazard import Hazard


def combine_status(
    result: AscentResult | FitResult, hazard: Hazard | None, heads: Sequence[Regression]
) -> AscentResult | FitResult:
    """Return `result`, marked as stalled if the hazard or an outcome head did not converge.

    Parameters
    ----------
    result : AscentResult or FitResult
        Result of fitting the dynamics. A failure of its own takes precedence.
    hazard : Hazard or None
        Fitted hazard of the cohort's event.
    heads : sequence of Regression
        Fitted regression of each outcome.
    """
    if not result.converged:
        return result
    if hazard and not hazard.converged:
        component = "the event's hazard"
    elif not all(head.converged for head in heads):
        component = "an outcome's regression"
    else:
        return result
    return result.mark_stalled(
        f"the optimiser of {component} stopped at a non-zero gradient. Check the inputs for "
        "extreme values."
    )
