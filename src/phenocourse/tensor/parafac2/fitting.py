"""One whole fit: starts race on a compressed sample, then come all the records, then the data."""

from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter

import numpy as np

from phenocourse.running.parts import Parts
from phenocourse.tensor.parafac2 import splitting
from phenocourse.tensor.parafac2.acceleration import Descent
from phenocourse.tensor.parafac2.diagnostics import RUGGED, usual_strengths
from phenocourse.tensor.parafac2.direct import own_sweep
from phenocourse.tensor.parafac2.fold_in import (
    approximation,
    best_folded_in,
    first_factors,
    new_factors,
    row_by_row,
    take_records,
)
from phenocourse.tensor.parafac2.records import Records, Solution, same, stepped
from phenocourse.tensor.parafac2.search import RACE_SWEEPS, ROUGH, WORTHWHILE, Search, bound_share
from phenocourse.tensor.parafac2.slices import Slices
from phenocourse.tensor.parafac2.start import leading_axes
from phenocourse.tensor.parafac2.terms import Factors, Terms
from phenocourse.tensor.parafac2.updates import Penalties, inverse_gram

_SAMPLE_RECORDS = 200
_SAMPLE_VALUES = 400_000
_CORE_SWEEPS = 25
_RUGGED_SLACK, _MISSED = 3, 3e-3
# Of the share of the data that no model of this rank explains.
_IGNORABLE = 1e-4


