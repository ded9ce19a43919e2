"""Steps up the ELBO on one part of the records, which stays on its device."""

from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from phenocourse.cohort.shard import Shard
from phenocourse.core.descent import Descent, Layout
from phenocourse.running.devices import on_device
from phenocourse.sequence.deep.engine import Deep
from phenocourse.sequence.deep.inference import path
from phenocourse.sequence.deep.lanes import Rows
from phenocourse.sequence.deep.network import Shape, Weights

# The layers whose weights the ridge pulls in.
_WITH_BIASES = (
    "hidden",
    "gate",
    "proposal",
    "first layer",
    "second layer",
)
_WITHOUT = ("more spread", "effect", "last layer")


class Step(NamedTuple):
    """A batch's rows, where its noise starts, and the `numbers` of `update`."""

    places: np.ndarray
    at: int
    numbers: tuple[float, ...]


class Stepper(NamedTuple):
    """What every part's steps share. Each part is padded to `capacity` rows, for one compile."""

    engine: Deep
    layout: Layout
    noise: np.ndarray
    capacity: int

    def placed(self, visits: Shard) -> tuple[Rows, Array]:
        rows = self.engine.rows(visits)
        padded = np.minimum(np.arange(self.capacity + 1), len(visits.times))
        with on_device(self.engine.device):
            found: tuple[Rows, Array] = jax.device_put((rows.take(padded), self.noise))
        return found

    def descended(
        self, descent: Descent, part: tuple[Rows, Array], steps: list[Step], moves: bool = True
    ) -> tuple[Descent, list[np.ndarray]]:
        """Also each batch's total ELBO. Nothing leaves the device until the end."""
        engine, totals = self.engine, []
        with on_device(engine.device):
            descent = jax.device_put(descent)
            for places, at, numbers in steps:
                batch = _batch(*part, places, at)
                moved, total = update(
                    engine.shape,
                    self.layout,
                    descent,
                    engine.floors,
                    *batch,
                    np.array(numbers, np.float32),
                )
                descent = moved if moves else descent
                totals.append(total)
            return jax.device_get(descent), jax.device_get(totals)


@jax.jit
def _batch(rows: Rows, noise: Array, places: np.ndarray, at: int) -> tuple[Rows, Array]:
    own = jax.lax.dynamic_slice_in_dim(noise, at, places.size)
    return rows.take(places), own.reshape(*places.shape, -1)


@partial(jax.jit, static_argnums=(0, 1))
def update(
    shape: Shape,
    layout: Layout,
    descent: Descent,
    floors: Array,
    rows: Rows,
    noise: Array,
    numbers: Array,
) -> tuple[Descent, Array]:
    """Also the batch's total ELBO before the step. One compile serves for validation too."""
    rate, memory, kl_weight, ridge = numbers

    def objective(w: Weights) -> tuple[Array, Array]:
        own = path(shape, w, floors, rows, noise)
        pulled = [w[name][:-1] for name in _WITH_BIASES if name in w] + [
            w[name] for name in _WITHOUT if name in w
        ]
        penalty = sum((own**2).sum() for own in pulled)
        fit, divergence = own.fit.sum(), own.divergence.sum()
        return (
            kl_weight * divergence - fit
        ) / rows.weight.size + ridge * penalty / 2, fit - divergence

    return descent.step(layout, objective, lambda w: w, rate, memory)
