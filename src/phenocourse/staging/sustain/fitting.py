"""A whole fit: the number of subtypes, the search, and the sampler."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from phenocourse.cohort import splits
from phenocourse.core.progress import progress_bar
from phenocourse.errors import InputError
from phenocourse.running.spreading import spread
from phenocourse.staging.sustain import staging
from phenocourse.staging.sustain.chain import Fit
from phenocourse.staging.sustain.likelihood import Likelihood
from phenocourse.staging.sustain.noise import Sample, with_fitted_noise
from phenocourse.staging.sustain.posterior import SustainResult, best_among, contenders, sampled
from phenocourse.staging.sustain.preparation import Preparation
from phenocourse.staging.sustain.proposals import FEWEST_PEOPLE
from phenocourse.staging.sustain.search import advanced, searched
from phenocourse.staging.sustain.settings import SustainSettings

_MOST_EVENTS, _MOST_CELLS = 600, 2**28
_FOLDS, _STEPS_A_FOLD, _STRIDE = 10, 100, 4
# Of CVIC, which is on the scale of a deviance.
_LEAST_GAIN = 6.0


@dataclass(frozen=True)
class Fitted:
    """`single` is the best ordering for everyone. `search` has a line for each number tried."""

    best: Fit
    draws: Fit
    preparation: Preparation
    single: tuple[np.ndarray, Preparation]
    result: SustainResult
    search: list[dict[str, Any]]


def fitted(sample: Sample, settings: SustainSettings) -> Fitted:
    most = _most_subtypes(sample.likelihood, settings)
    of_folds, rng = np.random.default_rng(settings.random_state).spawn(2)
    count, search = (
        _cross_validated(sample, most, settings, of_folds)
        if settings.subtypes == "auto" and most > 1
        else (most, [])
    )
    is_published = settings.thresholds is not None and not settings.controls
    is_noise_fitted = settings.noise == "fitted" or (settings.noise == "auto" and not is_published)
    kinds = ["zscore"] * is_noise_fitted + ["ordinal"] * (settings.accuracy is None)
    latest, single = None, None
    with progress_bar("Searching", None, "rounds", settings.progress) as advance:
        for subtypes in range(1, count + 1):
            runners = searched(sample.likelihood, latest, settings.starts, rng, advance)
            sample, runners = with_fitted_noise(sample, runners, kinds)
            latest = runners[0].draws.at(-1)
            if subtypes == 1 < count:
                single = (
                    best_among(sample.likelihood, runners[0].draws).orderings[0],
                    sample.preparation,
                )
    with progress_bar("Sampling", None, "rounds", settings.progress) as advance:
        best, draws, result = sampled(
            sample.likelihood,
            runners,
            settings.chains,
            settings.effective_size,
            settings.max_iterations,
            advance,
        )
    single = single or (best.orderings[0], sample.preparation)
    return Fitted(best, draws, sample.preparation, single, result, search)


def _most_subtypes(likelihood: Likelihood, settings: SustainSettings) -> int:
    people, events = len(likelihood), len(likelihood.events)
    supported = max(people // FEWEST_PEOPLE, 1)
    most = (
        min(settings.max_subtypes, supported)
        if settings.subtypes == "auto"
        else int(settings.subtypes)
    )
    if most > supported:
        raise InputError(
            f"{people:,} patients can't support {most} subtypes: each needs {FEWEST_PEOPLE} at the "
            f"very least. Ask for {supported} or fewer."
        )
    if events > _MOST_EVENTS or people * events * most > _MOST_CELLS:
        raise InputError(
            f"{people:,} patients, {events:,} events and {most} subtypes are past the limits: "
            f"{_MOST_EVENTS} events, "
            f"and {_MOST_CELLS:,} for the product. Use fewer markers or thresholds, or fit a "
            "sample and stage the rest."
        )
    return most


@dataclass(frozen=True)
class _Fold:
    """`scores` are those of the people held out, under the latest fit to the rest."""

    is_held: np.ndarray
    rng: np.random.Generator
    preparation: Preparation
    latest: Fit | None = None
    scores: np.ndarray | None = None
    smallest: float = 1.0


def _cross_validated(
    sample: Sample, most: int, settings: SustainSettings, rng: np.random.Generator
) -> tuple[int, list[dict[str, Any]]]:
    """A subtype is added while CVIC falls by more than 6, and than two standard errors.

    The noise is always fitted here. Otherwise subtypes would be added to soak it up.
    """
    people = np.arange(len(sample.z))
    fold = splits.folds(people, np.zeros(len(people)), _FOLDS, rng)
    folds = [_Fold(fold == k, own, sample.preparation) for k, own in enumerate(rng.spawn(_FOLDS))]
    lines: list[dict[str, Any]] = []
    before, chosen = None, 1
    for count in range(1, most + 1):
        with progress_bar(
            f"Cross-validating {count} subtypes", _FOLDS, "folds", settings.progress
        ) as advance:
            folds = spread(
                partial(_grown, sample.z, settings.starts // 2 + 1), folds, advance=advance
            )
        deviances = -2 * np.concatenate([own.scores for own in folds if own.scores is not None])
        line: dict[str, Any] = {
            "subtypes": count,
            "cvic": float(deviances.sum()),
            "gain": None,
            "standard_error": None,
        }
        lines.append(line)
        if before is not None:
            gains = before - deviances
            line |= {
                "gain": float(gains.sum()),
                "standard_error": float(gains.std(ddof=1) * np.sqrt(len(gains))),
            }
            smallest = np.median([own.smallest for own in folds]) * len(people)
            if (
                line["gain"] <= max(_LEAST_GAIN, 2 * line["standard_error"])
                or smallest < FEWEST_PEOPLE
            ):
                break
        before, chosen = deviances, count
    return chosen, [line | {"chosen": line["subtypes"] == chosen} for line in lines]


def _grown(z: np.ndarray, starts: int, fold: _Fold) -> _Fold:
    """Nothing of the whole sample's fit starts it, as that has seen the people held out."""
    known = Sample(fold.preparation, z[~fold.is_held])
    runners = searched(known.likelihood, fold.latest, starts, fold.rng)
    known, runners = with_fitted_noise(known, runners, ["zscore", "ordinal"])
    runs = advanced(known.likelihood, contenders(runners, 4), _STEPS_A_FOLD)
    draws = Fit(
        *map(np.concatenate, zip(*(run.draws.at(np.s_[::_STRIDE]) for run in runs), strict=True))
    )
    return replace(
        fold,
        latest=runs[0].draws.at(-1),
        preparation=known.preparation,
        smallest=float(draws.fractions.min(1).mean()),
        scores=staging.predictive(known.preparation.likelihood(z[fold.is_held]), draws),
    )
