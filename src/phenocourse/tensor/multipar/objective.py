"""The default solver's compiled functions: one training step, and one measurement."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from phenocourse.core.descent import Descent, Layout
from phenocourse.core.penalties import l1, non_negative, parafac2_deviation, unit_columns
from phenocourse.tensor.multipar.batches import Inputs
from phenocourse.tensor.multipar.encoding import deviance, encode, gram
from phenocourse.tensor.multipar.network import (
    Network,
    Parameters,
    Reading,
    Scales,
    head_logits,
    head_penalty,
    label_losses,
    read,
    summarised,
)


class Terms(NamedTuple):
    """The objective's multipliers. They are data, so changing one costs no compile.

    `losses` has one for the reconstruction, then one for each outcome.
    """

    losses: Any
    parafac2: Any
    sparsity: Any
    anchor: Any
    start: Any
    ridge: Any
    rate: Any
    memory: Any


class Noise(NamedTuple):
    """A step's random choices: the input columns kept, and the rows reconstructed."""

    keep: Any
    rows: Any


class Measurement(NamedTuple):
    losses: Array
    deviation: Array
    gram: Array
    reading: Reading
    logits: list[Array]


@partial(jax.jit, static_argnums=(0, 1))
def step(
    network: Network,
    layout: Layout,
    state: Descent,
    scales: Scales,
    terms: Terms,
    inputs: Inputs,
    frozen: Reading | None,
    noise: Noise,
) -> tuple[Descent, Array]:
    """Returns each task's summed loss too. Given a `frozen` reading, only the heads learn."""

    def objective(parameters: Parameters) -> tuple[Array, Array]:
        penalty = head_penalty(parameters.heads, terms.ridge)
        reading, misfit = frozen, jnp.zeros(())
        if reading is None:
            V = unit_columns(parameters.V)
            baseline = parameters.baseline
            baseline = baseline if network.learns_baseline else jax.lax.stop_gradient(baseline)
            clean = parameters.cleaned(inputs)
            codes = encode(V, clean, network.loss, network.refine, baseline, noise.keep)
            reading = summarised(network, codes, inputs)
            misfit = deviance(codes.activity, V, clean, network.loss, baseline, noise.rows).sum()
            deviation = parafac2_deviation(
                gram(codes.activity, inputs), codes.strengths, parameters.shape
            )
            penalty += terms.parafac2 * deviation.sum()
            penalty += (
                terms.sparsity * l1(V) + terms.anchor * ((V - terms.start) ** 2).sum(0).mean()
            )
        logits = head_logits(network, parameters.heads, scales, reading, inputs)
        losses = jnp.stack([misfit, *label_losses(network, logits, inputs)])
        return (losses * terms.losses).sum() + penalty, losses

    def project(parameters: Parameters) -> Parameters:
        return parameters._replace(V=non_negative(parameters.V))

    return state.step(layout, objective, project, terms.rate, terms.memory)


@partial(jax.jit, static_argnums=0)
def measure(
    network: Network,
    parameters: Parameters,
    scales: Scales,
    inputs: Inputs,
    frozen: Reading | None,
    rows: Array,
) -> Measurement:
    """The model as it would predict: nothing dropped, and the heads' members averaged."""
    reading = frozen or read(network, parameters, inputs)[1]
    logits = [
        each.mean(0) for each in head_logits(network, parameters.heads, scales, reading, inputs)
    ]
    misfit = deviance(
        reading.activity,
        parameters.V,
        parameters.cleaned(inputs),
        network.loss,
        parameters.baseline,
        rows,
    ).sum()
    losses = jnp.stack([misfit, *label_losses(network, [one[None] for one in logits], inputs)])
    grams = gram(reading.activity, inputs)
    deviation = parafac2_deviation(grams, reading.summaries[:, 0], parameters.shape).sum()
    return Measurement(losses, deviation, grams, reading, logits)
