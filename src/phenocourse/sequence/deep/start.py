"""Starting weights: a slow random walk, read out linearly, with the networks all but silent."""

import numpy as np

from phenocourse.cohort.shard import Shard, carried_forward
from phenocourse.sequence.deep.network import Shape, Weights
from phenocourse.sequence.deep.therapy import LINES


def first_weights(shape: Shape, visits: Shard, rng: np.random.Generator) -> Weights:
    """`visits` have the modelled columns alone."""
    size, columns, both = shape.latent, len(shape.kinds), shape.latent + shape.controls

    def plain(inputs: int, outputs: int, gain: float = 1.0) -> np.ndarray:
        return rng.normal(0, gain / np.sqrt(max(inputs, 1)), (inputs, outputs))

    def layer(
        inputs: int, outputs: int, gain: float = 1.0, bias: float | np.ndarray = 0.0
    ) -> np.ndarray:
        return np.vstack([plain(inputs, outputs, gain), np.zeros(outputs) + bias])

    # Some latents start slow, and some quick.
    fading = (
        np.where(np.arange(size) < columns, 0.03, 0.3)
        if "continuous" in shape.kinds
        else np.geomspace(0.03, 0.6, size)
    )
    w = {
        "first": layer(shape.covariates, size, 0),
        "first spread": np.full(size, 0.5),
        "linear": -np.eye(both + 1, size) * fading,
        "spread": np.log(2 * fading),
        "relaxation": np.log(3 * fading),
        "noise": np.full(columns, -1.5),
        "emission": _emission(shape, visits, rng),
    }
    if shape.transition == "gated":
        w |= {
            "hidden": layer(both, 2 * shape.width),
            "gate": layer(shape.width, size, 0.1, -3),
            "proposal": layer(shape.width, size, 0.3),
            "more spread": plain(size, size, 0),
        }
    if shape.transition == "pkpd":
        w |= {
            name: layer(size, size, 0.1) + np.eye(size + 1, size)
            for name in ("seen", "query", "key", "value")
        }
        w |= {"kill": layer(shape.controls - 1, size, 0.5), "response": layer(both - 1, size, 1.0)}
        w |= {name: layer(LINES, size, 1.0) for name in ("switch", "rise", "fall")}
        w |= {
            "dose": layer(shape.controls, size, 0.5),
            "effect": plain(size, size, 0.02),
            "more spread": plain(both, size, 0),
        }
        w |= {"fading": np.zeros(size), "lasting": np.zeros(size), "growth": np.full(size, -4.0)}
    if shape.emission == "nonlinear":
        width = shape.emission_width
        w |= {
            "first layer": layer(size, width, 1.4),
            "second layer": layer(width, width, 1.4),
            "last layer": plain(width, columns, 0.1),
        }
    reads = 2 * columns + 2 * shape.controls + 2
    w |= {
        "candidate": layer(reads, shape.memory, 2.0),
        "keeping": layer(reads, shape.memory, 0.5, rng.uniform(-2, 2, shape.memory)),
    }
    if shape.inference == "dks":
        w |= {
            "combiner": layer(size + shape.controls, shape.memory),
            "posterior": layer(shape.memory, 2 * size, 1.0, np.repeat([0, -2.0], size)),
        }
    else:
        w |= {
            "reading": layer(shape.memory, shape.memory, 1.4),
            "evidence": layer(shape.memory, 2 * size, 0.1, np.repeat([0, -2.0], size)),
        }
    return {name: own.astype(np.float32) for name, own in w.items()}


def _emission(shape: Shape, visits: Shard, rng: np.random.Generator) -> np.ndarray:
    """A latent for each marker if there are enough, and otherwise the principal components."""
    size, is_normal = shape.latent, shape.of_kind("continuous")
    means = np.ma.masked_invalid(visits.features).mean(0).filled(0.5)
    rates = means.clip(1e-4)
    biases = np.select(
        [is_normal, shape.of_kind("binary")],
        [means, np.log(rates / (1 - means).clip(1e-4))],
        np.log(rates),
    )
    weights = rng.normal(0, 0.1, (size, len(means)))
    if is_normal.sum() <= size:
        weights[:, is_normal] *= np.arange(size)[:, None] >= is_normal.sum()
        weights[np.arange(is_normal.sum()), is_normal] = 0.8
    else:
        values = np.nan_to_num(carried_forward(visits.features[:, is_normal], visits.offsets)).clip(
            -5, 5
        )
        strengths, vectors = np.linalg.eigh(values.T @ values / len(values))
        weights[:, is_normal] = (vectors * np.sqrt(0.8 * strengths.clip(0))).T[::-1][:size]
    return np.vstack([weights, biases])
