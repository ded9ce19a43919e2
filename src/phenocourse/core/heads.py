"""Heads: the small networks that turn a record's summaries, or its rows, into logits."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from phenocourse.cohort.schema import Kind
from phenocourse.core.registry import Registry
from phenocourse.core.time_to_event import tallies
from phenocourse.errors import InputError

Weights = dict[str, Array]
Start = dict[str, np.ndarray]
Cell = Callable[[tuple[Array, ...], Array, Array], tuple[Array, ...]]

_READOUT_WIDTH = 64


@dataclass(frozen=True)
class Head:
    """`init(rng, inputs, outputs, width)` gives a dict of arrays; `apply(weights, x)` gives logits.

    x is records by inputs for a static outcome, and records by rows by inputs for a dynamic one.
    A `sequential` head reads earlier rows too, and so serves dynamic outcomes only.
    `members` copies are trained from different starts, and their logits averaged.
    """

    init: Callable[[np.random.Generator, int, int, int], Start]
    apply: Callable[[Weights, Array], Array]
    sequential: bool = False
    members: int = 1

    def start(self, rng: np.random.Generator, inputs: int, outputs: int, width: int) -> Start:
        copies = [self.init(rng, inputs, outputs, width) for _ in range(self.members)]
        return {
            name: np.stack([copy[name] for copy in copies]).astype(np.float32) for name in copies[0]
        }

    def each(self, weights: Weights, x: Array) -> Array:
        """Every member's logits, on a new first axis."""
        if self.members == 1:
            return self.apply({name: w[0] for name, w in weights.items()}, x)[None]
        return jax.vmap(self.apply, in_axes=(0, None))(weights, x)


def _random(rng: np.random.Generator, inputs: int, outputs: int, gain: float) -> np.ndarray:
    return rng.normal(0, gain / np.sqrt(inputs), (inputs, outputs))


def _start_linear(rng: np.random.Generator, inputs: int, outputs: int, width: int) -> Start:
    return {"linear": np.zeros((inputs, outputs)), "bias": np.zeros(outputs)}


def _linear(weights: Weights, x: Array) -> Array:
    return x @ weights["linear"] + weights["bias"]


def _start_mlp(rng: np.random.Generator, inputs: int, outputs: int, width: int) -> Start:
    return {
        "hidden": _random(rng, inputs, width, 0.5),
        "hidden_bias": rng.normal(0, 0.5, width),
        "linear": _random(rng, width, outputs, 0.15),
        "bias": np.zeros(outputs),
    }


def _mlp(weights: Weights, x: Array) -> Array:
    return _linear(weights, jax.nn.relu(x @ weights["hidden"] + weights["hidden_bias"]))


def _rnn_cell(state: tuple[Array, ...], driven: Array, fed_back: Array) -> tuple[Array, ...]:
    return (jnp.tanh(driven + fed_back),)


def _gru_cell(state: tuple[Array, ...], driven: Array, fed_back: Array) -> tuple[Array, ...]:
    (hidden,) = state
    gates = 2 * hidden.shape[-1]
    update, reset = jnp.split(jax.nn.sigmoid(driven[:, :gates] + fed_back[:, :gates]), 2, axis=-1)
    proposal = jnp.tanh(driven[:, gates:] + reset * fed_back[:, gates:])
    return (hidden + update * (proposal - hidden),)


def _lstm_cell(state: tuple[Array, ...], driven: Array, fed_back: Array) -> tuple[Array, ...]:
    forget, admit, emit, proposal = jnp.split(driven + fed_back, 4, axis=-1)
    memory = jax.nn.sigmoid(-forget) * state[1] + jax.nn.sigmoid(admit) * jnp.tanh(proposal)
    return jax.nn.sigmoid(emit) * jnp.tanh(memory), memory


