"""Shapley values of a head's logits, over phenotypes, covariates and time."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from phenocourse.tensor.multipar.batches import Inputs
from phenocourse.tensor.multipar.network import Network, Parameters, Scales, head_logits, read

_ORDER_PAIRS = 4


class Coalitions:
    """Players join in a few fixed orders, each beside its reverse.

    The gains along any order add up to the logit exactly. Their mean is the exact Shapley value
    for a head with no interactions beyond pairs, and an estimate of it for any other.
    """

    def __init__(self, rank: int, covariate_owners: np.ndarray, covariates: int) -> None:
        players = rank + covariates + 1
        rng = np.random.default_rng(0)
        turns = np.array([rng.permutation(players) for _ in range(_ORDER_PAIRS)])
        self._turns = np.concatenate([turns, players - 1 - turns])
        joined = self._turns[:, None, :] < np.arange(players + 1)[:, None]
        shown = joined.reshape(-1, players).astype(np.float32)
        self.masks = shown[:, :rank], shown[:, rank + covariate_owners], shown[:, -1]

    def contributions(self, logits: np.ndarray) -> np.ndarray:
        """Coalitions by records by outputs, to records by outputs by (intercept, then players)."""
        paths = logits.astype(float).reshape(len(self._turns), -1, *logits.shape[1:])
        gains = np.take_along_axis(np.diff(paths, axis=1), self._turns[:, :, None, None], axis=1)
        return np.moveaxis(np.concatenate([paths[0, :1], gains.mean(0)]), 0, -1)


@partial(jax.jit, static_argnums=0)
def coalition_logits(
    network: Network,
    parameters: Parameters,
    scales: Scales,
    inputs: Inputs,
    masks: tuple[Array, Array, Array],
) -> Array:
    """All the tasks' outputs under each mask; a dynamic task's are those of the last row."""
    _, reading = read(network, parameters, inputs)
    last = jnp.arange(len(inputs.present)), jnp.maximum(inputs.present.sum(1).astype(int) - 1, 0)

    def under(shown: tuple[Array, Array, Array]) -> Array:
        logits = [
            each.mean(0)
            for each in head_logits(network, parameters.heads, scales, reading, inputs, shown)
        ]
        return jnp.concatenate([one[last] if one.ndim == 3 else one for one in logits], axis=-1)

    return jax.lax.map(under, masks)
