"""People's subtypes and stages, averaged over the posterior's draws."""

from collections.abc import Iterator

import numpy as np

from phenocourse.staging.sustain.chain import Fit
from phenocourse.staging.sustain.likelihood import Likelihood, exponentiate

_BLOCK = 2**18


def joint(likelihood: Likelihood, draws: Fit) -> np.ndarray:
    """People by subtypes by stages."""
    found = np.zeros((len(likelihood), draws.fractions.shape[1] * (len(likelihood.events) + 1)))
    for people, table, totals, _ in _tables(likelihood, draws):
        found[people] += np.einsum("skn,sn->nk", table, 1 / totals)
    return found.reshape(len(found), draws.fractions.shape[1], -1) / len(draws.fractions)


def predictive(likelihood: Likelihood, draws: Fit) -> np.ndarray:
    """The log of each person's mean likelihood."""
    found = np.full(len(likelihood), -np.inf)
    for people, _, totals, top in _tables(likelihood, draws):
        logs = np.log(totals) + top.astype(float)
        found[people] = np.logaddexp(found[people], exponentiate(logs) + np.log(logs.sum(0)))
    return found + likelihood.offset - np.log(len(draws.fractions))


def _tables(
    likelihood: Likelihood, draws: Fit
) -> Iterator[tuple[slice, np.ndarray, np.ndarray, np.ndarray]]:
    """In blocks of draws and people that stay in the processor's cache."""
    count, subtypes, size = draws.orderings.shape
    cells = subtypes * (size + 1)
    people = min(len(likelihood), _BLOCK // cells + 1)
    together = _BLOCK // (cells * max(people, likelihood.design.shape[1])) + 1
    places = likelihood.events.places(draws.orderings)
    for first in range(0, len(likelihood), max(people, 1)):
        part = likelihood.take(slice(first, first + people))
        for at in range(0, count, together):
            logs = part.logs(
                places[at : at + together].reshape(-1, size + 2),
                draws.fractions[at : at + together].ravel(),
            )
            table = logs.reshape(-1, cells, len(part))
            top = exponentiate(table)
            yield slice(first, first + people), table, table.sum(1), top
