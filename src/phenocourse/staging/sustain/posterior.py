"""Sampling the posterior until the chains agree, and the best fit among its draws."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np

from phenocourse.core.matching import best_matches
from phenocourse.core.mixing import mixing
from phenocourse.core.stalls import describe_stall
from phenocourse.running.spreading import spread
from phenocourse.staging.sustain.chain import Chain, Fit
from phenocourse.staging.sustain.likelihood import Likelihood
from phenocourse.staging.sustain.polish import polished
from phenocourse.staging.sustain.search import Runner, advanced, is_large

KEPT_DRAWS = 1000
HIGHEST_RHAT, HIGHEST_RHAT_OF_AN_EVENT = 1.02, 1.1
_WARM_UP, _FIRST_STEPS, _STRIDE = 100, 500, 250
# In spreads of a chain's log-likelihood: one that stays this far below has no share of the
# posterior.
_LOST = 2.0
_POLISHED, _CELLS_TO_POLISH = 16, 2**19
# In nats. Beyond it, an ordering that the chains missed is over 100 times as likely as their mode.
_MAX_MISSED_GAIN = 5.0


@dataclass(frozen=True)
class SustainResult:
    """`rhat` and `effective_size` are of the log-likelihood, of each fraction, and of the worst
    event's position. `steps` is the length of each of the `chains`, after its warm-up.
    """

    rhat: np.ndarray
    effective_size: np.ndarray
    chains: int
    steps: int
    wanted_size: int
    stall_reason: str = ""

    @property
    def converged(self) -> bool:
        return bool(
            not self.stall_reason
            and self.effective_size[:-1].min() >= self.wanted_size
            and self.rhat[:-1].max() <= HIGHEST_RHAT
            and self.rhat[-1] <= HIGHEST_RHAT_OF_AN_EVENT
        )

    @property
    def status(self) -> Literal["converged", "iteration limit", "stalled"]:
        if self.stall_reason:
            return "stalled"
        return "converged" if self.converged else "iteration limit"

    @property
    def message(self) -> str:
        if self.stall_reason:
            return describe_stall(self.stall_reason)
        figures = (
            f"{self.chains} chains of {self.steps:,} steps: R-hat at most {self.rhat.max():.3f}, "
            "and an "
            f"effective sample size of {self.effective_size[:-1].min():,.0f} or more for the "
            "fractions and the log-likelihood."
        )
        if self.converged:
            return f"Converged. {figures}"
        return (
            f"The chains had not mixed, so the uncertainty is unreliable. {figures} Ask for fewer "
            "subtypes, or raise max_iterations."
        )

    def __repr__(self) -> str:
        return f"<SustainResult: {self.message}>"


def contenders(runners: list[Runner], count: int) -> list[Chain]:
    """`count` chains from the search's best. Rival modes of like height stay, for R-hat to see."""
    runners = sorted(runners, key=lambda runner: -runner.height)
    values = runners[0].draws.log_likelihood
    floor = runners[0].height - _LOST * values[len(values) // 2 :].std() - 1
    kept = [runner.chain for runner in runners if runner.height >= floor]
    return [replace(kept[n % len(kept)], rng=rng) for n, rng in enumerate(kept[0].rng.spawn(count))]


def sampled(
    likelihood: Likelihood,
    runners: list[Runner],
    count: int,
    wanted_size: int,
    most_steps: int,
    advance: Callable[[], Any],
) -> tuple[Fit, Fit, SustainResult]:
    """The best fit, thinned draws whose subtypes are numbered as its are, and how they mixed."""
    warm_up = _WARM_UP + 2 * len(likelihood.events)
    chains = contenders(advanced(likelihood, contenders(runners, count), warm_up), count)
    parts: list[Fit] = []
    steps, goal = 0, min(_FIRST_STEPS, most_steps)
    while True:
        while steps < goal:
            runners = advanced(likelihood, chains, min(_STRIDE, goal - steps))
            chains, steps = [runner.chain for runner in runners], min(steps + _STRIDE, goal)
            parts.append(
                Fit(*map(np.stack, zip(*(runner.draws for runner in runners), strict=True)))
            )
            advance()
        # The first fifth is more warm-up, which grows with a run that turns out to need it.
        draws = Fit(*(np.concatenate(own, 1)[:, steps // 5 :] for own in zip(*parts, strict=True)))
        flat = Fit(*(part.reshape(-1, *part.shape[2:]) for part in draws))
        pivot = flat.orderings[flat.log_likelihood.argmax()]
        flat = aligned(flat, pivot)
        result = _diagnosed(flat, count, wanted_size)
        if result.converged or steps >= most_steps or np.isinf(result.rhat).any():
            break
        shortfall = 1.2 * wanted_size / result.effective_size[:-1].min()
        goal = min(int(steps * np.clip(shortfall, 1.5, 3)), most_steps)
    best = aligned(best_among(likelihood, flat).at(None), pivot).at(0)
    advance()
    order = np.argsort(-best.fractions, kind="stable")
    best, flat = (
        Fit(best[0], best[1][order], best[2][order]),
        Fit(flat[0], flat[1][:, order], flat[2][:, order]),
    )
    result = replace(_diagnosed(flat, count, wanted_size), stall_reason=_diagnose_stall(best, flat))
    return best, thinned(flat, KEPT_DRAWS), result


def _diagnose_stall(best: Fit, draws: Fit) -> str:
    """Return why the chains failed in a way that R-hat cannot show, or "" if they did not.

    Chains that are stuck at one ordering agree perfectly. That is correct only if no ordering is
    much more likely.
    """
    if not np.isfinite(np.r_[draws.log_likelihood, best.log_likelihood]).all():
        return "the log-likelihood is not finite. Check the markers for extreme values."
    counts = np.unique(draws.orderings, axis=0, return_counts=True)[1]
    missed_gain = best.log_likelihood - draws.log_likelihood.max()
    if 2 * counts.max() > counts.sum() and missed_gain > _MAX_MISSED_GAIN:
        return (
            f"the chains stayed at an ordering whose log-likelihood is {missed_gain:.3g} below the "
            "best. Raise starts."
        )
    return ""


def thinned(draws: Fit, most: int) -> Fit:
    size = len(draws.log_likelihood)
    return draws.at(np.linspace(0, size - 1, min(most, size)).round().astype(int))


def aligned(draws: Fit, orderings: np.ndarray) -> Fit:
    """Each draw's subtypes, matched to these by the rank correlation of their events' positions."""
    scores = np.argsort(orderings).astype(np.float32) @ _places(draws).swapaxes(1, 2)
    partners = scores.argmax(2)
    for at in np.flatnonzero((np.sort(partners) != np.arange(len(orderings))).any(1)):
        partners[at] = best_matches(scores[at])[0]
    lines = np.arange(len(partners))[:, None]
    return Fit(
        draws.log_likelihood, draws.orderings[lines, partners], draws.fractions[lines, partners]
    )


def _places(draws: Fit) -> np.ndarray:
    return np.argsort(draws.orderings, kind="stable").astype(np.float32)


def _diagnosed(draws: Fit, chains: int, wanted_size: int) -> SustainResult:
    steps = len(draws.log_likelihood) // chains
    # Single precision leaves a noise of its own in the last places.
    whole = np.c_[draws.log_likelihood.round(2), draws.fractions].reshape(chains, steps, -1)
    by_chain = Fit(*(part.reshape(chains, steps, *part.shape[1:]) for part in draws))
    places = _places(by_chain.at(np.s_[:, :: steps // KEPT_DRAWS + 1]))
    (rhat, size), of_events = mixing(whole), mixing(places.reshape(*places.shape[:2], -1))
    return SustainResult(
        np.r_[rhat, of_events[0].max()], np.r_[size, of_events[1].min()], chains, steps, wanted_size
    )


def best_among(likelihood: Likelihood, draws: Fit) -> Fit:
    """The highest draw of each stretch is a start."""
    subtypes = draws.fractions.shape[1]
    cells = len(likelihood) * len(likelihood.events) * subtypes
    count = int(np.clip(_CELLS_TO_POLISH // cells, 2, min(_POLISHED, len(draws.fractions))))
    stretches = np.array_split(np.arange(len(draws.fractions)), count)
    fits = [draws.at(own[draws.log_likelihood[own].argmax()]) for own in stretches]
    for thorough in (False, True):
        fits = spread(
            partial(polished, likelihood, thorough=thorough), fits, is_large(likelihood, subtypes)
        )
        distinct = {fit.orderings.tobytes(): fit for fit in fits}.values()
        fits = sorted(distinct, key=lambda fit: -fit.log_likelihood)[: max(count // 4, 2)]
    return fits[0]
