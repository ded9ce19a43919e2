"""The features and covariates to propose: measurements that can't reveal an outcome."""

import re
from typing import Any

import numpy as np
import polars as pl

from phenocourse.formats.giveaways import giving_away
from phenocourse.formats.proposing.design import (
    FOLLOW_UP_PATTERNS,
    OUTCOME_PATTERNS,
    list_outcome_columns,
    list_paired_times,
)
from phenocourse.formats.proposing.layout import TableLayout, list_time_columns
from phenocourse.formats.proposing.sample import (
    NUMERIC_KINDS,
    Sample,
    rank_by_name,
    select_matching,
    split_words,
)

_COVARIATE = r"^(age|sex|male|female)$|gender$|^age (bl|(at )?(baseline|admission|entry)|years)$"
_ADMINISTRATIVE = (
    r"^redcap|complete$|\bid$|(site|subj|study|pt|stay|hospital|ward|^r)id$|seq$|phone"
    r"|^(site|cent(er|re)|inst|hospital)$|^(row|index|fold|split)\b|\b(zip|npi|mrn)\b"
)
_AFTER_BASELINE = (
    r"^off ?(trt|treat|study)|discontinu|withdr|drop ?out|^complet|\b(final|last|post)\b|cause"
    r"|discharge|\b(fu|at (month|week|day|year)|m|month|wk|week|yr|year) [1-9]\d*$"
    r"| [1-9]\d* (m|mo|months?|y)$"
)
_MAX_LISTED_FEATURES = 100
_MIN_RECORD_COUNT = 30
_REVEALING_RANK_CORRELATION = 0.95
_REVEALING_P_VALUE = 1e-6


def infer_inputs(
    sample: Sample, layout: TableLayout, design: dict[str, Any]
) -> tuple[dict[str, Any], list[str]]:
    """Return the options that name the inputs, and the columns that could reveal an outcome."""
    outcomes = [*filter(None, [design.get("event")]), *(design.get("outcomes") or [])]
    roles = [design.get(role) for role in ("follow_up", "entry", "origin")]
    taken = {*layout.columns.values(), *sample.unnamed, *outcomes, *roles}
    free = [n for n in sample.text.columns if n not in taken and sample.kinds[n] != "empty"]
    covariates = [name for name in select_matching(_COVARIATE, free) if name not in layout.varying]
    if layout.feature:
        features, revealing = _screen_long_features(sample, layout, outcomes)
        return {"features": features, "covariates": covariates}, revealing
    excluded = {*covariates, *select_matching(_ADMINISTRATIVE, free)}
    excluded.update(list_time_columns(sample, layout), _list_position_flags(sample, layout))
    numeric = [name for name in sample.select_kinds(NUMERIC_KINDS, free) if name not in excluded]
    numeric = [name for name in numeric if name in layout.varying] or numeric
    if layout.time and not layout.varying:
        undated = sample.text.filter(sample.text[layout.time].is_null())
        numeric = [name for name in numeric if not undated[name].count()]
    revealing = _list_revealing(sample, layout, numeric, outcomes, design.get("follow_up"))
    features = [name for name in numeric if name not in revealing]
    return {"features": features, "covariates": covariates}, revealing


def _screen_long_features(
    sample: Sample, layout: TableLayout, outcomes: list[str]
) -> tuple[list[str], list[str]]:
    """List a long table's features only if some must go: outcomes, or a copy of the id."""
    # 'Na' is sodium here, and no blank.
    cells = sample.table.text(str(layout.feature), blanks=[""])
    names = cells.drop_nulls().unique(maintain_order=True).to_list()
    revealing = list(filter(giving_away(outcomes), names)) if outcomes else []
    ids = [name for name in names if split_words(name) == split_words(layout.id)]
    features = [name for name in names if name not in revealing + ids]
    if len(features) == len(names) or len(features) > _MAX_LISTED_FEATURES:
        return [], []
    return features, revealing


def _list_position_flags(sample: Sample, layout: TableLayout) -> list[str]:
    """Return the columns that only mark each record's first row, or its last."""
    ids = sample.text[layout.id]
    if not layout.varying or len(ids) < _MIN_RECORD_COUNT:
        return []
    marks = [ids.is_first_distinct().cast(pl.Float64), ids.is_last_distinct().cast(pl.Float64)]
    return [name for name in layout.varying if any(map(sample.numbers[name].equals, marks))]


