"""The rules by which new data is compared with a model's input contract."""

from collections.abc import Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property, partial
from itertools import compress
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import polars as pl
import scipy

from phenocourse.cohort import Cohort
from phenocourse.cohort.clock import SECONDS_IN, duration_text
from phenocourse.cohort.lazy import row_cells
from phenocourse.cohort.missing_codes import is_usual_code
from phenocourse.cohort.schema import Schema, Variable, counterparts, names
from phenocourse.cohort.shard import Shard, cells_of, per_record
from phenocourse.core.input_contract import (
    InputContract,
    collect_values,
    list_inputs,
    measure_windows,
)
from phenocourse.core.input_limits import MIN_POPULATION, compute_limits
from phenocourse.core.rare_features import find_rare_features
from phenocourse.core.reference import compare_with_reference
from phenocourse.core.scores import FEWEST_RECORDS
from phenocourse.errors import listing
from phenocourse.files.names import fold

if TYPE_CHECKING:
    from phenocourse.core.estimator import Estimator

_MAX_SAMPLE_RECORDS, _MAX_SAMPLE_CELLS = 1000, 2**21
# Among hundreds of inputs, one person has a few outliers by chance.
_CHANCE_OUTLIER_SHARE = 0.01
_MAX_NON_BINARY_SHARE = 0.1
_NOTABLE_SHARE = 0.05
_IMPORTANCE_LIMITS = 0.02, 0.05
_DOMINANT_IMPORTANCE, _MAX_ABSENT_IMPORTANCE = 0.1, 0.5
_ROUTINE_FREQUENCY, _MAX_FREQUENCY, _DEFAULT_FREQUENCY = 0.8, 0.9, 0.5
_ABSENT_FREQUENCY_RATIO, _ABSENT_P_VALUE = 0.1, 1e-4
_REFUSED_WINDOW_RATIO, _NOTABLE_WINDOW_RATIO = 1 / 3, 0.6
_NAME_SIMILARITY = 0.75
_UNUSED_COLUMNS = "columns with no role, not used"


class Shift(NamedTuple):
    """One difference from the training data. If `is_severe`, results would be unreliable."""

    message: str
    is_severe: bool


