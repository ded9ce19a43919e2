"""A fitted Deep Markov Model, applied to records. All records meet the same random numbers."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import cache, cached_property
from typing import Any

import jax
import numpy as np
from scipy.special import gammaln, logsumexp, ndtr

from phenocourse.cohort.shard import Shard, record_adder
from phenocourse.core.stacks import applied, roots
from phenocourse.running.devices import on_device
from phenocourse.sequence.deep import inference, network, therapy
from phenocourse.sequence.deep.inference import Path
from phenocourse.sequence.deep.lanes import Rows, batches, lanes_of
from phenocourse.sequence.deep.network import Shape, Weights
from phenocourse.sequence.engine import Belief, Engine, latent_columns
from phenocourse.sequence.mixtures import Mixture
from phenocourse.sequence.preparation import SequencePreparation, gaps_of

_PATHS, _COMPONENTS = 128, 8
_DRAWS_AT_ONCE, _DRAWS_TO_SMOOTH = 20, 40
_ROWS_AT_ONCE, _PATHS_AT_ONCE = 1024, 2**13
_MOST_MOVES = 100


@dataclass(frozen=True)
class Deep(Engine):
    """A belief has states (lines by paths by latents), a spread, and the history of therapy.

    With one path, the spread is a covariance's root, or its diagonal. Several paths have none.
    The history's last column counts the moves that the paths have made.
    """

    preparation: SequencePreparation
    shape: Shape
    weights: Weights
    samples: int
    device: str = "auto"

    @cached_property
    def modelled(self) -> np.ndarray:
        return self.preparation.columns.modelled

    @cached_property
    def floors(self) -> np.ndarray:
        return (self.preparation.columns.grain[self.modelled] + network.LEAST_VARIANCE).astype(
            np.float32
        )

    def log_likelihoods(self, visits: Shard) -> np.ndarray:
        return self.bounds(visits, self.samples)[0]

    def bounds(self, visits: Shard, samples: int) -> tuple[np.ndarray, np.ndarray]:
        """Each record's importance-sampled log-likelihood, and its ELBO. Both err low."""
        logs, elbos = [], []
        for record, own in self._drawn_paths(visits, samples):
            logs.append([np.bincount(record, row, len(visits)) for row in own.fit - own.surprise])
            elbos.append(
                [np.bincount(record, row, len(visits)) for row in own.fit - own.divergence]
            )
        counts = np.nan_to_num(visits.features[:, self.preparation.columns.of_kind("count")])
        factorials = record_adder(visits.offsets) @ gammaln(counts + 1).sum(1)
        weights: np.ndarray = np.concatenate(logs)
        return logsumexp(weights, axis=0) - np.log(len(weights)) - factorials, np.concatenate(
            elbos
        ).mean(0) - factorials

    def beliefs(self, visits: Shard, smooth: bool) -> Belief:
        size, gaps = self.shape.latent, self.gaps(visits)
        if smooth:
            states = np.concatenate(
                [own.states for _, own in self._drawn_paths(visits, _DRAWS_TO_SMOOTH)]
            )
            means, spread = states.mean(0), states.std(0)
        else:
            means, covariances = (
                np.zeros((len(gaps) + 1, size)),
                np.zeros((len(gaps) + 1, size, size)),
            )
            for places, rows in self._batches(visits):
                means[places], covariances[places] = self._run(inference.filtered, rows)
            means, spread = means[:-1], roots(covariances[:-1], 1e-6)
        return (
            means[:, None].astype(np.float32),
            spread.astype(np.float32),
            np.c_[therapy.histories(visits, gaps), 0 * gaps],
        )

    def first(self, covariates: np.ndarray) -> Belief:
        means, variances = network.first_state(
            self.shape, self.weights, covariates.astype(np.float32)
        )
        return (
            means[:, None],
            np.sqrt(variances)[None],
            therapy.untreated(len(means), self.shape.treatments + 1),
        )

    def advanced(
        self, belief: Belief, gaps: np.ndarray, doses: np.ndarray, covariates: np.ndarray
    ) -> Belief:
        """A sure state moves once, to a normal. Paths move about a usual gap at a time."""
        states, spread, history = belief
        if states.shape[1] == 1 and not spread.any():
            history = np.c_[therapy.after(history[:, :-1], doses, gaps), history[:, -1]]
            means, variances = self._moved(
                states, self.shape.control(covariates, doses, history), gaps
            )
            return means, np.sqrt(variances[:, 0]), history
        states, history = self._paths(belief).copy(), history.copy()
        moves = np.ceil(gaps - 0.5).clip(gaps > 0, _MOST_MOVES)
        for move in range(int(moves.max())):
            at = np.flatnonzero(moves > move)
            history[at] = np.c_[
                therapy.after(history[at, :-1], doses[at], gaps[at] / moves[at]),
                history[at, -1] + 1,
            ]
            means, variances = self._moved(
                states[at],
                self.shape.control(covariates[at], doses[at], history[at]),
                gaps[at] / moves[at],
            )
            seen, place = np.unique(history[at, -1].astype(int), return_inverse=True)
            states[at] = (
                means
                + np.sqrt(variances) * np.array([_noise(n, self.shape.latent) for n in seen])[place]
            )
        return states, np.zeros((1, self.shape.latent), np.float32), history

    @property
    def noise_size(self) -> int:
        return self.shape.latent

    def drawn(self, belief: Belief, noise: np.ndarray) -> Belief:
        states, spread, history = belief
        chosen = states[
            np.arange(len(states)),
            (ndtr(noise[:, 0]) * states.shape[1]).astype(int).clip(0, states.shape[1] - 1),
        ]
        chosen = chosen + (applied(spread, noise) if spread.ndim == 3 else spread * noise)
        return (
            chosen[:, None].astype(np.float32),
            np.zeros((1, self.shape.latent), np.float32),
            history,
        )

    def expected(self, belief: Belief, doses: np.ndarray) -> Mixture:
        """For each column, the paths are sorted and pooled into a few normals."""
        states = self._paths(belief)
        count, noise = (
            min(states.shape[1], _COMPONENTS),
            network.noise_variances(self.weights, self.floors),
        )
        means, variances = (
            np.zeros((2, len(states), count, len(self.preparation.columns.kinds)))
            + np.array([0, 1])[:, None, None, None]
        )
        for part in self._parts(states):
            own = network.moments(
                self.shape,
                network.emitted(
                    self.shape, self.weights, states[part].reshape(-1, states.shape[2])
                ),
                noise,
            )[0]
            own = np.sort(own.reshape(-1, states.shape[1], len(noise)), axis=1).reshape(
                -1, count, states.shape[1] // count, len(noise)
            )
            means[part, :, self.modelled] = own.mean(2)
            variances[part, :, self.modelled] = np.where(
                self.shape.of_kind("continuous"), own.var(2) + noise, np.nan
            )
        return Mixture(np.full((len(states), count), 1 / count), means, variances)

    def columns(self, belief: Belief) -> dict[str, np.ndarray]:
        states, spread, _ = belief
        return latent_columns(
            states[:, 0].astype(float),
            (np.linalg.norm(spread, axis=2) if spread.ndim == 3 else spread).astype(float),
        )

    def mechanisms(self, visits: Shard) -> np.ndarray:
        """Mechanisms by columns: the summed size of their pushes at the moves under treatment."""
        rows, states = self.rows(visits), self.beliefs(visits, True)[0][:, 0]
        at = np.flatnonzero((rows.is_first[:-1] == 0) & np.roll(visits.treatments.any(1), 1))
        before, control, own = states[at - 1], rows.control[at], self.shape
        idle = own.control(
            control[:, : own.covariates],
            np.zeros((len(at), own.treatments)),
            therapy.untreated(len(at), 0),
        )
        pushes = zip(
            *(network.effects(self.weights, before, given) for given in (control, idle)),
            strict=True,
        )
        usual = network.emitted(own, self.weights, before)
        return np.array(
            [
                np.abs(network.emitted(own, self.weights, before + one - other) - usual).sum(0)
                for one, other in pushes
            ]
        )

    def gaps(self, visits: Shard) -> np.ndarray:
        return self.preparation.steps(gaps_of(visits)) * (~visits.is_first)

    def state(self) -> dict[str, Any]:
        return {"shape": asdict(self.shape), "weights": self.weights, "samples": self.samples}

    @classmethod
    def from_state(cls, state: dict[str, Any], preparation: SequencePreparation) -> Deep:
        shape = Shape(
            **state["shape"] | {name: tuple(state["shape"][name]) for name in ("kinds", "owners")}
        )
        return cls(preparation, shape, state["weights"], state["samples"])

    def rows(self, visits: Shard) -> Rows:
        return Rows.of(
            self.shape,
            replace(visits, features=visits.features[:, self.modelled]),
            self.gaps(visits),
        )

    def _batches(self, visits: Shard) -> Iterator[tuple[np.ndarray, Rows]]:
        """A fixed ladder of shapes, so that there are few compiles."""
        length = 32 * 4 ** int(np.ceil(np.log2(max(visits.lengths.max() / 32, 1)) / 2))
        rows, lanes = (
            self.rows(visits),
            lanes_of(visits.offsets, length, np.flatnonzero(visits.lengths)),
        )
        for places in batches(lanes, max(_ROWS_AT_ONCE // length, 2)):
            with on_device(self.device):
                own = jax.device_put(rows.take(places))
            yield places, own

    def _run(self, compiled: Any, *given: Any) -> Any:
        with on_device(self.device):
            return compiled(self.shape, self.weights, self.floors, *given)

    def _drawn_paths(self, visits: Shard, samples: int) -> Iterator[tuple[np.ndarray, Path]]:
        """A few draws at a time, by row, and each row's record."""
        record, parts = visits.record_of_row, list(self._batches(visits))
        visit = np.append(np.arange(len(record)) - visits.offsets[record], 0)
        for seed in range(-(-samples // _DRAWS_AT_ONCE)):
            half = np.random.default_rng(seed).standard_normal(
                (visit.max() + 1, _DRAWS_AT_ONCE // 2, self.shape.latent), np.float32
            )
            noise = np.hstack([half, -half]).transpose(1, 0, 2)
            found = Path(
                np.zeros((_DRAWS_AT_ONCE, len(visit), self.shape.latent), np.float32),
                *np.zeros((3, _DRAWS_AT_ONCE, len(visit))),
            )
            for places, rows in parts:
                drawn = self._run(inference.paths, rows, noise[:, visit[places]])
                for whole, own in zip(found, drawn, strict=True):
                    whole[:, places] = own
            yield record, Path(*(own[:, :-1] for own in found))

    def _paths(self, belief: Belief) -> np.ndarray:
        states, spread, _ = belief
        if not spread.any():
            return states
        noise = _noise(0, self.shape.latent)
        return states + (noise @ spread.mT if spread.ndim == 3 else spread[:, None] * noise)

    def _moved(
        self, states: np.ndarray, control: np.ndarray, gaps: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        found, count = np.empty((2, *states.shape), np.float32), states.shape[1]
        for part in self._parts(states):
            given = (
                states[part].reshape(-1, states.shape[2]),
                *(
                    np.repeat(own[part], count, axis=0)
                    for own in (control, gaps.astype(np.float32))
                ),
            )
            found[:, part] = np.reshape(
                network.next_state(self.shape, self.weights, *given), (2, -1, *states.shape[1:])
            )
        return found[0], found[1]

    def _parts(self, states: np.ndarray) -> Iterator[slice]:
        step = _PATHS_AT_ONCE // states.shape[1]
        return (slice(at, at + step) for at in range(0, len(states), step))


@cache
def _noise(move: int, size: int) -> np.ndarray:
    """Paths by latents, in opposite pairs. Moves in a row are uncorrelated, as far as can be."""
    pairs = _PATHS // 2
    columns = np.arange(move * size, (move + 1) * size)
    blocks = {
        block: np.linalg.qr(np.random.default_rng(block).normal(size=(pairs, pairs)))[0]
        for block in set(columns // pairs)
    }
    half = np.column_stack([blocks[j // pairs][:, j % pairs] for j in columns]) * np.sqrt(pairs)
    return np.vstack([half, -half]).astype(np.float32)
