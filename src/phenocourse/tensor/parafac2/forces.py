"""The slope of a positive loss in the model, as a `pull` down less a `push` up.

Scaling a factor by their ratio lowers the loss and keeps the factor positive, as NMF does.
"""

from collections.abc import Iterator

import numpy as np

from phenocourse.cohort.shard import Matrix, dense
from phenocourse.core.losses import LOSSES, POISSON, partly_recorded
from phenocourse.tensor.parafac2.kernels import runs
from phenocourse.tensor.parafac2.slices import Slices
from phenocourse.tensor.parafac2.terms import Terms

_LEAST_RATE = 1e-10


def forces_on_rows(
    slices: Slices, terms: Terms, rows: np.ndarray, V: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    real = rows[slices.layout.real]
    pulls, pushes = np.empty((2, *real.shape))
    for part, pull, push, _ in _forces(slices, terms, real, V, False):
        pulls[part], pushes[part] = V.sum(0) if pull is None else pull @ V, push @ V
    return slices.layout.extended(pulls), slices.layout.extended(pushes)


def forces_on_phenotypes(
    slices: Slices, terms: Terms, rows: np.ndarray, V: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float]:
    """The loss comes too."""
    real, total = rows[slices.layout.real], 0.0
    pulls, pushes = np.zeros((2, *V.shape))
    for part, pull, push, loss in _forces(slices, terms, real, V, True):
        pulls += real[part].sum(0) if pull is None else pull.T @ real[part]
        pushes += push.T @ real[part]
        total += loss
    return pulls, pushes, total


def _forces(
    slices: Slices, terms: Terms, rows: np.ndarray, V: np.ndarray, with_loss: bool
) -> Iterator[tuple[slice, np.ndarray | None, Matrix, float]]:
    """By runs of rows, so that sparse data is never dense as a whole. A pull of None is all 1."""
    loss = partly_recorded(terms.recorded) if terms.prior else LOSSES[terms.loss]
    if loss is POISSON and slices.is_sparse:
        x, m = slices.values.data, slices.at_non_zeros(rows, V) + _LEAST_RATE
        total = with_loss and (loss.deviance(x, m) - m).sum() + rows.sum(0) @ V.sum(0)
        yield slice(None), None, slices.like_non_zeros(1 - loss.slope(x, m)), float(total)
        return
    columns = V.T.astype(np.float32, "C")
    for part in runs(len(rows), len(V)):
        x = dense(slices.values[part]).astype(np.float32, copy=False)
        m = rows[part].astype(np.float32) @ columns + _LEAST_RATE
        known = np.ones(1, bool) if slices.known is None else slices.known[part]
        # With a prior, the slope at a zero fades as the rate grows, and steps divided by it run
        # away.
        pull = known * np.asarray(LOSSES[terms.loss].slope(np.zeros_like(x), m))
        push = (pull - known * np.asarray(loss.slope(x, m))).clip(0)
        losses = known * np.asarray(loss.deviance(x, m) if with_loss else 0)
        yield part, pull, push, float(losses.sum(dtype=float))