@dataclass(frozen=True)
class InputCheck:
    """`sample` has one record each of some people in `cohort`, laid out for `model`.

    `unmeasured_ids` are all the records with no measurement of any of the model's features.
    If `uses_window`, the result to be computed summarises each record's window of time.
    """

    model: Estimator
    cohort: Cohort
    sample: Shard
    unmeasured_ids: list[str]
    uses_window: bool

    @classmethod
    def scan(cls, model: Estimator, cohort: Cohort, uses_window: bool) -> InputCheck:
        """Read `cohort` a shard at a time, where the shards are, and keep a bounded sample."""
        has_static = any(not task.dynamic for task in model.tasks_)
        share = 1 / max(len(cohort), 1) if isinstance(cohort, Cohort) else 1
        scan_shard = partial(_scan_shard, share, uses_window and has_static)
        samples, ids = zip(*model.preparation_.map_inputs(cohort, scan_shard), strict=True)
        sample = Shard.stack(samples)
        sample = sample.take(np.unique(sample.person_of_record, return_index=True)[1])
        unmeasured_ids = [id for part in ids for id in part]
        uses_window &= has_static or not model.tasks_
        return cls(model, cohort, sample, unmeasured_ids, uses_window)

    def find_shifts(self) -> list[Shift]:
        """Return the differences between the sample and the training data."""
        if not len(self.sample):
            return []
        by_input = (
            dict(self._check_ranges()) | dict(self._check_codes()) | dict(self._check_presence())
        )
        shifts = [*dict.fromkeys(by_input.values()), *self._check_window()]
        if self.model.reference_:
            rows = compare_with_reference(
                self.model.reference_, self._schema, self.sample, self._measured_share
            )
            shifted = [row["input"] for row in rows if row["flagged"]]
            if shifted := [name for name in shifted if name not in by_input]:
                message = f"Shifted in values, or in who is measured: {listing(shifted)}."
                shifts.append(Shift(message, False))
        return shifts

    @property
    def _measured_share(self) -> float:
        return 1 - len(self.unmeasured_ids) / len(self.cohort)

    @cached_property
    def _values(self) -> pl.DataFrame:
        return collect_values(self._schema, self.sample)

    @property
    def _schema(self) -> Schema:
        return self.model.preparation_.input_schema

    @property
    def _contract(self) -> InputContract:
        return self.model.contract_

    @cached_property
    def _variables(self) -> list[Variable]:
        return [variable for _, variable in list_inputs(self._schema)]

    @cached_property
    def _record_medians(self) -> tuple[np.ndarray, np.ndarray]:
        """The input index and median value, for each pair of a record and an input that it has."""
        medians = self._values.group_by("input", "record").agg(pl.median("value"))
        return medians["input"].to_numpy(), medians["value"].to_numpy()

    @cached_property
    def _people(self) -> np.ndarray:
        """The number of sampled people who have each input."""
        return np.bincount(self._record_medians[0], minlength=len(self._variables))

    def _compute_share_outside(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        index, value = self._record_medians
        # A few records' zeros are placeholders or true readings, and say nothing about the unit.
        is_informative = (value != 0) | (self._people[index] >= MIN_POPULATION)
        is_outside = is_informative & ((value < low[index]) | (value > high[index]))
        return np.bincount(index, is_outside, len(low)) / np.maximum(self._people, 1)

    def _check_codes(self) -> Iterator[tuple[str, Shift]]:
        """Find missing-value codes that the training data lacked, so that reading kept them."""
        index, value = self._values["input"].to_numpy(), self._values["value"].to_numpy()
        low, high = self._contract.low[index], self._contract.high[index]
        width = high - low
        is_impossible = (value < 0) & (low > 0.1 * width)
        is_distant = (np.abs(value) > 9) & ((value < low - 5 * width) | (value > high + 5 * width))
        is_code = is_usual_code(value) & (width > 0) & (is_impossible | is_distant)
        size = len(self._variables)
        shares = np.bincount(index, is_code, size) / np.bincount(index, minlength=size).clip(1)
        for input_index in np.flatnonzero(shares > _NOTABLE_SHARE):
            name, code = (
                self._variables[input_index].name,
                value[is_code & (index == input_index)][0],
            )
            message = (
                f"{name!r} has what looks like a missing-value code, {code:g}, which its training "
                f"data lacked. Read it with missing_codes='{name}={code:g}' (--missing-codes)."
            )
            yield name, Shift(message, True)

    def _check_ranges(self) -> Iterator[tuple[str, Shift]]:
        contract, size = self._contract, len(self._variables)
        is_binary = np.array([variable.kind == "binary" for variable in self._variables])
        binary_limits = np.array([[0], [1]])
        outside, far_outside = (
            self._compute_share_outside(
                *np.where(is_binary, binary_limits, compute_limits(contract, people))
            )
            for people in (np.maximum(self._people, 1), np.ones(size))
        )
        is_severe = outside > np.where(is_binary, _MAX_NON_BINARY_SHARE, 0.5)
        is_individual = is_severe & (self._people < MIN_POPULATION)
        if is_individual.sum() <= _CHANCE_OUTLIER_SHARE * np.count_nonzero(self._people):
            is_severe &= ~is_individual
        input_index, values = self._record_medians
        for index in np.flatnonzero(is_severe | (far_outside > _NOTABLE_SHARE)):
            variable = self._variables[index]
            expected = (
                "0 or 1"
                if is_binary[index]
                else f"{contract.low[index]:.4g} to {contract.high[index]:.4g} {variable.unit}"
            )
            share = (outside if is_severe[index] else far_outside)[index]
            # One patient's value must not reach a log.
            median = np.median(values[input_index == index])
            observed = f" (median {median:.4g})" if self._people[index] >= MIN_POPULATION else ""
            message = (
                f"{variable.name!r} is outside its training range, {expected.strip()}, in "
                f"{share:.0%} of the records that have it{observed}. Check its unit and coding."
            )
            yield variable.name, Shift(message, bool(is_severe[index]))

    def _check_presence(self) -> Iterator[tuple[str, Shift]]:
        """An input is missing if chance does not explain it, or if it seems to be renamed."""
        people, sample_size = self._people, len(self.sample)
        frequency = np.nan_to_num(self._contract.frequency, nan=_DEFAULT_FREQUENCY)
        p_value = scipy.special.bdtr(people, sample_size, np.minimum(frequency, _MAX_FREQUENCY))
        is_missing = (people < _ABSENT_FREQUENCY_RATIO * frequency * sample_size) & (
            p_value < _ABSENT_P_VALUE
        )
        is_code = np.array([variable.kind == "count" for variable in self._variables])
        replacements = {
            index: self._find_replacement(index)
            for index in np.flatnonzero((people == 0) & ~is_code).tolist()
            if not self._has_column[index]
        }
        is_renamed = np.isin(np.arange(len(people)), [i for i, new in replacements.items() if new])
        if self._unused_columns:
            # The values of a table's unused columns are not read, so any of them may be the input.
            is_renamed |= ~self._has_column & (frequency >= _ROUTINE_FREQUENCY)
        if not (is_missing | is_renamed).any():
            return
        importance = self.model.inputs()["importance"].to_numpy()
        is_important = importance >= np.clip(1 / len(importance), *_IMPORTANCE_LIMITS)
        # A subgroup may well lack a code, or a test that is only done on indication.
        is_expected = (frequency >= _ROUTINE_FREQUENCY) | (
            ~is_code & (~self._has_column | (importance >= _DOMINANT_IMPORTANCE))
        )
        is_missing |= is_renamed
        is_severe = is_missing & is_important & is_expected
        for index in np.flatnonzero(is_severe).tolist():
            name = self._variables[index].name
            state = "is almost always blank" if people[index] else "is blank in every record"
            message = (
                f"{name!r} {state if self._has_column[index] else 'is absent'}, but has "
                f"{importance[index]:.0%} of the model's importance. "
                f"{self._suggest_fix(index, replacements.get(index))}"
            )
            yield name, Shift(message, True)
        others = np.flatnonzero(is_missing & ~is_severe)
        other_names = [self._variables[i].name for i in others[np.argsort(-importance[others])]]
        shift = Shift(
            f"Absent or blank, and taken as not measured: {listing(other_names)} "
            f"({importance[others].sum():.0%} of the model's importance).",
            bool(importance[others].sum() >= _MAX_ABSENT_IMPORTANCE),
        )
        yield from ((name, shift) for name in other_names)

    @cached_property
    def _cohort_variables(self) -> list[Variable]:
        return [variable for _, variable in list_inputs(self.cohort.schema)]

    @cached_property
    def _counterparts(self) -> np.ndarray:
        return np.array(counterparts(self._variables, self._cohort_variables))

    @property
    def _has_column(self) -> np.ndarray:
        return self._counterparts >= 0

    @cached_property
    def _unknown_features(self) -> list[Variable]:
        """The cohort's features that the model lacks, and the columns that reading left unused."""
        matched, features = set(self._counterparts.tolist()), self.cohort.schema.features
        unmatched = [variable for i, variable in enumerate(features) if i not in matched]
        return unmatched + list(map(Variable, self._unused_columns))

    @cached_property
    def _unused_columns(self) -> list[str]:
        """The columns of a wide table that have no role, here or in the training data."""
        roles = {
            fold(str(name))
            for value in self.model.reading_.get("options", {}).values()
            for name in (value if isinstance(value, list) else [value])
        }
        unused = self.cohort.details.get("names", {}).get(_UNUSED_COLUMNS, [])
        return [name for name in unused if fold(name) not in roles]

    def _find_replacement(self, index: int) -> Variable | None:
        """Return the unknown feature that is probably the absent input at `index`, if any."""
        variable = self._variables[index]
        unknown = {fold(other.name): other for other in self._unknown_features}
        if variable.code:
            # Items of one database have similar names, so only the code tells.
            return next((v for v in unknown.values() if fold(v.code) == fold(variable.code)), None)
        if close := get_close_matches(fold(variable.name), unknown, 1, _NAME_SIMILARITY):
            return unknown[close[0]]
        if self._contract.frequency[index] < _ROUTINE_FREQUENCY:
            return None
        low, median, high = (
            values[index]
            for values in (self._contract.low, self._contract.median, self._contract.high)
        )
        medians = {v: value for v, value in self._unknown_medians.items() if low <= value <= high}
        return min(medians, key=lambda other: abs(medians[other] - median), default=None)

    @cached_property
    def _unknown_medians(self) -> dict[Variable, float]:
        """The median of each unknown continuous feature, in the first few records."""
        features, unknown = self.cohort.schema.features, set(self._unknown_features)
        if unknown.isdisjoint(features):
            return {}
        _, column, value = cells_of(self.cohort[:MIN_POPULATION].stacked().features)
        return {
            features[j]: float(np.median(value[column == j]))
            for j in np.unique(column)
            if features[j] in unknown and features[j].kind == "continuous"
        }

    def _suggest_fix(self, index: int, replacement: Variable | None) -> str:
        variable, features = self._variables[index], self.cohort.schema.features
        # The message can reach a log or a report, which must not name a rare feature.
        is_group = len(set(self.cohort.persons)) >= FEWEST_RECORDS
        rare = set(compress(features, find_rare_features(self.cohort))) if is_group else set()
        candidates = [other for other in self._unknown_features if other not in rare]
        replacement = None if replacement in rare else replacement
        if replacement and variable.code and replacement.unit:
            return f"The data has it in {replacement.unit}; convert it to {variable.unit}."
        if replacement:
            return f"Is it the data's {replacement.name!r}? If so, rename that."
        if candidates and not self._has_column[index]:
            return f"If it is one of {listing(names(candidates), 6)}, rename that."
        return "Add its values to the data."

    def _check_window(self) -> Iterator[Shift]:
        if not self.uses_window:
            return
        schema, new_schema = self._schema, self.cohort.schema

        def format_duration(duration: float) -> str:
            return duration_text(duration, schema.time_unit)

        expected, observed = schema.design.prediction_time, new_schema.design.prediction_time
        if expected and observed is not None and expected > 0:
            if schema.time_unit and new_schema.time_unit:
                observed *= SECONDS_IN[new_schema.time_unit] / SECONDS_IN[schema.time_unit]
            if observed < _NOTABLE_WINDOW_RATIO * expected:
                yield Shift(
                    f"The window is too short: prediction_time is {format_duration(observed)}, and "
                    f"was {format_duration(expected)} in training. Fit a model for that time.",
                    observed < _REFUSED_WINDOW_RATIO * expected,
                )
                return
        if not len(windows := measure_windows(self.sample)):
            return
        shortest, lower_quartile, median, _ = self._contract.windows
        is_population = len(windows) >= MIN_POPULATION
        # An earlier file holds only the median.
        training_span = np.fmin(lower_quartile, median) if is_population else shortest
        if (observed := float(np.median(windows))) < _NOTABLE_WINDOW_RATIO * training_span:
            span = format_duration(float(f"{observed:.2g}")) if is_population else "far less"
            yield Shift(
                f"The window is too short: the training records spanned {format_duration(median)} "
                f"at the median, and these span {span}. Give the whole window, check time_unit, "
                "or fit a model with an earlier prediction_time.",
                bool(observed < _REFUSED_WINDOW_RATIO * training_span),
            )


def _scan_shard(
    share_per_record: float, in_time_only: bool, shard: Shard
) -> tuple[Shard, list[str]]:
    """Return evenly spaced measured records of `shard`, and the ids of its unmeasured records."""
    cells = shard.cells_by_row * (shard.is_in_time if in_time_only else 1)
    is_measured = per_record(np.add, cells, shard.offsets, 0) > 0
    cells_per_record = row_cells(shard) * max(len(shard.times), 1) / max(len(shard), 1)
    total = np.clip(_MAX_SAMPLE_CELLS / cells_per_record, 50, _MAX_SAMPLE_RECORDS)
    measured = np.flatnonzero(is_measured)
    count = min(int(np.ceil(total * share_per_record * len(shard))), len(measured))
    chosen = measured[np.linspace(0, len(measured) - 1, count).astype(int)]
    sample = shard.take(chosen)
    sample = sample.keep_rows(sample.is_in_time) if in_time_only else sample
    return sample, shard.ids[~is_measured].tolist()
