"""One interface for all the sequence models."""

import warnings
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import polars as pl
from threadpoolctl import threadpool_limits

from phenocourse.cohort import Cohort, splits
from phenocourse.cohort.frames import row_keys
from phenocourse.cohort.risk_set import count_observed_events, has_competing_event
from phenocourse.cohort.shard import Shard, dense, record_adder
from phenocourse.core.ascent import AscentResult
from phenocourse.core.by_part import by_part
from phenocourse.core.input_validation import check_inputs
from phenocourse.core.predictor import Predictor
from phenocourse.core.regression import Regression
from phenocourse.core.training import FitResult
from phenocourse.errors import ConvergenceWarning, InputError, notice
from phenocourse.sequence.ahead import Ahead
from phenocourse.sequence.engine import Belief, Engine
from phenocourse.sequence.forecasting import times_ahead
from phenocourse.sequence.hazard import FEWEST_EVENTS, Hazard
from phenocourse.sequence.heads import Heads, chunks
from phenocourse.sequence.mixtures import Predictive
from phenocourse.sequence.preparation import SequencePreparation, feature_at
from phenocourse.sequence.sampling import sampled
from phenocourse.sequence.sizes import size_search
from phenocourse.sequence.status import combine_status
from phenocourse.sequence.visits import Visits


