"""What MultiPar and Parafac2 share: new data, tables of results, and the choice of rank."""

import logging
import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
import polars as pl

from phenocourse.cohort import Cohort
from phenocourse.cohort.binning import check_size
from phenocourse.cohort.frames import row_keys
from phenocourse.cohort.shard import Shard
from phenocourse.core.estimator import Estimator
from phenocourse.errors import ConvergenceWarning, InputError
from phenocourse.running.checkpoints import inner
from phenocourse.tensor.strength_scale import StrengthScale

if TYPE_CHECKING:
    from phenocourse.tensor.ranks import RankSearch


class Regression(NamedTuple):
    """Each record's rows regressed on V, and the strengths that scale unit trajectories to them."""

    rows: list[np.ndarray]
    strengths: np.ndarray


class FactorModel(Estimator):
    """`ranks_` is the search behind `rank="auto"`, and otherwise None."""

    summarises_window: ClassVar[bool] = True
    rank: int | str
    components_: np.ndarray
    phi_: np.ndarray
    columns_: list[str]
    names_: list[str]
    strength_scale_: StrengthScale
    ranks_: RankSearch | None

    @property
    def rank_(self) -> int:
        return self.components_.shape[1]

    def stability(self, cohort: Cohort, repeats: int = 3) -> pl.DataFrame:
        """`phenotype`, `name` and `stability`: its likeness in fits to halves, from 0 to 1."""
        from phenocourse.tensor.stability import phenotype_stability

        self.require_fit()
        self.preparation_.shards(cohort)
        scores = phenotype_stability(self, cohort, repeats)
        numbers = range(1, self.rank_ + 1)
        return pl.DataFrame({"phenotype": numbers, "name": self.names_, "stability": scores})

    @abstractmethod
    def transform(self, cohort: Cohort, *, allow_shift: bool = False) -> np.ndarray: ...

    @abstractmethod
    def trajectories(self, cohort: Cohort, *, allow_shift: bool = False) -> pl.DataFrame: ...

    @abstractmethod
    def phenotypes(self, top: int = 5) -> pl.DataFrame: ...

    @abstractmethod
    def reconstruct(self, cohort: Cohort, *, allow_shift: bool = False) -> Cohort: ...

    @abstractmethod
    def _regression(self, cohort: Cohort) -> Regression:
        """What core consistency is computed from."""

    def _validation_score(self, cohort: Cohort) -> float | None:
        """How well the outcomes are predicted, if there are any."""
        return None

    @abstractmethod
    def _fit_rank(self, cohort: Cohort, settings: Self) -> None:
        """`settings.rank` is a number."""

    def _fit(self, cohort: Cohort, settings: Self) -> None:
        search = None
        if settings.rank == "auto":
            from phenocourse.tensor.ranks import choose_rank

            search = choose_rank(settings, cohort)
            settings.rank = search.best
            if search.doubt:
                warnings.warn(search.doubt, ConvergenceWarning, stacklevel=3)
        self._fit_rank(cohort, settings)
        self.ranks_ = search
        for note in getattr(self.result_, "notes", ()):
            logging.getLogger("phenocourse").warning(note)
        if self.result_.status != "converged":
            warnings.warn(self.result_.message, ConvergenceWarning, stacklevel=3)

    def _fitted_to_half(self, rank: int, half: Cohort) -> Self:
        """A copy at this rank, fitted quietly: its `result_` tells how that ended."""
        copy = replace(self).set_params(rank=rank, progress=False)
        copy.is_internal_copy = True
        try:
            with inner():
                copy._fit_rank(half, copy)
        except InputError as error:
            raise type(error)(f"Fitting half of the people: {error}") from error
        copy.params_ = copy.get_params()
        return copy

    def _facts(self) -> dict[str, str]:
        return super()._facts() | {f"phenotype {r}": name for r, name in enumerate(self.names_, 1)}

    def _state(self) -> dict[str, Any]:
        return {"ranks": asdict(self.ranks_)} if self.ranks_ else {}

    def _restore(self, state: dict[str, Any]) -> None:
        self.ranks_ = None
        if "ranks" in state:
            from phenocourse.tensor.ranks import RankSearch

            self.ranks_ = RankSearch(**state["ranks"])

    def _trajectory_table(self, activities: Iterable[tuple[Shard, np.ndarray]]) -> pl.DataFrame:
        return pl.concat(
            row_keys(shard).with_columns(
                pl.Series(f"phenotype_{r}", z) for r, z in enumerate(activity.T, 1)
            )
            for shard, activity in activities
        )

    def _rebuilt(
        self,
        activities: Iterable[tuple[Shard, np.ndarray]],
        expected: Callable[[np.ndarray], np.ndarray],
    ) -> Cohort:
        shards = []
        for shard, activity in activities:
            check_size(shard.lengths, shard.features.shape[1])
            shards.append(replace(shard, features=expected(activity).astype(float, copy=False)))
        schema = self.preparation_.schema.without_outcomes()
        features = tuple(
            v if v.categories else replace(v, kind="continuous") for v in schema.features
        )
        return Cohort(replace(schema, features=features), tuple(shards))
