"""Choosing the rank: each is fitted to either half of the people, and tried on the other."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import polars as pl

from phenocourse.cohort import Cohort
from phenocourse.core.matching import best_matches
from phenocourse.core.progress import progress_bar
from phenocourse.errors import InputError, RankError
from phenocourse.options import checked
from phenocourse.running.cluster import worker_count
from phenocourse.running.spreading import spread
from phenocourse.tensor.base import FactorModel
from phenocourse.tensor.hidden_entries import hidden_entry_fit
from phenocourse.tensor.polar import polar
from phenocourse.tensor.stability import halves, likeness

# Of the mean over phenotypes, and of the least: a mean alone hides one of pure noise.
STABLE, _RECURS = 0.9, 0.7
_LADDER = (1, 2, 3, 4, 5, 6, 8, 10, 12, 15, 20, 25, 30, 40, 50, 60)
_PATIENCE = 3
_CONSISTENCY_RECORDS = 1000
# As good as the best: within this share of its hidden error, or this much of its validation score.
_SAME_ERROR, _SAME_VALIDATION = 0.005, 0.01

Line = dict[str, Any]


@dataclass(frozen=True)
class RankSearch:
    """`best` is the rank chosen. `baselines` are the hidden-entry FITs of plain guesses."""

    best: int
    lines: list[Line]
    baselines: dict[str, float | None]

    def table(self) -> pl.DataFrame:
        """A line a rank; `validation` is there for a model with outcomes."""
        table = pl.DataFrame(self.lines, infer_schema_length=None)
        table = table.drop("validation") if table["validation"].has_nulls() else table
        return table.with_columns(chosen=pl.col("rank") == self.best)

    @property
    def doubt(self) -> str:
        """Empty if the chosen rank's phenotypes recur."""
        if _is_stable(next(line for line in self.lines if line["rank"] == self.best)):
            return ""
        return (
            f"Even at the chosen rank, {self.best}, the phenotypes differ between halves of the "
            "people. Check each one's stability before you report it."
        )

    def __repr__(self) -> str:
        return f"<RankSearch: rank {self.best}, of {[line['rank'] for line in self.lines]}>"


def choose_rank(
    model: FactorModel, cohort: Cohort, ranks: Iterable[int] | None = None
) -> RankSearch:
    """Try `model`'s settings at these ranks; by default, rising ones until they stop paying."""
    if not isinstance(model, FactorModel):
        raise InputError("choose_rank takes a Parafac2 or a MultiPar, such as pc.Parafac2().")
    model = replace(model, **checked(model))
    parts = halves(cohort, np.random.default_rng(model.random_state))
    lines: dict[int, Line] = {}
    baselines: dict[str, float | None] = {}
    with progress_bar("Trying ranks", None, "ranks", model.progress) as advance:
        rungs = list(_LADDER if ranks is None else _checked(ranks))
        tried: dict[int, tuple[Line, dict[str, float | None]] | RankError] = {}
        # A cohort on disk spreads each fit over the workers. Otherwise idle ones try the next
        # ranks.
        width = 1 if cohort.is_stored else worker_count()

        def add(rank: int) -> None:
            if rank not in tried:
                wanted = [
                    rank,
                    *(r for r in rungs if r > rank and rank in rungs and r not in tried),
                ][:width]
                tried.update(
                    zip(
                        wanted,
                        spread(partial(_tried, model, parts), wanted, workers=not cohort.is_stored),
                        strict=True,
                    )
                )
            if isinstance(result := tried[rank], RankError):
                raise result
            lines[rank] = result[0]
            baselines.update(result[1])
            advance()

        for rank in rungs:
            try:
                add(rank)
            except RankError:
                if ranks is not None or not lines:
                    raise
                break
            if ranks is None and _has_stopped_paying(list(lines.values())):
                break
        # The ladder has gaps, so walk on from its best rung while a neighbour is untried.
        while ranks is None and (
            untried := {max((best := _best(list(lines.values()))) - 1, 1), best + 1} - set(lines)
        ):
            try:
                add(min(untried))
            except RankError:
                break
    ordered = [lines[rank] for rank in sorted(lines)]
    return RankSearch(_best(ordered), ordered, baselines)


