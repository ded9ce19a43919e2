"""Adam on one flat vector of parameters, with a running average of its iterates.

One vector makes the update a single kernel, which compiles and runs faster than one per array.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

Tree = Any

_ADAM = optax.scale_by_adam()
_GRADIENT_LIMIT = 10.0


@dataclass(frozen=True)
class Layout:
    """Where each array of a tree lies in the vector."""

    structure: Any
    shapes: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, tree: Tree) -> Layout:
        leaves, structure = jax.tree.flatten(tree)
        return cls(structure, tuple(np.shape(leaf) for leaf in leaves))

    def tree(self, vector: Any) -> Tree:
        ends = np.cumsum([math.prod(shape) for shape in self.shapes]).tolist()
        parts = zip([0, *ends], ends, self.shapes, strict=False)
        return self.structure.unflatten(vector[a:b].reshape(shape) for a, b, shape in parts)


def flat(tree: Tree, xp: Any = jnp) -> Any:
    return xp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(tree)], dtype=np.float32)


def fresh_moments(like: np.ndarray) -> Any:
    """Adam's starting state, made by NumPy: each eager JAX call would cost a compile."""
    return jax.tree.map(lambda s: np.zeros(s.shape, s.dtype), jax.eval_shape(_ADAM.init, like))


def adam_step(
    value: Array, gradient: Array, moments: Any, rate: Array | float
) -> tuple[Array, Any]:
    """Clipping entry by entry keeps one record's step independent of the others'."""
    direction, moments = _ADAM.update(
        jnp.clip(gradient, -_GRADIENT_LIMIT, _GRADIENT_LIMIT), moments
    )
    return value - rate * direction, moments


class Descent(NamedTuple):
    current: Any
    average: Any
    moments: Any

    @classmethod
    def start(cls, tree: Tree) -> Descent:
        vector = flat(tree, np)
        return cls(vector, vector, fresh_moments(vector))

    def step(
        self,
        layout: Layout,
        objective: Callable[[Tree], tuple[Array, Any]],
        project: Callable[[Tree], Tree],
        rate: Array,
        memory: Array,
    ) -> tuple[Descent, Any]:
        """One projected step. The average spans about `memory` steps, and fewer at first."""
        gradient, results = jax.grad(objective, has_aux=True)(layout.tree(self.current))
        moved, moments = adam_step(self.current, flat(gradient), self.moments, rate)
        current = flat(project(layout.tree(moved)))
        share = jnp.maximum(1 / memory, 4 / (moments.count + 3))
        return Descent(current, self.average + share * (current - self.average), moments), results


def averaged(states: Sequence[Descent]) -> Descent:
    """Of descents that left one state together, each on its own worker's records."""
    if len(states) == 1:
        return states[0]
    return jax.tree.map(lambda *own: np.mean(own, axis=0).astype(own[0].dtype), *states)
