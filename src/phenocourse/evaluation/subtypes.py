"""`subtype`: groups of people whose trajectories are alike, under any model that has them."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import polars as pl

from phenocourse.cohort import Cohort, splits
from phenocourse.cohort.shard import offsets_of, per_record, record_runs, rows_of
from phenocourse.core.input_validation import mark_unmeasured, validate_inputs
from phenocourse.core.matching import best_matches
from phenocourse.errors import InputError
from phenocourse.evaluation.courses import subtype_curves
from phenocourse.evaluation.growth_mixture import Curves, Evidence, Mixture
from phenocourse.evaluation.samples import bounded, part_of, sample_words
from phenocourse.evaluation.scoring import check_model
from phenocourse.files.bundle import write_bundle
from phenocourse.files.disk import PathLike
from phenocourse.notebooks import fact_sheet

STABLE = 0.8
_MOST, _MOST_TRIED = 20, 8
# A subtype's mean curve is saved, so it must be that of many.
_FEWEST_IN_EACH = 10
_MOST_FITTED, _MOST_COMPARED = 20_000, 2000
_ROWS_AT_ONCE = 2**19
_SPLITS, _FEWEST_TRIED, _PATIENCE = 5, 6, 3
# Two halves of one even spread are about 3.5 apart.
_APART = 4.0
_TOO_LIKE_LENGTH = 0.1


@dataclass(frozen=True, repr=False)
class Subtypes:
    """Numbered from the largest. `search` has a line for each number that was tried.

    `table` has each one's `share` and `stability`, and `flags` are warnings.
    """

    model: Any
    table: pl.DataFrame
    search: pl.DataFrame
    flags: list[str]
    _curves: Curves
    _mixture: Mixture

    @property
    def count(self) -> int:
        return len(self.table)

    def predict(self, cohort: Cohort, *, allow_shift: bool = False) -> pl.DataFrame:
        """`id`, the likeliest `subtype`, and the probability of each. It reads whole records."""
        with validate_inputs(self.model, cohort, allow_shift, uses_window=True) as unmeasured_ids:
            return mark_unmeasured(self._assign_subtypes(cohort), unmeasured_ids)

    def _assign_subtypes(self, cohort: Cohort) -> pl.DataFrame:
        evidence = (
            self._curves.evidence(*_trajectories(self.model, part_of(cohort, run)))
            for run in record_runs(offsets_of(cohort.lengths), 1, _ROWS_AT_ONCE)
        )
        chances = np.concatenate([self._mixture.posterior(own)[1] for own in evidence])
        columns = {f"subtype_{n}": own for n, own in enumerate(chances.T, 1)}
        return pl.DataFrame({"id": cohort.ids, "subtype": chances.argmax(1) + 1} | columns)

    def curves(self, cohort: Cohort, *, allow_shift: bool = False) -> pl.DataFrame:
        """`subtype`, `feature`, `time`, `people` and the `mean`, of the most telling features.

        Those of a very large cohort are of a random sample of its people.
        """
        with validate_inputs(self.model, cohort, allow_shift, uses_window=True):
            cohort = part_of(cohort, bounded(cohort))
            return subtype_curves(self.model, cohort, self.predict(cohort)["subtype"].to_numpy())

    def save(self, path: PathLike) -> None:
        """One file, with the model, that `phenocourse.load` opens. It holds no patient's data."""
        own = {
            "table": self.table.to_dicts(),
            "search": self.search.to_dicts(),
            "flags": self.flags,
        }
        own |= {"curves": vars(self._curves), "mixture": vars(self._mixture)}
        write_bundle(path, "model", self.model.content() | {"subtypes": own})

    @classmethod
    def restored(cls, model: Any, state: dict[str, Any]) -> Subtypes:
        table, search = (pl.DataFrame(state[name]) for name in ("table", "search"))
        return cls(
            model,
            table,
            search,
            state["flags"],
            Curves(**state["curves"]),
            Mixture(**state["mixture"]),
        )

    def facts(self) -> dict[str, str]:
        return {
            f"Subtype {line['subtype']}": f"{line['share']:.0%}, stability {line['stability']:.2f}"
            for line in self.table.to_dicts()
        } | {f"Check {n}": flag for n, flag in enumerate(self.flags, 1)}

    def __repr__(self) -> str:
        return "\n".join(f"{name}: {words}" for name, words in self.facts().items())

    def _repr_html_(self) -> str:
        return fact_sheet(f"Subtypes under {self.model!r}", self.facts())


