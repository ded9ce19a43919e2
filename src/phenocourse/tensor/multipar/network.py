"""MultiPar as a function of a record's own data: encoder, heads and objective."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from phenocourse.cohort.schema import Kind
from phenocourse.core.heads import Head, Weights, hazard_logits, hazard_loss, label_loss
from phenocourse.core.losses import Loss
from phenocourse.core.penalties import ridge, unit_columns
from phenocourse.tensor.multipar.batches import POOLS, Inputs
from phenocourse.tensor.multipar.encoding import Codes, encode, without_gross_errors
from phenocourse.tensor.multipar.fold_in import folded_in


class HeadTask(NamedTuple):
    head: Head
    kind: Kind
    dynamic: bool
    intervals: int


@dataclass(frozen=True)
class Network:
    """The structure that a compiled function is specialised to."""

    loss: Loss
    refine: bool
    learns_baseline: bool
    alternating: bool
    tasks: tuple[HeadTask, ...]

    @property
    def summaries(self) -> int:
        return 1 if self.alternating else 1 + POOLS


class Parameters(NamedTuple):
    """`shape` is Φ, or with the alternating solver H, for which Φ = HᵀH.

    `baseline` is added to every reconstructed row. High, low and measured columns learn theirs,
    or phenotypes would be spent on their means. A positive loss has a small fixed one, to stay
    finite. Otherwise it is zero. `cutoff`, which is not trained, is where gross errors begin.
    """

    V: Any
    baseline: Any
    shape: Any
    heads: tuple[Weights, ...]
    cutoff: Any = None

    def cleaned(self, inputs: Inputs) -> Inputs:
        return without_gross_errors(unit_columns(self.V), self.baseline, self.cutoff, inputs)


class Scales(NamedTuple):
    """Fixed by the training data: heads' inputs are standardised, and their logits offset."""

    summary_mean: Any
    summary_spread: Any
    activity_mean: Any
    activity_spread: Any
    intercepts: tuple[Any, ...]


class Reading(NamedTuple):
    """What the heads read. `activity` is always row by row, and so blind to later rows."""

    summaries: Array
    activity: Array


def summarised(network: Network, codes: Codes, inputs: Inputs) -> Reading:
    """S and, unless the published head on S alone is wanted, Z's weighted means over time."""
    pooled = [] if network.alternating else [inputs.pooling.swapaxes(1, 2) @ codes.activity]
    return Reading(jnp.concatenate([codes.strengths[:, None], *pooled], axis=1), codes.activity)


def head_logits(
    network: Network,
    heads: tuple[Weights, ...],
    scales: Scales,
    reading: Reading,
    inputs: Inputs,
    shown: tuple[Array, Array, Array] | None = None,
) -> list[Array]:
    """For each task, every member's logits.

    `shown` masks phenotypes, covariates and the clock; what is hidden takes its average.
    """
    phenotypes, covariates, clock = shown or (1.0, 1.0, 1.0)
    context = inputs.covariates * covariates
    logits = []
    for task, weights, intercept in zip(network.tasks, heads, scales.intercepts, strict=True):
        if task.dynamic:
            standard = (reading.activity - scales.activity_mean) / scales.activity_spread
            repeated = jnp.repeat(context[:, None], standard.shape[1], axis=1)
            parts = [standard * phenotypes, repeated, inputs.clock * clock]
        else:
            standard = (reading.summaries - scales.summary_mean) / scales.summary_spread
            parts = [(standard * phenotypes).reshape(len(standard), -1), context]
        outputs = task.head.each(weights, jnp.concatenate(parts, axis=-1))
        logits.append(
            (hazard_logits(outputs, task.intervals) if task.intervals else outputs) + intercept
        )
    return logits


def label_losses(network: Network, logits: list[Array], inputs: Inputs) -> list[Array]:
    return [
        hazard_loss(task.intervals, *pair) if task.intervals else label_loss(task.kind, *pair)
        for task, *pair in zip(network.tasks, logits, inputs.targets, strict=True)
    ]


def head_penalty(heads: tuple[Weights, ...], strengths: Array) -> Array:
    return sum((ridge(weights) * strengths[n] for n, weights in enumerate(heads)), jnp.zeros(()))


def read(network: Network, parameters: Parameters, inputs: Inputs) -> tuple[Codes, Reading]:
    """A new record's factors, from its own data and no label."""
    codes = by_row = encode(
        parameters.V, parameters.cleaned(inputs), network.loss, network.refine, parameters.baseline
    )
    if network.alternating:
        codes = folded_in(by_row, parameters.V, parameters.shape, inputs)
    return codes, summarised(network, Codes(by_row.activity, codes.strengths), inputs)


compiled_read = jax.jit(read, static_argnums=0)


@partial(jax.jit, static_argnums=0)
def predict_logits(
    network: Network, parameters: Parameters, scales: Scales, inputs: Inputs
) -> list[Array]:
    _, reading = read(network, parameters, inputs)
    return [
        each.mean(0) for each in head_logits(network, parameters.heads, scales, reading, inputs)
    ]
