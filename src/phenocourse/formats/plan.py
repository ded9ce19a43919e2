"""What a record is in a hospital database, and the design that its outcomes call for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl

from phenocourse.cohort.built import Ledger
from phenocourse.files.names import fold, is_among
from phenocourse.reading_options import ReadOptions

# As in the benchmarks of MIMIC-Extract: the first day of stays that last over 30 hours.
FIRST_DAY = {"prediction_time": "24h", "gap": "6h"}
FIRST_YEAR = {"prediction_time": "1y", "gap": "30d"}


@dataclass(frozen=True)
class Plan:
    unit: str
    outcomes: list[str]
    all_stays: bool
    is_timed: bool

    @classmethod
    def of(cls, options: ReadOptions, unit: str, outcomes: list[str]) -> Plan:
        """The user's choices over these defaults."""
        options.refuse("split", "is for MEDS")
        outcomes = outcomes if options.outcomes is None else options.outcomes
        # An admission's stays share one death, and a later stay shows that the first was survived.
        shares_outcome = is_among("hospital_death", outcomes)
        all_stays = not shares_outcome if options.all_stays is None else options.all_stays
        return cls(
            options.unit or unit,
            outcomes,
            all_stays,
            bool(outcomes) or options.prediction_time is not None,
        )

    def narrowed(self, records: pl.DataFrame, ledger: Ledger, *order: str) -> pl.DataFrame:
        """Stays or admissions in `order` of time: all, or the first of an admission or person.

        Ids are in no order of time, and only settle ties.
        """
        records = records.sort("person", *order, "id", nulls_last=True)
        if self.unit == "admission" or (self.unit == "stay" and self.all_stays):
            return records
        group = "person" if self.unit == "person" else "admission"
        first = records.unique(group, keep="first", maintain_order=True)
        if self.unit == "stay":
            ledger.note("later ICU stays of an admission, excluded", len(records) - len(first))
            return first
        if not self.is_timed:
            return first.with_columns(id="person", end=None, at_risk=None)
        ledger.note("later admissions of a person, excluded", len(records) - len(first))
        return first.with_columns(id="person")

    def defaults(self, dynamic: Sequence[str] = ()) -> dict[str, Any]:
        own = {"unit": self.unit, "outcomes": self.outcomes, "all_stays": self.all_stays}
        if self.unit == "person" and not self.is_timed:
            return own | {"time_unit": "days"}
        has_static = any(fold(name) not in dynamic for name in self.outcomes)
        hourly = {"step": "1h", "time_unit": "hours", "lookback": "24h"}
        return own | hourly | (FIRST_DAY if has_static else {})
