"""Fixing the markers, from the settings, the controls and the patients."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from phenocourse.cohort import Cohort
from phenocourse.cohort.align import aligned
from phenocourse.cohort.schema import Variable, check_not_averaged, names
from phenocourse.cohort.shard import Shard
from phenocourse.core.features import common_categories
from phenocourse.core.scores import FEWEST_RECORDS, Indicators
from phenocourse.core.selection import chosen_records
from phenocourse.errors import InputError, listing, notice, suggestion
from phenocourse.files.names import positions
from phenocourse.staging.sustain import proposals
from phenocourse.staging.sustain.markers import REACH, Marker, Standard
from phenocourse.staging.sustain.preparation import (
    Preparation,
    centred,
    first_visits,
    has_words,
    numbers,
)
from phenocourse.staging.sustain.proposals import FEWEST_PEOPLE
from phenocourse.staging.sustain.settings import SustainSettings

_MOST_SCORES, _HIGHEST_Z = 12, 1000
_FIRST_ACCURACY = 0.9
_TWO_SIDED = 0.1
_HEALTHY_WORDS = ("normal", "absent", "negative", "none", "healthy")
# Among this many, z-scores would have some at or under 0.
_FEWEST_TO_TELL = 30
_NEEDS_Z = "Give z-scores against healthy people, or raw values with controls (--controls)."


class _NoMarker(Exception):
    """Why a feature is left out."""


def set_up(cohort: Cohort, settings: SustainSettings) -> tuple[Preparation, Shard, int]:
    """Also one record of each patient, in order of their ids, and the number of controls."""
    whole = cohort.stacked()
    covariates = common_categories(
        cohort.schema.covariates, whole.covariates, whole.person_of_record
    )
    schema = replace(
        cohort.schema.without_outcomes(),
        features=tuple(
            replace(v, kind="continuous") if v.kind == "count" else v
            for v in cohort.schema.features
        ),
        covariates=covariates if settings.controls else (),
        treatments=(),
        groups=(),
    )
    shard = aligned(whole, cohort.schema, schema)
    values = first_visits(numbers(schema.features, shard), shard)
    is_control = (
        chosen_records(cohort, settings.controls, "controls")
        if settings.controls
        else np.zeros(len(shard), bool)
    )
    patients, controls = (
        _one_each(shard, side & ~np.isnan(values).all(1)) for side in (~is_control, is_control)
    )
    if len(patients) < 2:
        raise InputError(
            "SuStaIn needs patients with measurements"
            + ", beside the controls." * bool(len(controls))
            + "." * (not len(controls))
        )
    of_controls = Indicators(schema.covariates).expand(shard.covariates)[controls]
    centre = np.ma.masked_invalid(of_controls).mean(0).filled(0) if len(controls) else np.zeros(0)
    if settings.controls and len(controls) < FEWEST_PEOPLE + len(centre):
        raise InputError(
            f"There are {len(controls)} controls with measurements, and "
            f"{FEWEST_PEOPLE + len(centre)} are needed. Add some, or give z-scores."
        )
    _check_z_scores(schema.features, values[patients], settings)
    design = centred(schema, shard, centre)
    markers, left_out = [], {}
    for j, (feature, asked) in enumerate(
        zip(schema.features, _asked(settings, schema.features), strict=True)
    ):
        own, healthy = (side[values[side, j] == values[side, j]] for side in (patients, controls))
        try:
            column = _Column(
                j,
                feature,
                asked,
                values[own, j],
                design[own],
                values[healthy, j],
                design[healthy],
                settings,
            )
            markers.append(column.marker())
        except _NoMarker as reason:
            left_out[feature.name] = str(reason)
    if len(markers) < 2:
        reasons = "; ".join(f"{name}: {reason}" for name, reason in list(left_out.items())[:5])
        raise InputError(
            f"An ordering needs two markers that change with disease, and there are {len(markers)}"
            + f" ({reasons})" * bool(reasons)
            + ". "
            + ("Add markers or patients, or set thresholds." if settings.controls else _NEEDS_Z)
        )
    return Preparation.of(schema, markers, centre, left_out), shard.take(patients), len(controls)


def _check_z_scores(
    features: Sequence[Variable], values: np.ndarray, settings: SustainSettings
) -> None:
    scores = positions(settings.ordinal or [], names(features))
    columns = [j for j, v in enumerate(features) if v.kind == "continuous" and j not in scores]
    if (
        settings.controls
        or settings.likelihood == "ordinal"
        or not columns
        or len(values) < _FEWEST_TO_TELL
    ):
        return
    if not (values[:, columns] <= 0).any():
        words = f"No value is 0 or less, so these look like raw values. {_NEEDS_Z}"
        if settings.thresholds is None and settings.maxima is None:
            raise InputError(f"{words} If they are z-scores, set thresholds.")
        notice(words)


def _one_each(shard: Shard, is_wanted: np.ndarray) -> np.ndarray:
    """A person's visits are not independent, so only that of one record counts."""
    records = np.flatnonzero(is_wanted)
    records = records[
        np.lexsort((shard.ids[records].astype(str), shard.times[shard.offsets[records]]))
    ]
    return records[np.unique(shard.persons[records].astype(str), return_index=True)[1]]


