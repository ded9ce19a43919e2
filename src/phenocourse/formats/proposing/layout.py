"""The columns that lay a table out: id, person, time, and a long table's feature and value."""

from dataclasses import dataclass, replace

import polars as pl

from phenocourse.formats.proposing.sample import Sample, rank_by_name, select_matching

_ID_SUFFIX = r" ?(id|no|nr|num|number|code|key)?$"
_PERSON_ID = [
    r"^usubjid$",
    r"^(unique ?)?(patient|pat|pt|subject|subj|participant|person|record|case|pid)" + _ID_SUFFIX,
    r"^(id|rid|eid|mrn|num|seqn)$",
]
_STAY_ID = r"(stay|hadm|admission|encounter|episode) ?(id|no|nr|num|number)$|^(stay|encounter)$"
_OTHER_ID = r"\bid$"
_NOT_A_RECORD_ID = (
    r"\b(site|cent(er|re)|hospital|ward|provider|caregiver|item|concept|test|lab|row|visit|event)\b"
)
_TIME_WORD = r"(time|minute|min|hour|day|week|month|year)s?"
# In order of preference. A study day is SDTM's --DY or ADaM's ADY.
_ELAPSED_TIME = [
    r"^(?!body)(\w\w|a)dy$|^(\w\w|a)stdy$|^iculos$",
    rf"^((study|visit|obs|test|fu|follow up|elapsed) ?)?{_TIME_WORD}"
    r"( bl| in \w+| (since|from) .*)?$",
    rf"^time {_TIME_WORD}$|^t$|offset$",
]
_WEAK_TIME = [
    r"^t? ?start$",
    r"^age\b|\bage$",
    rf"\b{_TIME_WORD}\b|^visitdy$",
    r"^a?(visit|wave|cycle|session|occasion|period|round) ?(n|no|nr|num|number)?$",
]
_NOT_A_ROW_TIME = (
    r"birth|\bdob\b|brthdt|updat|stamp$(?<!timestamp)(?<!time stamp)|store|export|creat|revis"
    r"|\b(end|stop)|en(dtc|dy|dt)$|redcap repeat"
)
_FEATURE = [
    r"^(\w\wtestcd|paramcd)$",
    r"feature|test|param|variable|analyte|measure|\b(lab|item)|concept|(?<!vis)code|decod$|term$",
    r"name",
]
_NOT_A_FEATURE_NAME = r"redcap|^a?vis|unit|uom|(or|st)res|(first|last|sur) ?name|comment|site"
_VALUE = [
    r"stresn$|^aval$|value ?(num|as number)|numeric value",
    r"orres$",
    r"value|result|amount|^conc(entration)?$",
]
_MIN_ORDERED_FRACTION = 0.9
_MIN_STEP_COUNT = 10


@dataclass(frozen=True)
class TableLayout:
    """`varying` are the columns that change inside some record."""

    id: str
    person: str | None
    varying: list[str]
    time: str | None = None
    feature: str | None = None
    value: str | None = None

    @property
    def columns(self) -> dict[str, str]:
        """The columns that have a role, by reading option."""
        roles = ("id", "person", "time", "feature", "value")
        return {role: getattr(self, role) for role in roles if getattr(self, role)}


def infer_layouts(sample: Sample) -> list[TableLayout]:
    """Return the layouts that the table may have, the likeliest first; none if it has no id."""
    if (ids := _infer_ids(sample)) is None:
        return []
    layout = TableLayout(*ids, sample.list_varying(ids[0]))
    if not layout.varying:
        return [layout]
    long = _infer_long_columns(sample, layout)
    if long and (times := _rank_times(sample, long)):
        repeats = sample.text.select(long.id, times[0]).is_duplicated().mean()
        if rank_by_name(_VALUE, [long.value or ""]) or not long.value or repeats > 0.2:  # type: ignore[operator]
            return [replace(long, time=time) for time in times]
    layouts = [replace(layout, time=time) for time in _rank_times(sample, layout)]
    return layouts or _list_baseline_layouts(sample, layout) or [long or layout]


