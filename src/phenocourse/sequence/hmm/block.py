"""Records laid out for a hidden Markov model, and the sums that EM needs of them."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from phenocourse.cohort.shard import ROUNDING, Shard, offsets_of, per_record
from phenocourse.errors import InputError
from phenocourse.sequence.hmm.chain import Posterior, posterior
from phenocourse.sequence.hmm.emissions import Design
from phenocourse.sequence.hmm.form import Form, Parameters, Sums
from phenocourse.sequence.hmm.personal import Effects
from phenocourse.sequence.hmm.transitions import Legs
from phenocourse.sequence.packing import Packed, pooled
from phenocourse.sequence.preparation import gaps_of

# A visit on the day of death is taken to come this many usual gaps before it.
_INSTANT = 1e-6


class Block:
    """Some records, laid out for the form. While `fitting`, like gaps share a transition.

    With its `end`, a record gains a last row that says whether it was then alive.
    """

    def __init__(self, form: Form, visits: Shard, fitting: bool = False, end: bool = True) -> None:
        structure = form.structure
        self.form, self.is_visit = form, np.ones(len(visits.times), bool)
        is_first = visits.is_first
        codes = structure.codes(visits.features, is_first)
        if structure.event:
            visits, codes, self.is_visit = _with_last_rows(form, visits, codes, end)
        self.packed = packed = Packed(visits.offsets)
        self.codes, self.persons = codes[packed.rows], visits.persons
        values = np.ascontiguousarray(visits.features[packed.rows].T[form.emissions.columns])
        self.is_known = values == values
        self.values = np.where(self.is_known, values, 0)
        doses = visits.treatments[packed.rows]
        self.terms, self.personal_terms = form.state_terms(doses), form.personal_terms(doses)
        is_dead = (
            np.r_[structure.state_of_code, structure.state_of_code, -2, -2, structure.death][
                self.codes
            ]
            == structure.death
        )
        self.is_fatal = is_dead[packed.later] & ~is_dead[packed.earlier] & (structure.death >= 0)
        gaps = np.maximum(
            form.preparation.steps(gaps_of(visits)[packed.rows[packed.later]]), _INSTANT
        )
        inputs = form.inputs(visits.covariates[packed.record[packed.later]], doses[packed.earlier])
        self.legs, self.kind = Legs.of(pooled(gaps) if fitting else gaps, inputs, self.is_fatal)

    @cached_property
    def design(self) -> Design:
        return Design(
            self.values,
            np.square(self.values[self.form.emissions.normal]),
            self.is_known,
            self.terms,
        )

    def logs(self, parameters: Parameters, design: Design) -> np.ndarray:
        form = self.form
        logs = design.logs(form.emissions.weights(parameters.locations, parameters.log_variances))
        if form.structure.death >= 0 or len(form.structure.recorded):
            with np.errstate(divide="ignore"):
                logs += np.log(form.structure.evidence(form.confusion(parameters))).take(
                    self.codes, axis=1
                )
        return logs

    def posterior(
        self, parameters: Parameters, moves: np.ndarray, design: Design, smooth: bool = True
    ) -> Posterior:
        return posterior(
            self.packed,
            self.form.start(parameters),
            moves,
            self.kind,
            self.logs(parameters, design),
            smooth,
        )

    def personal(self, parameters: Parameters, states: np.ndarray) -> tuple[Effects, Design]:
        """The effects given these states, and the design of what is left without them."""
        emissions, normal = self.form.emissions, self.form.emissions.normal
        by_state = 1 / emissions.variances(parameters.log_variances)
        is_known = self.is_known[normal]
        precisions = by_state.T @ states * is_known
        pulls = precisions * self.values[normal]
        for term, own in zip(
            self.terms, parameters.locations[..., normal].transpose(1, 0, 2), strict=True
        ):
            pulls -= (own * by_state).T @ (states * term) * is_known
        effects = Effects.given(
            self.packed,
            self.personal_terms,
            precisions,
            pulls,
            self.form.personal_variances(parameters),
        )
        shift, spread = effects.by_row(self.packed.record, self.personal_terms)
        values = self.values.copy()
        values[normal] -= shift * is_known
        return effects, Design(
            values, np.square(values[normal]) + spread * is_known, self.is_known, self.terms
        )

    def sums(self, parameters: Parameters, states: np.ndarray | None) -> tuple[Sums, np.ndarray]:
        structure = self.form.structure
        moves, flows = self.form.transitions.moves(parameters.edges, self.legs)
        personal, divergence = np.zeros((3, *parameters.personal.shape)), 0.0
        if self.form.is_personal:
            if states is None:
                states = self.posterior(parameters, moves, self.design).states
            effects, design = self.personal(parameters, states)
            squares = effects.means**2 + np.einsum("ngaa->nga", effects.covariances)
            personal = np.array(
                [np.full(squares.shape[1:], len(squares)), effects.means.sum(0), squares.sum(0)]
            )
            divergence = effects.divergences.sum()
        else:
            design = self.design
        found = self.posterior(parameters, moves, design)
        recorded = np.zeros((structure.size, structure.size))
        for code in np.flatnonzero(structure.state_of_code >= 0) if structure.errors.any() else ():
            recorded[:, structure.state_of_code[code]] = found.states[:, self.codes == code].sum(1)
        first = found.states[:, self.packed.first].sum(1)
        objective = found.evidence.sum() - divergence
        return Sums(
            objective, first, flows(found.pairs), design.sums(found.states), recorded, personal
        ), found.states

    def check(self, evidence: np.ndarray) -> None:
        """Refuse records that the form rules out."""
        if np.isfinite(evidence).all():
            return
        packed, structure = self.packed, self.form.structure
        records = len(np.unique(packed.record[~np.isfinite(evidence)]))
        row = int((~np.isfinite(evidence)).argmax())
        names = [
            structure.labels[k] if k >= 0 else "unsure" for k in structure.state_of_code
        ] * 2 + ["alive", "unknown", "dead"]
        before = (
            names[self.codes[packed.earlier[row - packed.first.stop]]]
            if row >= packed.first.stop
            else "the start"
        )
        raise InputError(
            f"{records} records have states that the model rules out, such as {before} and then "
            f"{names[self.codes[row]]}. Correct them, or allow that in transitions or "
            "misclassified."
        )


def _with_last_rows(
    form: Form, visits: Shard, codes: np.ndarray, end: bool
) -> tuple[Shard, np.ndarray, np.ndarray]:
    """Insert a row at each record's end of follow-up. Also return which rows are visits.

    Visits after the event are in the absorbing state, and their measurements are not modelled.
    Without `end`, only an event that precedes a visit is inserted.
    """
    structure, record, kinds = form.structure, visits.record_of_row, visits.event_kinds
    is_dead = kinds == structure.event_kind if structure.event_kind else kinds > 0
    is_later = visits.times > visits.follow_up[record] + ROUNDING
    later_counts = np.bincount(record[is_later], minlength=len(visits))
    last = per_record(np.maximum, visits.times, visits.offsets, np.nan)
    # An event before the first row happened outside observation.
    is_dead &= (later_counts < visits.lengths) & ~np.isnan(visits.follow_up)
    has_end = (is_dead | (visits.follow_up > last)) if end else is_dead & (later_counts > 0)
    is_absorbed = is_later & is_dead[record]
    at = (visits.offsets[1:] - later_counts)[has_end]
    features = np.where(is_absorbed[:, None], np.nan, visits.features)
    extended = replace(
        visits,
        offsets=offsets_of(visits.lengths + has_end),
        times=np.insert(visits.times, at, visits.follow_up[has_end]),
        features=np.insert(features, at, np.nan, axis=0),
        treatments=np.insert(visits.treatments, at, 0, axis=0),
    )
    last_codes = np.where(is_dead, structure.dead_code, structure.alive_code)[has_end]
    return (
        extended,
        np.insert(np.where(is_absorbed, structure.dead_code, codes), at, last_codes),
        np.insert(np.ones(len(codes), bool), at, False),
    )