def subtype(
    model: Any,
    cohort: Cohort,
    subtypes: int | str = "auto",
    *,
    random_state: int | None = 0,
    allow_shift: bool = False,
) -> Subtypes:
    """With "auto", the number is one that is stable and set apart, or else 1."""
    check_model(model)
    model.require_fit()
    if not hasattr(model, "trajectories"):
        raise InputError(
            f"A {type(model).__name__} has no trajectories to group. Use its predict, or another "
            "model."
        )
    with validate_inputs(model, cohort, allow_shift):
        return _fit_subtypes(model, cohort, subtypes, random_state)


def _fit_subtypes(
    model: Any, cohort: Cohort, subtypes: int | str, random_state: int | None
) -> Subtypes:
    is_auto = isinstance(subtypes, str) and subtypes == "auto"
    if not (is_auto or (isinstance(subtypes, Integral) and 1 <= int(subtypes) <= _MOST)):
        raise InputError(
            f"subtypes must be 'auto' or a whole number from 1 to {_MOST}, not {subtypes!r}."
        )
    rng, cohort = splits.generator(random_state), part_of(cohort, np.flatnonzero(cohort.lengths))
    most = len(set(cohort.persons)) // (2 * _FEWEST_IN_EACH)
    if most < (2 if is_auto else int(subtypes)):
        raise InputError(
            f"Subtyping needs {2 * _FEWEST_IN_EACH} people for each subtype. Add data, or ask for "
            "fewer."
        )
    drawn = rng.permutation(np.argsort(cohort.ids))[:_MOST_FITTED]
    # In their own order, the records can stay on disk.
    times, values, offsets = _trajectories(model, part_of(cohort, np.sort(drawn)))
    order = np.argsort(np.argsort(drawn))
    rows, offsets = rows_of(offsets, order), offsets_of(np.diff(offsets)[order])
    times, values, person = (
        times[rows],
        values[rows],
        splits.people_of(np.array(cohort.persons)[drawn].tolist()),
    )
    curves = Curves.fit(times, values, offsets)
    evidence = curves.evidence(times, values, offsets)
    compared = np.arange(min(len(drawn), _MOST_COMPARED))
    halves = [rng.permutation(person.max() + 1)[person[compared]] % 2 == 0 for _ in range(_SPLITS)]
    trials: list[_Trial] = []
    for count in range(1, min(most, _MOST_TRIED) + 2) if is_auto else [int(subtypes)]:
        trials.append(_Trial.of(evidence, count, halves, person, rng))
        if count >= _FEWEST_TRIED and not any(own.is_sound for own in trials[-_PATIENCE:]):
            break
    best = trials[_chosen(trials)]
    if best.fewest < _FEWEST_IN_EACH:
        raise InputError(
            f"A subtype would have under {_FEWEST_IN_EACH} people. Ask for fewer subtypes."
        )
    spans = per_record(np.maximum, times, offsets, 0) - per_record(np.minimum, times, offsets, 0)
    table = pl.DataFrame(
        {
            "subtype": range(1, len(best.each) + 1),
            "share": best.mixture.shares,
            "stability": best.each,
        }
    )
    search = pl.DataFrame([trial.line() | {"chosen": trial is best} for trial in trials])
    flags = _flags(best, spans, is_auto)
    if len(drawn) < len(cohort):
        flags.append(f"This is from {sample_words(len(drawn), len(cohort))}.")
    return Subtypes(model, table, search, flags, curves, best.mixture)


