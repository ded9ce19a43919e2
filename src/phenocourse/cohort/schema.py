"""What a cohort's columns are: names, kinds and roles."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

import numpy as np
import polars as pl

from phenocourse.errors import InputError, listing
from phenocourse.files.cells import as_text
from phenocourse.files.names import fold, match_codes, positions

Kind = Literal["continuous", "binary", "count", "categorical"]

# Each role is a tuple of variables in a Schema and a matrix of that name in a Shard.
ROW_ROLES = ("features", "treatments", "dynamic_outcomes")
RECORD_ROLES = ("covariates", "static_outcomes", "groups")
ROLES = ROW_ROLES + RECORD_ROLES
# The unit of a group that was read from dates.
YEAR = "calendar year"
OUTCOME_ROLES = ("static_outcomes", "dynamic_outcomes")


@dataclass(frozen=True)
class Variable:
    """One column. A categorical one is stored as positions in `categories`.

    `code` is what its source calls it, where the name depends on what else was read.
    A `censored` outcome is a time to event, which shards hold as `follow_up` and `event_kinds`.
    A `followed` one is a plain label with no prediction time; those hold its time from the origin.
    `event_code` is the source's value for a binary event, where 0 did not mean censored.
    `missing_codes` are the numbers that were read as not measured. It is `averaged` if reading
    replaced different values in one row by their mean.
    """

    name: str
    kind: Kind = "continuous"
    categories: tuple[str, ...] = ()
    unit: str = ""
    code: str = ""
    censored: bool = False
    followed: bool = False
    missing_codes: tuple[float, ...] = ()
    event_code: int | None = None
    averaged: bool = field(default=False, compare=False)

    @classmethod
    def numeric(cls, name: str, values: np.ndarray) -> Variable:
        return cls.numerics([name], values[:, None])[0]

    @classmethod
    def numerics(cls, names: Sequence[str], values: np.ndarray) -> tuple[Variable, ...]:
        """One for each column. The first rows usually show that none is binary."""
        is_other, is_measured = np.zeros((2, len(names)), bool)
        size = 2**16 // len(names) + 1
        for at in range(0, len(values), size):
            rows = values[at : at + size]
            is_known = rows == rows
            is_measured |= is_known.any(0)
            is_other |= (is_known & (rows != 0) & (rows != 1)).any(0)
            if is_other.all():
                break
        kinds = zip(names, is_measured & ~is_other, strict=True)
        return tuple(
            cls(name, "binary" if is_binary else "continuous") for name, is_binary in kinds
        )

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Variable:
        codes = tuple(state.get("missing_codes", ()))
        return replace(cls(**state), categories=tuple(state["categories"]), missing_codes=codes)

    @property
    def is_single_event(self) -> bool:
        """Whether this event has one kind. Another kind in `Shard.event_kinds` then competes."""
        return not self.categories and self.kind == "binary"

    @property
    def column_names(self) -> list[str]:
        """Its name or, spread over a column for each category, `name=category`."""
        return [f"{self.name}={category}" for category in self.categories] or [self.name]

    def labels(self, values: np.ndarray) -> pl.Series:
        """Stored values as the user gave them, null where missing."""
        stored = pl.Series(self.name, values, nan_to_null=True)
        if self.kind != "categorical":
            return stored
        return pl.Series(self.name, self.categories, pl.String).gather(stored.cast(pl.Int64))

    def recode(self, values: np.ndarray, target: Variable) -> np.ndarray:
        """The same values as `target` stores them; a category that it lacks becomes NaN."""
        if self.categories == target.categories and (self.kind == "categorical") == (
            target.kind == "categorical"
        ):
            return values
        labels = as_text(self.labels(values), blanks=[])
        if target.kind == "categorical":
            seen = labels.drop_nulls().unique().to_list()
            codes = {
                label: float(code)
                for label, code in zip(seen, positions(seen, target.categories), strict=True)
                if code >= 0
            }
            return labels.replace_strict(codes, default=None, return_dtype=pl.Float64).to_numpy()
        numbers = labels.cast(pl.Float64, strict=False)
        if numbers.null_count() > labels.null_count():
            raise InputError(
                f"{self.name!r} holds text ({listing(self.categories, 3)}) where numbers are "
                "expected. Code it the same way in all the data."
            )
        return numbers.to_numpy()


@dataclass(frozen=True)
class Design:
    """When static outcomes are predicted: at `prediction_time`, or `per_record`, or at the end.

    The `concurrent` outcomes describe the same period as the data, and so are no predictions.
    A `retrospective` design uses whole records on purpose.
    """

    prediction_time: float | None = None
    per_record: bool = False
    gap: float = 0.0
    horizon: float | None = None
    concurrent: tuple[str, ...] = ()
    retrospective: bool = False

    @property
    def is_timed(self) -> bool:
        return self.per_record or self.prediction_time is not None

    @property
    def whole_record_warning(self) -> str:
        """The label of results that static outcomes get from whole records."""
        if self.retrospective:
            return (
                "Retrospective: static outcomes are estimated from whole records, up to their "
                "ends. These are not predictions that could have been made in time."
            )
        return (
            "Static outcomes are predicted from whole records, which is retrospective. If these "
            "run until death or discharge, scores will flatter the model: set prediction_time "
            "(--prediction-time)."
        )

    def describe(self, unit: str | None) -> str:
        if self.retrospective:
            return "retrospective, from whole records"
        if not self.is_timed:
            return "whole records, with no prediction time"
        lengths = {"prediction time": self.prediction_time, "gap": self.gap or None}
        lengths["horizon"] = self.horizon
        parts = [
            f"{name} {n:g} {unit or ''}".strip() for name, n in lengths.items() if n is not None
        ]
        return ", ".join(["each record's own prediction time"] * self.per_record + parts)

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Design:
        return replace(cls(**state), concurrent=tuple(state.get("concurrent", ())))


@dataclass(frozen=True)
class Schema:
    """`step` is the bin width in `time_unit`; None means a row for each distinct time."""

    features: tuple[Variable, ...]
    covariates: tuple[Variable, ...] = ()
    treatments: tuple[Variable, ...] = ()
    static_outcomes: tuple[Variable, ...] = ()
    dynamic_outcomes: tuple[Variable, ...] = ()
    step: float | None = None
    time_unit: str | None = None
    design: Design = Design()
    groups: tuple[Variable, ...] = ()

    def __post_init__(self) -> None:
        outcomes = {fold(name) for name in names(self.static_outcomes + self.dynamic_outcomes)}
        for name in names(self.features + self.covariates + self.treatments):
            if fold(name) in outcomes:
                raise InputError(f"{name!r} is both an outcome and an input. Give it one role.")
        if taken := set(names(self.static_outcomes + self.dynamic_outcomes)) & {"id", "time"}:
            raise InputError(f"Rename the outcome {listing(taken)}: results use that name.")

    def of(self, role: str) -> tuple[Variable, ...]:
        variables: tuple[Variable, ...] = getattr(self, role)
        return variables

    @property
    def event(self) -> Variable | None:
        """The outcome that ends follow-up."""
        return next((v for v in self.static_outcomes if v.censored or v.followed), None)

    def without_outcomes(self) -> Schema:
        return replace(self, static_outcomes=(), dynamic_outcomes=())

    def state(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Schema:
        roles = {role: tuple(map(Variable.from_state, state.get(role, ()))) for role in ROLES}
        design = Design.from_state(state.get("design", {}))
        return cls(**roles, step=state["step"], time_unit=state["time_unit"], design=design)


def names(variables: Iterable[Variable]) -> list[str]:
    return [variable.name for variable in variables]


def categorical(
    name: str, labels: pl.Series, copies: np.ndarray | None = None
) -> tuple[Variable, np.ndarray]:
    """Code text by sorted category. 'F' and 'f' are one category.

    So are '1' and '1.0', unless other decimals show that these are codes, such as 250.0.
    The commonest spelling names it, where each label stands for so many `copies`.
    """
    if not labels.str.contains(r"\d\.(\d\d|[1-9])").any():
        labels = labels.str.replace(r"^(-?\d+)\.0$", "$1")
    lines = labels.to_frame("label").with_columns(count=1 if copies is None else pl.Series(copies))
    counts = lines.drop_nulls().group_by("label").sum().sort("count", "label")
    seen = counts["label"].to_list()
    spelling = {fold(label): label for label in seen}
    categories = tuple(spelling[key] for key in sorted(spelling))
    codes = dict(zip(seen, positions(seen, categories), strict=True))
    coded = labels.replace_strict(codes, default=None, return_dtype=pl.Float64)
    return Variable(name, "categorical", categories), coded.to_numpy()


def counterparts(wanted: Sequence[Variable], among: Sequence[Variable]) -> list[int]:
    """Where each variable stands among others, or -1. One in another unit is another variable."""
    found = match_codes(names(wanted), names(among))
    versions: dict[str, list[int]] = {}
    for at, variable in enumerate(among):
        if variable.code:
            versions.setdefault(fold(variable.code), []).append(at)
    ours = Counter(fold(variable.code) for variable in wanted if variable.code)
    for j, variable in enumerate(wanted):
        if variable.code and (found[j] < 0 or among[found[j]].code):
            code = fold(variable.code)
            units = {fold(among[at].unit): at for at in versions.get(code, [])}
            # A blank unit can stand for the only one there is.
            is_lone = len(units) == ours[code] == 1 and "" in (variable.unit, *units)
            found[j] = versions[code][0] if is_lone else units.get(fold(variable.unit), -1)
    return found


def get_pooling_kinds(variables: Sequence[Variable], model: Sequence[Variable] = ()) -> np.ndarray:
    """Return the kinds by which values that share a row are pooled.

    The `model`'s kind of a numeric variable applies, since new data may be too small to show it.
    """
    kinds = [variable.kind for variable in variables]
    for index, match in enumerate(counterparts(variables, model) if model else ()):
        if match >= 0 and kinds[index] in ("continuous", "binary") and model[match].kind != "count":
            kinds[index] = model[match].kind
    return np.array(kinds, str)


def mark_averaged(variables: Sequence[Variable], is_averaged: np.ndarray) -> list[Variable]:
    """Return `variables` with `averaged` set where `is_averaged`."""
    pairs = zip(variables, is_averaged, strict=True)
    return [replace(variable, averaged=True) if flag else variable for variable, flag in pairs]


def check_not_averaged(variable: Variable) -> None:
    """Refuse to use a variable as states or categories if reading averaged some of its values."""
    if variable.averaged:
        raise InputError(
            f"Different values of {variable.name!r} share a row, and reading would average them "
            "into a state that nobody had. Read the data with it in categorical (--categorical), "
            "which keeps the later value."
        )


def merged(groups: Sequence[tuple[Variable, ...]]) -> tuple[Variable, ...]:
    """The union, by name, of several cohorts' variables."""
    union: list[Variable] = []
    for group in groups:
        taken = set(map(fold, names(union)))
        for variable, at in zip(group, counterparts(group, union), strict=True):
            if at >= 0:
                union[at] = _either(union[at], variable)
            elif fold(variable.name) in taken:
                union.append(
                    replace(variable, name=f"{variable.name} [{variable.unit or variable.code}]")
                )
            else:
                union.append(variable)
    return tuple(union)


def _either(known: Variable, other: Variable) -> Variable:
    known = replace(known, unit=known.unit or other.unit, code=known.code or other.code)
    known = replace(known, followed=known.followed or other.followed)
    codes = tuple(sorted({*known.missing_codes, *other.missing_codes}))
    known = replace(known, missing_codes=codes, averaged=known.averaged or other.averaged)
    if known.censored != other.censored:
        raise InputError(
            f"{known.name!r} is a time to event in only some of the cohorts. Read them alike."
        )
    if other.categories and known.categories:
        levels = {fold(level): level for level in other.categories + known.categories}
        return replace(known, categories=tuple(levels[key] for key in sorted(levels)))
    if other.categories or known.categories:
        raise InputError(
            f"{known.name!r} is categorical in only some of the cohorts. Read them alike."
        )
    return known if known.kind == other.kind else replace(known, kind="continuous")
