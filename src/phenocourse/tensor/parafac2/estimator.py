"""The `Parafac2` estimator: it checks input, calls the mathematics and names the results."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import polars as pl

from phenocourse.cohort import Cohort
from phenocourse.cohort.align import aligned
from phenocourse.cohort.binning import check_size
from phenocourse.cohort.shard import Shard
from phenocourse.core.by_part import by_part
from phenocourse.core.input_validation import check_inputs
from phenocourse.core.scores import FEWEST_RECORDS
from phenocourse.errors import InputError
from phenocourse.tensor.base import FactorModel, Regression
from phenocourse.tensor.naming import leading_rows, phenotype_name
from phenocourse.tensor.parafac2.model import Model
from phenocourse.tensor.parafac2.settings import Parafac2Settings


@dataclass(eq=False, repr=False)
class Parafac2(Parafac2Settings, FactorModel):
    """PARAFAC2 for any irregular tensor: X_k ≈ U_k S_k Vᵀ, with U_kᵀU_k = Φ in every record.

    After `fit`: `components_` (V), `columns_` (its rows' names), `names_` (the phenotypes'),
    `phi_`, `rank_`, `smoothness_`, `signed_` (whether strengths may be negative) and `result_`.
    """

    @check_inputs(uses_window=True)
    def factors(
        self, cohort: Cohort, *, allow_shift: bool = False
    ) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
        """(U, S, V), such that record k's rows follow `U[k] * S[k] @ V.T`."""
        parts = [(shard, *self._model.factors(shard)) for shard in self._shards(cohort)]
        U = [rows for shard, stacked, _ in parts for rows in shard.split_rows(stacked)]
        return U, np.concatenate([S for _, _, S in parts]), self.components_.copy()

    @check_inputs(uses_window=True)
    @by_part
    def transform(self, cohort: Cohort, *, allow_shift: bool = False) -> np.ndarray:
        """S: each phenotype's strength in each record."""
        return np.concatenate(
            [self._model.factors(shard, with_rows=False)[1] for shard in self._shards(cohort)]
        )

    @check_inputs()
    @by_part
    def trajectories(self, cohort: Cohort, *, allow_shift: bool = False) -> pl.DataFrame:
        """`id`, `time` and each phenotype's activity, U S. A row's depends on its whole record."""
        return self._trajectory_table(self._activities(cohort))

    @check_inputs()
    def reconstruct(self, cohort: Cohort, *, allow_shift: bool = False) -> Cohort:
        """The model's values for every row and feature, in the user's units, with no gaps.

        Those of a cohort on disk are worked out a shard at a time, whenever they are used.
        """
        if isinstance(cohort, Cohort) and cohort.is_stored:
            return self._lazily_rebuilt(cohort)
        return self._rebuilt(self._activities(cohort), lambda rows: self._model.expected(rows))

    def phenotypes(self, top: int = 5) -> pl.DataFrame:
        """A line for each phenotype's `top` features, with the weight's size and direction."""
        self.require_fit()
        lines = [
            (r, name, self.columns_[row], "high" if weights[row] > 0 else "low", abs(weights[row]))
            for r, (name, weights) in enumerate(
                zip(self.names_, self.components_.T, strict=True), 1
            )
            for row in leading_rows(weights, top)
        ]
        return pl.DataFrame(
            lines, ["phenotype", "name", "feature", "direction", "weight"], orient="row"
        )

    def _get_column_weights(self) -> dict[str, float]:
        scale = self.strength_scale_
        sizes = np.linalg.norm(self.components_ * np.hypot(scale.mean, scale.std), axis=1)
        return dict(zip(self.columns_, sizes.tolist(), strict=True))

    def _activities(self, cohort: Cohort) -> Iterator[tuple[Shard, np.ndarray]]:
        return ((shard, self._model.activity(shard)) for shard in self._shards(cohort))

    def _lazily_rebuilt(self, cohort: Cohort) -> Cohort:
        self.require_fit()
        layout, empty = self.preparation_.layout_of(cohort), self._rebuilt((), self._model.expected)
        self.preparation_.log_differences(cohort, Counter())
        source, target = (replace(own.schema, features=()) for own in (cohort, empty))
        found = cohort.changed(
            partial(_rebuilt_shard, self._model, layout),
            partial(aligned, source=source, target=target),
            schema=empty.schema,
        )
        return replace(empty, shards=found.shards)

    def _regression(self, cohort: Cohort) -> Regression:
        shard = Shard.stack(list(self._shards(cohort)))
        model, (U, S) = self._model, self._model.factors(shard)
        values, S = model.scaling.values(shard), S / model.scaling.unit
        if not shard.is_sparse:
            values = np.where(np.isnan(values), U * S[shard.record_of_row] @ model.V.T, values)
        return Regression(shard.split_rows(values @ np.linalg.pinv(model.V).T), S)

    def _fit_rank(self, cohort: Cohort, settings: Self) -> None:
        self._adopt(Model.fit(cohort, settings))

    def _adopt(self, model: Model) -> None:
        self._model = model
        self.preparation_, self.result_ = model.scaling.features, model.result
        self.components_, self.phi_, self.signed_ = model.V, model.H.T @ model.H, model.terms.signed
        self.smoothness_, self.strength_scale_ = model.terms.smoothness, model.strength_scale
        self.columns_ = self.preparation_.columns.indicators.names
        self.names_ = [
            phenotype_name(
                weights, lambda row, w: f"{self.columns_[row]} {'high' if w > 0 else 'low'}"
            )
            for weights in model.V.T
        ]

    def _state(self) -> dict[str, Any]:
        if self._model.records < FEWEST_RECORDS:
            raise InputError(
                f"A model of under {FEWEST_RECORDS} records would show their data, so it is not "
                "saved. Fit more records."
            )
        return super()._state() | {"model": self._model.state()}

    def _restore(self, state: dict[str, Any]) -> None:
        self._adopt(Model.from_state(state["model"]))
        super()._restore(state)


def _rebuilt_shard(model: Model, layout: Callable[[Shard], Shard], raw: Shard) -> Shard:
    shard = layout(raw)
    check_size(shard.lengths, shard.features.shape[1])
    return replace(shard, features=model.expected(model.activity(shard)).astype(float, copy=False))
