"""Passes over stored events that split compound values and blank missing-value codes."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl

from phenocourse.cohort.built import Ledger
from phenocourse.cohort.events import BLANK, COUNTED, Events, Key
from phenocourse.cohort.missing_codes import (
    MISSING_CODES,
    MissingCodePolicy,
    add_inferred_codes,
    match_missing_codes,
    may_have_codes,
)
from phenocourse.cohort.piles import Lines, Run
from phenocourse.cohort.schema import Variable
from phenocourse.files.compounds import SINGLE_NUMBERS, SPLIT_VALUES, find_compound
from phenocourse.files.names import fold, is_among


def split_compound_events(
    events: Events,
    line_counts: np.ndarray,
    categorical: Sequence[str],
    model_names: Collection[str],
    ledger: Ledger,
) -> dict[str, list[str]]:
    """Replace each event with a compound value by an event for each of its numbers.

    `line_counts` has the number of events of each key. Returns the names of the parts, by the
    folded name and code of each feature that was split.
    """
    keys = list(events.keys)
    if not model_names and not any(key.word not in (None, BLANK, COUNTED) for key in keys):
        return {}
    groups = defaultdict(list)
    for index, key in enumerate(keys):
        if key.word != COUNTED and line_counts[index]:
            groups[fold(key.code or key.name)].append(index)
    # The new key and value of each part of an old key; -1 for no part, and NaN for the old value.
    new_keys, new_values = np.full((len(keys), 3), -1, np.int32), np.full((len(keys), 3), np.nan)
    new_keys[:, 0] = np.arange(len(keys))
    part_names = {}
    for indices in groups.values():
        name, code, _, _ = keys[indices[0]]
        texts = [index for index in indices if keys[index].word]
        numbers = [index for index in indices if keys[index].word is None]
        if not texts and (not model_names or fold(name) in model_names):
            continue
        if is_among(name, categorical) or (code and is_among(code, categorical)):
            continue
        words = pl.Series([keys[index].word for index in texts], dtype=pl.String)
        number_count = int(line_counts[numbers].sum())
        compound = find_compound(name, words, line_counts[texts], number_count, model_names)
        if compound is None:
            continue
        parts = [
            Key(part, code and code + part.removeprefix(name), "", None)
            for part in compound.part_names
        ]
        matched = np.array(texts, int)[compound.matches(words)]
        ledger.note(SPLIT_VALUES, line_counts[matched].sum(), [name])
        if len(parts) > 1:
            ledger.note(SINGLE_NUMBERS, number_count)
            part_names[fold(name)] = part_names[fold(code or name)] = list(compound.part_names)
            for index in set(indices) - set(matched.tolist()):
                renamed = parts[0]._replace(word=keys[index].word or BLANK)
                new_keys[index, 0] = events.add_key(renamed)
                events.first_seen[renamed] = events.first_seen.get(keys[index], "")
        values = compound.split(words)[compound.matches(words)]
        for position, part in enumerate(parts):
            is_absent = np.isnan(values[:, position])
            blank_key, part_key = events.add_key(part._replace(word=BLANK)), events.add_key(part)
            new_keys[matched, position] = np.where(is_absent, blank_key, part_key)
            new_values[matched, position] = values[:, position]
    if (new_keys[:, 0] != np.arange(len(keys))).any():
        events.each(partial(_split_lines, new_keys, new_values), "Splitting")
    return part_names


def _split_lines(new_keys: np.ndarray, new_values: np.ndarray, lines: Lines) -> Lines:
    record, time, key, value = lines.read()
    row, position = np.nonzero(new_keys[key] >= 0)
    part_values = new_values[key[row], position]
    part_values = np.where(np.isnan(part_values), value[row], part_values)
    return Lines(record[row], time[row], new_keys[key[row], position], part_values)


def clean_numeric_events(
    events: Events,
    variables: Sequence[Variable],
    number_columns: np.ndarray,
    policy: MissingCodePolicy,
    ledger: Ledger,
) -> tuple[list[Variable], np.ndarray]:
    """Blank the events that hold a missing-value code, by giving them a new key at the end.

    `number_columns` has each key's index in `variables`, or -1 if its events hold no numbers.
    Returns the variables with their codes, and which of them have values other than 0 and 1.
    """
    size = len(variables)
    if (number_columns < 0).all():
        return list(variables), np.zeros(size, bool)
    ranges = np.array(list(events.results(partial(_find_ranges, len(number_columns)), "Typing")))
    minimum, maximum = np.full((2, size + 1), np.nan)
    np.fmin.at(minimum, number_columns, np.fmin.reduce(ranges[:, 0]))
    np.fmax.at(maximum, number_columns, np.fmax.reduce(ranges[:, 1]))
    codes = [policy.get_known_codes(v) if v.kind == "continuous" else [] for v in variables]
    is_suspect = may_have_codes(minimum, maximum)
    is_suspect[size] = False
    for column in np.flatnonzero(is_suspect).tolist():
        is_suspect[column] = policy.allows_inference(variables[column])
    if is_suspect.any():
        suspects = np.where(is_suspect[number_columns], number_columns, -1)
        job = partial(_count_records_by_value, suspects)
        values = pl.concat(events.store.results(job, events.parts(), "Typing"))
        for (index,), rows in values.group_by("column", "value").sum().group_by("column"):
            codes[index] = add_inferred_codes(variables[index].name, rows, codes[index])
    code_counts = np.zeros(size, int)
    if any(codes):
        for counts in events.results(partial(_count_codes, number_columns, codes), "Typing"):
            code_counts += counts
    if code_counts.any():
        blank_key = events.add_key(Key(MISSING_CODES, MISSING_CODES, "", BLANK))
        events.each(partial(_blank_codes, number_columns, codes, blank_key), "Cleaning")
        coded_names = [variables[column].name for column in np.flatnonzero(code_counts).tolist()]
        ledger.note(MISSING_CODES, code_counts.sum(), coded_names)
    has_other_values = ((minimum < 0) | (maximum > 1))[:size] & (code_counts == 0)
    if (~has_other_values & ~np.isnan(minimum[:size])).any():
        has_numbers = events.have_numbers()[: len(number_columns)]
        has_other_values[number_columns[has_numbers & (number_columns >= 0)]] = True
    return [
        replace(variable, missing_codes=tuple(column_codes)) if column_codes else variable
        for variable, column_codes in zip(variables, codes, strict=True)
    ], has_other_values


def _find_ranges(key_count: int, lines: Lines) -> np.ndarray:
    key, value = np.asarray(lines.key), np.asarray(lines.value)
    ranges = np.full((2, key_count), np.nan)
    np.fmin.at(ranges[0], key, value)
    np.fmax.at(ranges[1], key, value)
    return ranges


def _count_records_by_value(columns: np.ndarray, part: Run) -> pl.DataFrame:
    """Count the records with each value, for the keys whose entry in `columns` is set."""
    frames = [pl.DataFrame(schema={"column": pl.Int64, "record": pl.Int32, "value": pl.Float64})]
    for lines in part.slices():
        record, _, key, value = lines.take((columns >= 0).take(lines.key))
        frames.append(pl.DataFrame([columns[key], record, value], frames[0].schema, orient="col"))
    return pl.concat(frames).unique().group_by("column", "value").len()


def _find_codes(columns: np.ndarray, codes: list[list[float]], lines: Lines) -> np.ndarray:
    """Return the indices of the `lines` that hold one of their column's `codes`."""
    column, value = columns.take(lines.key), np.asarray(lines.value)
    indices = []
    for code in {code for column_codes in codes for code in column_codes}:
        has_code = np.array([*(code in column_codes for column_codes in codes), False])
        matches = np.flatnonzero(match_missing_codes(value, [code]))
        indices.append(matches[has_code[column[matches]]])
    return np.concatenate(indices)


def _count_codes(columns: np.ndarray, codes: list[list[float]], lines: Lines) -> np.ndarray:
    key = np.asarray(lines.key)[_find_codes(columns, codes, lines)]
    return np.bincount(columns[key], minlength=len(codes))


def _blank_codes(
    columns: np.ndarray, codes: list[list[float]], blank_key: int, lines: Lines
) -> Lines:
    key = np.array(lines.key)
    key[_find_codes(columns, codes, lines)] = blank_key
    return lines._replace(key=key)
