"""A hidden Markov model's form, and one step of its EM."""

from dataclasses import dataclass
from functools import cached_property, partial
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from phenocourse.running.parts import Parts, total
from phenocourse.sequence.hmm.emissions import Emissions, Terms
from phenocourse.sequence.hmm.structure import Structure
from phenocourse.sequence.hmm.transitions import PSEUDOCOUNT, Flows, Transitions
from phenocourse.sequence.preparation import SequencePreparation

if TYPE_CHECKING:
    from phenocourse.sequence.hmm.block import Block

    Blocks = Parts[list[Block]]

_LEAST_PERSONAL_VARIANCE = 1e-4


class Parameters(NamedTuple):
    """Logits of the first state, weights of the edges, the emissions, logits of the recorded
    state given the true one, and logs of the personal effects' variances.
    """

    start: np.ndarray
    edges: np.ndarray
    locations: np.ndarray
    log_variances: np.ndarray
    errors: np.ndarray
    personal: np.ndarray


class Sums(NamedTuple):
    objective: float
    first: np.ndarray
    flows: Flows
    terms: Terms
    recorded: np.ndarray
    # Of the personal effects: the records, and the sums of their means and of their squares.
    personal: np.ndarray


@dataclass(frozen=True)
class Form:
    structure: Structure
    preparation: SequencePreparation
    masking: bool
    offsets: bool
    responses: bool
    ridge: float

    @cached_property
    def emissions(self) -> Emissions:
        return Emissions.of(self.preparation.columns, self.structure.recorded)

    @cached_property
    def transitions(self) -> Transitions:
        return Transitions(
            self.structure.edges,
            self.preparation.clock.is_continuous,
            self.structure.death,
            self.ridge,
        )

    @property
    def is_personal(self) -> bool:
        return self.offsets or self.responses

    @property
    def input_names(self) -> list[str]:
        """Of what acts on the transitions. A dose that masks does not."""
        doses = [] if self.masking or self.responses else self.preparation.treatments.names
        return self.preparation.covariates.names + doses

    def inputs(self, covariates: np.ndarray, doses: np.ndarray) -> np.ndarray:
        return np.hstack([covariates, doses])[:, : len(self.input_names)]

    def state_terms(self, doses: np.ndarray) -> np.ndarray:
        return np.vstack([np.ones(len(doses)), *doses.T[: doses.shape[1] * self.masking]])

    def personal_terms(self, doses: np.ndarray) -> np.ndarray:
        return np.vstack(
            [np.ones((int(self.offsets), len(doses))), doses.T[: doses.shape[1] * self.responses]]
        )

    def start(self, parameters: Parameters) -> np.ndarray:
        return _shares(parameters.start, self.structure.is_alive)

    def confusion(self, parameters: Parameters) -> np.ndarray:
        return _shares(parameters.errors, self._may_record)

    def personal_variances(self, parameters: Parameters) -> np.ndarray:
        return np.maximum(np.exp(parameters.personal), _LEAST_PERSONAL_VARIANCE)

    def step(
        self, parameters: Parameters, carry: Any = None, *, blocks: Blocks
    ) -> tuple[float, Parameters, Any]:
        """With personal effects, `carry` has each block's states from the step before."""
        sums, carry = self.summed(parameters, blocks, carry)
        start, confusion = self.start(parameters), self.confusion(parameters)
        penalty = (
            PSEUDOCOUNT
            * (
                np.log(start[self.structure.is_alive]).sum()
                + np.log(confusion[self._may_record]).sum()
            )
            + self.transitions.penalty(parameters.edges)
            + self.emissions.penalty(
                self.emissions.weights(parameters.locations, parameters.log_variances)
            )
        )
        return sums.objective + penalty, self.updated(parameters, sums), carry

    def summed(self, parameters: Parameters, blocks: Blocks, carry: Any = None) -> tuple[Sums, Any]:
        if not self.is_personal:
            return blocks.sum(partial(sums_of, parameters)), None
        given = (
            () if carry is None else (carry if isinstance(carry, Parts) else blocks.each(carry),)
        )
        found = blocks.state(partial(_expected, parameters), *given)
        return found.sum(itemgetter(0)), found.lazy(itemgetter(1))

    def updated(self, parameters: Parameters, sums: Sums) -> Parameters:
        locations, log_variances = self.emissions.updated(sums.terms)
        records, totals, squares = sums.personal
        means = totals / np.maximum(records, 1)
        # What everyone's effects share belongs to the states. Moving it there saves many steps.
        shared = self.offsets + (self.masking and self.responses) * (locations.shape[1] - 1)
        terms, shifts = slice(not self.offsets, (not self.offsets) + shared), np.zeros_like(means)
        if shared:
            # The shift must respect the locations' prior, or the step can lower the objective.
            prior = self.emissions.prior(locations.shape[1]).constant.diagonal().T
            state_precisions = prior[terms, self.emissions.normal] / np.exp(log_variances)[:, None]
            state_means = locations[:, terms, self.emissions.normal]
            precisions = (records / self.personal_variances(parameters))[:, :shared].T
            shifts[:, :shared] = (
                (precisions * means[:, :shared].T - (state_precisions * state_means).sum(0))
                / (precisions + state_precisions.sum(0))
            ).T
            state_means += shifts[:, :shared].T
        variances = squares / np.maximum(records, 1) - shifts * (2 * means - shifts)
        return Parameters(
            _logits(sums.first, self.structure.is_alive),
            self.transitions.updated(parameters.edges, sums.flows),
            locations,
            log_variances,
            _logits(sums.recorded, self._may_record),
            np.log(np.maximum(variances, _LEAST_PERSONAL_VARIANCE)),
        )

    @cached_property
    def _may_record(self) -> np.ndarray:
        return self.structure.errors | np.eye(self.structure.size, dtype=bool)


def sums_of(parameters: Parameters, blocks: list[Block]) -> Sums:
    return _expected(parameters, blocks)[0]


def _expected(
    parameters: Parameters, blocks: list[Block], carry: list[np.ndarray] | None = None
) -> tuple[Sums, list[np.ndarray]]:
    """One part's E-step. A wild guess may overflow, and is then turned down."""
    with np.errstate(all="ignore"):
        found = [
            block.sums(parameters, carry[n] if carry else None) for n, block in enumerate(blocks)
        ]
    return total(sums for sums, _ in found), [states for _, states in found]


def _shares(logits: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    amounts = np.exp(logits.clip(-100, 100)) * allowed
    return amounts / amounts.sum(-1, keepdims=True)


def _logits(counts: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    counts = counts + PSEUDOCOUNT
    return np.log(counts / (counts * allowed).sum(-1, keepdims=True)) * allowed
