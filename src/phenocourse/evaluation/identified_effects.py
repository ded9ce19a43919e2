"""Which contrasts between treatment plans the training data identifies."""

from collections.abc import Sequence

import numpy as np

from phenocourse.sequence.hmm.engine import Chain
from phenocourse.sequence.hmm.identification import find_identified_effects
from phenocourse.sequence.plans import Plan
from phenocourse.sequence.preparation import SequencePreparation
from phenocourse.sequence.rollout import Rollout

NOT_IDENTIFIED = "not identified"
# Of a treatment's log hazard ratio. Beyond it, the data is worth less than one event.
_MAX_HAZARD_STANDARD_ERROR = 1.0


def find_unidentified_contrasts(rollout: Rollout, plans: Sequence[Plan]) -> np.ndarray:
    """Return whether each plan's effect on each outcome comes from a prior or the model's form.

    Parameters
    ----------
    rollout : Rollout
        The fitted model, and the columns that are compared.
    plans : sequence of Plan
        The first is the reference.

    Returns
    -------
    ndarray of bool
        Plans by outcomes: the rollout's columns, then survival.
    """
    engine, hazard, preparation = rollout.engine, rollout.hazard, rollout.preparation
    dose_count = len(preparation.treatments.names)
    is_unidentified = np.zeros((dose_count, len(rollout.columns) + 1), bool)
    if hazard and hazard.standard_errors is not None:
        errors = hazard.standard_errors[hazard.first_dose_index :][:dose_count]
        is_unidentified[:, -1] = errors > _MAX_HAZARD_STANDARD_ERROR
    if isinstance(engine, Chain):
        if engine.form.masking or engine.form.responses:
            # Doses then change no transition, so the model cannot express an effect on death.
            is_unidentified[:, -1] |= engine.has_death
        else:
            is_identified = find_identified_effects(engine)[:, len(preparation.covariates.names) :]
            # With a hazard, survival has a direct effect too.
            is_unidentified[:, : -1 if hazard else None] = ~is_identified.any(0)[:, None]
    is_different = np.array([_find_different_doses(preparation, plan, plans[0]) for plan in plans])
    contrasts: np.ndarray = is_different @ is_unidentified
    return contrasts


def _find_different_doses(
    preparation: SequencePreparation, plan: Plan, reference: Plan
) -> np.ndarray:
    """Return whether each encoded treatment column can differ between the two plans."""
    inputs = preparation.treatments
    doses, reference_doses = (_encode_branches(preparation, each) for each in (plan, reference))
    is_different: np.ndarray = (doses != reference_doses).any((0, 1))
    if plan.rules != reference.rules:
        is_different |= (doses[0] != doses[1]).any(0)
    return is_different | (plan.is_set != reference.is_set)[inputs.indicators.owners[inputs.kept]]


def _encode_branches(preparation: SequencePreparation, plan: Plan) -> np.ndarray:
    """Return the doses if every rule holds and if none does, as 2 by horizons by columns."""
    branches = np.stack([plan.fixed, plan.fixed])
    for rule in plan.rules:
        branches[..., rule.treatment] = np.array(rule.values)[:, None]
    return np.stack([preparation.treatments(branch) for branch in branches])