def _start_recurrent(
    gates: int, rng: np.random.Generator, inputs: int, outputs: int, width: int
) -> Start:
    bias = np.zeros((gates, width))
    if gates > 1:
        # The first gate sets how fast a unit forgets: start with a range of time scales.
        bias[0] = np.linspace(-3, 1, width)
    return _start_mlp(rng, inputs + width, outputs, _READOUT_WIDTH) | {
        "drive": _random(rng, inputs, gates * width, 1.0),
        "feedback": _random(rng, width, gates * width, 0.5),
        "gate_bias": bias.ravel(),
    }


def _recurrent(cell: Cell, states: int, weights: Weights, x: Array) -> Array:
    def advance(state: tuple[Array, ...], driven: Array) -> tuple[tuple[Array, ...], Array]:
        state = cell(state, driven, state[0] @ weights["feedback"])
        return state, state[0]

    rows = x.swapaxes(0, 1)
    empty = (jnp.zeros((len(x), len(weights["feedback"]))),) * states
    _, history = jax.lax.scan(advance, empty, rows @ weights["drive"] + weights["gate_bias"])
    return _mlp(weights, jnp.concatenate([rows, history], axis=-1)).swapaxes(0, 1)


def _recurrent_head(cell: Cell, gates: int, states: int = 1) -> Head:
    return Head(
        partial(_start_recurrent, gates), partial(_recurrent, cell, states), sequential=True
    )


HEADS = Registry(
    "head",
    {
        "linear": Head(_start_linear, _linear),
        "mlp": Head(_start_mlp, _mlp, members=8),
        "rnn": _recurrent_head(_rnn_cell, gates=1),
        "gru": _recurrent_head(_gru_cell, gates=3),
        "lstm": _recurrent_head(_lstm_cell, gates=4, states=2),
    },
)


def register_head(name: str, head: Head) -> None:
    """Make `static_head=name` or `dynamic_head=name` available, unless the head leaks."""
    rng = np.random.default_rng(0)
    weights = {
        key: jnp.asarray(w + rng.normal(0, 0.3, w.shape))
        for key, w in head.start(rng, 5, 2, 4).items()
    }
    x = rng.normal(size=(3, 6, 5)).astype(np.float32)
    logits = head.each(weights, jnp.asarray(x))[0]
    if logits.shape != (3, 6, 2):
        raise InputError(f"The head {name!r} must turn (..., inputs) into (..., outputs).")
    x[1:] *= 3
    x[0, 3:] *= 3
    if not np.allclose(head.each(weights, jnp.asarray(x))[0, 0, :3], logits[0, :3], atol=1e-5):
        raise InputError(
            f"The head {name!r} reads later rows or other records, which would flatter its scores. "
            "Let each output depend on its own record's rows so far."
        )
    HEADS.add(name, head)


def hazard_logits(outputs: Array, intervals: int) -> Array:
    """A level and a trend for each kind of event, to a log hazard for each kind and interval."""
    level, trend = jnp.split(outputs[..., None], 2, axis=-2)
    logits = level + trend * np.linspace(-1, 1, intervals, dtype=np.float32)
    return logits.reshape(*outputs.shape[:-1], -1)


def hazard_loss(intervals: int, logits: Array, targets: Array) -> Array:
    """As `label_loss`, for hazards that are constant in each interval."""
    logits = logits.reshape(*logits.shape[:-1], -1, intervals)
    events, exposures = tallies(targets, logits.shape[-2], intervals)
    return (exposures * jnp.exp(logits) - events * logits).sum() / len(logits)


def label_loss(kind: Kind, logits: Array, targets: Array) -> Array:
    """The summed negative log-likelihood of the known targets, averaged over members."""
    known = ~jnp.isnan(targets)
    targets = jnp.where(known, targets, 0)
    if kind == "binary":
        losses = jax.nn.softplus(logits[..., 0]) - targets * logits[..., 0]
    elif kind == "categorical":
        losses = -(
            jax.nn.log_softmax(logits) * (targets[..., None] == jnp.arange(logits.shape[-1]))
        ).sum(-1)
    else:
        losses = (logits[..., 0] - targets) ** 2 / 2
    return (losses * known).sum() / len(logits)
