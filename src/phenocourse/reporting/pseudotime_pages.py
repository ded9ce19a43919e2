"""The sections of a Pseudotime model's report."""

from collections.abc import Iterator
from functools import partial

import polars as pl

from phenocourse.evaluation.pseudotime import CORRELATION
from phenocourse.evaluation.wording import estimate, score
from phenocourse.reporting.blocks import Block, Group, Plot, Section, Table, Text
from phenocourse.reporting.context import Context, data_words
from phenocourse.reporting.families import FamilyPages, family_pages
from phenocourse.reporting.plots.pseudotime import pseudotime_tree, pseudotime_trend, tree_frame
from phenocourse.staging.pseudotime.estimator import Pseudotime
from phenocourse.staging.pseudotime.result import STABLE

_MOST_LISTED, _MOST_DRAWN = 20, 6
_METHODS = {
    "principal": "a consensus of smoothed spanning trees",
    "monocle": "Monocle's spanning tree of the samples",
}


@family_pages.register
def _(model: Pseudotime, context: Context) -> FamilyPages:
    results = [Section("The path", [*_path(model, context), *_scores(context)])]
    if model.params_["test_features"]:
        results.append(Section("Features along the path", list(_features(model, context))))
    description = f"Pseudotime, along {_METHODS[model.params_['method']]}"
    return FamilyPages(description, list(_findings(model)), results)


def _findings(model: Pseudotime) -> Iterator[Block]:
    yield Text("The path", "heading")
    # A doubtful fit's message is a warning above already.
    if model.result_.status == "converged":
        yield Text(model.result_.message)
    if model.params_["test_features"]:
        changes = model.changing_features()["changes"].drop_nulls()
        yield Text(
            f"{changes.sum():,} of {len(changes):,} tested features change along it, at a false "
            f"discovery rate of {model.params_['false_discovery_rate']:g}."
        )
    yield Text(
        "Pseudotime orders samples by likeness. It is no duration, and it does not show that "
        "anyone moves along the path: a batch or a mixture of kinds can give one too.",
        "note",
    )


def _path(model: Pseudotime, context: Context) -> Iterator[Block]:
    caption = "The saved curve, seen from its widest side. No sample is drawn."
    yield Plot("tree", caption, partial(pseudotime_tree, model), tree_frame(model), (5.2, 3.8))
    branches = model.branches()
    placed = model.predict(context.cohort).with_columns(person=pl.Series(context.cohort.persons))
    members = [placed.filter(branch=branch) for branch in branches["branch"]]
    members.append(placed.filter(pl.col("branch").is_null()))
    counts, is_rounded = context.privacy.parts(
        [len(own) for own in members], [own["person"].n_unique() for own in members]
    )
    rows = [
        [
            str(branch),
            str(parent or "the start"),
            f"{start:.2f} to {end:.2f}",
            context.privacy.text(count, is_rounded),
        ]
        for (branch, parent, start, end), count in zip(branches.rows(), counts[:-1], strict=True)
    ]
    note = f"Records of {data_words(context.data)}, each at its last row."
    header = ["Branch", "Follows", "Pseudotime", "Records"]
    yield Table("branches", "Branches", header, rows, labels=2, note=note)
    if not len(summary := model.stability_summary()):
        yield Text("Stability was not measured: the model was fitted with no refits.", "note")
        return
    note = (
        f"Medians of {len(model.stability())} refits to resampled people, each compared with the "
        f"model on those that it left out. 1 is full agreement; under {STABLE}, the order is "
        "doubtful."
    )
    rows = [[name, score(value, 2), score(low, 2)] for name, value, low in summary.rows()]
    header = ["Measure", "Value", "10th percentile"]
    yield Table("path-stability", "Stability", header, rows, summary, note=note)


def _scores(context: Context) -> Iterator[Block]:
    lines = [line for line in context.evaluation.lines("pseudotime") if line["value"] is not None]
    rows = [
        [
            f"Rank correlation with {line['variable']}"
            if line["measure"] == CORRELATION
            else line["measure"],
            estimate(line, "value"),
            *(
                estimate(line, name) if line["measure"] == CORRELATION else ""
                for name in ("first_component", "difference")
            ),
        ]
        for line in lines
    ]
    if rows:
        note = (
            "Correlations are of each record's first row. One with the column that chose the root "
            "owes its sign to that choice. The first principal component is that of the training "
            "data, signed to rise along the path. For R², half of the features place a sample, "
            "and the curve guesses the rest; the training means score 0."
        )
        caption = f"Scores on {data_words(context.evaluation.data)}"
        header = ["Measure", "Estimate (95% interval)", "First component alone", "Difference"]
        frame = pl.DataFrame(lines)
        yield Table("path-scores", caption, header, rows, frame, note=note)


def _features(model: Pseudotime, context: Context) -> Iterator[Block]:
    tests = model.changing_features()
    if not len(changing := tests.filter("changes")):
        yield Text("No feature was shown to change along the path.")
        return
    rows = [
        [name, score(correlation, 2), score(explained, 2), f"{q:.2g}" if q > 1e-6 else "<1e-06"]
        for name, correlation, explained, _, q, _ in changing.head(_MOST_LISTED).rows()
    ]
    note = (
        "In the training data. Each feature was tested on an order that was made from other "
        "features, by a spline and a slope for each branch, on ranks."
    )
    caption = f"The clearest {len(rows)} of {len(changing):,} features that change"
    header = ["Feature", "Rank correlation", "Share explained", "q-value"]
    yield Table("changing-features", caption, header, rows, tests, note=note)
    trends = context.privacy.shown(
        model.trends(context.cohort, changing["feature"][:_MOST_DRAWN].to_list())
    )
    drawn = [
        Plot(
            f"trend-{context.names(name)}",
            "",
            partial(pseudotime_trend, own, name),
            own,
            (4.4, 2.9),
        )
        for (name,), own in trends.group_by("feature", maintain_order=True)
    ]
    if drawn:
        words = (
            f"Means in {data_words(context.data)}, with two standard errors, and branches "
            "coloured as in the path. These features helped to place the samples, so their "
            "curves look cleaner than the tests above allow."
        )
        yield from (Text(words, "note"), Group("row", drawn))