@dataclass(frozen=True)
class _Trial:
    """Two mixtures, fitted to halves of the people, each score the other half and label all.

    `stability` is their adjusted Rand index, and `each` a subtype's overlap between them.
    """

    mixture: Mixture
    labels: np.ndarray
    fewest: int
    held_out: np.ndarray
    stability: float
    each: np.ndarray

    @classmethod
    def of(
        cls,
        evidence: Evidence,
        count: int,
        halves: list[np.ndarray],
        person: np.ndarray,
        rng: np.random.Generator,
    ) -> _Trial:
        mixture = Mixture.fit(evidence, count, rng)
        labels = mixture.posterior(evidence)[1].argmax(1)
        some = evidence.take(np.arange(len(halves[0])))
        held_out, indices, overlaps = np.zeros(len(halves[0])), [], []
        for half in halves:
            found = [
                Mixture.fit(some.take(side), count, rng).posterior(some) for side in (half, ~half)
            ]
            held_out += np.where(half, found[1][0], found[0][0]) / len(halves)
            whole, one, other = (
                np.eye(count)[own]
                for own in (labels[: len(half)], *(f[1].argmax(1) for f in found))
            )
            one, other = (own[:, best_matches(whole.T @ own)[0]] for own in (one, other))
            indices.append(_rand_index(one.T @ other))
            overlaps.append((one * other).sum(0) / np.maximum(one, other).sum(0).clip(1))
        fewest = min(len(np.unique(person[labels == k])) for k in range(count))
        return cls(
            mixture, labels, fewest, held_out, float(np.mean(indices)), np.mean(overlaps, axis=0)
        )

    @property
    def is_sound(self) -> bool:
        return (
            self.stability >= STABLE
            and self.mixture.separation >= _APART
            and self.fewest >= _FEWEST_IN_EACH
        )

    def line(self) -> dict[str, Any]:
        count = len(self.each)
        return {
            "subtypes": count,
            "log_likelihood": float(self.held_out.mean()),
            "stability": self.stability,
            "separation": self.mixture.separation if count > 1 else None,
        }


def _chosen(trials: list[_Trial]) -> int:
    """At the likelihood's sharpest bend. It goes on rising wherever a subtype is not normal."""
    bends = -np.diff([trial.held_out.mean() for trial in trials], 2)
    sound = [at for at in range(1, len(trials) - 1) if trials[at].is_sound]
    return max(sound, key=lambda at: bends[at - 1], default=0)


def _rand_index(table: np.ndarray) -> float:
    """Adjusted, from the counts of two labellings."""
    both, one, other, everyone = (
        (n * (n - 1)).sum() for n in (table, table.sum(0), table.sum(1), table.sum())
    )
    chance = one * other / everyone
    return float((both - chance) / room) if (room := (one + other) / 2 - chance) else 1.0


def _flags(best: _Trial, spans: np.ndarray, is_auto: bool) -> list[str]:
    if len(best.each) == 1:
        return [
            "No number of subtypes was both stable and set apart: the trajectories vary by degrees."
        ] * is_auto
    ranks = pl.Series(spans).rank().to_numpy()
    means = np.bincount(best.labels, ranks) / np.bincount(best.labels)
    explained = means[best.labels].var() / (ranks.var() + 1e-9)
    found = {
        (
            "These subtypes do not recur in separate halves of the people (stability "
            f"{best.stability:.2f})."
        ): best.stability < STABLE,
        (
            "Some of these subtypes are only parts of one spread, with no gap between them."
        ): best.mixture.separation < _APART,
        (
            f"The subtypes explain {explained:.0%} of the variation in the length of follow-up, "
            "and may only reflect that."
        ): explained > _TOO_LIKE_LENGTH,
    }
    return [words for words, applies in found.items() if applies]


def _trajectories(model: Any, cohort: Cohort) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Times, values and offsets. Binning can give a model other rows than the cohort's."""
    frame = model.trajectories(cohort)
    counts = dict(frame["id"].value_counts().rows())
    offsets = offsets_of(np.array([counts.get(id, 0) for id in cohort.ids]))
    return frame["time"].to_numpy(), frame.drop("id", "time").to_numpy().astype(float), offsets
