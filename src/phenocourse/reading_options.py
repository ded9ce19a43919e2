"""How data is read. The command line makes its flags from these fields."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from phenocourse.errors import InputError
from phenocourse.options import as_texts, check_names, checked, option

_UNITS = ("stay", "admission", "person")
# The entry of missing_codes that turns inference off.
NO_INFERENCE = "none"


def _parse_missing_codes(option_name: str, value: Any) -> list[str]:
    """Return entries such as '-4', 'MMSE=99' and 'none', from those, numbers or a mapping."""
    if isinstance(value, Mapping):
        value = [
            f"{name}={code}"
            for name, codes in value.items()
            for code in as_texts(option_name, codes) or [NO_INFERENCE]
        ]
    entries = [NO_INFERENCE] if value is False else as_texts(option_name, value)
    parsed = []
    for entry in entries or [NO_INFERENCE]:
        name, separator, code = (part.strip() for part in entry.rpartition("="))
        try:
            is_valid = code.lower() == NO_INFERENCE or math.isfinite(float(code))
        except ValueError:
            is_valid = False
        if not is_valid:
            raise InputError(
                f"{option_name} must list numbers or 'none', alone or after a column as in "
                f"MMSE=-4, not {entry!r}."
            )
        parsed.append(name + separator + code.lower())
    return parsed


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    id: str | None = option(None, "Column that identifies a record.")
    time: str | None = option(None, "Column of numbers, dates or elapsed HH:MM.")
    feature: str | None = option(None, "Long table: the column that names the feature.")
    value: str | None = option(
        None, "Long table: the column of values. Without it, lines are counted."
    )
    value_unit: str | None = option(None, "Long table: the column of units, or '' for none.")
    features: list[str] | str | None = option(None, "The features to use, or 'all'.")
    max_features: int | None = option(
        None, "Keep this many features: those that the most records have.", least=1
    )
    covariates: list[str] | None = option(None, "Inputs with one value a record.", flag="covariate")
    treatments: list[str] | None = option(None, "Treatment columns.", flag="treatment")
    outcomes: list[str] | None = option(None, "Outcome columns.", flag="outcome")
    groups: list[str] | None = option(
        None,
        "Columns for splits and subgroups, such as a site or a date; never inputs.",
        flag="group",
    )
    dynamic: list[str] | None = option(
        None, "Outcomes to read row by row even if they never change."
    )
    categorical: list[str] | None = option(
        None, "Columns or features whose numbers are categories."
    )
    person: str | None = option(None, "Column that groups records; no split separates a person's.")
    step: float | str | None = option(None, "Bin width, such as 1h or 90.")
    time_unit: str | None = option(None, "The unit of a numeric time, such as minutes or days.")
    origin: str | None = option(None, "Time zero: a column, or one date for all records.")
    missing_treatment: str | None = option(
        None, "What a blank treatment means.", choices=("none", "carry")
    )

    prediction_time: float | str | None = option(
        None,
        "Static outcomes are predicted from data up to this: 24h, a date, a column, or 'end' for "
        "a retrospective study of whole records.",
    )
    entry: float | str | None = option(
        None,
        "When a record came under observation: a column, or one time for all. By default, its "
        "first row.",
    )
    gap: float | str | None = option(
        None, "Records must still be at risk this long after the prediction time."
    )
    horizon: float | str | None = option(
        None, "Count only events within this long of the prediction time."
    )
    follow_up: float | str | None = option(
        None, "When a record had its event or left: a column, or one time for all."
    )
    event: str | None = option(None, "Outcome column that ends follow-up; 0 is no event.")
    censor_code: str | None = option(
        None,
        "The value of event that means censored, if that is not 0. With 'none', every record ends "
        "in an event, such as death or discharge.",
        parse=lambda name, value: ",".join(as_texts(name, value)),
    )

    unit: str | None = option(None, "Database: what a record is.", choices=_UNITS)
    all_stays: bool | None = option(None, "Database: keep an admission's later ICU stays too.")
    lookback: float | str | None = option(
        None, "Database: read events from this long before time zero."
    )
    tables: list[str] | None = option(None, "Database: the tables to take features from.")
    split: list[str] | None = option(None, "MEDS: the splits to read, such as train or held_out.")
    layer: str | None = option(None, "EHRData: the layer that holds the measurements.")

    sheet: str | None = option(None, "Workbook: the sheet to read.")
    records_sheet: str | None = option(None, "Workbook: the sheet with a line a record.")
    encoding: str | None = option(None, "A text file's code page, such as cp1250.")
    decimal: str | None = option(None, "The decimal mark: . or ,", choices=(".", ","))
    day_first: bool | None = option(None, "Whether 01/02/2024 is the first of February.")
    numeric_dates: bool | None = option(
        None, "Whether times such as 20240131, or Excel's 45322, are dates."
    )
    stray_text: str | None = option(
        None, "What text among a feature's numbers is.", choices=("error", "blank")
    )
    missing_codes: list[str] | None = option(
        None,
        "Numbers that mean 'not measured': -4 for all values, or MMSE=99 for one. Evident codes "
        "are inferred too, unless this lists none or MMSE=none.",
        parse=_parse_missing_codes,
    )
    count_codes: bool | None = option(
        None, "Long table: count the lines of features that never have a value."
    )

    @classmethod
    def of(cls, given: dict[str, Any]) -> ReadOptions:
        check_names(cls, given)
        if given.get("unit") not in (None, *_UNITS):
            raise InputError(
                "unit must be 'stay', 'admission' or 'person'. For a column of units of "
                "measurement, use value_unit (--value-unit)."
            )
        values = checked(cls(**given))
        if isinstance(values["features"], str) and values["features"] != "all":
            values["features"] = [values["features"]]
        return cls(**values)

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def refuse(self, names: str, reason: str) -> None:
        """An option that can do nothing here is never passed over in silence."""
        for name in names.split():
            if getattr(self, name) is not None:
                raise InputError(f"{name} (--{name.replace('_', '-')}) {reason}. Drop it.")
