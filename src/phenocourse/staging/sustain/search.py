"""Finding where the likelihood is highest: many short chains, of which the best go on."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from phenocourse.running.spreading import spread
from phenocourse.staging.sustain.chain import CROWDED, Chain, Fit
from phenocourse.staging.sustain.likelihood import Likelihood

_CELLS_FOR_THREADS = 100_000
_SURVIVORS = 4


class Runner(NamedTuple):
    """A chain, and its latest draws."""

    chain: Chain
    draws: Fit

    @property
    def height(self) -> float:
        """Its usual log-likelihood, lately."""
        values = self.draws.log_likelihood
        return float(values[len(values) // 2 :].mean())


def advanced(likelihood: Likelihood, chains: list[Chain], steps: int) -> list[Runner]:
    is_long = is_large(likelihood, len(chains[0].fractions))
    return spread(
        partial(_advanced, likelihood, steps),
        chains,
        is_long,
        workers=is_long,
    )


def _advanced(likelihood: Likelihood, steps: int, chain: Chain) -> Runner:
    return Runner(chain, chain.run(likelihood, steps))


def is_large(likelihood: Likelihood, subtypes: int) -> bool:
    return len(likelihood) * len(likelihood.events) * subtypes > _CELLS_FOR_THREADS


def searched(
    likelihood: Likelihood,
    fewer: Fit | None,
    starts: int,
    rng: np.random.Generator,
    advance: Callable[[], Any] = lambda: None,
) -> list[Runner]:
    """The best few chains, the very best first, for one subtype more than `fewer` has."""
    chains = [_start(likelihood, fewer, n, own) for n, own in enumerate(rng.spawn(starts))]
    steps = 10 + len(likelihood.events) // 2
    # Many people freeze a chain where it stands, so it meets them by degrees.
    people = CROWDED // 2 * chains[0].orderings.size
    order = rng.permutation(len(likelihood)) if len(likelihood) > 2 * people else np.zeros(0, int)
    while 2 * people < len(order):
        chains = [
            runner.chain for runner in advanced(likelihood.take(order[:people]), chains, 2 * steps)
        ]
        people *= 2
        advance()
    while True:
        runners = sorted(advanced(likelihood, chains, steps), key=lambda runner: -runner.height)
        advance()
        if len(runners) <= _SURVIVORS:
            return runners
        chains = [runner.chain for runner in runners[: max(len(runners) // 2, _SURVIVORS)]]
        steps += steps // 2


def _start(
    likelihood: Likelihood, fewer: Fit | None, number: int, rng: np.random.Generator
) -> Chain:
    """In turn: all at random; the best with one fewer, one of them doubled; that, and one at
    random.
    """
    events, subtypes = likelihood.events, 1 if fewer is None else len(fewer.fractions) + 1
    orderings = np.array([events.in_order_of(rng.random(len(events))) for _ in range(subtypes)])
    fractions = np.full(subtypes, 1 / subtypes)
    if fewer is not None and number % 3:
        orderings[:-1] = fewer.orderings
        if number % 3 == 1:
            parent = number // 3 % (subtypes - 1)
            # Pushed apart, as twins that start alike are slow to part.
            push = rng.normal(0, len(events) / 8, len(events))
            places = np.argsort(orderings[parent])
            orderings[parent], orderings[-1] = (
                events.in_order_of(places + push),
                events.in_order_of(places - push),
            )
    return Chain(orderings, fractions, rng)
