"""The states: paths from the inference network, and a filter. Rows are places by lanes."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from phenocourse.sequence.deep import network
from phenocourse.sequence.deep.lanes import Rows
from phenocourse.sequence.deep.network import Shape, Weights, affine, relu, sigmoid, softplus

_LEAST_VARIANCE = 1e-6
_SCORING_STEPS, _LONGEST_STEP = 3, 3.0


class Path(NamedTuple):
    """By row: the state, log p(x | z), the KL term, and log q(z) - log p(z)."""

    states: Any
    fit: Any
    divergence: Any
    surprise: Any


def summaries(w: Weights, rows: Rows) -> Array:
    """A backward gated network. Its gates read the rows alone, so its steps need no product."""
    goes_on = 1 - jnp.roll(rows.is_first, -1, 0)[..., None]
    move = jnp.concatenate([rows.control, jnp.log1p(rows.gap)[..., None]], -1)
    gaps = rows.is_known - rows.weight[..., None]
    reads = jnp.concatenate(
        [jnp.clip(rows.values, -10, 10), gaps, move, jnp.roll(move, -1, 0) * goes_on], -1
    )
    kept = sigmoid(affine(w["keeping"], reads))

    def step(later: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        return (own := row[0] + row[1] * later), own

    new = (1 - kept) * relu(affine(w["candidate"], reads))
    return jax.lax.scan(step, jnp.zeros_like(new[0]), (new, kept * goes_on), reverse=True)[1]


def prior(shape: Shape, w: Weights, before: Array, row: Rows) -> tuple[Array, Array]:
    first, later = (
        network.first_state(shape, w, row.control),
        network.next_state(shape, w, before, row.control, row.gap),
    )
    mean, variance = (
        jnp.where(row.is_first[..., None] > 0, *pair) for pair in zip(first, later, strict=True)
    )
    return mean, variance


def path(shape: Shape, w: Weights, floors: Array, rows: Rows, noise: Array) -> Path:
    """One draw from q(z_t | z_(t-1), rows from t on)."""
    variances, ahead = network.noise_variances(w, floors), summaries(w, rows)
    if shape.inference == "dks":
        states, means, spreads = _by_combining(shape, w, rows, ahead, noise)
        centres, widths = prior(shape, w, jnp.roll(states, 1, 0), rows)
    else:
        states, means, spreads, centres, widths = _by_sharing(
            shape, w, rows, ahead, noise, variances
        )
    fit = network.log_densities(shape, network.emitted(shape, w, states), variances, rows.values)
    narrowing = jnp.log(widths / spreads)
    return Path(
        states,
        (fit * rows.is_known).sum(-1),
        (narrowing + (spreads + (means - centres) ** 2) / widths - 1).sum(-1) * rows.weight / 2,
        (narrowing + (states - centres) ** 2 / widths - noise**2).sum(-1) * rows.weight / 2,
    )


def _by_combining(
    shape: Shape, w: Weights, rows: Rows, ahead: Array, noise: Array
) -> tuple[Array, ...]:
    """The deep Kalman smoother of Krishnan, Shalit and Sontag."""
    size = shape.latent
    from_ahead = affine(w["posterior"], ahead / 2)

    def step(before: Array, given: tuple[Array, ...]) -> tuple[Array, tuple[Array, ...]]:
        control, is_first, known, own = given
        both = jnp.concatenate([before * (1 - is_first[:, None]), control], -1)
        found = known + jnp.tanh(affine(w["combiner"], both)) @ w["posterior"][:-1] / 2
        mean, spread = found[:, :size], softplus(found[:, size:]) + _LEAST_VARIANCE
        return (state := mean + jnp.sqrt(spread) * own), (state, mean, spread)

    return jax.lax.scan(
        step, jnp.zeros_like(noise[0]), (rows.control, rows.is_first, from_ahead, noise)
    )[1]


def _by_sharing(
    shape: Shape, w: Weights, rows: Rows, ahead: Array, noise: Array, variances: Array
) -> tuple[Array, ...]:
    """The transition, times what the network reads, times the row's own markers taken as linear."""
    targets, strengths = jnp.split(affine(w["evidence"], relu(affine(w["reading"], ahead))), 2, -1)
    loadings, precisions = (
        w["emission"][:-1],
        rows.is_known * shape.of_kind("continuous") / variances,
    )
    # Latents that share a marker would each take up all of its miss, so their steps are shortened.
    bounds = precisions @ (jnp.abs(loadings) * jnp.abs(loadings).sum(0)).T

    def step(
        before: Array, given: tuple[Rows, Array, Array, Array, Array, Array, Array]
    ) -> tuple[Array, tuple[Array, ...]]:
        row, target, strength, precision, bound, information, own = given
        centre, width = prior(shape, w, before, row)
        pull = (
            strength * (target - centre)
            + (precision * (row.values - affine(w["emission"], centre))) @ loadings.T
        )
        mean, spread = (
            centre + pull / (1 / width + strength + bound),
            1 / (1 / width + strength + information),
        )
        return (state := mean + jnp.sqrt(spread) * own), (state, mean, spread, centre, width)

    given = (
        rows,
        targets,
        jnp.exp(jnp.clip(strengths, None, 9)),
        precisions,
        bounds,
        precisions @ loadings.T**2,
        noise,
    )
    return jax.lax.scan(step, jnp.zeros_like(noise[0]), given)[1]


@partial(jax.jit, static_argnums=0)
def paths(shape: Shape, w: Weights, floors: Array, rows: Rows, noise: Array) -> Path:
    """Several draws, along a first axis."""
    return jax.vmap(partial(path, shape, w, floors, rows))(noise)


@partial(jax.jit, static_argnums=0)
def filtered(shape: Shape, w: Weights, floors: Array, rows: Rows) -> tuple[Array, Array]:
    """Means and covariances, by an iterated extended Kalman filter."""
    variances, eye = network.noise_variances(w, floors), jnp.eye(shape.latent)
    is_exact = shape.emission == "linear" and set(shape.kinds) == {"continuous"}
    emitted = partial(network.emitted, shape, w)

    def one(before: Array, covariance: Array, row: Rows) -> tuple[Array, Array]:
        centre, width = prior(shape, w, before, row)
        A = jax.jacfwd(lambda z: prior(shape, w, z, row)[0])(before)
        predicted, state = A @ covariance @ A.T + jnp.diag(width), centre
        for _ in range(1 if is_exact else _SCORING_STEPS):
            H = jax.jacfwd(emitted)(state)
            means, information = network.moments(shape, emitted(state), variances)
            misses = (
                (row.values - means)
                * jnp.where(shape.of_kind("continuous"), information, 1)
                * row.is_known
            )
            J = H.T * (information * row.is_known) @ H
            covariance = jnp.linalg.solve(eye + predicted @ J, predicted)
            step = centre + covariance @ (H.T @ misses + J @ (state - centre)) - state
            # A flag or a count far from its mean would make the step overshoot.
            reach = jnp.abs(H @ step * row.is_known * ~shape.of_kind("continuous")).max()
            state = state + step / jnp.maximum(reach / _LONGEST_STEP, 1)
        return state, (covariance + covariance.T) / 2

    def step(
        belief: tuple[Array, Array], row: Rows
    ) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        return (found := jax.vmap(one)(*belief, row)), found

    lanes = rows.gap.shape[1]
    return jax.lax.scan(
        step, (jnp.zeros((lanes, shape.latent)), jnp.tile(eye, (lanes, 1, 1))), rows
    )[1]