def _list_revealing(
    sample: Sample,
    layout: TableLayout,
    names: list[str],
    outcomes: list[str],
    follow_up: str | None,
) -> list[str]:
    """Return the `names` that tell how a record ended, by their words or by their values."""
    constant = [name for name in names if name not in layout.varying]
    revealing = {*list_outcome_columns(sample, sample.text.columns)}
    revealing.update(*[list_paired_times(sample, name, names) for name in revealing])
    if not outcomes:
        return [name for name in names if name in revealing]
    revealing.update(
        rank_by_name(OUTCOME_PATTERNS[:2], names), filter(giving_away(outcomes), names)
    )
    revealing.update(rank_by_name([*FOLLOW_UP_PATTERNS, _AFTER_BASELINE], constant))
    for outcome in outcomes:
        stem = re.escape(split_words(outcome))
        revealing.update(select_matching(rf"\b{stem}\b|^(age|time){stem}$", names))
    revealing.update(_list_repeated_measures(constant))
    targets = [name for name in (*outcomes, follow_up) if name and name not in layout.varying]
    first_rows = sample.text.select(pl.col(layout.id).is_first_distinct()).to_series()
    text, numbers = sample.text.filter(first_rows), sample.numbers.filter(first_rows)
    for target in targets if len(text) >= _MIN_RECORD_COUNT else []:
        labels = numbers[target] if numbers[target].count() else text[target].rank("dense")
        revealing.update(name for name in constant if _is_copy(numbers[name], labels))
        if target != follow_up:
            revealing.update(n for n in constant if _is_missing_by_class(numbers[n], labels))
    # Such as a flag for who has the later measurement.
    for mask in (numbers[name].is_null() for name in revealing.copy() if numbers[name].has_nulls()):
        if len(mask) >= _MIN_RECORD_COUNT:
            revealing.update(name for name in constant if _is_copy(numbers[name], mask))
    return [name for name in names if name in revealing]


def _list_repeated_measures(names: list[str]) -> list[str]:
    """Return the later measurements beside a baseline one: cd420 beside cd40, hb_6 beside hb_0."""
    stems = {match[1] for n in names if (match := re.fullmatch(r"(?i)(.{2,}?)(0|bl|baseline)", n))}
    return [
        name
        for stem in stems
        for name in names
        # REDCap numbers the options of a checkbox after three underscores.
        if re.fullmatch(rf"{re.escape(stem)}[a-zA-Z]?[1-9]\d*[a-z]*", name) and "___" not in name
    ]


def _is_copy(values: pl.Series, labels: pl.Series) -> bool:
    """Return whether `values` order the records almost exactly as `labels` do, or in reverse."""
    pairs = pl.DataFrame({"value": values, "label": labels.cast(pl.Float64)}).drop_nulls()
    if len(pairs) < _MIN_RECORD_COUNT or min(column.n_unique() for column in pairs) < 2:
        return False
    ranks = pairs.select(pl.all().rank()).to_numpy()
    # Ties bound the correlation, so it is taken relative to that of a perfect order.
    bound = np.corrcoef(np.sort(ranks, axis=0).T)[0, 1]
    correlation = np.corrcoef(ranks.T)[0, 1]
    return bool(bound > 0.5 and abs(correlation) >= _REVEALING_RANK_CORRELATION * bound)


def _is_missing_by_class(values: pl.Series, labels: pl.Series) -> bool:
    """Return whether the outcome predicts which `values` are blank, by a chi-squared test."""
    from scipy.stats import chi2_contingency

    is_missing = values.is_null().filter(labels.is_not_null()).to_numpy()
    if is_missing.all() or not is_missing.any():
        return False
    classes = labels.drop_nulls().rank("dense").to_numpy().astype(int) - 1
    counts = np.array([np.bincount(classes, mask) for mask in (is_missing, ~is_missing)])
    rates = counts[0] / counts.sum(0)
    is_large = rates.max() > 2 * rates.min() or rates.max() - rates.min() > 0.15
    return bool(is_large and chi2_contingency(counts).pvalue < _REVEALING_P_VALUE)
