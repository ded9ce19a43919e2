"""The study design: when outcomes are predicted, who is then at risk, and how far ahead."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from phenocourse.cohort.built import Ledger, Records
from phenocourse.cohort.clock import duration, rounded_down
from phenocourse.cohort.schema import Design
from phenocourse.cohort.shard import ROUNDING
from phenocourse.errors import InputError

ASSUMED_AT_RISK = "records taken to be at risk, as the data stops too early to tell (set follow_up)"
# The value of prediction_time that asks for whole records.
END_OF_RECORD = "end"
# The kind of event that competes with a binary outcome.
COMPETING_KIND = 2
_MOST_EXCLUDED_UNSURE = 0.9
_MIN_OBSERVED_SHARE = 0.9


class Study:
    """Narrows `records` to those at risk at their prediction `times`.

    If it `cuts`, nothing after those times is read; a dynamic outcome needs the later rows.
    """

    def __init__(self, records: Records, unit: str | None, ledger: Ledger) -> None:
        self.records, self.unit, self.ledger = records, unit, ledger
        self.design, self.times, self.cuts = Design(), np.full(len(records), np.inf), False
        self.follow_up, self.event_kinds, self.entry_times = np.full((3, len(records)), np.nan)
        self._observed_from = self.entry_times

    @property
    def _is_labelled(self) -> np.ndarray:
        known = (labels == labels for _, labels in self.records.static_outcomes)
        return np.any([np.zeros(len(self.records), bool), *known], axis=0)

    def predict_at(
        self,
        times: float | np.ndarray | None,
        gap: float | str | None = None,
        horizon: float | str | None = None,
        retrospective: bool = False,
    ) -> None:
        """One time for all the records, one for each, or None."""
        after = 0.0 if gap is None else duration(gap, self.unit)
        ahead = None if horizon is None else duration(horizon, self.unit)
        if after < 0 or (ahead is not None and ahead < 0):
            raise InputError("gap and horizon must be 0 or more.")
        if times is None and after:
            raise InputError("gap needs prediction_time (--prediction-time).")
        fixed = None if times is None or np.ndim(times) else float(times)
        self.design = Design(fixed, bool(np.ndim(times)), after, ahead or None, (), retrospective)  # type: ignore[arg-type]
        if times is not None:
            self.times = np.zeros(len(self.records)) + times

    def set_entry(
        self, entry_times: float | np.ndarray | None, first_times: np.ndarray | None = None
    ) -> None:
        """Record when each record came under observation; by default, at its `first_times`.

        A labelled record that starts after its prediction time is in the data only because it
        outlasted that time. A record with no label needs no risk set, and is kept.
        """
        if entry_times is not None:
            self.entry_times = np.zeros(len(self.records)) + entry_times
        self._observed_from = self.entry_times
        if first_times is not None:
            uses_first_row = np.isnan(self.entry_times) & self._is_labelled
            self._observed_from = np.where(uses_first_row, first_times, self.entry_times)

    def ends_of_data(self, last: np.ndarray) -> np.ndarray | None:
        """With no follow-up to go by, a record is known to be at risk until its `last` line."""
        if not (self.design.is_timed and self._is_labelled.any()):
            return None
        needed = self.times + self.design.gap
        # A record with no label may be a patient who is here now.
        last = np.where(self._is_labelled, last, np.nan)
        if not (last > needed).any():
            self.ledger.note(ASSUMED_AT_RISK, self._is_labelled.sum())
            return None
        if (last < needed).mean(where=self._is_labelled) > _MOST_EXCLUDED_UNSURE:
            raise InputError(
                "Few records have a line as late as the prediction time and gap, so it is unclear "
                "who is still at risk. Set follow_up (--follow-up) to a column, or to a time that "
                "all reached."
            )
        return np.where(
            self._is_labelled, np.nextafter(np.nan_to_num(last, nan=-np.inf), np.inf), np.nan
        )

    def label_within_horizon(self, outcome_times: Mapping[str, np.ndarray]) -> None:
        """An outcome's time is that of its event or, with none, until when it was known."""
        horizon = self.design.horizon
        if horizon is None or not outcome_times:
            return
        if not self.design.is_timed or horizon <= self.design.gap:
            raise InputError("horizon needs a prediction_time, and must be longer than the gap.")
        limit, columns = self.times + horizon, []
        for variable, labels in self.records.static_outcomes:
            if (time := outcome_times.get(variable.name)) is not None:
                if not _are_followed(labels, time):
                    raise InputError(
                        f"follow_up is blank for most records with no {variable.name!r}, so only "
                        "events would have labels. Fill in when each was last known."
                    )
                is_later = np.where(labels == 0, time >= limit, time > limit)
                if variable.censored:
                    # A competing event rules this one out for good.
                    is_later |= (labels == 0) & (self.event_kinds == COMPETING_KIND)
                is_unknown = ~is_later & ((labels == 0) | np.isnan(time))
                labels = np.where(is_later, 0, np.where(is_unknown, np.nan, labels))
            columns.append((variable, labels))
        self.records = replace(self.records, static_outcomes=columns)

    def follow(self, event: str, ends: np.ndarray, is_competing: bool | np.ndarray = False) -> None:
        """Keep when an outcome happened. With a prediction time, that makes it a time to event.

        Where `is_competing`, a binary label of 0 is a competing event, such as discharge alive.
        """
        columns = []
        for variable, labels in self.records.static_outcomes:
            if variable.name == event and _are_followed(labels, ends):
                is_timed = self.design.is_timed
                variable = replace(variable, censored=is_timed, followed=not is_timed)
                self.event_kinds = variable.labels(labels).cast(float).to_numpy()
                self.event_kinds = np.where(
                    is_competing & (self.event_kinds == 0), COMPETING_KIND, self.event_kinds
                )
                self.ledger.note(
                    "records with no event, read as discharged (else set censor_code=0)",
                    ((labels == 0) & (self.event_kinds == COMPETING_KIND)).sum(),
                )
                self.follow_up = np.where(
                    np.isnan(labels), np.nan, ends - (self.times if is_timed else 0)
                )
                if is_timed and not self.design.horizon:
                    reason = "records with a blank follow-up, and so with no time to event"
                    self.ledger.note(reason, (np.isnan(ends) & ~np.isnan(labels)).sum())
            columns.append((variable, labels))
        self.records = replace(self.records, static_outcomes=columns)

    def at_risk(self, ends: np.ndarray | None) -> np.ndarray:
        """Which records outlast their prediction time and gap. An unknown end is no end."""
        is_kept = ~np.isnan(self.times)
        self.ledger.note("records with no prediction time, excluded", (~is_kept).sum())
        if ends is not None and self.design.is_timed:
            is_over = ends <= self.times + self.design.gap
            reason = "records no longer at risk by the prediction time and gap, excluded"
            self.ledger.note(reason, is_over.sum())
            is_kept &= ~is_over
        is_not_entered = is_kept & (self._observed_from > self.times + ROUNDING)
        reason = "records not yet under observation at the prediction time, excluded"
        self.ledger.note(reason, is_not_entered.sum())
        is_kept &= ~is_not_entered
        if is_not_entered.any() and not is_kept.any():
            raise InputError(
                f"No record is under observation yet with {self.design.describe(self.unit)}. "
                "Choose a later prediction_time, or set entry (--entry)."
            )
        if not is_kept.any():
            raise InputError(
                f"No record is still at risk with {self.design.describe(self.unit)}. Choose an "
                "earlier prediction_time or a shorter gap, and check their units."
            )
        return is_kept

    def settle(
        self, ends: np.ndarray | None, outcome_times: Mapping[str, np.ndarray], keeps_later: bool
    ) -> np.ndarray:
        """Apply the design to the records, and return which of them remain."""
        if self.design.horizon and self._is_labelled.any() and not (outcome_times or keeps_later):
            raise InputError(
                "horizon needs the time of each record's event, and these outcomes have none. "
                "Drop it or, for a plain table, set follow_up and event (--follow-up, --event)."
            )
        is_kept, before = self.at_risk(ends), self.records.static_outcomes
        self.label_within_horizon(outcome_times)
        for (variable, old), (_, new) in zip(before, self.records.static_outcomes, strict=True):
            lost = np.isnan(new) & ~np.isnan(old) & is_kept
            if variable.censored:
                is_censored = lost & ~np.isnan(self.follow_up)
                self.ledger.note("records censored before the horizon", is_censored.sum())
                lost &= ~is_censored
            self.ledger.note(
                "labels left blank, as follow-up is unknown or ended before the horizon", lost.sum()
            )
        if not is_kept.all():
            self.records, self.times = self.records.take(is_kept), self.times[is_kept]
            self.follow_up, self.event_kinds = self.follow_up[is_kept], self.event_kinds[is_kept]
            self.entry_times = self.entry_times[is_kept]
        self.cuts = self.design.is_timed and not keeps_later
        return is_kept


def _are_followed(labels: np.ndarray, ends: np.ndarray) -> bool:
    """Whether most records with no event have a time at which that was last known."""
    return bool((np.isnan(ends) & (labels == 0)).sum() <= (labels == 0).sum() / 2)


def propose_prediction_time(starts: np.ndarray, ends: np.ndarray) -> tuple[float, float]:
    """Return a round prediction time, and the share of the records that are observed then.

    It is the latest time at which nearly as many records are observed as at any time.
    """
    starts, ends = np.sort(starts), np.sort(ends)

    def count_observed(times: np.ndarray) -> np.ndarray:
        return np.searchsorted(starts, times, "right") - np.searchsorted(ends, times)

    counts = count_observed(ends)
    required_count = _MIN_OBSERVED_SHARE * counts.max()
    latest = float(ends[counts >= required_count].max())
    candidates = np.array([*(rounded_down(latest, None, digits) for digits in (1, 2, 3)), latest])
    is_usable = (count_observed(candidates) >= required_count) & (candidates >= 0.7 * latest)
    time = float(candidates[is_usable.argmax()] if is_usable.any() else latest)
    return time, float(count_observed(np.array([time]))[0] / len(ends))