class SequenceModel(Predictor):
    """`search_` is the table behind a size of "auto", and otherwise None."""

    size_name: ClassVar[str]
    preparation_: SequencePreparation
    result_: AscentResult | FitResult
    search_: pl.DataFrame | None
    _engine: Engine

    @check_inputs()
    @by_part
    def log_likelihood(self, cohort: Cohort, *, allow_shift: bool = False) -> np.ndarray:
        """Of each record's measurements, in the user's units, given its times and treatments."""
        return np.concatenate(
            [
                self._engine.log_likelihoods(self.preparation_.encoded(shard))
                + record_adder(shard.offsets)
                @ self.preparation_.columns.corrections(shard.features)
                for shard in self._parts(self._select_modelled_rows(cohort))
            ]
        )

    @check_inputs()
    def filter(self, cohort: Cohort, *, allow_shift: bool = False) -> pl.DataFrame:
        """`id`, `time` and the state at each row, from the rows up to it."""
        return self._states(cohort, False)

    @check_inputs()
    def smooth(self, cohort: Cohort, *, allow_shift: bool = False) -> pl.DataFrame:
        """The same from the whole record. It knows the future, so never predict from it."""
        return self._states(cohort, True)

    @check_inputs()
    def trajectories(self, cohort: Cohort, *, allow_shift: bool = False) -> pl.DataFrame:
        """The smoothed state, without its uncertainty."""
        return self.smooth(cohort).select(pl.exclude("^.*_sd$"))

    @check_inputs()
    def fill_gaps(
        self, cohort: Cohort, look_ahead: bool = False, *, allow_shift: bool = False
    ) -> Cohort:
        """The model's features, with each blank as its mean given the rows so far, or given all."""
        self.require_fit()
        layout, notes = self.preparation_.layout_with_ends(cohort), Counter[str]()
        features = tuple(
            v if v.categories else replace(v, kind="continuous") for v in self.schema_.features
        )
        filled = cohort.changed(
            partial(
                _filled, self._engine, self.preparation_, partial(layout, notes=notes), look_ahead
            ),
            Shard.outline,
            schema=replace(cohort.schema, features=features),
        )
        self.preparation_.log_differences(cohort, notes)
        return filled

    @check_inputs()
    def forecast(
        self,
        cohort: Cohort,
        steps: int | None = None,
        treatments: Any = None,
        *,
        horizons: Sequence[float | str] | float | str | None = None,
        origin: float | str | None = None,
        level: float = 0.9,
        features: Sequence[str] | None = None,
        allow_shift: bool = False,
    ) -> pl.DataFrame:
        """`id`, `step`, `time`, `feature`, `mean`, `lower` and `upper`, from the rows so far.

        It counts from each record's last row or, for those then at risk, from `origin`.
        """
        self.require_fit()
        if not (isinstance(level, float) and 0 < level < 1):
            raise InputError(f"level must be between 0 and 1, such as 0.9, not {level!r}.")
        ahead, columns = self._ahead(steps, horizons), self._columns(features)
        job = partial(ahead.forecast, columns, level)
        frames, cut = zip(
            *ahead.results(cohort, origin, treatments, job, len(columns)), strict=True
        )
        if capped := sum(cut):
            notice(
                f"The forecasts of {capped:,} records reach twice the highest usual value of a "
                "marker, and are cut off there. Distrust them."
            )
        return pl.concat(frames)

    def sample(
        self, n: int, steps: int, treatments: Any = None, *, random_state: int | None = 0
    ) -> Cohort:
        """`n` new records of `steps` rows, a usual gap apart; by default with no treatment."""
        self.require_fit()
        cohort, deaths = sampled(
            self._engine, self.preparation_, n, steps, treatments, splits.generator(random_state)
        )
        return self._with_deaths(cohort, deaths)

    @abstractmethod
    def _prepared(self, cohort: Cohort, rng: np.random.Generator) -> SequencePreparation: ...

    @abstractmethod
    def _fit_engine(
        self, visits: Visits, rng: np.random.Generator
    ) -> tuple[Engine, AscentResult | FitResult]:
        """The records are encoded, and each has a row."""

    @abstractmethod
    def _restored_engine(self, state: dict[str, Any]) -> Engine: ...

    @abstractmethod
    def _sizes(self, cohort: Cohort) -> Sequence[int]:
        """Those to try; none if the size is settled."""

    def _trial(self, size: int) -> dict[str, Any]:
        """The settings of a copy that tries a size."""
        return {self.size_name: size, "outcomes": [], "progress": False, "tolerance": 1e-4}

    def _refitted(self, visits: Shard, rng: np.random.Generator) -> Engine:
        """Of the same form, on other encoded records."""
        copy = replace(self).set_params(
            **self._settled_params() | self.only_for_reading | self._settled() | {"progress": False}
        )
        copy.preparation_ = self.preparation_
        return copy._fit_engine(Visits.held(visits).only(visits.lengths > 0), rng)[0]

    def _settled(self) -> dict[str, Any]:
        return {} if self.search_ is None else {self.size_name: self.search_.filter("chosen")[0, 0]}

    def _columns(self, features: Sequence[str] | None) -> np.ndarray:
        scales = self.preparation_.columns
        is_shown = scales.centre == scales.centre
        if features is not None:
            listed = [features] if isinstance(features, str) else features
            is_shown &= np.isin(
                scales.indicators.owners,
                [feature_at(self.schema_, name, "features") for name in listed],
            )
        if not is_shown.any():
            raise InputError("The model has too few values of those features. Choose others.")
        return np.flatnonzero(is_shown)

    def _select_modelled_rows(self, cohort: Cohort) -> Cohort:
        """Return the same records with only the rows that the likelihood covers."""
        return cohort

    def _with_deaths(self, cohort: Cohort, deaths: np.ndarray) -> Cohort:
        return cohort

    def _fit(self, cohort: Cohort, settings: Self) -> None:
        # The products are too small to gain from threads, whose spinning slows a busy machine.
        with threadpool_limits(1, "blas"):
            self._fit_all(cohort, settings)

    def _fit_all(self, cohort: Cohort, settings: Self) -> None:
        rng, search = np.random.default_rng(settings.random_state), None
        preparation = settings._prepared(cohort, rng)
        if sizes := settings._sizes(cohort):
            search = pl.DataFrame(size_search(settings, cohort, sizes))
            setattr(settings, self.size_name, size := search.filter("chosen")[0, 0])
            if size == sizes[-1] > sizes[0]:
                words = (
                    f"The held-out likelihood was still rising at {self.size_name}={size}, the "
                    "most that are tried."
                )
                warnings.warn(words, ConvergenceWarning, stacklevel=4)
        # The copy does the work, so that a fit that fails leaves this model as it was.
        settings.preparation_ = preparation
        records = Visits.of(settings._select_modelled_rows(cohort))
        visits = records.through(preparation.layout_with_ends(cohort)).through(preparation.encoded)
        engine, result = settings._fit_engine(visits.only(visits.lengths > 0), rng)
        event, has_competitor = cohort.schema.event, has_competing_event(cohort)
        events = count_observed_events(cohort.outline().shards, has_competitor)
        is_learnt = event and event.followed and events >= FEWEST_EVENTS and not engine.has_death
        hazard = Hazard.fit(engine, preparation, visits, rng, has_competitor) if is_learnt else None
        labelled = records.through(preparation.layout_of(cohort, labelled=True))
        self._heads, self._hazard = Heads(engine, preparation).fit(labelled, rng), hazard
        result = combine_status(result, hazard, self._heads)
        self.preparation_, self._engine, self.result_, self.search_ = (
            preparation,
            engine,
            result,
            search,
        )
        if not result.converged:
            warnings.warn(result.message, ConvergenceWarning, stacklevel=4)

    def _state(self) -> dict[str, Any]:
        return {
            "preparation": self.preparation_.state(),
            "engine": self._engine.state(),
            "heads": [vars(head) for head in self._heads],
            "hazard": self._hazard
            and [
                self._hazard.columns,
                self._hazard.weights,
                self._hazard.standard_errors,
                self._hazard.competing_weights,
            ],
            "result": vars(self.result_),
            "search": None if self.search_ is None else self.search_.to_dicts(),
        }

    def _restore(self, state: dict[str, Any]) -> None:
        self.preparation_ = SequencePreparation.from_state(state["preparation"])
        self._engine = self._restored_engine(state["engine"])
        self._hazard = state["hazard"] and Hazard(self._engine, *state["hazard"])
        self._heads = [Regression(**head) for head in state["heads"]]
        self.result_ = (FitResult if "scores" in state["result"] else AscentResult)(
            **state["result"]
        )
        self.search_ = state["search"] and pl.DataFrame(state["search"])

    def _parts(self, cohort: Cohort) -> Iterator[Shard]:
        """Runs of records as the model lays them out. `follow_up` counts from time zero."""
        self.require_fit()
        layout, notes = self.preparation_.layout_with_ends(cohort), Counter[str]()
        for shard in filter(len, cohort.shards):
            yield from chunks(self.preparation_, layout(shard, notes=notes))
        self.preparation_.log_differences(cohort, notes)

    def _by_row(self, cohort: Cohort, columns: Callable[[Shard], dict[str, Any]]) -> pl.DataFrame:
        return pl.concat(
            row_keys(shard).hstack(pl.DataFrame(columns(self.preparation_.encoded(shard))))
            for shard in self._parts(cohort)
        )

    @by_part
    def _states(self, cohort: Cohort, smooth: bool) -> pl.DataFrame:
        return self._by_row(
            cohort, lambda visits: self._engine.columns(self._engine.beliefs(visits, smooth))
        )

    def _expected(self, belief: Belief, doses: np.ndarray) -> Predictive:
        return Predictive(self._engine.expected(belief, doses), self.preparation_.columns)

    def _ahead(self, steps: Any, horizons: Any) -> Ahead:
        self.require_fit()
        times = times_ahead(self.preparation_, steps, horizons)
        return Ahead(self._engine, self.preparation_, times)

    def _logits(self, cohort: Cohort, dynamic: bool) -> Iterator[tuple[Shard, list[np.ndarray]]]:
        heads = [
            head
            for head, task in zip(self._heads, self.tasks_, strict=True)
            if task.dynamic == dynamic
        ]
        for shard in self._parts(cohort):
            inputs = Heads(self._engine, self.preparation_).inputs(shard, dynamic)
            yield shard, [head.logits(inputs) for head in heads]


def first_rows(model: SequenceModel, cohort: Cohort) -> Cohort:
    model.preparation_.layout_of(cohort)
    return cohort.changed(_first_rows, _first_rows)


def _first_rows(shard: Shard) -> Shard:
    unknown = np.full(len(shard), np.nan)
    return replace(shard.keep_rows(shard.is_first), follow_up=unknown, event_kinds=unknown)


def _filled(
    engine: Engine,
    preparation: SequencePreparation,
    layout: Callable[[Shard], Shard],
    look_ahead: bool,
    shard: Shard,
) -> Shard:
    scales, found = preparation.columns, [np.empty((0, len(preparation.schema.features)))]
    for own in filter(len, chunks(preparation, layout(shard))):
        visits, values = preparation.encoded(own), dense(own.features)
        expected = engine.expected(engine.beliefs(visits, look_ahead), visits.treatments)
        guess = scales.indicators.collapse(Predictive(expected, scales).mean())
        found.append(np.where(values == values, values, guess))
    if len(shard.times) != sum(map(len, found)):
        raise InputError("The data has other rows than the model's. Read it with like=model.")
    return replace(shard, features=np.concatenate(found))