@dataclass(frozen=True)
class _Asked:
    kind: str
    thresholds: Sequence[float] | None
    maximum: float | None
    direction: float | None


def _asked(settings: SustainSettings, features: Sequence[Variable]) -> list[_Asked]:
    known = names(features)

    def each(name: str, value: Any, is_for_all: bool) -> list[Any]:
        if isinstance(value, dict):
            at = positions(list(value), known)
            if -1 in at:
                wrong = list(value)[at.index(-1)]
                raise InputError(
                    f"{name} has {wrong!r}, which is no feature. {suggestion(wrong, known)}"
                )
            by_place = dict(zip(at, value.values(), strict=True))
            return [by_place.get(j) for j in range(len(known))]
        if not is_for_all and len(value) != len(known):
            raise InputError(
                f"{name} has {len(value)} entries for {len(known)} features. Give one for each, "
                "or give them by name."
            )
        return [value] * len(known) if is_for_all else list(value)

    is_nested = isinstance(settings.thresholds, list) and list in map(type, settings.thresholds)
    columns = (
        each("ordinal", dict.fromkeys(settings.ordinal or (), True), False),
        each("thresholds", settings.thresholds, not is_nested),
        each("maxima", settings.maxima, not isinstance(settings.maxima, list)),
        each("directions", settings.directions, not isinstance(settings.directions, list)),
    )
    asked = []
    for feature, is_score, thresholds, maximum, direction in zip(features, *columns, strict=True):
        if thresholds is not None:
            # Zeros pad a table in which markers have unequal numbers of thresholds.
            thresholds = np.trim_zeros(np.ravel(thresholds), "b").tolist()
            if (np.diff([0, *thresholds, _HIGHEST_Z]) <= 0).any():
                raise InputError(
                    f"The thresholds of {feature.name!r} must rise, from above 0 to under "
                    f"{_HIGHEST_Z}, not {thresholds}."
                )
        has_own = thresholds and (is_nested or isinstance(settings.thresholds, dict))
        is_score = is_score or (feature.kind != "continuous" and not has_own)
        kind = "ordinal" if is_score else settings.likelihood
        if kind == "ordinal":
            check_not_averaged(feature)
        least = max(thresholds or [0]) if kind == "zscore" else 0
        if maximum is not None and not (
            isinstance(maximum, float) and 0 < maximum <= _HIGHEST_Z and least <= maximum
        ):
            raise InputError(
                f"The maximum of {feature.name!r} must be one number above 0, from its last "
                f"threshold to {_HIGHEST_Z}, not {maximum}."
            )
        if direction not in (None, 1, -1):
            raise InputError(f"The direction of {feature.name!r} must be 1 or -1, not {direction}.")
        asked.append(_Asked(kind, thresholds, maximum, direction))
    if settings.thresholds is not None and not any(own.kind == "zscore" for own in asked):
        raise InputError("thresholds are for z-scores, and no marker is one. Drop them.")
    return asked


