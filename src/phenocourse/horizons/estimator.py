"""`FusedSparseGroupLasso`: which baseline measures predict a score at several horizons."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import polars as pl

from phenocourse.cohort import Cohort, splits
from phenocourse.cohort.clock import duration_text
from phenocourse.cohort.shard import Shard
from phenocourse.core.predictor import Predictor
from phenocourse.core.reference import Reference
from phenocourse.core.scores import Indicators
from phenocourse.errors import InputError, listing, within_memory
from phenocourse.horizons.fitting import Examples, Fit, LassoResult, fitted
from phenocourse.horizons.layout import Layout
from phenocourse.horizons.planning import planned, with_tasks
from phenocourse.horizons.scaling import Scaling
from phenocourse.horizons.search import PENALTIES
from phenocourse.horizons.settings import FusedSparseGroupLassoSettings

STILL_SEEN = (
    "People who died or were lost before a horizon have no target there, so a prediction is of "
    "the score among those still seen."
)
_MOST_CELLS, _CELLS_A_PART = 2**28, 2**22


@dataclass(eq=False, repr=False)
class FusedSparseGroupLasso(FusedSparseGroupLassoSettings, Predictor):
    """A linear model for each horizon, tied to its neighbours, on a few shared features.

    `coef_` and `stability_` are horizons by `columns_`: the features, covariates and treatments in
    the cohort's order, with a column for each category. `coef_` is in the user's units.
    """

    only_for_reading: ClassVar[dict[str, Any]] = {"halves": 0}

    def fit(self, cohort: Cohort, y: None = None) -> Self:
        super().fit(cohort, y)
        if cohort.lengths.max() > 1:
            # A shift matters only in what the model reads.
            self.reference_ = Reference.of(self.preparation_.timed(cohort))
        return self

    @property
    def columns_(self) -> list[str]:
        return self.preparation_.column_names

    @property
    def horizons_(self) -> list[str]:
        return [task.name for task in self.tasks_]

    @property
    def coef_(self) -> np.ndarray:
        return self._for_all_columns(
            self.fit_.weights / self.scaling_.spread[self.scaling_.is_used]
        )

    @property
    def intercept_(self) -> np.ndarray:
        return self.fit_.intercepts - self.coef_ @ self.scaling_.mean

    @property
    def stability_(self) -> np.ndarray | None:
        found = self.fit_.stability
        return None if found is None else self._for_all_columns(found)

    @property
    def penalties_(self) -> dict[str, float]:
        return dict(zip(PENALTIES, self.fit_.penalties.tolist(), strict=True))

    @property
    def search_(self) -> pl.DataFrame | None:
        """The penalties tried. The best nMSE was picked, so it is no estimate for new people."""
        found = self.fit_.search
        return None if found is None else pl.DataFrame(found, [*PENALTIES, "nmse"], orient="col")

    def coefficients(self) -> pl.DataFrame:
        """A line for each feature and horizon, with the strongest features first."""
        self.require_fit()
        standardised = self._for_all_columns(self.fit_.weights)
        stability = (
            np.full_like(standardised, np.nan) if self.stability_ is None else self.stability_
        )
        strength = np.linalg.norm(standardised, axis=0)
        order = np.lexsort((-np.nan_to_num(stability).max(0), -strength))
        numbers = {"coefficient": self.coef_, "per_sd": standardised, "stability": stability}
        return pl.DataFrame(
            {
                "feature": np.repeat(np.array(self.columns_)[order], len(self.horizons_)),
                "horizon": self.horizons_ * len(order),
            }
            | {name: values.T[order].ravel() for name, values in numbers.items()},
            nan_to_null=True,
        )

    def targets(self, cohort: Cohort) -> pl.DataFrame:
        """`id` and what was observed at each horizon, laid out as `predict` is."""
        self.require_fit()
        labels = Shard.stack(list(self.preparation_.shards(cohort, True))).static_outcomes
        observed = pl.DataFrame(labels, self.horizons_, orient="row").fill_nan(None)
        return pl.DataFrame({"id": cohort.ids}, {"id": pl.String}).hstack(observed)

    def tables(self) -> dict[str, pl.DataFrame]:
        lines = self.coefficients()
        selected = lines.filter((pl.col("coefficient") != 0).any().over("feature"))
        windows = self.preparation_.schedule.windows if self.preparation_.schedule else []
        within = [duration_text(window, self.schema_.time_unit) for window in windows]
        found = {
            f"Training people. {STILL_SEEN}": pl.DataFrame(
                {"horizon": self.horizons_}
                | ({"visit_within": within} if within else {})
                | {"with_a_target": self.people_[0], "without": self.people_[1]}
            ),
            "Penalties": pl.DataFrame([self.penalties_]),
            "Change in the prediction for one standard deviation; shrunk, and not causal": (
                self._by_horizon(selected, "per_sd")
            ),
        }
        if self.stability_ is not None:
            title = f"Stability: the share of {self.params_['halves']} halves that select each"
            found[title] = self._by_horizon(selected, "stability")
        return found

    def summary(self, cohort: Cohort) -> dict[str, int]:
        found, layout = super().summary(cohort), self.preparation_
        wild = sum(
            self.scaling_.count_wild(layout.values(part))
            for part in self._parts(layout.shards(cohort))
        )
        return found | ({"wild baseline values, pulled in": wild} if wild else {})

    def examples(self, cohort: Cohort) -> Examples:
        """A cohort as the solver takes it."""
        shard = _in_order(self.preparation_, cohort)
        return Examples.of(self._standardised(shard), shard)

    def standardise_inputs(self, cohort: Cohort) -> Iterator[np.ndarray]:
        """Yield the standardised columns of `cohort`, part by part."""
        return map(self._standardised, self._parts(self.preparation_.shards(cohort)))

    @within_memory()
    def _fit(self, cohort: Cohort, settings: Self) -> None:
        layout = planned(cohort, settings)
        if len(cohort) * len(layout.column_names) > _MOST_CELLS:
            raise InputError(
                f"{len(cohort):,} records by {len(layout.column_names):,} features are too many "
                "for the lasso. Read the data with max_features (--max-features)."
            )
        shard = _in_order(layout, cohort)
        layout, person = with_tasks(layout, shard), splits.people_of(shard.persons.tolist())
        values = layout.values(shard)
        scaling = Scaling.fit(values, person)
        if not scaling.is_used.any():
            raise InputError(
                "No feature varies between enough people at baseline. Add people or features or, "
                "if the first measurements come later, set baseline (--baseline)."
            )
        fit = fitted(Examples.of(scaling.apply(values), shard), settings)
        notes = [*fit.result.notes, *_doubts(layout, shard, person, scaling.count_wild(values))]
        self.fit_ = replace(fit, result=replace(fit.result, notes=notes))
        self.preparation_: Layout = layout
        self.scaling_, self.result_ = scaling, self.fit_.result
        seen = [len(np.unique(person[~np.isnan(labels)])) for labels in shard.static_outcomes.T]
        self.people_ = np.array([seen, person.max() + 1 - np.array(seen)])

    def _logits(self, cohort: Cohort, dynamic: bool) -> Iterator[tuple[Shard, list[np.ndarray]]]:
        for part in self._parts(self._shards(cohort)):
            x = self._standardised(part)
            scores = (x @ self.fit_.weights.T + self.fit_.intercepts).T[..., None]
            yield part, [(s - t.mean) / t.spread for t, s in zip(self.tasks_, scores, strict=True)]

    def _weigh_inputs(self) -> np.ndarray:
        owners = Indicators(self.schema_.features + self.schema_.covariates).owners
        return np.sqrt(
            np.bincount(owners, np.square(self._for_all_columns(self.fit_.weights)).sum(0))
        )

    def _standardised(self, shard: Shard) -> np.ndarray:
        return self.scaling_.apply(self.preparation_.values(shard))

    def _parts(self, shards: Iterator[Shard]) -> Iterator[Shard]:
        """Small enough to make dense."""
        size = _CELLS_A_PART // len(self.scaling_.mean) + 1
        for shard in shards:
            for start in range(0, len(shard), size):
                yield shard.take(np.arange(start, min(start + size, len(shard))))

    def _for_all_columns(self, of_used: np.ndarray) -> np.ndarray:
        found = np.zeros((len(of_used), len(self.scaling_.mean)))
        found[:, self.scaling_.is_used] = of_used
        return found + 0.0

    def _by_horizon(self, lines: pl.DataFrame, name: str) -> pl.DataFrame:
        count = len(self.horizons_)
        values = lines[name].to_numpy().reshape(-1, count)
        features = {"": lines["feature"].gather_every(count)}
        return pl.DataFrame(features | dict(zip(self.horizons_, values.T, strict=True)))

    def _state(self) -> dict[str, Any]:
        return {
            "preparation": self.preparation_.state(),
            "scaling": asdict(self.scaling_),
            "fit": asdict(self.fit_),
            "people": self.people_,
        }

    def _restore(self, state: dict[str, Any]) -> None:
        self.preparation_ = Layout.from_state(state["preparation"])
        self.scaling_, self.people_ = Scaling(**state["scaling"]), state["people"]
        self.result_ = LassoResult(**state["fit"]["result"])
        self.fit_ = Fit(**state["fit"] | {"result": self.result_})


def _in_order(layout: Layout, cohort: Cohort) -> Shard:
    shard = Shard.stack(list(layout.shards(cohort, labelled=True)))
    return shard.take(np.argsort(shard.ids))


def _doubts(layout: Layout, shard: Shard, person: np.ndarray, wild_inputs: int) -> Iterator[str]:
    if wild_inputs:
        yield "Some baseline values lie far outside the rest, and were pulled in. Check them."
    labels = shard.static_outcomes.astype(float)
    bounds = Scaling.fit(labels, person)
    is_wild = ((labels < bounds.low) | (labels > bounds.high)).any(0) & bounds.is_used
    if wild := [task.name for task, own in zip(layout.tasks, is_wild, strict=True) if own]:
        yield (
            f"Some values of {listing(wild)} lie far outside the rest, and sway a squared error. "
            "Check them, or predict the logarithm."
        )
    if layout.source.dynamic_outcomes:
        yield (
            f"{layout.marker!r} was read as an outcome, so its baseline value is no input. Read it "
            "as a feature to use that."
        )
