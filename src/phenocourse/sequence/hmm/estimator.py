"""The `HiddenMarkov` estimator: it checks input, calls the mathematics and names the results."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, cast

import numpy as np
import polars as pl

from phenocourse.cohort import Cohort
from phenocourse.cohort.clock import duration_text
from phenocourse.cohort.risk_set import has_competing_event, select_followed_rows
from phenocourse.cohort.schema import Variable
from phenocourse.core.ascent import AscentResult
from phenocourse.core.by_part import by_part
from phenocourse.core.input_validation import check_inputs
from phenocourse.errors import InputError, suggestion
from phenocourse.files.names import fold, positions
from phenocourse.running.parts import total
from phenocourse.sequence.ahead import Ahead
from phenocourse.sequence.base import SequenceModel, first_rows
from phenocourse.sequence.forecasting import Origins
from phenocourse.sequence.hmm import tables
from phenocourse.sequence.hmm.engine import Chain
from phenocourse.sequence.hmm.fitting import fitted
from phenocourse.sequence.hmm.form import Form
from phenocourse.sequence.hmm.structure import Structure, event_of, recorded_states
from phenocourse.sequence.preparation import SequencePreparation
from phenocourse.sequence.settings import HiddenMarkovSettings
from phenocourse.sequence.visits import Visits

_MOST_TRIED = 12
_RIDGE, _RIDGE_IF_OBSERVED = 4.0, 1e-3


@dataclass(eq=False, repr=False)
class HiddenMarkov(HiddenMarkovSettings, SequenceModel):
    """The states through which people pass, from ragged records with any gaps.

    After `fit`: `states_` (their names), `result_` and, if `states` was "auto", `search_`.
    """

    size_name: ClassVar[str] = "states"
    only_for_reading: ClassVar[dict[str, Any]] = {"intervals": False}
    if TYPE_CHECKING:
        _engine: Chain = field(init=False)

    @property
    def states_(self) -> list[str]:
        return list(self._chain.form.structure.labels)

    def profiles(self) -> pl.DataFrame:
        """Each state's `mean` of each feature, with the range of 90% of its values, untreated."""
        return tables.profiles(self._chain)

    def rates(self) -> pl.DataFrame:
        """`from`, `to` and the `rate` with its interval or, in discrete time, the `probability`."""
        return tables.rates(self._chain)

    def effects(self) -> pl.DataFrame:
        """The `ratio` by which a unit of each covariate or treatment changes each transition."""
        return tables.effects(self._chain)

    def sojourn_times(self) -> pl.DataFrame:
        """The `mean` length of one stay in each state, with its interval."""
        return tables.sojourn_times(self._chain)

    def misclassification(self) -> pl.DataFrame:
        """The `probability` that each true `state` is `recorded` as each."""
        return tables.misclassification(self._chain)

    @check_inputs()
    @by_part
    def paths(self, cohort: Cohort, *, allow_shift: bool = False) -> pl.DataFrame:
        """`id`, `time` and the `state` on each record's most likely path."""
        labels = pl.Series(self.states_)
        return self._by_row(cohort, lambda visits: {"state": labels[self._engine.path(visits)]})

    @check_inputs()
    def risk_of(
        self,
        cohort: Cohort,
        state: Any,
        horizons: Sequence[float | str] | float | str | None = None,
        *,
        steps: int | None = None,
        origin: float | str | None = None,
        treatments: Any = None,
        allow_shift: bool = False,
    ) -> pl.DataFrame:
        """`id`, `step`, `time` and the `risk` of being in a state, or any of several, by then."""
        final = self._chain.form.structure.named(state)
        ahead = self._ahead(steps, horizons)
        return pl.concat(
            ahead.results(cohort, origin, treatments, partial(_risks, ahead, final), 1)
        )

    @check_inputs()
    def occupancy(
        self,
        cohort: Cohort,
        horizons: Sequence[float | str] | None = None,
        *,
        steps: int | None = None,
        allow_shift: bool = False,
    ) -> pl.DataFrame:
        """`time`, `state` and the `share` expected there, from each record's first row alone."""
        labels, ahead = self.states_, self._ahead(steps, horizons)
        totals = total(
            ahead.results(first_rows(self, cohort), None, None, partial(_headcounts, ahead), 0)
        )
        shares = totals / totals.sum(1, keepdims=True)
        return pl.DataFrame(
            {
                "time": np.repeat(np.r_[0, ahead.times], len(labels)),
                "state": labels * len(totals),
                "share": shares.ravel(),
            }
        )

    def _get_column_weights(self) -> dict[str, float]:
        deviations = self.profiles().group_by("feature").agg(pl.std("standardised", ddof=0))
        return dict(deviations.fill_nan(0).fill_null(0).rows())

    @property
    def _chain(self) -> Chain:
        self.require_fit()
        return self._engine

    def _prepared(self, cohort: Cohort, rng: np.random.Generator) -> SequencePreparation:
        states = recorded_states(cohort, self)
        is_a_state = states and positions([str(self.death)], states.categories)[0] >= 0
        if self.death is not None and not is_a_state:
            _check_event(cohort, *event_of(self), states)
        return SequencePreparation.fit(
            cohort, self, rng, self.counts or (), states, self.death is not None
        )

    def _select_modelled_rows(self, cohort: Cohort) -> Cohort:
        """With the event as a state, a row outside follow-up would count as time at risk."""
        event, death = cohort.schema.event, getattr(self, "params_", vars(self))["death"]
        if not (event and event.followed and fold(str(death).split("=")[0]) == fold(event.name)):
            return cohort
        return cohort.changed(select_followed_rows, select_followed_rows)

    def summary(self, cohort: Cohort) -> dict[str, int]:
        """Counts of what is odd in `cohort`, and of how it differs from the training data."""
        counts = super().summary(cohort)
        row_count = int((cohort.lengths - self._select_modelled_rows(cohort).lengths).sum())
        reason = "rows before entry or after the end of follow-up, not modelled"
        return counts | ({reason: row_count} if row_count else {})

    def _sizes(self, cohort: Cohort) -> Sequence[int]:
        if self.states != "auto" or self.observed:
            return ()
        if any(character.isdecimal() for words in self.transitions or () for character in words):
            raise InputError("Pairs of states in transitions need a number of states.")
        return range(1, _MOST_TRIED + 1)

    def _trial(self, size: int) -> dict[str, Any]:
        return super()._trial(size) | self.only_for_reading | {"starts": min(self.starts, 3)}

    def _fit_engine(self, visits: Visits, rng: np.random.Generator) -> tuple[Chain, AscentResult]:
        preparation = self.preparation_
        has_doses = bool(preparation.treatments.names)
        masking, responses = (
            self.personalized and has_doses if own is None else own
            for own in (self.masking, self.responses)
        )
        offsets = self.personalized if self.offsets is None else self.offsets
        if (masking or responses) and not has_doses:
            raise InputError(
                "masking and responses need a treatment that varies. Read the data with "
                "treatments (--treatment)."
            )
        if (masking or responses or offsets) and not preparation.columns.of_kind(
            "continuous"
        ).any():
            raise InputError(
                "Masking and personal effects act on continuous features, and there is none."
            )
        ridge = self.ridge or (_RIDGE_IF_OBSERVED if self.observed else _RIDGE)
        form = Form(
            Structure.of(self, preparation, visits), preparation, masking, offsets, responses, ridge
        )
        if form.structure.size > visits.rows:
            raise InputError(
                f"There are fewer rows than the {form.structure.size} states. Ask for fewer."
            )
        parameters, result, uncertainty = fitted(form, visits, self, rng)
        return Chain(form, parameters, uncertainty), result

    def _restored_engine(self, state: dict[str, Any]) -> Chain:
        return Chain.from_state(state, self.preparation_)

    def _with_deaths(self, cohort: Cohort, deaths: np.ndarray) -> Cohort:
        structure, (shard,) = self._engine.form.structure, cohort.shards
        if structure.death < 0:
            return cohort
        is_dead = shard.times >= deaths[shard.record_of_row]
        if not structure.event:
            owners = self.preparation_.columns.indicators.owners
            is_other = np.arange(shard.features.shape[1]) != owners[structure.recorded[0]]
            return replace(
                cohort,
                shards=(
                    replace(
                        shard,
                        features=np.where(is_dead[:, None] & is_other, np.nan, shard.features),
                    ),
                ),
            )
        died, kind = np.isfinite(deaths) * 1.0, structure.event_kind or 1
        event = Variable(structure.event, "binary" if kind == 1 else "continuous", followed=True)
        ends = shard.times[shard.offsets[1:] - 1]
        shard = replace(
            shard, static_outcomes=kind * died[:, None], follow_up=ends, event_kinds=kind * died
        )
        return Cohort(
            replace(cohort.schema, static_outcomes=(event,)), (shard.keep_rows(~is_dead),)
        )

    def _facts(self) -> dict[str, str]:
        clock = self.preparation_.clock
        time = (
            "continuous"
            if clock.is_continuous
            else f"steps of {duration_text(clock.usual, self.schema_.time_unit)}"
            if clock.is_even
            else "a step a row"
        )
        return super()._facts() | {"states": ", ".join(self.states_), "time": time}