def _list_baseline_layouts(sample: Sample, layout: TableLayout) -> list[TableLayout]:
    """Return layouts that read each record's one dated row, where its other rows have no time."""
    record_count = sample.count_distinct(layout.id)
    dates = [
        name
        for name in sample.select_kinds(["date"], sample.text.columns)
        if not select_matching(_NOT_A_ROW_TIME, [name])
        and 0.8 * record_count <= sample.text[name].count() <= record_count
    ]
    return [replace(layout, time=name, varying=[]) for name in dates]


def list_time_columns(sample: Sample, layout: TableLayout) -> list[str]:
    """Return the other columns that tell the time, and so are no measurements."""
    numeric = sample.select_kinds(["number"], layout.varying)
    if layout.time is None or not numeric:
        return []
    named = rank_by_name([*_ELAPSED_TIME, *_WEAK_TIME, r"^t? ?(stop|end)$|seq$"], numeric)
    ordered = sample.numbers.with_columns(sample.text[layout.id]).sort(layout.id, layout.time)
    steps = ordered.select(pl.col(*{*numeric, layout.time}).diff().over(layout.id))
    steps = steps.filter(pl.col(layout.time) > 0)

    def tells_time(name: str) -> bool:
        slopes = (steps[name] / steps[layout.time or ""]).drop_nulls()
        if name in named:
            return (slopes >= 0).sum() >= _MIN_ORDERED_FRACTION * len(slopes)
        # Such as a countdown to the event, whatever its name.
        if len(slopes) < _MIN_STEP_COUNT or not (slope := slopes.median()):
            return False
        return ((slopes / slope - 1).abs() < 0.05).sum() >= _MIN_ORDERED_FRACTION * len(slopes)

    return list(filter(tells_time, numeric))


def _infer_ids(sample: Sample) -> tuple[str, str | None] | None:
    """Return the record's id and, if a person can have several records, the person's."""
    text = sample.text
    candidates = [
        name
        for name in sample.select_kinds(["number", "text", "code"], text.columns)
        if text[name].count() >= 0.9 * len(text) and not (sample.numbers[name] % 1 > 0).any()
    ]
    if select_matching(r"^redcap ", text.columns):
        return text.columns[0], None
    plausible = [n for n in candidates if not select_matching(_NOT_A_RECORD_ID, [n])]
    stays = sorted(select_matching(_STAY_ID, candidates), key=sample.count_distinct, reverse=True)
    people = rank_by_name([*_PERSON_ID, _OTHER_ID], [n for n in plausible if n not in stays])
    # A study's id is constant, and a row's id is unique.
    people.sort(key=lambda name: not 1 < sample.count_distinct(name) < len(text))
    person = next(iter(people), None)
    if stays and not person:
        return stays[0], None
    if stays and person and sample.count_distinct(stays[0]) > sample.count_distinct(person):
        by_person = TableLayout(person, None, sample.list_varying(person))
        is_encounter = select_matching("encounter", stays[:1]) and text[stays[0]].is_unique().all()
        are_visits = is_encounter and _rank_times(sample, by_person)
        return (person, None) if are_visits else (stays[0], person)
    if person:
        return person, None
    named = [name for name in plausible if name not in sample.unnamed]
    for name in sorted(named, key=sample.count_distinct, reverse=True):
        if _groups_time_series(sample, name, is_first_column=name == named[0]):
            return name, None
    first = text.columns[0]
    if first in candidates and not rank_by_name(_ELAPSED_TIME + _WEAK_TIME, [first]):
        layout = TableLayout(first, None, sample.list_varying(first))
        is_key = first in plausible and select_matching("|".join(_FEATURE + _VALUE), layout.varying)
        if not layout.varying or is_key:
            return first, None
    return None