@dataclass(frozen=True)
class _Column:
    """One feature's measured values and covariates, in patients and in controls."""

    column: int
    feature: Variable
    asked: _Asked
    values: np.ndarray
    design: np.ndarray
    healthy: np.ndarray
    healthy_design: np.ndarray
    settings: SustainSettings

    def marker(self) -> Marker:
        asked = self.asked
        if asked.thresholds == []:
            raise _NoMarker("it has no thresholds")
        is_given = asked.maximum is not None and (
            asked.thresholds is not None or asked.kind == "event"
        )
        if len(self.values) < FEWEST_RECORDS and not (is_given and asked.kind != "ordinal"):
            raise _NoMarker(f"under {FEWEST_RECORDS} patients have it")
        if asked.kind == "ordinal":
            return self._score()
        standard = self._standard()
        z = standard.z_scores(self.values, self.design)
        is_proposed = asked.thresholds is None and asked.maximum is None
        if is_proposed and not proposals.is_raised(z, len(self.healthy)):
            raise _NoMarker("patients are not clearly abnormal in it")
        if (z < -2).sum() > max(_TWO_SIDED * len(z), FEWEST_RECORDS):
            notice(
                f"{self.feature.name} is abnormal in both directions, and is modelled in one. Its "
                "distance from normal may be a better marker."
            )
        if asked.kind == "event":
            mean, spread = (asked.maximum, 1.0) if asked.maximum else proposals.abnormal_of(z)
            return Marker(
                self.column, "event", standard, (proposals.crossing(mean, spread),), mean, spread
            )
        maximum = asked.maximum or min(
            max(proposals.maximum_of(z), *(asked.thresholds or [1.0])), _HIGHEST_Z
        )
        return Marker(
            self.column,
            "zscore",
            standard,
            tuple(asked.thresholds or proposals.thresholds_of(z, maximum)),
            maximum,
        )

    def _standard(self) -> Standard:
        standard: Standard | None = Standard()
        if self.settings.controls:
            if len(self.healthy) < FEWEST_PEOPLE + self.design.shape[1] - 1:
                raise _NoMarker("too few controls have it")
            standard = proposals.standard_of(self.healthy, self.healthy_design)
        elif len(self.values) and np.quantile(np.abs(self.values), 0.1) > REACH + (
            self.asked.maximum or 0
        ):
            raise InputError(
                f"{self.feature.name!r} is far from 0 in nearly everyone, so it is no z-score. "
                f"{_NEEDS_Z}"
            )
        if standard is None:
            raise _NoMarker("it does not vary in the controls")
        if self.asked.direction or not len(self.values):
            return replace(standard, direction=self.asked.direction or 1.0)
        return proposals.directed(standard, standard.z_scores(self.values, self.design))

    def _score(self) -> Marker:
        scores, counts = np.unique(np.r_[self.values, self.healthy], return_counts=True)
        if len(scores) > _MOST_SCORES:
            raise InputError(
                f"{self.feature.name!r} has {len(scores)} different values, such as "
                f"{listing(scores[:3].round(3))}, and a "
                f"score may have {_MOST_SCORES}. Merge some, or use likelihood='zscore'."
            )
        if len(scores := scores[counts >= FEWEST_RECORDS]) < 2:
            raise _NoMarker("nearly everyone has the same score")
        direction = self.asked.direction or self._direction_of_score()
        ordered = tuple(scores[:: int(direction)].tolist())
        return Marker(
            self.column,
            "ordinal",
            Standard(direction),
            ordered[1:],
            scores=ordered,
            accuracy=self.settings.accuracy or _FIRST_ACCURACY,
        )

    def _direction_of_score(self) -> float:
        if self.settings.controls:
            if len(self.healthy) < FEWEST_PEOPLE:
                raise _NoMarker("too few controls have it")
            z = (self.values - self.healthy.mean()) / np.r_[self.values, self.healthy].std()
            if not proposals.is_raised(z * np.sign(z.mean()), len(self.healthy)):
                raise _NoMarker("patients are not clearly abnormal in it")
            return float(np.sign(z.mean()))
        if not has_words(self.feature):
            return 1.0
        first, second = (word.lower() in _HEALTHY_WORDS for word in self.feature.categories)
        if first == second:
            raise InputError(
                f"{self.feature.name!r} is {listing(self.feature.categories)}, and which is worse "
                "is not known. "
                "Set its directions to 1 if that is the second, or to -1."
            )
        return 1.0 if first else -1.0
