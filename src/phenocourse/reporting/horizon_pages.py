"""The lasso's sections: who has targets, which features predict, and scores over all horizons."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import polars as pl

from phenocourse.cohort.clock import duration_text
from phenocourse.evaluation import wording
from phenocourse.evaluation.horizons import METRICS, TABLE, horizons_text, verdict
from phenocourse.evaluation.targets import MODEL
from phenocourse.horizons.estimator import STILL_SEEN, FusedSparseGroupLasso
from phenocourse.horizons.stability import STABLE
from phenocourse.reporting.blocks import Block, Group, Plot, Section, Table, Text, Tiles
from phenocourse.reporting.context import Context, data_words, in_a_row, number
from phenocourse.reporting.families import FamilyPages, family_pages
from phenocourse.reporting.plots.horizons import stability_map, weight_map

_MOST_FEATURES = 20
_PREDICTORS = (
    "Each predictor is its latest value at baseline (for a count, its total), standardised on the "
    "training data, with wild values pulled in. Each category has a column."
)
_GAPS = (
    "A missing predictor is given its training mean. A missing target is left out of the error at "
    f"that horizon alone. {STILL_SEEN}"
)


@family_pages.register
def _(model: FusedSparseGroupLasso, context: Context) -> FamilyPages:
    scores = list(_scores(context))
    return FamilyPages(
        f"A fused sparse group lasso on {len(model.columns_):,} baseline columns",
        [Text("All horizons", "heading"), *_findings(model, context)],
        [
            Section("Horizons", [_targets(model, context), *scores]),
            Section("Predictors", list(_maps(model)), {"coefficients": _equation(model)}),
        ],
        [Section("Method", [Text(words) for words in _method(model)])],
        {
            "6b": "Everyone with a target at any horizon. Horizons counts those with none.",
            "9b": f"At baseline: {wording.some_of(model.columns_, 20)}.",
            "11": _GAPS,
            "12b": _PREDICTORS,
            "15": "The expected score at each horizon, among those still seen then.",
        },
    )


def _findings(model: FusedSparseGroupLasso, context: Context) -> Iterator[Block]:
    lines = [line for line in context.evaluation.lines(TABLE) if line["estimate"] is not None]
    if own := [line for line in lines if line["predictor"] == MODEL]:
        yield Tiles(
            [
                (
                    wording.score(line["estimate"]),
                    f"{METRICS[line['metric']]} over {horizons_text(line)}",
                    f"95% CI {wording.score(line['lower'])} to {wording.score(line['upper'])}"
                    * (line["lower"] is not None),
                )
                for line in own
            ]
        )
    for metric, name in METRICS.items():
        if rivals := [
            f"{line['predictor']} ({wording.score(line['estimate'])}), {verdict(line)}"
            for line in lines
            if line["predictor"] != MODEL and line["metric"] == metric
        ]:
            yield Text(f"{'; '.join(rivals)}.", lead=f"Against simpler models, by {name}:")
    words = f"The model uses {model.coef_.any(0).sum():,} of {len(model.columns_):,} columns."
    if model.stability_ is not None:
        stable = model.coefficients().filter(pl.col("stability") >= STABLE)["feature"]
        named = wording.some_of(stable.unique(maintain_order=True).to_list()) or "none"
        words += f" Selected in at least {STABLE:.0%} of random halves of the people: {named}."
    yield Text(words, lead="Predictors.")
    yield Text(STILL_SEEN, lead="Whom it is for.")
    if not model.preparation_.schedule:
        words = "A table can't show when a column was measured. Check that each predictor was known"
        yield Text(f"{words} at baseline.", "note")
    yield from (Text(note, "warning", "Check this.") for note in model.result_.notes)


def _targets(model: FusedSparseGroupLasso, context: Context) -> Table:
    persons, privacy = np.array(context.cohort.persons), context.privacy
    is_known = ~np.isnan(model.targets(context.cohort)[model.horizons_].to_numpy().astype(float))
    seen = [len(set(persons[own])) for own in (*is_known.T, is_known.any(1))]
    rows = []
    for name, count in zip([*model.horizons_, "Any horizon"], seen, strict=True):
        sides = [count, len(set(persons)) - count]
        shown, is_rounded = privacy.parts(sides, sides)
        rows.append([name, *(privacy.text(side, is_rounded) for side in shown)])
    caption = f"People in {data_words(context.data)}"
    return Table("targets", caption, ["Horizon", "With a target", "Without"], rows, note=STILL_SEEN)


def _scores(context: Context) -> Iterator[Table]:
    lines = [line for line in context.evaluation.lines(TABLE) if line["estimate"] is not None]
    rows = [
        [METRICS[line["metric"]], line["predictor"], wording.estimate(line)]
        + (["", ""] if line["predictor"] == MODEL else [wording.difference(line), verdict(line)])
        for line in lines
    ]
    if rows:
        yield Table(
            "across-horizons",
            f"Scores over {horizons_text(lines[0])} [{context.evaluation.data}]",
            ["Measure", "Predictor", "Score (95% CI)", "Model less this", "Verdict"],
            rows,
            context.evaluation.table(TABLE).drop("people", "with_no_target"),
            labels=2,
            note="nMSE is the squared error over each horizon's variance: 0 is perfect, and the "
            "mean scores 1. Weighted R is the correlation. Both weigh a horizon by its targets. "
            + context.evaluation.skipped.get("baselines", "").replace("Skipped", "Rivals skipped"),
        )


def _maps(model: FusedSparseGroupLasso) -> Iterator[Block]:
    horizons = len(model.horizons_)
    matters = (pl.col("coefficient") != 0) | (pl.col("stability") >= STABLE / 2)
    lines = model.coefficients().filter(matters.any().over("feature"))
    if lines.is_empty():
        yield Text("No feature was selected.")
        return
    shown = lines.head(_MOST_FEATURES * horizons)
    size = (min(2.2 + 0.55 * horizons, 6) + 0.6, 1.3 + 0.24 * len(shown) / horizons)
    plots = [Plot("weights", "Weights", partial(weight_map, shown), shown, size)]
    if model.stability_ is not None:
        plots.append(Plot("stability", "Stability", partial(stability_map, shown), shown, size))
    yield Group("row", plots)
    yield Text(
        f"The {_MOST_FEATURES} strongest are shown. "
        * (len(shown) < len(lines))
        + "These come from the training data. Weights are shrunk towards zero and towards each "
        "other, and are not causal effects. Features that go together share a weight, and can "
        "each look unstable. Stability is found at penalties of its own, usually higher. Fusion "
        "and grouping carry a feature to horizons at which it has no effect, so it says more "
        "about whether a feature matters than about when.",
        "note",
    )


def _equation(model: FusedSparseGroupLasso) -> pl.DataFrame:
    intercepts = {"horizon": model.horizons_, "coefficient": model.intercept_}
    first = pl.DataFrame({"feature": "(intercept)"} | intercepts)
    return pl.concat([first, model.coefficients()], how="diagonal")


def _method(model: FusedSparseGroupLasso) -> Iterator[str]:
    layout, params, unit = model.preparation_, model.params_, model.schema_.time_unit
    start = {"zero": "time zero", "first row": "each record's first row"}.get(layout.start)
    delay = f"{duration_text(layout.delay, unit)} after " * bool(layout.delay)
    yield f"Baseline is {delay}{start or 'the prediction time'}. {_PREDICTORS} {_GAPS}"
    if layout.schedule:
        windows = in_a_row([duration_text(window, unit) for window in layout.schedule.windows])
        yield (
            f"A target is {layout.marker} at the visit nearest to its horizon, within {windows} "
            "of it. No visit serves two horizons, and none at or before baseline serves any."
        )
    penalties = in_a_row([f"{name} {number(value)}" for name, value in model.penalties_.items()])
    chosen = in_a_row([name for name in model.penalties_ if params[name] is None])
    how = f"Cross-validation in {params['penalty_folds']} folds"
    yield (
        "The convex fused sparse group lasso (Zhou and others, KDD 2012) was fitted with the "
        f"penalties {penalties}, beside half the sum of squared errors."
        + f" {how} over the training people chose {chosen}."
        * bool(chosen)
    )
    if model.stability_ is not None:
        yield (
            f"It was fitted again to {params['halves']} random halves of the people, at penalties "
            "in those proportions that are too high for noise to select much. Stability is the "
            "highest share of the halves that selected a feature at a horizon."
        )
