"""A table's outcomes, and the study design that they call for."""

import re
from typing import Any

import polars as pl

from phenocourse.cohort.design import propose_prediction_time
from phenocourse.formats.proposing.layout import TableLayout
from phenocourse.formats.proposing.sample import (
    NUMERIC_KINDS,
    Sample,
    rank_by_name,
    select_matching,
    split_words,
)

# In order of preference as the event.
OUTCOME_PATTERNS = [
    r"^cnsr$|^(is )?cens(?!us)",
    r"death|\bdied\b|\bdead\b(?! ?space)|deceased|\bmort(ality)?\b|expire|^dth|\bsurvived\b",
    r"^(vital |surv\w* |discharge |fu? ?|final )?stat(us)?( \d)?$|^fustat$|dischargestatus",
    r"outcome|label\b|^event\b(?! name)|\bevent$|^target$|relapse|readmi|recurre|progress(ed|ion)",
    r"^(class|category|diagnosis|dx|e|observed|delta)$",
]
# In order of preference.
FOLLOW_UP_PATTERNS = [
    r"^fu ?(time|days|months|years|yrs)|follow ?up|surv|^(os|pfs|dfs|tte)\b|\b(time|days) to\b",
    r"\blos\b|length of stay|last (seen|contact|known|obs)|\bexit|exit$|^t? ?(stop|end)$|end date",
    r"^(obs ?|event |study )?(time|days?|months?|weeks?|years?|hours?)$|^(duration|t)$",
    r"discharge ?(date|time|day|offset|dt)|^dischtime$",
]
_TIME_AFFIX = r"(age( at)?|time( to)?|(days|months|years)( to)?|date|dt|t|tt)"
_EVENT_AFFIX = r"\b(status|event|flag|ind|cens(or(ed)?)?)\b( \d)?|^cens"
_START = (
    r"entry|enter|\binit|enrol|recruit|inclusion|baseline|^t? ?start|rand|admi[st]|index|surgery"
)
_MAX_CLASS_COUNT = 6


def list_outcome_columns(sample: Sample, names: list[str]) -> list[str]:
    """Return the `names` that look like outcomes, the likeliest event first."""
    classes = [
        name
        for name in names
        if 2 <= sample.count_distinct(name) <= _MAX_CLASS_COUNT
        and sample.kinds[name] not in ("date", "elapsed time")
        and not select_matching(r"^redcap|histor|family|prior|previous|cause|date|time$", [name])
    ]
    named = rank_by_name(OUTCOME_PATTERNS, classes)
    paired = [name for name in classes if list_paired_times(sample, name, names)]
    return list(dict.fromkeys([*(n for n in named if n in paired), *named, *paired]))


def infer_design(sample: Sample, layout: TableLayout) -> dict[str, Any]:
    """Return the reading options for the outcomes, their follow-up and the prediction time."""
    free = [n for n in sample.text.columns if n not in {*layout.columns.values(), *sample.unnamed}]
    constant = [name for name in free if name not in layout.varying]
    outcomes = list_outcome_columns(sample, free)
    static = [name for name in outcomes if name in constant]
    options: dict[str, Any] = {"time_unit": layout.time and sample.infer_time_unit(layout.time)}
    if entry := layout.time and _find_entry(sample, layout, constant):
        options["entry"] = entry
    for event in static:
        if follow_up := _find_follow_up(sample, layout, event, constant):
            options["time_unit"] = options["time_unit"] or sample.infer_time_unit(follow_up)
            options |= _find_start(sample, layout, follow_up, constant)
            options |= {"follow_up": follow_up, "event": event}
            break
    else:
        options["outcomes"] = outcomes
    if static and layout.time:
        options["prediction_time"] = _choose_prediction_time(sample, layout, options)
    return options


def list_paired_times(sample: Sample, event: str, names: list[str]) -> list[str]:
    """Return the columns that are named as the time of `event`: agedem for dem, os_time for os."""
    if sample.kinds[event] not in NUMERIC_KINDS and not select_matching(_EVENT_AFFIX, [event]):
        return []
    stem = re.sub(_EVENT_AFFIX, "", split_words(event)).strip()
    if len(stem) < 2:
        return []
    pattern = rf"^{_TIME_AFFIX} ?{re.escape(stem)}$|^{re.escape(stem)} ?{_TIME_AFFIX}$"
    matches = sample.select_kinds(["number", "date"], select_matching(pattern, names))
    if not matches:
        return []
    # A time that only one class has, as smoking_years beside smoking, is no follow-up.
    counts = sample.text.drop_nulls(event).group_by(event).agg(pl.col(matches).n_unique())
    return [name for name in matches if (counts[name] > 2).sum() >= 2]


