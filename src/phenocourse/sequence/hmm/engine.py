"""A fitted hidden Markov model, applied to records."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import gammaln, ndtr

from phenocourse.cohort.shard import Shard
from phenocourse.core.stacks import normal_draws
from phenocourse.sequence.engine import Belief, Engine, taken
from phenocourse.sequence.hmm import personal
from phenocourse.sequence.hmm.block import Block
from phenocourse.sequence.hmm.chain import Posterior, likeliest
from phenocourse.sequence.hmm.emissions import Design
from phenocourse.sequence.hmm.form import Form, Parameters
from phenocourse.sequence.hmm.intervals import Uncertainty
from phenocourse.sequence.hmm.personal import Effects
from phenocourse.sequence.hmm.structure import Structure
from phenocourse.sequence.hmm.transitions import Legs
from phenocourse.sequence.mixtures import Mixture
from phenocourse.sequence.preparation import SequencePreparation

# The same for every record, so that none depends on its batch mates.
_PERSONAL_ROUNDS = 12


@dataclass(frozen=True)
class Chain(Engine):
    """A belief has each state's chance and, given each, any personal effects' mean and covariance.

    Nobody advances out of `final` states.
    """

    form: Form
    parameters: Parameters
    uncertainty: Uncertainty
    final: tuple[int, ...] = ()

    def log_likelihoods(self, visits: Shard) -> np.ndarray:
        """With personal effects it is a lower bound."""
        structure, preparation = self.form.structure, self.form.preparation
        block = Block(self.form, visits)
        packed, (found, effects, _) = block.packed, self._inferred(block, smooth=False)
        evidence = found.evidence - gammaln(
            block.values[self.form.emissions.kinds["count"]] + 1
        ).sum(0)
        evidence[packed.later] -= block.is_fatal * np.log(preparation.clock.usual)
        # It is conditional on a first state that is known.
        first = structure.evidence(self.form.confusion(self.parameters))[
            :, block.codes[packed.first]
        ]
        is_sure = ((first > 0).sum(0) == 1) & (len(structure.recorded) > 0)
        evidence[packed.first] -= np.log(
            np.where(is_sure, self.form.start(self.parameters) @ first, 1)
        )
        return packed.totals(evidence) - (effects.divergences if effects else 0)

    def beliefs(self, visits: Shard, smooth: bool) -> Belief:
        block = Block(self.form, visits, end=smooth)
        if self.form.is_personal and not smooth:
            belief = self._filtered_with_effects(block)
        else:
            found, effects, _ = self._inferred(block, smooth)
            belief = (found.states.T,)
            for part in effects[:2] if effects else ():
                belief += (np.repeat(part[block.packed.record, None], len(found.states), axis=1),)
        return tuple(block.packed.unpacked(part)[block.is_visit] for part in belief)

    def path(self, visits: Shard) -> np.ndarray:
        block = Block(self.form, visits)
        logs = block.logs(self.parameters, self._inferred(block, smooth=False)[2])
        path = likeliest(
            block.packed, self.form.start(self.parameters), self._moves(block), block.kind, logs
        )
        return block.packed.unpacked(path)[block.is_visit]

    def advanced(
        self, belief: Belief, gaps: np.ndarray, doses: np.ndarray, covariates: np.ndarray
    ) -> Belief:
        legs, kind = Legs.of(gaps, self.form.inputs(covariates, doses))
        transitions = self.form.transitions
        rates = transitions.rates(self.parameters.edges, legs.inputs)
        for state in self.final:
            rates[:, state] = (np.arange(rates.shape[1]) == state) & (not transitions.is_continuous)
        return personal.mixed(belief, transitions.over(rates, legs.gaps)[kind])

    @property
    def is_plain(self) -> bool:
        return self.form.structure.death < 0 and not len(self.form.structure.recorded)

    @property
    def has_death(self) -> bool:
        return self.form.structure.death >= 0

    @property
    def discrete_state_count(self) -> int:
        return 0 if self.form.is_personal else self.form.structure.size

    def is_forecast(self, columns: int) -> np.ndarray:
        structure = self.form.structure
        return (
            ~np.isin(np.arange(columns), structure.recorded)
            | (structure.death < 0)
            | bool(structure.event)
        )

    def survivors(self, belief: Belief) -> tuple[Belief, np.ndarray]:
        is_alive = self.form.structure.is_alive
        alive = belief[0] @ is_alive
        chances = (belief[0] + 1e-300) * is_alive
        return (chances / chances.sum(1, keepdims=True), *belief[1:]), np.where(
            alive > 1e-100, alive, 0
        )

    def expected(self, belief: Belief, doses: np.ndarray) -> Mixture:
        """Features are those of the living; a recorded state may be death."""
        form, emissions = self.form, self.form.emissions
        structure, normal = form.structure, emissions.columns[emissions.normal]
        is_shared = not (form.masking or form.is_personal or len(structure.recorded))
        shape = 1 if is_shared else len(doses), structure.size, len(emissions.scales.kinds)
        means, variances = np.zeros(shape), np.ones(shape)
        variances[..., emissions.columns] = np.nan
        means[..., emissions.columns] = emissions.means(self.parameters.locations)
        variances[..., normal] = emissions.variances(self.parameters.log_variances)
        if form.masking:
            means[..., normal] = self._normal_means(form.state_terms(doses))
        if form.is_personal:
            shift, spread, _ = personal.moments(belief, form.personal_terms(doses).T)
            means[..., normal] += shift
            variances[..., normal] += spread
        if len(structure.recorded):
            recording = structure.evidence(form.confusion(self.parameters))[
                :, : len(structure.recorded)
            ]
            chances = belief[0] if not structure.event else self.survivors(belief)[0][0]
            means[..., structure.recorded] = (chances @ recording * (structure.state_of_code >= 0))[
                :, None
            ]
        return Mixture(self.survivors(belief)[0][0], means, variances)

    def first(self, covariates: np.ndarray) -> Belief:
        chances = np.tile(self.form.start(self.parameters), (len(covariates), 1))
        if not self.form.is_personal:
            return (chances,)
        prior = self.form.personal_variances(self.parameters)
        means = np.zeros((*chances.shape, *prior.shape))
        return chances, means, means[..., None] + prior[..., None] * np.eye(prior.shape[1])

    @property
    def noise_size(self) -> int:
        return 1 + self.parameters.personal.size

    def drawn(self, belief: Belief, noise: np.ndarray) -> Belief:
        state = _chosen(belief[0], ndtr(noise[:, 0]))
        sure = np.eye(belief[0].shape[1])[state]
        if not self.form.is_personal:
            return (sure,)
        means, covariances = (part[np.arange(len(state)), state] for part in belief[1:])
        size = means.shape[-1]
        # Effects that are sure already have only rounding left, which may be negative.
        covariances = covariances.reshape(-1, size, size) + 1e-12 * np.eye(size)
        effects = normal_draws(means.reshape(-1, size), covariances, noise[:, 1:].reshape(-1, size))
        return (
            sure,
            np.broadcast_to(effects.reshape(means.shape)[:, None], belief[1].shape),
            np.broadcast_to(0.0, belief[2].shape),
        )

    def paths(
        self, doses: np.ndarray, covariates: np.ndarray, rng: np.random.Generator
    ) -> tuple[Belief, np.ndarray]:
        """With death, move by move, so that it has its exact time."""
        form, (records, steps, _) = self.form, doses.shape
        if form.structure.death < 0:
            return super().paths(doses, covariates, rng)
        first = self.drawn(self.first(covariates), rng.normal(size=(records, self.noise_size)))
        states, deaths = [first[0].argmax(1)], np.full(records, np.inf)
        for step in range(steps - 1):
            inputs = np.c_[np.ones(records), form.inputs(covariates, doses[:, step])]
            rates, state = form.transitions.rates(self.parameters.edges, inputs), states[-1].copy()
            time, moving = np.zeros(records), np.arange(records)
            while len(moving):
                exits = rates[moving, state[moving]].clip(0)
                time[moving] += rng.exponential(size=len(moving)) / (exits.sum(1) + 1e-300)
                moving, exits = moving[time[moving] < 1], exits[time[moving] < 1]
                state[moving] = _chosen(exits, rng.random(len(moving)))
                died = moving[state[moving] == form.structure.death]
                deaths[died] = step + time[died]
            states.append(state)
        chances = np.eye(form.structure.size)[np.array(states).T.ravel()]
        return (chances, *(np.repeat(part, steps, axis=0) for part in first[1:])), deaths

    def columns(self, belief: Belief) -> dict[str, np.ndarray]:
        return {
            f"state_{label}": own
            for label, own in zip(self.form.structure.labels, belief[0].T, strict=True)
        }

    def state(self) -> dict[str, Any]:
        form = {
            name: getattr(self.form, name) for name in ("masking", "offsets", "responses", "ridge")
        }
        return {
            "structure": vars(self.form.structure),
            "form": form,
            "parameters": self.parameters._asdict(),
            **self.uncertainty._asdict(),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any], preparation: SequencePreparation) -> Chain:
        form = Form(Structure(**state["structure"]), preparation, **state["form"])
        uncertainty = Uncertainty(
            state["covariance"], state.get("min_variances"), state.get("is_mean_estimated")
        )
        return cls(form, Parameters(**state["parameters"]), uncertainty)

    def _moves(self, block: Block) -> np.ndarray:
        return self.form.transitions.moves(self.parameters.edges, block.legs)[0]

    def _normal_means(self, terms: np.ndarray) -> np.ndarray:
        return np.einsum(
            "fn,kfg->nkg", terms, self.parameters.locations[..., self.form.emissions.normal]
        )

    def _inferred(self, block: Block, smooth: bool) -> tuple[Posterior, Effects | None, Design]:
        """Personal effects and states are settled in turn, from where the filter leaves them."""
        moves = self._moves(block)
        found = block.posterior(self.parameters, moves, block.design, smooth)
        block.check(found.evidence)
        if not self.form.is_personal:
            return found, None, block.design
        states = self._filtered_with_effects(block)[0].T
        for _ in range(_PERSONAL_ROUNDS):
            effects, design = block.personal(self.parameters, states)
            found = block.posterior(self.parameters, moves, design)
            states = found.states
        return found, effects, design

    def _filtered_with_effects(self, block: Block) -> Belief:
        """The interacting multiple model filter, which reads each row once, in order."""
        form, parameters, packed = self.form, self.parameters, block.packed
        normal, moves = form.emissions.normal, self._moves(block)
        is_other = block.is_known & (np.arange(len(block.values)) >= normal.stop)[:, None]
        others = Design(block.values * is_other, 0 * block.values[normal], is_other, block.terms)
        logs = block.logs(parameters, others).T
        values = np.where(block.is_known, block.values, np.nan)[normal].T
        variances, belief = form.emissions.variances(parameters.log_variances), self.first(values)
        for now, before in [(packed.first, None), *packed.steps]:
            own = taken(belief, now if before is None else before)
            if before is not None:
                own = personal.mixed(
                    own,
                    moves[block.kind[now.start - packed.first.stop : now.stop - packed.first.stop]],
                )
            residuals = values[now, None] - self._normal_means(block.terms[:, now])
            after = personal.updated(
                own, block.personal_terms[:, now].T, residuals, variances, logs[now]
            )
            for whole, part in zip(belief, after, strict=True):
                whole[now] = part
        return belief


def _chosen(weights: np.ndarray, uniform: np.ndarray) -> np.ndarray:
    totals = np.cumsum(weights, axis=1)
    return (totals[:, :-1] <= uniform[:, None] * totals[:, -1:]).sum(1)
