"""The uncertainty of the rates, by supplemented EM.

EM's own Jacobian is the share of the information that the hidden states take away.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from phenocourse.core.ascent import flat, shaped
from phenocourse.core.progress import progress_bar
from phenocourse.running.checkpoints import Stage
from phenocourse.running.parts import Parts
from phenocourse.sequence.hmm.block import Block
from phenocourse.sequence.hmm.form import Form, Parameters, Sums, sums_of
from phenocourse.sequence.hmm.transitions import Flows

_NUDGE = 1e-5
# Nudges in one pass, which may have to read every part.
_AT_ONCE = 16


class Uncertainty(NamedTuple):
    """How well the training data determines the parameters.

    Attributes
    ----------
    covariance : ndarray
        Of the edges' weights. It is empty where there are no intervals.
    min_variances : ndarray or None
        Edges by inputs: the weights' variances if every path had been observed.
    is_mean_estimated : ndarray of bool or None
        States by emission columns: False where a mean was replaced by the cohort's.
    """

    covariance: np.ndarray
    min_variances: np.ndarray | None
    is_mean_estimated: np.ndarray | None


def compute_min_variances(form: Form, parameters: Parameters, flows: Flows) -> np.ndarray:
    """Return the variances of the edges' weights from the complete-data information in `flows`."""
    information = form.transitions.information(parameters.edges, flows)[1]
    return np.linalg.inv(information).diagonal(axis1=1, axis2=2).copy()


def edge_covariance(
    form: Form, parameters: Parameters, parts: Parts[list[Block]], progress: bool | None
) -> np.ndarray:
    """The edges' block of the inverse Hessian. It is empty after Ctrl-C."""
    point, stage = flat(parameters), Stage()
    slopes: list[np.ndarray] = stage.saved or []
    try:
        sums = form.summed(parameters, parts)[0]
        centre = flat(form.updated(parameters, sums))
        # EM sets a parameter that the form has no use for to zero.
        used = np.flatnonzero((point != 0) | (centre != 0))
        with progress_bar("Intervals", len(used) - len(slopes), "parameters", progress) as advance:
            for at in range(len(slopes), len(used), _AT_ONCE):
                nudged = [
                    shaped(point + _NUDGE * (np.arange(len(point)) == j), parameters)
                    for j in used[at : at + _AT_ONCE]
                ]
                for pair in zip(nudged, parts.sum(partial(_sums_at, nudged)), strict=True):
                    slopes.append((flat(form.updated(*pair)) - centre) / _NUDGE)
                    advance()
                stage.offer(slopes.copy)
    except KeyboardInterrupt:
        if not stage.survives_interruption(slopes.copy, True):
            raise
        return np.empty((0, 0))
    jacobian = np.zeros((len(point), len(point)))
    jacobian[:, used] = np.transpose(slopes)
    own = slice(parameters.start.size, parameters.start.size + parameters.edges.size)
    growth = np.linalg.pinv(np.eye(len(point)) - jacobian, rcond=1e-12)[own, own]
    complete = np.linalg.inv(form.transitions.information(parameters.edges, sums.flows)[1])
    found = np.einsum(
        "iea,eab->ieb", growth.reshape(-1, *parameters.edges.shape), complete
    ).reshape(growth.shape)
    return (found + found.T) / 2


def _sums_at(points: list[Parameters], blocks: list[Block]) -> tuple[Sums, ...]:
    return tuple(sums_of(point, blocks) for point in points)
