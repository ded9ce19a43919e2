"""What a model fixes about its features when it is fitted, and applies to new data by name."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from phenocourse.cohort import Cohort
from phenocourse.cohort.align import UNKNOWN_CATEGORY, aligned, is_counted
from phenocourse.cohort.schema import Schema, Variable, counterparts, names
from phenocourse.cohort.shard import Shard, dense
from phenocourse.core.columns import AmountColumns, ScoreColumns, columns_from_state
from phenocourse.core.losses import LOSSES
from phenocourse.core.scores import FEWEST_RECORDS, Indicators
from phenocourse.core.shards import chunks, get_min_sample_size
from phenocourse.errors import InputError, listing
from phenocourse.files.names import fold

_LACKING = "features of the model that the data lacks, taken as not measured"
_SAMPLE_RECORDS = 10_000
_SAMPLE_CELLS = 2**25
# A cohort on disk may have little memory to spare.
_STORED_CELLS = 2**23


@dataclass(frozen=True)
class Features:
    schema: Schema
    columns: ScoreColumns | AmountColumns
    # Whether a model of sparse counts takes the gaps of dense data as gaps, or as zeros.
    keeps_gaps: ClassVar[bool] = True

    def shards(
        self, cohort: Cohort, labelled: bool = False, notes: Counter[str] | None = None
    ) -> Iterator[Shard]:
        """The cohort as the model's schema lays it out. Unless `labelled`, it has no outcomes."""
        return map(partial(self.layout_of(cohort, labelled), notes=notes), cohort.shards)

    def each[Result](
        self, cohort: Cohort, measure: Callable[[Shard], Result], labelled: bool = False
    ) -> Iterator[Result]:
        """Its result for each of `shards`, worked out where the shard is."""
        self.shards(cohort, labelled)
        return cohort.each(
            partial(self._measured, replace(cohort, shards=(), details={}), measure, labelled)
        )

    def _measured[Result](
        self, bare: Cohort, measure: Callable[[Shard], Result], labelled: bool, shard: Shard
    ) -> Result:
        return measure(*self.shards(replace(bare, shards=(shard,)), labelled))

    @property
    def input_schema(self) -> Schema:
        """The inputs in the roles in which they are read."""
        return self.schema

    def map_inputs[Result](
        self, cohort: Cohort, measure: Callable[[Shard], Result]
    ) -> Iterator[Result]:
        """Apply `measure` to the rows of each shard that the model reads, as `input_schema`."""
        return self.each(cohort, measure)

    def get_ranges(self) -> dict[str, list[float]]:
        """Return each input's 1st, 50th and 99th percentile by name, if the scaling holds them."""
        if not isinstance(self.columns, ScoreColumns):
            return {}
        return dict(
            zip(self.columns.indicators.names, self.columns.scores.get_ranges(), strict=True)
        )

    def get_median_window(self) -> float:
        """Return the median duration of the training records, or NaN if it is not held."""
        return np.nan

    def layout_of(self, cohort: Cohort, labelled: bool = False) -> Callable[..., Shard]:
        """What lays out one of this cohort's shards, anywhere. It refuses a cohort that
        won't do.
        """
        if not isinstance(cohort, Cohort):
            raise InputError(
                f"Expected a Cohort, not a {type(cohort).__name__}. Build one with "
                "phenocourse.read."
            )
        if (
            len(_absent(self.schema.features, cohort.schema.features)) == len(self.schema.features)
            and not cohort.is_sparse
        ):
            raise InputError(
                "The data has none of the model's features "
                f"({listing(names(self.schema.features), 5)}). Name them as in the training data."
            )
        if cohort.is_sparse and not is_counted(self.schema.features):
            raise InputError(
                "The data is sparse counts of codes, but the model needs measured values. Read a "
                "table with value (--value), or give dense slices."
            )
        for role in ("covariates", "treatments"):
            if lacking := _absent(self.schema.of(role), cohort.schema.of(role)):
                raise InputError(
                    f"The data lacks the {role} {listing(lacking)}. Read it with like=model."
                )
        design = self.schema.design
        if (
            design.per_record or (design.is_timed and labelled)
        ) and not cohort.schema.design.is_timed:
            raise InputError(
                "The model was fitted with a prediction time, and this data has none. Read it "
                "with like=model, or with prediction_time."
            )
        schema = self.schema if labelled else self.schema.without_outcomes()
        if self.keeps_gaps and is_counted(schema.features) and not cohort.is_sparse:
            amounts = tuple(replace(v, kind="continuous") for v in schema.features)
            schema = replace(schema, features=amounts)
        return partial(aligned, source=cohort.schema, target=schema)

    def differences(self, cohort: Cohort, notes: Counter[str]) -> Counter[str]:
        """Signs that new data is named or coded otherwise; `notes` are those of `shards`."""
        ours, theirs = self.schema, cohort.schema
        one_unit = (ours.time_unit is None) != (theirs.time_unit is None)
        pairs = list(zip(ours.features, counterparts(ours.features, theirs.features), strict=True))
        lacking = [variable.name for variable, at in pairs if at < 0]
        unknown = _absent(theirs.features, ours.features)
        return +Counter(
            {
                _LACKING: len(lacking),
                "features that the model does not know, not used": len(unknown),
                "features in another unit than the model's, not used": len(
                    set(map(fold, lacking)) & set(map(fold, unknown))
                ),
                "features with no unit, assumed to be in the model's": sum(
                    bool(v.unit and at >= 0 and not theirs.features[at].unit) for v, at in pairs
                ),
                UNKNOWN_CATEGORY: notes[UNKNOWN_CATEGORY],
                "records whose times are assumed to be in the model's unit": len(cohort) * one_unit,
            }
        )

    def log_differences(self, cohort: Cohort, notes: Counter[str]) -> None:
        for difference, count in self.differences(cohort, notes).items():
            logging.getLogger("phenocourse").warning("%s: %d", difference.capitalize(), count)

    def summary(self, cohort: Cohort) -> dict[str, int]:
        """The cohort's own summary, and how it differs from what the model expects."""
        self.shards(cohort)
        counted, ranges = zip(
            *cohort.each(partial(self._oddities, replace(cohort, shards=(), details={}))),
            strict=True,
        )
        notes = sum(counted, Counter[str]())
        low, high = np.fmin.reduce(ranges)[0], np.fmax.reduce(ranges)[1]
        notes |= self.differences(cohort, notes)
        notes["features never measured"] = int(np.isnan(low).sum()) - notes[_LACKING]
        notes["constant features"] = int((low == high).sum())
        notes["treatments, not used (list them as features to use them)"] = len(
            _absent(cohort.schema.treatments, self.schema.treatments)
        )
        return cohort.summary() | dict(+notes)

    def _oddities(self, bare: Cohort, raw: Shard) -> tuple[Counter[str], np.ndarray]:
        """Also each feature's lowest and highest value."""
        notes, ranges = Counter[str](), [np.full((2, len(self.schema.features)), np.nan)]
        for shard in chunks(self.shards(replace(bare, shards=(raw,)), notes=notes), 2**24):
            notes.update(self.columns.oddities(shard))
            if (values := shard.features).shape[0]:
                ends = (
                    (values.min(0), values.max(0))
                    if shard.is_sparse
                    else (np.fmin.reduce(values), np.fmax.reduce(values))
                )
                ranges.append(np.array(list(map(dense, ends))))
        return notes, np.array([np.fmin.reduce(ranges)[0], np.fmax.reduce(ranges)[1]])

    def check_values(self, shard: Shard, loss_name: str) -> None:
        """Refuse data outside the range of the loss, or of the logarithm taken of counts."""
        loss = LOSSES[loss_name]
        if not (loss.positive or getattr(self.columns, "logged", False)):
            return
        if not loss.allows_zero and shard.is_sparse:
            raise InputError(
                f"The {loss_name} loss needs values above 0, and sparse data has zeros. Choose "
                "another loss."
            )
        _, column, value = shard.cells()
        bad = value < 0 if loss.allows_zero else value <= 0
        if loss.is_binary:
            is_number = np.array([not variable.categories for variable in self.schema.features])
            bad = (value * (1 - value) != 0) & is_number[column]
        if bad.any():
            name = self.schema.features[column[bad.argmax()]].name
            wanted = "not 0 or 1, as needed" if loss.is_binary else "no valid count or amount"
            raise InputError(
                f"{name!r} has the value {value[bad.argmax()]:g}, which is {wanted} for the "
                f"{loss_name} loss. Correct it, or use loss='squared' with preparation='none'."
            )

    def state(self) -> dict[str, Any]:
        return {"schema": self.schema.state(), "columns": self.columns.state()}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Features:
        schema = Schema.from_state(state["schema"])
        return cls(schema, columns_from_state(Indicators(schema.features), state["columns"]))


