"""Whether the people who are scored were seen in training."""

from dataclasses import dataclass, field, replace

import numpy as np

from phenocourse.cohort import Cohort
from phenocourse.cohort.schema import OUTCOME_ROLES
from phenocourse.cohort.shard import numbered
from phenocourse.cohort.splits import SHARED
from phenocourse.core.estimator import Estimator
from phenocourse.errors import InputError
from phenocourse.evaluation.copies import copies
from phenocourse.evaluation.layout import as_timed, laid_out

TRAINING, HELD_OUT, UNCHECKED = "training", "held out", "overlap unchecked"
SEEN = "records of people who are in the training data, not scored"
_CHECKED = "checked against the training data"
# Without ids, this share of the records must hold enough to be recognised.
_LEAST_CHECKED = 0.9


@dataclass(frozen=True)
class Standing:
    """The records to score, their label, and in words how they came to be apart."""

    cohort: Cohort
    data: str
    split: str = ""
    left_out: dict[str, int] = field(default_factory=dict)


def standing(model: Estimator, cohort: Cohort, train: Cohort | None) -> Standing:
    cohort = as_timed(model, cohort)
    if train is not None and not _is_training(model, train):
        raise InputError(
            "train is not the cohort that the model was fitted to, with the same outcomes and "
            "covariates, so it can't vouch for a split or give fair baselines. Give that cohort, "
            "read as it was then, or leave train out."
        )
    if model.is_fitted_to(cohort):
        return Standing(cohort, TRAINING)
    if (made := cohort.details.get("apart from", {}).get(model.digest_)) is not None:
        how = made.get("how", "")
        how = f"part of {how}" if how and made.get("of") != cohort.digest() else how
        left_out = {SHARED: cohort.notes.get(SHARED, 0)}
        if train is None:
            return Standing(cohort, HELD_OUT, how, left_out)
        return _without(cohort, copied(model, cohort, train)[0], how, left_out)
    if train is None:
        return Standing(cohort, UNCHECKED)
    is_copy, is_telling = copied(model, cohort, train)
    # Arrays with no ids have only their positions.
    if not (cohort.reading and train.reading):
        found = _without(cohort, is_copy, _CHECKED, {})
        is_sure = found.data == TRAINING or is_telling.mean() >= _LEAST_CHECKED
        return found if is_sure else replace(found, data=UNCHECKED, split="")
    is_seen = np.isin(cohort.persons, train.persons)
    if is_seen.all() and (is_telling & ~is_copy).mean() > 0.5:
        raise InputError(
            "Every person here has an id that is in the training data too. If they are other "
            "people, give them other ids."
        )
    return _without(cohort, is_seen | is_copy, _CHECKED, {})


def copied(model: Estimator, cohort: Cohort, train: Cohort) -> tuple[np.ndarray, np.ndarray]:
    """The records of people with a copy of a training record, and those that could be told."""
    is_copy, is_telling = copies(*(laid_out(model, c, labelled=False) for c in (cohort, train)))
    return _by_person(cohort, is_copy), is_telling


def _by_person(cohort: Cohort, chosen: np.ndarray) -> np.ndarray:
    person = numbered(cohort.persons)
    return np.isin(person, person[chosen])


def _without(cohort: Cohort, is_seen: np.ndarray, how: str, left_out: dict[str, int]) -> Standing:
    if is_seen.all():
        return Standing(cohort, TRAINING)
    return Standing(
        cohort[~is_seen] if is_seen.any() else cohort,
        HELD_OUT,
        how,
        left_out | {SEEN: int(is_seen.sum())},
    )


def _is_training(model: Estimator, train: Cohort) -> bool:
    """With no outcomes at all, it can still vouch for a split."""
    if not (isinstance(train, Cohort) and model.is_fitted_to(train)):
        return False
    labels = (s.of(role) for s in train.outline().shards for role in OUTCOME_ROLES)
    return all(np.isnan(own).all() for own in labels) or model.has_labels_of(train)