def _find_follow_up(
    sample: Sample, layout: TableLayout, event: str, constant: list[str]
) -> str | None:
    times = [n for n in sample.select_kinds(["number", "date"], constant) if n != event]
    candidates = list_paired_times(sample, event, times) or rank_by_name(FOLLOW_UP_PATTERNS, times)
    if select_matching(r"^cnsr$", [event]):
        candidates = [*select_matching(r"^aval$", times), *candidates]
    for name in candidates:
        if _can_end_follow_up(sample, layout, name, constant):
            return name
    return None


def _can_end_follow_up(sample: Sample, layout: TableLayout, name: str, constant: list[str]) -> bool:
    """Return whether a column is on the rows' time scale, and ends after the records start."""
    ends = sample.aggregate(layout.id, pl.col(name).max()).to_series()
    if ends.count() < 0.8 * len(ends) or ends.n_unique() <= 2:
        return False
    is_date = sample.kinds[name] == "date"
    if not is_date and ((ends < 0).sum() > 0.05 * len(ends) or ends.is_between(1900, 2100).all()):
        return False
    if layout.time is None:
        return not is_date or bool(_find_start(sample, layout, name, constant))
    if sample.kinds[layout.time] == "date" and not is_date:
        return True
    units = {sample.infer_time_unit(column) for column in (name, layout.time)}
    if sample.kinds[layout.time] == "elapsed time":
        units.add("hours")
    if len(units - {None}) > 1 or is_date != (sample.kinds[layout.time] == "date"):
        return False
    starts = sample.aggregate(layout.id, pl.col(layout.time).min()).to_series()
    return (ends >= starts).sum() >= 0.7 * ends.count()


def _find_start(
    sample: Sample, layout: TableLayout, follow_up: str, constant: list[str]
) -> dict[str, str]:
    """Return the `origin` or `entry` of a table with no time column, if `follow_up` needs one."""
    if layout.time:
        return {}
    kind = sample.kinds[follow_up]
    starts = sample.select_kinds([kind], select_matching(_START, constant))
    for name in starts:
        is_earlier = sample.numbers[name] <= sample.numbers[follow_up]
        if name == follow_up or is_earlier.sum() < 0.95 * len(is_earlier):
            continue
        if kind == "date":
            return {"origin": name}
        are_ages = len(select_matching(r"^age|age$", [name, follow_up])) == 2
        if are_ages or select_matching(r"^(entry|enter|t? ?start)( time)?$", [name]):
            return {"entry": name}
    return {}


def _find_entry(sample: Sample, layout: TableLayout, constant: list[str]) -> str | None:
    """Return the column that says when a record entered, on a time scale such as age."""
    time = str(layout.time)
    is_age = bool(select_matching(r"^age|age$", [time]))
    names = select_matching(_START + r"|\bbl$| 0$", sample.select_kinds(["number"], constant))
    for name in select_matching(r"^age|age$" if is_age else r"^entry( time)?$", names):
        times = sample.aggregate(layout.id, pl.col(name, time).min())
        if (times[name] <= times[time] + 1e-6).sum() >= 0.95 * len(times):
            return name
    return None


def _choose_prediction_time(
    sample: Sample, layout: TableLayout, options: dict[str, Any]
) -> float | None:
    """Return a landmark, unless all the records end together and no event needs one."""
    time, follow_up = str(layout.time), options.get("follow_up")
    is_measured = pl.col(layout.value or time).is_not_null()
    if layout.value and sample.kinds[layout.value] != "number":
        is_measured = pl.col(time).is_not_null()
    is_dated = sample.kinds[time] == "date"
    origin = pl.col(time).min() if is_dated else pl.lit(0)
    start, end = pl.col(time).min() - origin, pl.col(time).filter(is_measured).max() - origin
    if follow_up:
        end = pl.col(follow_up).max() - (origin if sample.kinds[follow_up] == "date" else 0)
    spans = sample.aggregate(layout.id, start.alias("start"), end.alias("end")).drop_nulls()
    spans = spans.filter(pl.col("end") >= pl.col("start"))
    # The sample may stop inside its last record.
    if spans.is_empty() or (not follow_up and spans["end"].head(-1).n_unique() <= 1):
        return None
    starts, ends = spans["start"].to_numpy(), spans["end"].to_numpy()
    if follow_up:
        # A record must outlast the prediction time, and rows after the last one add nothing.
        last = sample.aggregate(layout.id, pl.col(time).max() - origin).to_series().max()
        ends = (ends - 1e-6 * abs(ends)).clip(starts, last)
    landmark = float(f"{propose_prediction_time(starts, ends)[0]:.6g}")
    return int(landmark) if landmark.is_integer() else landmark
