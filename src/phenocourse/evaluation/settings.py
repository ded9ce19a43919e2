"""An evaluation's options. Importing them loads no numerical library, so `--help` stays quick."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from phenocourse.errors import InputError
from phenocourse.options import check_names, checked, option

# With fewer people who have the event, or fewer who don't, a score says more than is known.
FEWEST_EVENTS = 20
# A report shows no smaller count of people, unless it is asked to.
SMALLEST_COUNT = 11
# A baseline is a reference, so it depends on the training data alone and not on `random_state`.
BASELINE_SEED = 0
_ROWS_AHEAD = (1, 2, 4, 8)
_THRESHOLDS = (0.01, 0.03, 0.05, 0.1, 0.2, 0.3, 0.5)


@dataclass(frozen=True, kw_only=True)
class Scoring:
    replicates: int = option(
        1000, "Bootstrap samples behind each interval.", least=100, below=10_001
    )
    baselines: bool = option(True, "Fit the baselines, where there is training data.")
    subgroups: list[str] | None = option(
        None, "Groups or covariates to score apart: by default the first 8.", flag="subgroup"
    )
    thresholds: list[str] | None = option(
        None, "Risks at which to act, such as 0.1: by default 0.01 to 0.5.", flag="threshold"
    )
    horizons: list[str] | None = option(
        None, "Time to event: more horizons to score at, such as 1y.", flag="at"
    )
    ahead: list[str] | None = option(
        None, "Sequence model: score forecasts these many rows ahead: by default 1, 2, 4, 8."
    )
    label_lead: float | str | None = option(
        None, "How long before its onset a dynamic label turns 1: 6h for SepsisLabel, else 0."
    )
    random_state: int | None = option(
        0, "Seed of the bootstrap and the split; None draws a new one.", least=0
    )

    @classmethod
    def of(cls, given: dict[str, Any]) -> Scoring:
        check_names(cls, given)
        for name in ("thresholds", "horizons", "ahead"):
            if (values := given.get(name)) is not None:
                is_list = isinstance(values, Iterable) and not isinstance(values, str)
                given = given | {name: list(map(str, values if is_list else [values]))}
        options = cls(**checked(cls(**given)))
        options.risk_thresholds()
        options.rows_ahead()
        return options

    def rows_ahead(self) -> list[int]:
        if not all(rows.strip().isdecimal() and 0 < int(rows) <= 1000 for rows in self.ahead or ()):
            raise InputError(f"ahead must be numbers of rows from 1 to 1,000, not {self.ahead}.")
        return sorted(set(map(int, self.ahead or _ROWS_AHEAD)))

    def risk_thresholds(self) -> list[float]:
        bad = InputError(f"thresholds must be risks between 0 and 1, not {self.thresholds}.")
        try:
            risks = sorted(set(map(float, self.thresholds or _THRESHOLDS)))
        except ValueError as error:
            raise bad from error
        if not all(0 < risk < 1 for risk in risks):
            raise bad
        return risks
