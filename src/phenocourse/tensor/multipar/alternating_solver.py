"""Algorithm 1 of Ren et al. (2022): free factors for each record, one block of steps at a time."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from phenocourse.core.descent import Layout, adam_step, flat, fresh_moments
from phenocourse.core.penalties import l1, non_negative, pruned, unit_columns
from phenocourse.core.training import Draws, FitResult, Loop
from phenocourse.tensor.multipar.batches import Inputs
from phenocourse.tensor.multipar.encoding import deviance
from phenocourse.tensor.multipar.fold_in import basis_rows, nearest_basis
from phenocourse.tensor.multipar.network import (
    Network,
    Parameters,
    Reading,
    Scales,
    head_logits,
    label_losses,
    read,
)
from phenocourse.tensor.multipar.problem import BOTH, Problem
from phenocourse.tensor.multipar.settings import MultiParSettings

Blocks = dict[str, Any]

# ϱ₁ and ϱ₂, for which the paper gives no value.
_COUPLING = 1.0
# A record's own blocks get one step an epoch, where the shared ones get one a batch.
_OWN_RATE = 3.0
_OWN = ("U", "Q", "w")
_ORDER = ("U", "dynamic heads", "Q", "H", "w", "static heads", "V", "baseline")


class _Variables(NamedTuple):
    values: Blocks
    moments: Blocks

    @classmethod
    def start(cls, values: Blocks) -> _Variables:
        return cls(values, {name: fresh_moments(flat(block, np)) for name, block in values.items()})


class _Terms(NamedTuple):
    losses: Any
    coupling: Any
    rate: Any
    sparsity: Any


class _State(NamedTuple):
    shared: _Variables
    own: list[_Variables]
    penalty: float


def fit_factors(
    problem: Problem,
    settings: MultiParSettings,
    start: Parameters,
    loop: Loop,
    rng: np.random.Generator,
) -> tuple[Parameters, FitResult]:
    """Train until the loss levels off. Records' own factors, which know labels, are dropped."""
    network, null = problem.network, problem.null_losses(BOTH)
    sides = problem.at_hand()
    batches = [batch for side in sides for batch in side.batches]
    heads = list(zip(network.tasks, start.heads, strict=True))
    shared = {"H": start.shape, "V": start.V, "baseline": start.baseline}
    for name, dynamic in (("static heads", False), ("dynamic heads", True)):
        if group := [weights for task, weights in heads if task.dynamic == dynamic]:
            shared[name] = group
    own = [
        _Variables.start(jax.device_get(_own_start(network, start, problem.scales, b.inputs)))
        for b in batches
    ]

    def epoch(state: _State, weights: np.ndarray) -> tuple[_State, np.ndarray]:
        common, locals_ = state.shared, list(state.own)
        coupling = _COUPLING * len(batches) / problem.records_in(BOTH)
        values = (
            weights * len(batches) / null,
            coupling,
            settings.learning_rate,
            settings.sparsity,
        )
        terms, total = _Terms(*map(np.float32, values)), np.zeros(len(null) + 1)
        for index in rng.permutation(len(locals_)):
            common, locals_[index], losses = _sweep(
                network,
                common,
                locals_[index],
                problem.scales,
                terms,
                _cleaned(start._replace(V=common.values["V"]), batches[index].inputs)
                if settings.robust
                else batches[index].inputs,
            )
            total += np.asarray(losses)
        return _State(common, locals_, total[-1] / len(locals_)), total[:-1] / null

    state, result = loop.run(
        "Fitting factors",
        _State(_Variables.start(shared), own, 0),
        epoch,
        lambda state, losses: float(losses.sum() + state.penalty),
        Draws(rng),
    )
    V, baseline, H = (np.asarray(state.shared.values[name]) for name in ("V", "baseline", "H"))
    V, H = pruned(V, network.loss.positive), unit_columns(H)
    return start._replace(V=V, baseline=baseline, shape=H), result


_cleaned = jax.jit(Parameters.cleaned)


@partial(jax.jit, static_argnums=0)
def _own_start(network: Network, start: Parameters, scales: Scales, inputs: Inputs) -> Blocks:
    """w is S in units of its spread, so that one step size suits any data."""
    codes, reading = read(network, start, inputs)
    U = reading.activity / (codes.strengths + 0.1 * scales.summary_spread[0])[:, None]
    Q = nearest_basis(U @ start.shape.T, basis_rows(inputs, U.shape[-1]))
    return {"U": U, "Q": Q, "w": codes.strengths / scales.summary_spread[0]}


def _objective(
    network: Network, blocks: Blocks, scales: Scales, terms: _Terms, inputs: Inputs
) -> tuple[Array, Array]:
    """The total; and each task's summed loss, then the penalties."""
    U, Q, H, V = blocks["U"], blocks["Q"], blocks["H"], unit_columns(blocks["V"])
    strengths = blocks["w"] * scales.summary_spread[0]
    present, rows = inputs.present[..., None], basis_rows(inputs, len(H))
    misfit = deviance(
        U * strengths[:, None] * present, V, inputs, network.loss, blocks["baseline"]
    ).sum()
    # Dynamic labels move U and static ones move w, as published.
    reading = Reading(strengths[:, None], U * jax.lax.stop_gradient(strengths)[:, None])
    heads = (*blocks.get("static heads", ()), *blocks.get("dynamic heads", ()))
    losses = jnp.stack(
        [
            misfit,
            *label_losses(network, head_logits(network, heads, scales, reading, inputs), inputs),
        ]
    )
    apart = (((U - Q @ H) * inputs.counted[..., None]) ** 2).sum(1).mean(1) / rows.sum((1, 2))
    skew = jnp.einsum("ktr,kts->krs", Q * rows, Q) / rows.sum(1, keepdims=True) - jnp.eye(len(H))
    coupling = (apart + (skew**2).sum(1).mean(1)).sum()
    penalty = terms.coupling * coupling + terms.sparsity * l1(V)
    return losses @ terms.losses + penalty, jnp.append(losses, penalty)


@partial(jax.jit, static_argnums=0)
def _sweep(
    network: Network,
    shared: _Variables,
    own: _Variables,
    scales: Scales,
    terms: _Terms,
    inputs: Inputs,
) -> tuple[_Variables, _Variables, Array]:
    """Each block steps in turn, seeing the steps of those before it."""
    values, moments = shared.values | own.values, shared.moments | own.moments
    losses = _objective(network, values, scales, terms, inputs)[1]

    def total(block: Any, name: str) -> Array:
        return _objective(network, values | {name: block}, scales, terms, inputs)[0]

    for name in _ORDER:
        if name not in values or (name == "baseline" and not network.learns_baseline):
            continue
        rate = terms.rate * (_OWN_RATE if name in _OWN else 1)
        gradient = jax.grad(total)(values[name], name)
        moved, moments[name] = adam_step(flat(values[name]), flat(gradient), moments[name], rate)
        block = Layout.of(values[name]).tree(moved)
        if name == "V":
            block = non_negative(block)
        elif name == "w" or (name == "U" and network.loss.positive):
            block = jnp.maximum(block, 0)
        values[name] = block

    def part(names: Blocks) -> _Variables:
        return _Variables(
            {name: values[name] for name in names}, {name: moments[name] for name in names}
        )

    return part(shared.values), part(own.values), losses