def core_consistency(model: FactorModel, cohort: Cohort) -> float | None:
    """100 if no interaction between components would fit better; None if all records are short."""
    rank, (rows, strengths) = model.rank_, model._regression(cohort)
    values, axes = np.linalg.eigh(model.phi_)
    H, overlap = (axes * np.sqrt(values.clip(0))).T, model.components_.T @ model.components_
    if not (long := [k for k, Z in enumerate(rows) if len(Z) >= rank]):
        return None
    cores, W = np.array([np.linalg.qr(rows[k], mode="r") for k in long], float), strengths[long]
    projected = np.linalg.pinv(H) @ polar(cores @ overlap * W[:, None] @ H.T).mT @ cores
    core = np.tensordot(np.linalg.pinv(W), projected, 1)
    core[np.diag_indices(rank, 3)] -= 1
    return float(100 * (1 - (core * core).sum() / rank))


def _tried(
    model: FactorModel, parts: Sequence[Cohort], rank: int
) -> tuple[Line, dict[str, float | None]] | RankError:
    """A rank that is tried ahead of its turn may never be needed."""
    try:
        return _line(model, rank, parts)
    except RankError as error:
        return error


def _line(
    model: FactorModel, rank: int, parts: Sequence[Cohort]
) -> tuple[Line, dict[str, float | None]]:
    fits = [model._fitted_to_half(rank, part) for part in parts]
    crossed = list(zip(fits, parts[::-1], strict=True))
    hidden = [hidden_entry_fit(fit, other) for fit, other in crossed]
    means = {
        name: _mean([each[name] for each in hidden]) for name in hidden[0] if name != "entries"
    }
    matched = best_matches(likeness(*fits))[1]
    own = zip(fits, parts, strict=True)
    return {
        "rank": rank,
        "hidden_entry_fit": means.pop("model"),
        "core_consistency": _mean([core_consistency(f, p[:_CONSISTENCY_RECORDS]) for f, p in own]),
        "stability": float(matched.mean()),
        "least_stable": float(matched.min()),
        "validation": _mean([fit._validation_score(other) for fit, other in crossed]),
        "degenerate": any(fit.result_.status in ("degenerate", "rank too high") for fit in fits),
    }, means


def _best(lines: list[Line]) -> int:
    """Of the ranks that predict about best and are stable, the least that fills gaps about best."""
    if lines[0]["validation"] is not None:
        bar = max(line["validation"] for line in lines) - _SAME_VALIDATION
        lines = [line for line in lines if line["validation"] >= bar]
    lines = [line for line in lines if not line["degenerate"]] or lines
    stable = list(filter(_is_stable, lines))
    lines = stable or [max(lines, key=lambda line: line["stability"])]
    least = min(map(_error, lines))
    return min(line["rank"] for line in lines if _error(line) <= least * (1 + _SAME_ERROR) + 1e-8)


def _is_stable(line: Line) -> bool:
    return bool(line["stability"] >= STABLE and line["least_stable"] >= _RECURS)


def _has_stopped_paying(lines: list[Line]) -> bool:
    """Ranks below the true one can be unstable, so only a lack of gains ends the climb."""
    earlier, latest = lines[:-_PATIENCE], lines[-_PATIENCE:]
    if not earlier:
        return False
    if lines[0]["validation"] is None:
        return min(map(_error, latest)) * (1 + _SAME_ERROR) + 1e-8 > min(map(_error, earlier))
    before, since = (max(line["validation"] for line in part) for part in (earlier, latest))
    return bool(since < before + _SAME_VALIDATION / 2)


def _error(line: Line) -> float:
    return 1 - (line["hidden_entry_fit"] or 0.0)


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return float(np.mean(known)) if known else None


def _checked(ranks: Iterable[int]) -> list[int]:
    listed = list(ranks) if isinstance(ranks, Iterable) else []
    if not listed or not all(isinstance(rank, Integral) and rank >= 1 for rank in listed):
        raise InputError(f"ranks must be a list of whole numbers from 1, not {ranks!r}.")
    return sorted(set(map(int, listed)))
