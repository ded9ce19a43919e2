"""The number of states, or of latents, by the likelihood of people who were held out."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from phenocourse.cohort import Cohort, splits
from phenocourse.cohort.align import aligned
from phenocourse.core.features import sampled_records
from phenocourse.core.progress import progress_bar
from phenocourse.errors import ConvergenceWarning, InputError
from phenocourse.running.checkpoints import Stage
from phenocourse.running.cluster import worker_count
from phenocourse.running.spreading import spread
from phenocourse.sequence.visits import is_streamed, width_of

if TYPE_CHECKING:
    from phenocourse.sequence.base import SequenceModel

_FOLDS, _FEWEST_PEOPLE = 3, 12
_MOST_ROWS = 45_000
_PATIENCE = 2


def size_search(model: SequenceModel, cohort: Cohort, sizes: Sequence[int]) -> list[dict[str, Any]]:
    """Sizes rise while they pay. The smallest within a standard error of the best is `chosen`."""
    if len(set(cohort.persons)) < _FEWEST_PEOPLE:
        raise InputError(
            f"Choosing {model.size_name} needs {_FEWEST_PEOPLE} people. Give a number."
        )
    rng = np.random.default_rng(model.random_state)
    width = width_of(cohort) if is_streamed(cohort) else 1
    cohort = sampled_records(cohort, width, max(int(_MOST_ROWS / cohort.lengths.mean()), 60), rng)
    # Each person would need transitions of their own, at many times the cost.
    plain = replace(cohort.schema, covariates=())
    cohort = Cohort(plain, tuple(aligned(s, cohort.schema, plain) for s in cohort.shards))
    person = splits.people_of(cohort.persons)
    fold = splits.folds(person, np.zeros(len(person)), _FOLDS, rng)
    stage, job = Stage(), partial(_held_out_likelihoods, model, cohort, fold)
    scores: list[np.ndarray] = stage.saved or []
    at_once = max(worker_count() // _FOLDS, 1)
    with progress_bar(f"Choosing {model.size_name}", None, "sizes", model.progress) as advance:
        while not _is_enough(scores) and (tried := sizes[len(scores) :][:at_once]):
            found = spread(job, [(size, k) for size in tried for k in range(_FOLDS)])
            for own in np.reshape(found, (len(tried), _FOLDS, -1)).sum(1):
                # More workers must not mean more sizes to choose from.
                if not _is_enough(scores):
                    scores = [*scores, np.bincount(person, own)]
                    advance()
            stage.offer(scores.copy, is_last=True)
    return [
        {
            model.size_name: size,
            "log_likelihood": float(own.mean()),
            "behind_best": float(behind),
            "standard_error": float(error),
            "chosen": at == _chosen(scores),
        }
        for at, (size, own, behind, error) in enumerate(
            zip(sizes, scores, *_behind(scores), strict=False)
        )
    ]


def _held_out_likelihoods(
    model: SequenceModel, cohort: Cohort, fold: np.ndarray, trial: tuple[int, int]
) -> np.ndarray:
    """Of one size, for the records of one fold; 0 for the others."""
    (size, k), found = trial, np.zeros(len(fold))
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        copy = model._fitted_to_part(cohort[fold != k], **model._trial(size))
    found[fold == k] = copy.log_likelihood(cohort[fold == k])
    return found


def _is_enough(scores: list[np.ndarray]) -> bool:
    return bool(scores) and len(scores) > _chosen(scores) + _PATIENCE


def _behind(scores: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    gaps = max(scores, key=np.mean) - np.array(scores)
    return gaps.mean(1), gaps.std(1) / np.sqrt(gaps.shape[1] - 1)


def _chosen(scores: list[np.ndarray]) -> int:
    behind, errors = _behind(scores)
    return int((behind <= errors).argmax())
