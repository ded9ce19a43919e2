"""Descents by direct fitting, and the choices between them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from phenocourse.tensor.parafac2.acceleration import Descent, error, finished, with_momentum
from phenocourse.tensor.parafac2.diagnostics import Tally, dead_components
from phenocourse.tensor.parafac2.direct import sweep
from phenocourse.tensor.parafac2.fold_in import first_factors, row_by_row
from phenocourse.tensor.parafac2.keeping import Keeper
from phenocourse.tensor.parafac2.records import Records, Solution
from phenocourse.tensor.parafac2.settings import Parafac2Settings
from phenocourse.tensor.parafac2.start import restarted, starting_phenotypes
from phenocourse.tensor.parafac2.terms import Factors, Terms
from phenocourse.tensor.parafac2.updates import Penalties

RACE_SWEEPS = 50
# Tolerances of the early stages, which need only come near their minimum.
ROUGH, _SAME_MINIMUM = 4e-4, 1e-4
# The FIT that a restarted component, or strengths below zero, must gain to be kept.
WORTHWHILE = 3e-5


@dataclass(frozen=True)
class Search:
    """Work on a sample is short, and has no `keeper`."""

    settings: Parafac2Settings
    rng: np.random.Generator
    advance: Callable[[], object]
    keeper: Keeper | None = None

    def race(
        self, cores: Records, plain: Terms, axes: np.ndarray, sizes: np.ndarray, typical: np.ndarray
    ) -> Solution:
        """Each start gets a few sweeps on a sample, until two agree on the best minimum."""
        found: list[Descent] = []
        slices = cores.whole()
        for V in islice(starting_phenotypes(axes, sizes, plain, self.rng), self.settings.starts):
            rows = row_by_row(slices, plain, V, typical)
            start = Solution.of(first_factors(slices, plain, np.eye(len(sizes)), V, rows))
            found.append(self.descend(cores, plain, start, ROUGH, RACE_SWEEPS))
            best, *others = sorted(descent.loss for descent in found)
            if others and others[0] - best < _SAME_MINIMUM * error(best):
                break
        return min(found, key=lambda descent: descent.loss).solution

    def settle(
        self, records: Records, terms: Terms, start: Solution, tolerance: float
    ) -> tuple[Descent, Terms]:
        """Descend; then restart what has died, and free the signs if their bound costs FIT."""
        descent = self.descend(records, terms, start, tolerance)
        if len(dead := dead_components(descent.solution.gram())):
            start = restarted(records, terms, descent.solution, dead, self.rng)
            again = self.descend(records, terms, start, tolerance)
            descent = again if descent.loss - again.loss > WORTHWHILE else descent
        if self.may_sign(terms) and (self.settings.signed or bound_share(records, descent)):
            signed = replace(terms, signed=True)
            freed = self.descend(records, signed, descent.solution, tolerance)
            if self.settings.signed or descent.loss - freed.loss > WORTHWHILE * terms.slack:
                return freed, signed
        return descent, terms

    def may_sign(self, terms: Terms) -> bool:
        return not (terms.signed or terms.non_negative or self.settings.signed is False)

    def descend(
        self,
        records: Records,
        terms: Terms,
        start: Solution,
        tolerance: float,
        most: int = 0,
        gives_model: bool = True,
    ) -> Descent:
        penalties = Penalties.at(terms, start.gram(), records.total)
        limit = min(most or self.settings.max_iterations, self.settings.max_iterations)

        def step(now: Descent) -> Descent:
            moved, loss = sweep(records, penalties, now.trial or now.solution)
            return with_momentum(now, moved, loss / (records.total or 1.0), tolerance, limit)

        return self.finished(Descent(start), step, Factors, terms if gives_model else None)

    def finished(
        self, start: Descent, step: Callable[[Descent], Descent], kind: Any, terms: Terms | None
    ) -> Descent:
        def shown(now: Descent) -> Descent:
            self.advance()
            return step(now)

        if self.keeper:
            return self.keeper.finished(start, shown, kind, terms)
        return finished(start, shown)


def bound_share(records: Records, descent: Descent) -> float:
    """A record shorter than the rank says nothing by it."""
    is_long = records.parts.each([own >= len(descent.solution.H) for own in records.lengths])
    return descent.solution.parts.sum(Tally.of, is_long).bound_share
