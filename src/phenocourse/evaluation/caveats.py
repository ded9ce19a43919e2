"""What a reader of treatment effects must be told: warnings, and assumptions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from phenocourse.cohort.schema import names
from phenocourse.core import survival
from phenocourse.evaluation.identified_effects import NOT_IDENTIFIED
from phenocourse.evaluation.refits import Fit, Rolled
from phenocourse.evaluation.samples import sample_words
from phenocourse.evaluation.support import RARE
from phenocourse.evaluation.wording import some_of
from phenocourse.sequence.base import SequenceModel
from phenocourse.sequence.hazard import FEWEST_EVENTS

FEWEST_PEOPLE = 30
_FEW_FOLLOWERS, _OFTEN, _FAR_OFF = 20, 0.05, 0.03


def sampling(learnt: int, known: int, checked: int, compared: int) -> list[str]:
    return [
        f"Support and refits are from {sample_words(learnt, known)} that the model learnt from. "
        "All of them would give higher counts. Intervals are scaled to all of them."
    ] * (learnt < known) + [
        f"The effects are those of every record, but {sample_words(checked, compared)} is behind "
        "the share of rare decisions, and the measured values."
    ] * (checked < compared)


def flags(support: list[dict[str, Any]], has_survival: bool, refits: int) -> list[str]:
    flags = []
    for line in support:
        if line["rare"] > _OFTEN:
            flags.append(
                f"For {line['rare']:.0%} of the decisions under {line['plan']!r}, people with "
                f"that history got that treatment under {RARE:.0%} of the time. There, the model "
                "extrapolates."
            )
        if line["followers"] is not None and line["followers"] < _FEW_FOLLOWERS:
            flags.append(
                f"Under {_FEW_FOLLOWERS} people kept to {line['plan']!r} until the last horizon, "
                "so that result rests on the model."
            )
    if not has_survival:
        flags.append(
            f"The model was fitted with no follow_up and event, or under {FEWEST_EVENTS} events, "
            "so the means are as if nobody died."
        )
    return flags + ["There are no intervals, as refits is 0."] * (not refits)


def flag_unidentified_effects(average: pl.DataFrame) -> list[str]:
    """Return a warning for each plan that has a null effect in the table `average`."""
    rows = average.filter(pl.col("effect").is_null()).unique(
        ["plan", "feature"], maintain_order=True
    )
    return [
        f"The effect of {plan!r} on {some_of(plan_rows['feature'].to_list())} is {NOT_IDENTIFIED}, "
        "so it is left blank. It would come from the model's prior or form, as the data has too "
        "few events or transitions under one of the treatments, or treatments only mask symptoms."
        for (plan,), plan_rows in rows.group_by("plan", maintain_order=True)
    ]


def flag_unreliable_intervals(average: pl.DataFrame, fits: Sequence[Fit]) -> list[str]:
    """Return warnings of stalled `fits`, and of intervals in `average` that end close to zero."""
    if not fits:
        return []
    warnings = []
    if stalled_count := sum(fit.is_stalled for fit in fits):
        warnings.append(
            f"{stalled_count} of the {len(fits)} refits stalled before convergence, so the "
            "intervals may be too narrow. Try fewer latents or states."
        )
    # Two standard errors of a standard deviation that is estimated from this many replicates.
    relative_error = np.sqrt(2 / len(fits))
    margin = pl.col("upper") - pl.col("effect")
    rows = average.filter((pl.col("effect").abs() - margin).abs() < relative_error * margin)
    if len(rows):
        labels = [
            f"{row['feature']} at {row['horizon']:g} under {row['plan']!r}"
            for row in rows.to_dicts()
        ]
        warnings.append(
            f"Borderline: {some_of(labels)}. Each interval ends closer to zero than the error of "
            f"{len(fits)} refits ({relative_error:.0%} of its half-width), so do not rely on "
            "whether it excludes zero."
        )
    return warnings


def describe_exclusions(record_count: int) -> str:
    """Return the flag for records outside the risk set. A page must not show a small count."""
    count = f"{record_count:,}" if record_count >= _FEW_FOLLOWERS else f"under {_FEW_FOLLOWERS}"
    return f"Records not at risk at the origin, and left out: {count}."


def against_what_happened(
    found: Rolled,
    ahead: np.ndarray,
    origin: Any,
    has_survival: bool,
    has_competing_event: bool = False,
) -> list[str]:
    shard = found.records
    is_followed, events = shard.follow_up == shard.follow_up, shard.event_kinds > 0
    if origin == "last":
        return [
            "A last row is often last because of what came next. Those who had their event since "
            "are included, as if that were not known."
        ] * bool(events.any())
    if not has_survival or is_followed.sum() < FEWEST_PEOPLE:
        return []
    times, kinds = (shard.follow_up - found.origins)[is_followed], shard.event_kinds[is_followed]
    is_outcome = kinds == 1 if has_competing_event else kinds > 0
    observed, expected = (
        1 - survival.cumulative_incidence(times, kinds, is_outcome, ahead),
        found.means[..., -1][:, is_followed].mean(1),
    )
    misses = np.maximum(expected.min(0) - observed, observed - expected.max(0)) * (
        ahead <= times.max()
    )
    if misses.max() < _FAR_OFF:
        return []
    at = misses.argmax()
    return [
        f"At horizon {ahead[at]:g}, {observed[at]:.0%} of these people survived (Kaplan-Meier), "
        "and the plans give "
        f"{expected[:, at].min():.0%} to {expected[:, at].max():.0%}. If they are like what "
        "people had, the hazard fits poorly."
    ]


def assumptions(model: SequenceModel, has_survival: bool) -> list[str]:
    recorded = some_of(names(model.schema_.features + model.schema_.covariates))
    return [
        "Who got which treatment depended on nothing that bears on the outcome but the recorded "
        f"history ({recorded}). Latent states do not remove hidden confounding.",
        "Everyone could have had each plan, which means the same for all, and one person's "
        "treatment does not affect another.",
        "Visits, tests and leaving the study depend only on that history.",
        "The model's form is right. The intervals allow for chance in its parameters, and for "
        "none of these assumptions.",
        *[
            "Survival is from any kind of the modelled event; where discharge competes with death, "
            "the discharged count as survivors. "
            "Markers are those of survivors, "
            "who differ between plans: read them beside survival."
        ]
        * has_survival,
    ]
