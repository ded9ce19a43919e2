"""What a sequence model fixes about its data, and records as its mathematics takes them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from phenocourse.cohort import Cohort
from phenocourse.cohort.align import aligned
from phenocourse.cohort.clock import SECONDS_IN, duration_text
from phenocourse.cohort.schema import Schema, Variable, counterparts, names
from phenocourse.cohort.shard import Shard, dense
from phenocourse.core.features import Features, bounded_sample, common_categories, sampled_records
from phenocourse.core.penalties import usual_gap
from phenocourse.core.scores import FEWEST_RECORDS, RANGE_SCORES, Indicators
from phenocourse.core.supervision import fitted_tasks, learnable_schema, tasks_from_state
from phenocourse.core.tasks import Task
from phenocourse.errors import InputError, listing, suggestion
from phenocourse.files.cells import as_text
from phenocourse.files.names import positions
from phenocourse.sequence.inputs import Inputs
from phenocourse.sequence.scales import Scales
from phenocourse.sequence.settings import SequenceSettings
from phenocourse.sequence.visits import is_streamed, width_of

MOST_COLUMNS = 2000
_SAMPLE_RECORDS = 10_000
_EVEN = 1e-4


@dataclass(frozen=True)
class Clock:
    """Gaps count in `usual` ones. A discrete model takes whole steps; if its training rows were
    not `even`, a row is a step whatever the gap.
    """

    usual: float
    is_even: bool
    is_continuous: bool

    def steps(self, gaps: np.ndarray, unit: str | None) -> np.ndarray:
        steps = gaps / self.usual
        if self.is_continuous:
            return steps
        if not self.is_even:
            return np.ones(steps.shape)
        if (np.abs(steps - steps.round()) > 10 * _EVEN * steps).any():
            raise InputError(
                f"The model moves in steps of {duration_text(self.usual, unit)}, and these times "
                "(or the origin) are not whole steps from the rows. Use such times, or fit it "
                "with clock='continuous'."
            )
        return steps.round()


@dataclass(frozen=True)
class SequencePreparation(Features):
    columns: Scales  # type: ignore[assignment]
    covariates: Inputs
    treatments: Inputs
    clock: Clock
    tasks: Sequence[Task]
    # The feature that records the state, if one does.
    states: str = ""

    @classmethod
    def fit(
        cls,
        cohort: Cohort,
        settings: SequenceSettings,
        rng: np.random.Generator,
        counts: Sequence[str] = (),
        states: Variable | None = None,
        is_timed: bool = False,
    ) -> SequencePreparation:
        """`states` replaces the feature of its name. An event that `is_timed` needs real gaps."""
        _check_size(cohort)
        known = names(cohort.schema.static_outcomes + cohort.schema.dynamic_outcomes)
        event = cohort.schema.event
        # With no prediction time, a record runs up to its event, and would give it away.
        usual = [name for name in known if not (event and event.followed and name == event.name)]
        cohort = cohort.with_outcomes(usual if settings.outcomes is None else settings.outcomes)
        raw = (
            # Sparse counts are made dense, so their whole width counts.
            sampled_records(cohort, width_of(cohort), _SAMPLE_RECORDS, rng).stacked()
            if is_streamed(cohort)
            else bounded_sample(cohort, rng)
        )
        schema = learnable_schema(cohort, raw)
        schema = replace(
            schema,
            features=tuple(
                states if states and v.name == states.name else v for v in schema.features
            ),
            treatments=common_categories(schema.treatments, raw.treatments, raw.person_of_row),
        )
        sample = aligned(raw, cohort.schema, schema)
        counted = [feature_at(schema, name, "counts") for name in counts]
        if any(schema.features[j].categories for j in counted):
            raise InputError("counts names a feature that holds text. Drop it from counts.")
        columns = Scales.fit(Indicators(schema.features), sample, settings.scale, counted)
        if not columns.is_modelled.any():
            raise InputError(
                f"No feature varies, and is measured in {FEWEST_RECORDS} people. Add data, or "
                "choose other features."
            )
        gap = usual_gap(sample)
        gaps = map(gaps_of, cohort.outline().shards)
        is_even = all(np.allclose(own[own > 0], gap, _EVEN, 0) for own in gaps)
        if is_timed and settings.clock == "discrete":
            raise InputError("An exactly timed death needs continuous time. Drop clock, or death.")
        is_continuous = settings.clock == "continuous" or (
            settings.clock == "auto" and (is_timed or not is_even)
        )
        return cls(
            schema,
            columns,
            Inputs.fit(
                schema.covariates,
                sample.covariates,
                np.arange(len(sample) + 1),
                sample.person_of_record,
                True,
            ),
            Inputs.fit(
                schema.treatments, sample.treatments, sample.offsets, sample.person_of_record, False
            ),
            Clock(gap, is_even, is_continuous),
            fitted_tasks(cohort, schema, 0),
            states.name if states else "",
        )

    def layout_of(self, cohort: Cohort, labelled: bool = False) -> Callable[..., Shard]:
        """A treatment or a state that it does not know is refused: as a blank, it would mislead."""
        found = super().layout_of(cohort, labelled)
        strict = [("treatments", v) for v in self.schema.treatments] + [
            ("features", v) for v in self.schema.features if v.name == self.states
        ]
        for role, ours in strict:
            (at,) = counterparts([ours], cohort.schema.of(role))
            if at < 0:
                raise InputError(f"The data lacks {ours.name!r}. Name it as in the training data.")
            theirs = cohort.schema.of(role)[at]
            if not ours.categories:
                continue
            holder = cohort if role == "features" else cohort.outline()
            seen = np.unique(np.concatenate(list(holder.each(partial(_seen, role, at)))))
            if len(unknown := seen[(seen == seen) & np.isnan(theirs.recode(seen, ours))]):
                raise InputError(
                    f"{ours.name!r} has {listing(as_text(theirs.labels(unknown), blanks=[]), 3)}, "
                    f"which under {FEWEST_RECORDS} "
                    f"training people had. Correct it, or merge it into {listing(ours.categories)}."
                )
        return found

    def layout_with_ends(self, cohort: Cohort) -> Callable[..., Shard]:
        """Each record keeps its kind of event, and `follow_up` counts from time zero."""
        layout, theirs, ours = (
            self.layout_of(cohort),
            cohort.schema.time_unit,
            self.schema.time_unit,
        )
        if not len(cohort):
            raise InputError("The cohort has no records.")
        scale = SECONDS_IN[theirs] / SECONDS_IN[ours] if theirs and ours else 1
        return partial(_with_ends, layout, scale)

    def summary(self, cohort: Cohort) -> dict[str, int]:
        far = sum(
            self.covariates.count_far(s.covariates) + self.treatments.count_far(s.treatments)
            for s in self.shards(cohort)
        )
        return super().summary(cohort) | (
            {"covariates or doses far beyond the usual ones, pulled in": far} if far else {}
        )

    def get_ranges(self) -> dict[str, list[float]]:
        scores = np.repeat(RANGE_SCORES[:, None], len(self.columns.kinds), axis=1)
        ranges = self.columns.decoded(scores).T.tolist()
        return dict(zip(self.columns.indicators.names, ranges, strict=True))

    def encoded(self, shard: Shard) -> Shard:
        """With features, treatments and covariates on the model's scales."""
        return replace(
            shard,
            features=self.columns.encoded(shard.features),
            treatments=self.treatments(shard.treatments),
            covariates=self.covariates(shard.covariates),
        )

    def steps(self, gaps: np.ndarray) -> np.ndarray:
        return self.clock.steps(gaps, self.schema.time_unit)

    def state(self) -> dict[str, Any]:
        return super().state() | {
            "covariates": self.covariates.state(),
            "treatments": self.treatments.state(),
            "clock": vars(self.clock),
            "tasks": [task.state() for task in self.tasks],
            "states": self.states,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> SequencePreparation:
        schema = Schema.from_state(state["schema"])
        return cls(
            schema,
            Scales(Indicators(schema.features), **state["columns"]),
            Inputs(Indicators(schema.covariates), **state["covariates"]),
            Inputs(Indicators(schema.treatments), **state["treatments"]),
            Clock(**state["clock"]),
            tasks_from_state(state["tasks"]),
            state["states"],
        )


def gaps_of(shard: Shard) -> np.ndarray:
    """The time since each row's predecessor; 0 for a record's first."""
    gaps = np.diff(shard.times, prepend=0)
    gaps[shard.offsets[:-1][shard.lengths > 0]] = 0
    return gaps


def feature_at(schema: Schema, name: str, option: str) -> int:
    (at,) = positions([name], known := names(schema.features))
    if at < 0:
        raise InputError(f"{option} names {name!r}, which is no feature. {suggestion(name, known)}")
    return at


def _with_ends(layout: Callable[..., Shard], scale: float, shard: Shard, **options: Any) -> Shard:
    ends = (shard.follow_up + np.nan_to_num(shard.prediction_times, posinf=0)) * scale
    return replace(layout(shard, **options), follow_up=ends, event_kinds=shard.event_kinds)


def _seen(role: str, column: int, shard: Shard) -> np.ndarray:
    return np.unique(dense(shard.of(role)[:, [column]]))


def _check_size(cohort: Cohort) -> None:
    if len(set(cohort.persons)) < FEWEST_RECORDS or cohort.lengths.max() < 2:
        raise InputError(
            f"A sequence model needs {FEWEST_RECORDS} people, and some with several rows. Check "
            "that id names the patient, and time the visit."
        )
    if width_of(cohort) > MOST_COLUMNS:
        raise InputError(
            f"A sequence model takes up to {MOST_COLUMNS:,} features or categories. Read the data "
            "with a lower max_features."
        )