def _risks(
    ahead: Ahead, final: list[int], ids: pl.DataFrame, origins: Origins, plan: np.ndarray
) -> pl.DataFrame:
    engine = replace(cast(Chain, ahead.engine), final=tuple(final))
    beliefs = origins.rolled(engine, ahead.preparation, ahead.times, plan)
    risks = np.array([belief[0][:, sorted(set(final))].sum(1) for belief, _ in beliefs])
    return ahead.keys(ids, origins).with_columns(risk=risks.T.ravel().clip(0, 1))


def _headcounts(ahead: Ahead, _: pl.DataFrame, origins: Origins, plan: np.ndarray) -> np.ndarray:
    later = origins.rolled(ahead.engine, ahead.preparation, ahead.times, plan)
    return np.array([belief[0].sum(0) for belief in (origins.belief, *(own for own, _ in later))])


def _check_event(cohort: Cohort, name: str, kind: int, states: Variable | None) -> None:
    event = cohort.schema.event
    if event is None or fold(event.name) != fold(name):
        known = [
            *(states.categories if states else ()),
            *(own for own in (event.column_names if event else ()) if not own.endswith("=0")),
        ]
        raise InputError(
            f"death must be a recorded state or the cohort's event, not {name!r}. "
            + (suggestion(name, known) if known else "Read the data with follow_up and event.")
        )
    if event.censored:
        raise InputError(
            "With a prediction time, the data has only those who lived until then. To model "
            "death, read it without one."
        )
    if has_competing_event(cohort):
        raise InputError(
            f"Discharge competes with {event.name!r}, and death= models one event only, so its "
            "risks would be too high. Drop death, and the model gets a hazard for each; or record "
            "discharge and death as states of the observed feature."
        )
    kinds = np.concatenate([shard.event_kinds for shard in cohort.outline().shards])
    if not (kinds == kind if kind else kinds > 0).any():
        raise InputError(f"No record has that event. Check death, such as {event.name}=1.")
    if not kind and len(np.unique(kinds[kinds > 0])) > 1:
        raise InputError(
            f"{event.name!r} has several kinds of event. Say which is death, as in "
            f"{event.name}={np.nanmax(kinds):g}."
        )