def _groups_time_series(sample: Sample, name: str, is_first_column: bool) -> bool:
    """Return whether a column with no telling name has a series of rows for each of its values.

    Those rows are adjacent and in order of time or, in the first column, mostly start together.
    """
    cells, count = sample.text[name], sample.count_distinct(name)
    is_adjacent = count == cells.rle_id().n_unique()
    if not (2 < count <= len(cells) / 2 and (is_adjacent or is_first_column)):
        return False
    times = _rank_times(sample, TableLayout(name, None, sample.list_varying(name)))
    if not times or sample.text.select(name, times[0]).n_unique() < 0.9 * len(cells):
        return False
    if is_adjacent:
        return _measure_order(sample, [name], times[0]) >= _MIN_ORDERED_FRACTION
    starts = sample.aggregate(name, pl.col(times[0]).min()).to_series()
    return 2 * (starts == starts.min()).sum() > len(starts)


def _infer_long_columns(sample: Sample, layout: TableLayout) -> TableLayout | None:
    varying = [n for n in layout.varying if not select_matching(r"^redcap|complete$", [n])]
    values = rank_by_name(_VALUE, varying)
    values = [
        name for name in values if not select_matching(r"(offset|time|date|id|units?|uom)$", [name])
    ]
    values = sample.select_kinds(["number"], values) or values
    others = [
        n for n in varying if n not in values and not select_matching(_NOT_A_FEATURE_NAME, [n])
    ]
    words = sample.select_kinds(["text", "code"], others)
    numbers = sample.select_kinds(["number"], others)
    codes = select_matching(r"(item|concept|test|lab|param\w*|variable) ?id$|code$", numbers)
    times = rank_by_name(_ELAPSED_TIME + _WEAK_TIME, numbers)
    measured = [
        n for n in numbers if n not in codes + times and not select_matching(r"\bid$|seq$", [n])
    ]
    features = rank_by_name(_FEATURE, words) + codes + words
    if not features or (not values and len(measured) > 1):
        return None
    return replace(layout, feature=features[0], value=next(iter(values + measured), None))


def _measure_order(sample: Sample, keys: list[str], name: str) -> float:
    """Return the fraction of a column's steps inside a series that go in its main direction."""
    frame = sample.text.select(keys).with_columns(sample.numbers[name])
    steps = frame.select(pl.col(name).diff().over(keys)).to_series().drop_nulls()
    rises, falls = int((steps > 0).sum()), int((steps < 0).sum())
    return max(rises, falls) / max(rises + falls, 1)


def _rank_times(sample: Sample, layout: TableLayout) -> list[str]:
    """Return the columns that can be the time of a row, by name, order and resolution."""
    free = [name for name in layout.varying if name not in layout.columns.values()]
    free = [name for name in free if not select_matching(_NOT_A_ROW_TIME, [name])]
    numbers = sample.select_kinds(["number"], free)
    stamps = sample.select_kinds(["date", "elapsed time"], free)
    keys = [layout.id, *filter(None, [layout.feature])]
    strong = rank_by_name(_ELAPSED_TIME, numbers) + stamps
    weak = [name for name in rank_by_name(_WEAK_TIME, numbers) if name not in strong]
    is_ordered = {
        name: name in stamps or _measure_order(sample, keys, name) >= _MIN_ORDERED_FRACTION
        for name in numbers + stamps
    }
    if any(is_ordered[name] for name in strong + weak):
        # Such as a prothrombin time, or the hour of the day. Dates say nothing of the rows' order.
        weak = [name for name in weak if is_ordered[name]]
        if any(_measure_order(sample, keys, n) >= _MIN_ORDERED_FRACTION for n in strong + weak):
            strong = [name for name in strong if is_ordered[name]]
    times = strong + weak
    if not times and len(sample.text) - sample.count_distinct(layout.id) >= _MIN_STEP_COUNT:
        times = [
            name
            for name in numbers
            if _measure_order(sample, keys, name) == 1
            and not sample.text.select(*keys, name).is_duplicated().any()
            and not select_matching(r"\bid$|seq$", [name])
            and name not in sample.unnamed
        ]
    # A coarse column, such as the year beside a date, gives many rows the same time.
    counts = {name: sample.text.select(*keys, name).drop_nulls().n_unique() for name in times}
    return sorted(times, key=lambda name: counts[name] < 0.8 * max(counts.values()))
