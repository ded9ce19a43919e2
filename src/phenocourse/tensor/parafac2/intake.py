"""From a cohort to a fit's scaling and its records, without ever holding all the features."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from phenocourse.cohort import Cohort, lazy
from phenocourse.cohort.align import aligned, is_counted
from phenocourse.cohort.schema import Schema
from phenocourse.cohort.shard import Shard
from phenocourse.core.columns import AmountColumns, ScoreColumns
from phenocourse.core.features import Features, bounded_sample
from phenocourse.core.registry import Registered
from phenocourse.core.scores import FEWEST_RECORDS, HIGHEST_SCORE, Indicators, NormalScores
from phenocourse.errors import InputError, RankError
from phenocourse.running.devices import gpu_for
from phenocourse.running.parts import Parts
from phenocourse.tensor.parafac2.records import Here, Records
from phenocourse.tensor.parafac2.scaling import Scaling
from phenocourse.tensor.parafac2.slices import Slices
from phenocourse.tensor.parafac2.survey import Survey, common_variables, people_by_feature
from phenocourse.tensor.parafac2.terms import Terms

# A part of a cohort in memory holds this many shards' worth. Smaller ones would slow a sweep.
_SHARDS_A_PART = 4
# A descent holds about this many arrays with a row for each of a part's.
_COPIES = 10
_NOTHING_TO_FIT = (
    "There is nothing to fit: the values are all 0, missing or constant, or their features are "
    f"measured in under {FEWEST_RECORDS} records."
)


class Intake(NamedTuple):
    """`records` are those with any measurement, and `order` is a random one of them.

    `terms` has gained what the data tells. `telling` counts the records that are not all zeros.
    """

    scaling: Scaling
    terms: Terms
    records: Records
    order: np.ndarray
    typical: np.ndarray
    telling: int


def taken_in(
    cohort: Cohort, terms: Terms, prepares: bool, rank: int, device: str, rng: np.random.Generator
) -> Intake:
    raw = _shards(cohort, rank)
    features = _features(cohort, raw, prepares, rank, rng)
    layout = partial(aligned, source=cohort.schema, target=features.schema)
    shards = raw.lazy(partial(_laid_out, layout), raw.shared(Registered()))
    is_scored = isinstance(features.columns, ScoreColumns)
    scaling = Scaling(features, HIGHEST_SCORE * (is_scored and terms.non_negative))
    if terms.loss == "squared" and not prepares:
        scaling = replace(scaling, unit=_unit(max(shards.results(_largest))))
    # Under a shard's worth, the whole fit is shorter than the compiling.
    is_small = sum(source.cells for source in cohort.sources()) < lazy.SHARD_CELLS
    sliced = partial(_sliced, terms.loss, rank, "cpu" if device == "auto" and is_small else device)

    parts = shards.kept(sliced, shards.shared(scaling))
    survey = Survey.of(parts, terms.robust)
    if isinstance(features.columns, AmountColumns):
        is_rare = _is_rare(cohort, parts, survey)
        means = np.where(is_rare, np.nan, survey.means * scaling.unit)
        columns = replace(features.columns, means=means)
        scaling = replace(scaling, features=replace(features, columns=columns))
        if is_rare.any():
            del parts
            parts = shards.kept(sliced, shards.shared(scaling))
            survey = Survey.of(parts, terms.robust)

    counts = np.concatenate(survey.counts)
    squares = np.concatenate(survey.squares)[counts > 0]
    if not (total := float(squares.sum())):
        raise InputError(_NOTHING_TO_FIT)
    lengths = [own[n > 0] for own, n in zip(survey.lengths, survey.counts, strict=True) if n.any()]
    if not counts.all():
        parts = parts.take([n for n, own in enumerate(survey.counts) if own.any()]).kept(_measured)
    terms = replace(terms, usual_gap=survey.usual_gap)
    if terms.prior:
        terms = replace(terms, recorded=total / (total + terms.prior * (counts.sum() - total)))

    # A sample must hold something to fit, so records of zeros go last.
    order = rng.permutation(np.argsort(np.array(cohort.ids, str)[counts > 0]))
    order = order[np.argsort(squares[order] == 0, kind="stable")]
    records = Records(parts, lengths, total, survey.cells, survey.has_gaps)
    return Intake(scaling, terms, records, order, survey.typical, int(np.count_nonzero(squares)))


def _shards(cohort: Cohort, rank: int) -> Parts[Shard]:
    """The cut depends on the cohort alone, so the result can't depend on where it is fitted."""
    sources = [own for own in cohort.sources(_SHARDS_A_PART * lazy.SHARD_CELLS) if own.records]
    if not sources:
        raise InputError(_NOTHING_TO_FIT)
    if len(sources) == 1:
        return Here(sources[0]())
    starts = np.cumsum([0] + [source.records for source in sources[:-1]])
    rows = np.add.reduceat(np.maximum(cohort.lengths, rank), starts)
    return Parts.of(sources, 8 * (rows * rank * _COPIES + [source.cells for source in sources]))


def _features(
    cohort: Cohort, raw: Parts[Shard], prepares: bool, rank: int, rng: np.random.Generator
) -> Features:
    theirs = cohort.schema
    variables = common_variables(theirs.features, raw)
    schema = Schema(variables, step=theirs.step, time_unit=theirs.time_unit)
    indicators = Indicators(variables)
    if rank > (width := len(indicators.owners)):
        raise RankError(
            f"rank={rank} is above the number of features, {width}. Lower the rank to {width} or "
            "less."
        )
    if not prepares or is_counted(variables):
        return Features(schema, AmountColumns(indicators, prepares, np.zeros(width)))
    sample = aligned(bounded_sample(cohort, rng), theirs, schema)
    scores = NormalScores.fit(
        indicators.expand(sample.features), sample.offsets, sample.person_of_record
    )
    return Features(schema, ScoreColumns(indicators, scores))


def _is_rare(cohort: Cohort, parts: Parts[Slices], survey: Survey) -> np.ndarray:
    """V would give away the values of a feature that only a patient or two have."""
    having, people = survey.records_by_feature, len(set(persons := cohort.persons))
    if people < len(persons) and not cohort.is_sparse:
        ends = np.cumsum([len(own) for own in survey.counts])
        own = parts.each(np.split(np.array(persons, object), ends[:-1]))
        having = people_by_feature(parts, own, len(having))
    fewest = min(FEWEST_RECORDS, sum(map(np.count_nonzero, survey.counts)), people)
    return (having > 0) & (having < fewest)


def _laid_out(layout: Callable[[Shard], Shard], shard: Shard, _: Registered) -> Shard:
    return layout(shard)


def _sliced(loss: str, rank: int, device: str, shard: Shard, scaling: Scaling) -> Slices:
    scaling.features.check_values(shard, loss)
    slices = scaling.slices(shard, rank)
    return replace(slices, gpu=True) if gpu_for(device) else slices


def _measured(slices: Slices) -> Slices:
    if slices.counts.all():
        return slices
    return replace(slices.take(np.flatnonzero(slices.counts)), gpu=slices.gpu)


def _largest(shard: Shard) -> float:
    entries = shard.features.data if shard.is_sparse else shard.features
    return float(np.fmax.reduce(np.abs(entries[:: len(entries) // 1000 + 1]), axis=None, initial=0))


def _unit(largest: float) -> float:
    """1 for data of any usual size; otherwise a power of two near its largest values."""
    return 1.0 if largest == 0 or 1e-4 < largest < 1e8 else float(2.0 ** np.floor(np.log2(largest)))
