"""The generative model: its transitions and emissions. They take NumPy or JAX arrays."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from phenocourse.sequence.deep.therapy import LINES

Array = Any
# By layer: its weights, with the bias as a last row; or a plain vector.
Weights = dict[str, Array]

MECHANISMS = ("linear", "log cell kill", "treatment response")
LEAST_VARIANCE = 1e-5
# The clock of a line counts in this many usual gaps, so that it is near 1.
_CLOCK = 10.0


@dataclass(frozen=True)
class Shape:
    """All that a compiled step depends on. `kinds` and `owners` are those of the columns."""

    latent: int
    width: int
    emission_width: int
    memory: int
    transition: str
    emission: str
    inference: str
    kinds: tuple[str, ...]
    owners: tuple[int, ...]
    covariates: int
    treatments: int

    def of_kind(self, kind: str) -> np.ndarray:
        return np.array(self.kinds) == kind

    @property
    def controls(self) -> int:
        return self.covariates + self.treatments + (LINES + 1) * (self.transition == "pkpd")

    def control(self, covariates: np.ndarray, doses: np.ndarray, history: np.ndarray) -> np.ndarray:
        """What acts on a move. For the PK/PD transition, it ends with the line and its clock."""
        therapy = [history[:, :1] == np.arange(LINES), history[:, 1:2] / _CLOCK] * (
            self.transition == "pkpd"
        )
        return np.hstack([covariates, doses, *therapy], dtype=np.float32)


def affine(weights: Array, x: Array) -> Array:
    return x @ weights[:-1] + weights[-1]


def relu(x: Array) -> Array:
    return x.__array_namespace__().maximum(x, 0)


def sigmoid(x: Array) -> Array:
    return x.__array_namespace__().tanh(x / 2) / 2 + 0.5


def softplus(x: Array) -> Array:
    xp = x.__array_namespace__()
    return (x + (size := xp.abs(x))) / 2 + xp.log1p(xp.exp(-size))


def first_state(shape: Shape, w: Weights, control: Array) -> tuple[Array, Array]:
    """Its mean and variance."""
    return affine(w["first"], control[..., : shape.covariates]), softplus(
        w["first spread"]
    ) + LEAST_VARIANCE


def next_state(
    shape: Shape, w: Weights, z: Array, control: Array, gap: Array
) -> tuple[Array, Array]:
    """Its mean and variance. Over an unusual gap, each latent relaxes at its own rate."""
    xp = z.__array_namespace__()
    both = xp.concatenate([z, control], axis=-1)
    change, spread = affine(w["linear"], both), w["spread"]
    if shape.transition == "gated":
        hidden = relu(affine(w["hidden"], both))
        half = hidden.shape[-1] // 2
        gate, proposal = (
            sigmoid(affine(w["gate"], hidden[..., :half])),
            affine(w["proposal"], hidden[..., half:]),
        )
        change, spread = (
            (1 - gate) * change + gate * (proposal - z),
            spread + relu(proposal) @ w["more spread"],
        )
    elif shape.transition == "pkpd":
        change, spread = change + sum(effects(w, z, control)), spread + both @ w["more spread"]
    rate, gap = softplus(w["relaxation"]) + 1e-3, gap[..., None]
    share = xp.expm1(-rate * gap) / xp.expm1(-rate)
    noise_share = xp.expm1(-2 * rate * gap) / xp.expm1(-2 * rate)
    return z + share * change, noise_share * (softplus(spread) + LEAST_VARIANCE) + 1e-6


def mechanisms(w: Weights, z: Array, control: Array) -> tuple[Array, list[Array]]:
    """The state as they see it, and each one's proposal."""
    xp = z.__array_namespace__()
    y, clock, line = affine(w["seen"], z), control[..., -1:], control[..., -1 - LINES : -1]
    kill = xp.tanh(affine(w["kill"], control[..., :-1])) * xp.exp(-2 * sigmoid(w["fading"]) * clock)
    size, switch = (
        affine(w["response"], xp.concatenate([y, control[..., :-1]], axis=-1)),
        softplus(affine(w["switch"], line)),
    )
    rise, fall = (_CLOCK * sigmoid(affine(w[name], line)) for name in ("rise", "fall"))
    # These make the response start at zero, and have no jump.
    start = -size * sigmoid(-rise * switch / 2)
    height = (size + 2 * start - w["lasting"]) / sigmoid(fall * switch / 2)
    response = xp.where(
        clock <= switch,
        start + size * sigmoid(rise * (clock - switch / 2)),
        w["lasting"] + height * sigmoid(-fall * (clock - 1.5 * switch)),
    )
    growth = sigmoid(w["growth"]) * xp.log(y**2 + 1e-3)
    return y, [y * xp.tanh(affine(w["dose"], control)), y * (1 - growth - kill), response]


def attended(w: Weights, z: Array, control: Array) -> tuple[list[Array], list[Array]]:
    """For each mechanism: its weight in each latent, and its value."""
    xp, (y, proposals) = z.__array_namespace__(), mechanisms(w, z, control)
    query = affine(w["query"], y) / z.shape[-1] ** 0.5
    scores = [xp.exp(xp.clip(query * affine(w["key"], own), -20, 20)) for own in proposals]
    total = sum(scores)
    return [own / total for own in scores], [affine(w["value"], own) for own in proposals]


def effects(w: Weights, z: Array, control: Array) -> list[Array]:
    """What each mechanism adds to the next state."""
    return [
        (weight * value) @ w["effect"]
        for weight, value in zip(*attended(w, z, control), strict=True)
    ]


def emitted(shape: Shape, w: Weights, z: Array) -> Array:
    """For each column: a mean, a logit, or the log of a rate or of a category's chance."""
    xp, found = z.__array_namespace__(), affine(w["emission"], z)
    if shape.emission == "nonlinear":
        found = (
            found
            + relu(affine(w["second layer"], relu(affine(w["first layer"], z)))) @ w["last layer"]
        )
    if (is_class := shape.of_kind("categorical")).any():
        same = (np.equal.outer(shape.owners, shape.owners)).astype(np.float32)
        found = xp.where(is_class, xp.clip(found, -30, 30), found)
        found = found - is_class * xp.log(xp.exp(found * is_class) @ same)
    return found


def noise_variances(w: Weights, floors: Array) -> Array:
    return softplus(w["noise"]) + floors


def moments(shape: Shape, emissions: Array, variances: Array) -> tuple[Array, Array]:
    """Each column's mean, and the information in a value."""
    xp, is_normal = emissions.__array_namespace__(), shape.of_kind("continuous")
    chances, rates = sigmoid(emissions), xp.exp(xp.clip(emissions, None, 12))
    means = xp.where(is_normal, emissions, xp.where(shape.of_kind("binary"), chances, rates))
    return means, xp.where(
        is_normal, 1 / variances, xp.where(shape.of_kind("binary"), chances * (1 - chances), rates)
    )


def log_densities(shape: Shape, emissions: Array, variances: Array, values: Array) -> Array:
    """Without a count's factorial."""
    xp = emissions.__array_namespace__()
    kinds: dict[str, Callable[[], Array]] = {
        "continuous": lambda: (
            -((values - emissions) ** 2 / variances + xp.log(2 * np.pi * variances)) / 2
        ),
        "binary": lambda: values * emissions - softplus(emissions),
        "count": lambda: values * emissions - xp.exp(xp.clip(emissions, None, 12)),
        "categorical": lambda: values * emissions,
    }
    return sum(logs() * shape.of_kind(kind) for kind, logs in kinds.items() if kind in shape.kinds)
