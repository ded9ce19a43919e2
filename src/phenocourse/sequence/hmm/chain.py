"""Forward-backward and Viterbi. Arrays are states by packed rows.

`moves` are transition matrices, and `kind` says which one leads to each of the later rows.
"""

from typing import NamedTuple

import numpy as np

from phenocourse.sequence.packing import Packed, adder_of

# If every move is at least this likely, nothing that underflows can matter later.
_SAFE = 1e-100
_LOWEST = -1e300


class Posterior(NamedTuple):
    """`evidence` is each row's log-likelihood given those before; `pairs` count moves by kind."""

    evidence: np.ndarray
    states: np.ndarray
    pairs: np.ndarray


def posterior(
    packed: Packed,
    start: np.ndarray,
    moves: np.ndarray,
    kind: np.ndarray,
    logs: np.ndarray,
    smooth: bool = True,
) -> Posterior:
    """From the `logs` of the emissions, which are overwritten. Unless `smooth`, it filters."""
    if min(moves.min(initial=1), start.min()) > _SAFE:
        return _by_products(packed, start, moves, kind, logs, smooth)
    with np.errstate(divide="ignore", invalid="ignore"):
        return _in_logs(packed, start, moves, kind, logs, smooth)


def _by_products(
    packed: Packed,
    start: np.ndarray,
    moves: np.ndarray,
    kind: np.ndarray,
    logs: np.ndarray,
    smooth: bool,
) -> Posterior:
    top, skip = logs.max(0, initial=_LOWEST), packed.first.stop
    logs -= top
    # Subnormal numbers are slow, and as good as zero.
    states = np.exp(np.maximum(logs, -460, out=logs), out=logs)
    predicted, totals = np.empty_like(states), np.empty(len(top))

    def moved(chances: np.ndarray, rows: slice, onward: bool) -> np.ndarray:
        if len(moves) == 1:
            return (moves[0].T if onward else moves[0]) @ chances
        own, lines = (
            moves[kind[rows.start - skip : rows.stop - skip]],
            np.ascontiguousarray(chances.T),
        )
        return np.einsum("nj,njk->nk" if onward else "nk,njk->nj", lines, own).T

    for now, before in [(packed.first, None), *packed.steps]:
        predicted[:, now] = (
            start[:, None] if before is None else moved(states[:, before], now, True)
        )
        own = states[:, now]
        own *= predicted[:, now]
        own /= own.sum(0, out=totals[now])
    pairs = np.zeros_like(moves)
    filtered = states.take(packed.earlier, axis=1) if smooth and len(moves) > 1 else None
    for now, before in packed.steps[::-1] if smooth else ():
        gains = np.divide(states[:, now], predicted[:, now], out=predicted[:, now])
        if filtered is None:
            pairs[0] += states[:, before] @ gains.T
        states[:, before] *= moved(gains, now, False)
    if filtered is not None:
        gains = np.ascontiguousarray(predicted[:, packed.later].T)
        pairs = np.stack([adder_of(kind, len(moves), own) @ gains for own in filtered], axis=1)
    return Posterior(np.where(top > _LOWEST, top + np.log(totals), -np.inf), states, pairs * moves)


def _in_logs(
    packed: Packed,
    start: np.ndarray,
    moves: np.ndarray,
    kind: np.ndarray,
    logs: np.ndarray,
    smooth: bool,
) -> Posterior:
    """With zeros in a matrix, a state far below the smallest number can be all that is left."""
    size, skip = len(start), packed.first.stop
    log_moves, evidence = _logs_by_kind(moves), np.empty(logs.shape[1])
    # For each later row: the chance of each state before it, given its own.
    back = np.empty((size, size, logs.shape[1] - skip))
    for now, before in [(packed.first, None), *packed.steps]:
        own = logs[:, now]
        if before is None:
            own += np.log(start)[:, None]
        else:
            later = slice(now.start - skip, now.stop - skip)
            paths = np.add(
                logs[:, None, before], _of_rows(log_moves, kind[later]), out=back[..., later]
            )
            own += _normalised(paths)
        evidence[now] = _normalised(own.copy())
        own -= evidence[now]
    states = np.exp(logs, out=logs)
    if not smooth:
        return Posterior(evidence, states, np.zeros_like(moves))
    for now, before in packed.steps[::-1]:
        paths = back[..., now.start - skip : now.stop - skip]
        paths *= states[:, now]
        paths.sum(1, out=states[:, before])
    pairs = (
        back.sum(2)[None]
        if len(moves) == 1
        else adder_of(kind, len(moves)) @ back.reshape(size * size, -1).T
    )
    return Posterior(evidence, states, pairs.reshape(moves.shape))


def likeliest(
    packed: Packed, start: np.ndarray, moves: np.ndarray, kind: np.ndarray, logs: np.ndarray
) -> np.ndarray:
    """Each row's state on its record's most likely path."""
    with np.errstate(divide="ignore"):
        log_moves, skip = _logs_by_kind(moves), packed.first.stop
        logs[:, packed.first] += np.log(start)[:, None]
    came_from = np.empty(logs.shape, np.int8)
    for now, before in packed.steps:
        paths = logs[:, None, before] + _of_rows(
            log_moves, kind[now.start - skip : now.stop - skip]
        )
        came_from[:, now] = paths.argmax(0)
        logs[:, now] += paths.max(0)
    path = logs.argmax(0)
    for now, before in packed.steps[::-1]:
        path[before] = came_from[path[now], np.arange(now.start, now.stop)]
    return path


def _logs_by_kind(moves: np.ndarray) -> np.ndarray:
    return np.log(np.ascontiguousarray(moves.transpose(1, 2, 0)))


def _of_rows(log_moves: np.ndarray, kind: np.ndarray) -> np.ndarray:
    return log_moves if log_moves.shape[2] == 1 else log_moves.take(kind, axis=2)


def _normalised(logs: np.ndarray) -> np.ndarray:
    """Turn logs into shares along the first axis, in place, and return the log of their total."""
    top = logs.max(0, initial=_LOWEST)
    logs -= top
    np.exp(np.maximum(logs, -300, out=logs), out=logs)
    totals = logs.sum(0)
    logs /= totals
    return np.where(top > _LOWEST, top + np.log(totals), -np.inf)
