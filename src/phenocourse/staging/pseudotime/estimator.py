"""The `Pseudotime` estimator: it checks input, calls the mathematics and names the results."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import polars as pl

from phenocourse.cohort import Cohort
from phenocourse.cohort.frames import record_keys, row_keys
from phenocourse.cohort.shard import Shard, dense
from phenocourse.core.estimator import Estimator
from phenocourse.core.input_validation import check_inputs
from phenocourse.core.progress import progress_bar
from phenocourse.core.selection import IDS, within
from phenocourse.errors import InputError, suggestion
from phenocourse.options import checked
from phenocourse.staging.pseudotime.changes import FOLDS, cross_fitted_tests, q_values
from phenocourse.staging.pseudotime.ordering import SPLIT_COUNT, Ordering
from phenocourse.staging.pseudotime.result import PathResult
from phenocourse.staging.pseudotime.sampling import ScaledFeatures, is_placed, prepared
from phenocourse.staging.pseudotime.settings import PseudotimeSettings
from phenocourse.staging.pseudotime.stability import bootstrap_agreement
from phenocourse.staging.pseudotime.trends import binned_means

_GRID = np.linspace(0, 1, 41)
_USUAL_TRENDS = 6


@dataclass(eq=False, repr=False)
class Pseudotime(PseudotimeSettings, Estimator):
    """An order for samples that have no clock: each one's place on a branching curve.

    After `fit`: `ordering_` (the space and the curve), `ends_` and `result_`.
    """

    chooses_records: ClassVar[str] = "root"
    places_rows: ClassVar[bool] = True
    only_for_reading: ClassVar[dict[str, Any]] = {"refits": 0, "test_features": False}

    @check_inputs()
    def predict(self, cohort: Cohort, *, allow_shift: bool = False) -> pl.DataFrame:
        """`id`, `pseudotime` (0 to 1) and `branch`, at each record's last row.

        They are null for a record in which nothing was measured.
        """
        frames = []
        for shard in self._shards(cohort):
            last = pl.Series(shard.offsets[1:] - 1).set(pl.Series(shard.lengths == 0), None)
            frames.append(
                record_keys(shard).hstack(self._places(shard).select(pl.all().gather(last)))
            )
        return pl.concat(frames)

    @check_inputs()
    def predict_over_time(self, cohort: Cohort, *, allow_shift: bool = False) -> pl.DataFrame:
        """`id`, `time`, `pseudotime` and `branch` of each row, from it and the earlier ones."""
        return pl.concat(row_keys(s).hstack(self._places(s)) for s in self._shards(cohort))

    def branches(self) -> pl.DataFrame:
        """Each `branch`, the `parent` that it follows, and its `start` and `end` in pseudotime."""
        self.require_fit()
        curve, lines = self.ordering_.curve, []
        for branch in range(1, curve.branches.max() + 1):
            nodes = np.flatnonzero(curve.branches[1:] == branch) + 1
            before = curve.parent[nodes[0]]
            parent = int(curve.branches[before]) if before else None
            lines.append((branch, parent, curve.times[before], curve.times[nodes[-1]]))
        kinds = {"branch": pl.Int64, "parent": pl.Int64, "start": pl.Float64, "end": pl.Float64}
        return pl.DataFrame(lines, kinds, orient="row")

    def changing_features(self) -> pl.DataFrame:
        """Each feature's test on an order made without it, the clearest first.

        `correlation` with pseudotime and the share `explained` are those of ranks. A feature that
        too few people vary in has no test.
        """
        self.require_fit()
        if not self.params_["test_features"]:
            raise InputError("The features were not tested. Fit again with test_features=True.")
        names = ["correlation", "explained", "p_value", "q_value"]
        return (
            pl.DataFrame(self._tests, names, orient="row")
            .fill_nan(None)
            .select(pl.Series("feature", self._features.columns.names), pl.all())
            .with_columns(changes=pl.col("q_value") <= self.params_["false_discovery_rate"])
            .sort("p_value", -pl.col("explained"), "feature", nulls_last=True)
        )

    def stability(self) -> pl.DataFrame:
        """A line for each bootstrap refit: its `ends`, and its agreement with the model.

        That is on the people it left out: a rank correlation for the `order`, and an adjusted Rand
        index for the `branches`.
        """
        self.require_fit()
        frame = pl.DataFrame(self._agreement, ["order", "branches", "ends"], orient="row")
        return frame.cast({"ends": pl.Int64})

    @check_inputs()
    def trends(
        self,
        cohort: Cohort,
        features: Sequence[str] | str | None = None,
        *,
        allow_shift: bool = False,
    ) -> pl.DataFrame:
        """Means along each branch, in the user's units. By default, of the clearest features."""
        (shard,) = self._shards(cohort[:])
        indicators = self._features.columns.indicators
        known = indicators.names
        if features is None:
            is_tested = self.params_["test_features"]
            ranked = self.changing_features()["feature"] if is_tested else known
            features = list(ranked[:_USUAL_TRENDS])
        names = [features] if isinstance(features, str) else list(features)
        for name in names or [""]:
            if name not in known:
                raise InputError(f"The model has no feature {name!r}. {suggestion(name, known)}")
        values = dense(indicators.expand(shard.features)[:, [known.index(n) for n in names]])
        return binned_means(
            self._places(shard).with_columns(person=shard.person_of_row), names, values
        )

    def share_earlier(self, pseudotime: np.ndarray) -> np.ndarray:
        """Of the training samples. Unlike pseudotime, it means the same from one fit to another."""
        return np.asarray(np.interp(pseudotime, _GRID, self._shares))

    def stability_summary(self) -> pl.DataFrame:
        """The median agreements with the refits, and the share of them with as many ends."""
        order, branches, ends = self._agreement.T
        measures = {"Rank correlation of the order": order}
        # With no fork, any refit without one agrees in full.
        measures |= {"Agreement of the branches": branches} if self.ends_ > 1 else {}
        lines = [
            (name, *np.quantile(own, [0.5, 0.1]).tolist())
            for name, own in measures.items()
            if len(own)
        ]
        if len(ends):
            lines.append(("Share of refits with as many ends", np.mean(ends == self.ends_), None))
        kinds = {"measure": pl.String, "value": pl.Float64, "tenth_percentile": pl.Float64}
        return pl.DataFrame(lines, kinds, orient="row")

    def tables(self) -> dict[str, pl.DataFrame]:
        found = {"Branches": self.branches()}
        found[f"Stability in {len(self._agreement)} bootstrap refits"] = self.stability_summary()
        if self.params_["test_features"]:
            rate = self.params_["false_discovery_rate"]
            changing = self.changing_features().filter("changes").drop("changes")
            found[f"Features that change, at a false discovery rate of {rate:g}"] = changing
        return found

    def _get_column_weights(self) -> dict[str, float]:
        """Return how far one standard deviation of each column moves a sample along the curve."""
        space, tree = self.ordering_.space, self.ordering_.curve.tree
        shifts = np.linalg.norm(space.axes @ space.metric @ tree.steps.T, axis=1)
        columns = self._features.columns
        return dict(zip(columns.names, (shifts * columns.importance).tolist(), strict=True))

    def _places(self, shard: Shard) -> pl.DataFrame:
        pseudotime, branch = [np.empty(0)], [np.empty(0, int)]
        for scaled in self._features.scaled_rows(shard):
            places, has_place = self.ordering_.place(scaled), is_placed(scaled)
            pseudotime.append(np.where(has_place, places.pseudotime, np.nan))
            branch.append(places.branch * has_place)
        return pl.DataFrame(
            [
                pl.Series("pseudotime", np.concatenate(pseudotime), nan_to_null=True),
                pl.Series("branch", np.concatenate(branch)).replace(0, None),
            ]
        )

    def _fit(self, cohort: Cohort, settings: Self) -> None:
        resampling = np.random.default_rng(settings.random_state)
        features, samples = prepared(cohort, settings)
        if not (ordering := Ordering.fit(samples, settings, SPLIT_COUNT)):
            raise InputError(
                "Too few people differ from one another to give a path. Check for duplicate "
                "samples, or give more records."
            )
        pseudotime, tests = ordering.place(samples.values).pseudotime, np.empty((0, 3))
        fits = settings.refits + FOLDS * settings.test_features
        with progress_bar("Refitting", fits, "fits", settings.progress) as advance:
            agreement = bootstrap_agreement(samples, ordering, settings, resampling, advance)
            if settings.test_features:
                owners = features.columns.owners
                tests = cross_fitted_tests(samples, owners, pseudotime, settings, advance)
        self._features, self.ordering_, self._agreement = features, ordering, agreement
        self._tests = np.c_[tests, q := q_values(tests[:, 2])]
        # The slight slope keeps apart the new samples that lie where no training sample did.
        self._shares = 0.99 * (pseudotime[:, None] < _GRID).mean(0).round(2) + 0.01 * _GRID
        self.preparation_, self.ends_ = features, ordering.curve.ends
        self.result_ = PathResult.of(
            ordering, bool(settings.root), agreement, q[q == q] <= settings.false_discovery_rate
        )

    def _fitted_to_part(self, part: Cohort, **changes: Any) -> Self:
        """A part that lacks the root's records starts from its earliest, by this model."""
        root = within(part, checked(self)["root"] or [])
        if not (self.root and self.__sklearn_is_fitted__()) or (root and IDS not in root):
            return super()._fitted_to_part(part, **changes)
        earliest = (
            self.predict_over_time(part, allow_shift=True).drop_nulls().unique("id", keep="first")
        )
        count = max(len(part) // 20, 1)
        stand_in = earliest.sort("pseudotime", "id")["id"][:count].to_list()
        copy = type(self)().set_params(**self.params_ | {"root": stand_in})
        return copy._fitted_to_part(part, **changes)

    def _state(self) -> dict[str, Any]:
        return {
            "features": self._features.state(),
            "ordering": self.ordering_.state(),
            "result": vars(self.result_),
            "summaries": [self._agreement, self._tests, self._shares],
        }

    def _restore(self, state: dict[str, Any]) -> None:
        self.preparation_ = self._features = ScaledFeatures.from_state(state["features"])
        self.ordering_ = Ordering.from_state(state["ordering"])
        self.ends_, self.result_ = self.ordering_.curve.ends, PathResult(**state["result"])
        self._agreement, self._tests, self._shares = state["summaries"]