def bounded_sample(cohort: Cohort, rng: np.random.Generator) -> Shard:
    """For quantiles."""
    width = 1 if cohort.is_sparse else len(cohort.features)
    return sampled_records(cohort, width, _SAMPLE_RECORDS, rng).stacked()


def sampled_records(cohort: Cohort, width: int, most: int, rng: np.random.Generator) -> Cohort:
    """Bounded in cells, at `width` a row, and drawn so that the records' order can't matter."""
    cells_a_record = max(cohort.lengths.mean(), 1) * width
    is_large = cohort.is_stored and len(cohort) * cells_a_record > _SAMPLE_CELLS
    min_size = get_min_sample_size(100, cells_a_record)
    size = int(
        np.clip((_STORED_CELLS if is_large else _SAMPLE_CELLS) / cells_a_record, min_size, most)
    )
    return cohort[rng.permutation(np.argsort(cohort.ids))[:size]]


def _absent(wanted: Sequence[Variable], among: Sequence[Variable]) -> list[str]:
    return [v.name for v, at in zip(wanted, counterparts(wanted, among), strict=True) if at < 0]


def people_with(variable: Variable, codes: np.ndarray, person: np.ndarray) -> np.ndarray:
    """How many people have each category."""
    given, size = ~np.isnan(codes), len(variable.categories)
    pairs = np.unique(person[given] * size + codes[given].astype(int))
    return np.bincount(pairs % size, minlength=size)


def common_categories(
    variables: Sequence[Variable], values: np.ndarray, person: np.ndarray
) -> tuple[Variable, ...]:
    """A category that few people have is no use, and may be a name."""
    kept = list(variables)
    for j, variable in enumerate(variables):
        if variable.categories:
            common = np.flatnonzero(people_with(variable, values[:, j], person) >= FEWEST_RECORDS)
            kept[j] = replace(
                variable, categories=tuple(variable.categories[code] for code in common)
            )
    return tuple(kept)