@dataclass
class Fit:
    """`terms` gains what the fit learns: the cutoff, the stiffness, and the need for signs."""

    search: Search
    terms: Terms
    typical: np.ndarray
    # Which records' minimum the starts of a new record miss.
    unusual: Parts[np.ndarray] | None = None

    def run(self, records: Records, order: np.ndarray) -> Descent:
        """`order` is the records in a random order, from whose front the samples come."""
        _keep_memory_mapped()
        search, start = self.search, self._start(records, order)
        terms, tolerance = self.terms, self.terms.slack * search.settings.tolerance
        if terms.non_negative_trajectories:
            start, penalties = splitting.started(records, terms, start.H, start.V, self.typical)
            self.terms, most = penalties.terms, search.settings.max_iterations
            step = partial(splitting.step, records, penalties, tolerance, most)
            descent = search.finished(Descent(start), step, splitting.Split, self.terms)
            return descent._replace(solution=splitting.ended(records, descent.solution))
        if terms.signed and records.is_compressible(terms):
            # Here the minima differ by more than a long descent gains, so look for better ones.
            tolerance *= _RUGGED_SLACK
            start = search.descend(records, terms, start, tolerance).solution
            start = self._refolded(records, start)
        descent, self.terms = search.settle(records, terms, start, tolerance)
        return descent

    def _start(self, records: Records, order: np.ndarray) -> Solution:
        """The plain model's solution for the data compressed to its leading axes."""
        found, plain = self._of_sample(records, order)
        self.terms = terms = replace(self.terms, signed=plain.signed, ignorable=plain.ignorable)
        (H, V, W, _), parts = found.local(), records.parts
        if len(W) == len(records):
            job = partial(_with_strengths, terms, self.typical, H, V)
            return Solution(H, V, parts.state(job, records.dealt(W)))

        both, total = stepped(parts, partial(_compressed, terms, self.typical, V))
        cores = Records(both.lazy(itemgetter(0)).state(same), records.lengths, total, 0, False)
        job = partial(_folded_in, plain, self.typical, H, V, usual_strengths(found))
        is_exact = records.is_compressible(terms)
        tolerance = self.search.settings.tolerance / 5 if is_exact else ROUGH
        start = Solution(H, V, cores.parts.state(job))
        moved = self.search.descend(cores, plain, start, tolerance, _CORE_SWEEPS, False).solution
        if is_exact:
            return moved
        job = partial(_with_rows, V.T @ moved.V @ inverse_gram(moved.V))
        return moved._replace(parts=parts.state(job, moved.parts, both.lazy(itemgetter(1))))

    def _of_sample(self, records: Records, order: np.ndarray) -> tuple[Solution, Terms]:
        """All of this is done in this process, on a bounded number of records."""
        search, rank = replace(self.search, keeper=None), int(self.search.settings.rank)
        few = max(_SAMPLE_RECORDS, 10 * rank)
        size = max(few, _SAMPLE_VALUES * len(records) // max(records.cells, 1))
        is_whole = len(order) <= 1.5 * size
        sample = records.whole() if is_whole else records.take(order[:size])
        axes, scores, self.terms = leading_axes(sample, self.terms, self.typical)
        terms = self.terms
        unexplained = max((1 - np.vdot(scores, scores) / sample.total) * (not terms.robust), 1e-8)
        plain = Terms(non_negative=terms.non_negative, ignorable=_IGNORABLE * unexplained)
        compressed = approximation(sample, terms, axes, scores)
        if len(compressed) > 1.5 * few:
            compressed = compressed.take(order[:few] if is_whole else np.arange(few))
        cores, sizes = Records.of(compressed), np.linalg.norm(scores, axis=0)

        def raced(terms: Terms) -> tuple[Descent, Terms]:
            start = search.race(cores, terms, axes, sizes, self.typical)
            return search.settle(cores, terms, start, ROUGH)

        descent, plain = raced(plain)
        if plain.signed or (search.may_sign(plain) and bound_share(cores, descent) > RUGGED):
            # Under a bound that the data rejects, the race may have favoured a poor start.
            rival, _ = raced(free := replace(plain, signed=True))
            freed = search.descend(cores, free, descent.solution, ROUGH / 10, RACE_SWEEPS)
            best = min(rival, freed, key=lambda each: each.loss)
            if plain.signed or descent.loss - best.loss > WORTHWHILE:
                descent, plain = best, free
        return descent.solution, plain

    def _refolded(self, records: Records, solution: Solution) -> Solution:
        gram = solution.gram()
        shrinkage = Penalties.at(self.terms, gram, records.total).shrinkage(gram)
        job = partial(_refolded, self.terms, self.typical, shrinkage, usual_strengths(solution))
        both = records.parts.state(job, solution.parts)
        self.unusual = both.lazy(itemgetter(1))
        return solution._replace(parts=both.lazy(itemgetter(0)))


def _with_strengths(
    terms: Terms, typical: np.ndarray, H: np.ndarray, V: np.ndarray, slices: Slices, W: np.ndarray
) -> Factors:
    return first_factors(slices, terms, H, V, row_by_row(slices, terms, V, typical))._replace(W=W)


def _compressed(
    terms: Terms, typical: np.ndarray, V: np.ndarray, slices: Slices
) -> tuple[tuple[Slices, np.ndarray | None], float]:
    rows = row_by_row(slices, terms, V, typical)
    cores = approximation(slices, terms, V, rows)
    return (cores, None if slices.is_compressible(terms) else rows), cores.total


def _folded_in(
    plain: Terms,
    typical: np.ndarray,
    H: np.ndarray,
    V: np.ndarray,
    usual: np.ndarray,
    cores: Slices,
) -> Factors:
    start = first_factors(cores, plain, H, V, row_by_row(cores, plain, V, typical))
    return best_folded_in(cores, plain, start, np.zeros_like(H), ROUGH / 10, usual)


def _with_rows(
    turn: np.ndarray, slices: Slices, moved: Factors, rows: np.ndarray | None
) -> Factors:
    """A part with no gaps may need no rows, though the others do."""
    if rows is None:
        return moved
    rows = rows @ turn
    rows[slices.layout.extra] = moved.rows
    return moved._replace(rows=rows)


def _refolded(
    terms: Terms,
    typical: np.ndarray,
    shrinkage: np.ndarray,
    usual: np.ndarray,
    slices: Slices,
    factors: Factors,
) -> tuple[Factors, np.ndarray]:
    """Each record keeps its factors, unless it does better when it is taken as a new one."""
    fresh, _ = new_factors(slices, terms, factors.H, factors.V, typical, shrinkage, usual)
    (kept, losses), (fresh, rivals) = (
        own_sweep(slices, terms, f, shrinkage) for f in (factors, fresh)
    )
    take_records(kept, fresh, rivals < losses, slices.layout.record[slices.layout.extra])
    return kept, rivals - losses > _MISSED * slices.squares


def _keep_memory_mapped() -> None:
    """Once glibc has freed one large block, it stops returning each temporary to the system.

    Mapping them again is otherwise a quarter of a sweep's time.
    """
    np.empty(2**22 - 2**12)
