"""The opening section: what was found, in plain words."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from phenocourse.cohort.clock import duration_text
from phenocourse.evaluation import wording
from phenocourse.evaluation.layout import outline_of
from phenocourse.evaluation.overlap import HELD_OUT, TRAINING
from phenocourse.evaluation.wording import score
from phenocourse.reporting.blocks import Block, Section, Text, Tiles
from phenocourse.reporting.context import Context, in_a_row, percent

Line = Mapping[str, Any]


def findings(context: Context, of_the_family: Sequence[Block]) -> Section:
    evaluation = context.evaluation
    blocks: list[Block] = [
        Text(reason, "warning", lead) for lead, reason in wording.list_do_not_use(evaluation)
    ]
    blocks += [_standing(context), *_timing(context)]
    blocks += [
        Text(f"{reason}.", "note", context.privacy.text(count))
        for reason, count in evaluation.left_out.items()
    ]
    blocks += [Text(flag, "warning", "Check this.") for flag in evaluation.flags]
    if (
        context.model.result_.status != "converged"
        and context.model.result_.message not in evaluation.flags
    ):
        blocks.append(Text(context.model.result_.message, "warning", "Check this."))
    for outcome in context.outcomes:
        blocks += [Text(context.title(outcome), "heading"), *_outcome(context, outcome)]
    if evaluation.unlabelled:
        blocks.append(
            Text(f"No labels here, so not scored: {', '.join(evaluation.unlabelled)}.", "note")
        )
    return Section("Findings", [*blocks, *of_the_family])


def _standing(context: Context) -> Text:
    evaluation = context.evaluation
    size = wording.people(evaluation.people, context.privacy.least)
    if evaluation.records != evaluation.people and not context.privacy.is_small(evaluation.people):
        size += f" ({evaluation.records:,} records)"
    if evaluation.data == TRAINING:
        return Text(
            f"They come from the {size} that the model learnt from, so it will do worse on new "
            "patients. For scores to publish, test it on other people, or cross-validate "
            "(--folds 5).",
            "warning",
            "These scores flatter the model.",
        )
    if evaluation.data != HELD_OUT:
        return Text(
            f"The model was tested on {size}. This is not its training cohort, but some of them "
            "may be in it, which would flatter the scores. "
            + (
                "Give the records ids to check."
                if context.train is not None
                else "Give train (--train) to check."
            ),
            "warning",
            "Overlap with the training data is unchecked.",
        )
    how = f" ({evaluation.split})" if evaluation.split else ""
    if context.is_of_copies:
        return Text(
            f"The scores are of {size}, each scored by a copy of the model that had not seen "
            f"them{how}. The model itself was fitted to everyone."
        )
    return Text(f"The model was tested on {size} that it had not seen{how}.")


def _timing(context: Context) -> Iterator[Text]:
    schema, about = context.cohort.schema, context.evaluation.about.values()
    if all(own["dynamic"] for own in about):
        return
    if schema.design.prediction_time is not None:
        time = duration_text(schema.design.prediction_time, schema.time_unit)
        when = (
            f"{time} into the record"
            if schema.design.prediction_time
            else "at the start of the record"
        )
        yield Text(
            f"Each prediction is made {when}, from nothing later, for those still at risk then."
        )
    elif schema.design.per_record:
        yield Text(
            "Each prediction is made at the record's own prediction time, from nothing later."
        )
    elif context.cohort.lengths.max() > 1:
        shard = outline_of(context.cohort)
        shard = shard.take(np.flatnonzero(shard.lengths))
        ends = np.median(shard.times[shard.offsets[1:] - 1] - shard.times[shard.offsets[:-1]])
        usual = duration_text(float(f"{ends:.2g}"), schema.time_unit)
        span = f", which typically spans {usual}" * bool(ends)
        yield Text(f"Each prediction is made from all of the record{span}.")


def _outcome(context: Context, outcome: str) -> Iterator[Block]:
    evaluation, about = context.evaluation, context.evaluation.about[outcome]
    if outcome in evaluation.too_few:
        yield Text(
            wording.too_few(evaluation.outcomes[outcome], context.privacy.least),
            "warning",
            "Too few to score.",
        )
        return
    scores = {line["metric"]: line for line in evaluation.lines("scores", outcome)}

    def tile(metric: str, name: str = "", show: Any = score) -> tuple[str, str, str]:
        line = scores[metric]
        span = (
            ""
            if line["lower"] is None
            else f"95% CI {show(line['lower'])} to {show(line['upper'])}"
        )
        return show(line["estimate"]), name or wording.METRICS[metric], span

    if about["kind"] == "continuous":
        yield Tiles(
            [
                tile("r2"),
                tile("mae", "Typical error"),
                tile("calibration_slope", "Calibration slope"),
            ]
        )
        explained = scores["r2"]["estimate"] or 0
        gain = (
            f"explain {percent(explained)} of the variation in the outcome"
            if explained > 0
            else "do no better than the average would"
        )
        yield Text(
            f"Predictions miss by {score(scores['mae']['estimate'])} on average, and {gain}.",
            lead="Accuracy.",
        )
    else:
        had = "Times with the outcome" if about["dynamic"] else "Had the outcome"
        had = "Times followed by the outcome" if about["before_onset"] else had
        yield Tiles(
            [
                tile("prevalence", had, percent),
                tile("auroc"),
                tile("concordance", "Concordance") if "concordance" in scores else tile("auprc"),
                tile(
                    "observed_over_expected", "Observed / expected", lambda value: score(value, 2)
                ),
            ]
        )
        auroc = scores.get("auroc_within_sites", scores["auroc"])
        auroc = scores["auroc"] if auroc["estimate"] is None else auroc
        if (censored_count := about.get("censored")) is not None:
            yield Text(_describe_censoring(context, censored_count), lead="Follow-up.")
        is_useful = outcome not in evaluation.do_not_use
        yield Text(_ranking(auroc, about, is_useful), lead="Ranking.")
        if all_rows := wording.describe_all_rows(evaluation, outcome):
            excluded = context.privacy.text(about["rows_after_onset"])
            yield Text(
                f"The scores above leave out {excluded} rows, in which the outcome had begun or "
                f"its onset is unknown. With them, the model has {all_rows}",
                lead="On all rows.",
            )
        yield Text(_calibration(scores, is_useful), lead="Are the risks right?")
        if is_useful:
            yield from _in_use(context, outcome, scores["prevalence"]["estimate"])
    yield Text(_comparison(context, outcome), lead="Against ordinary models.")
    yield from _weakest(context, outcome, "r2" if about["kind"] == "continuous" else "auroc")


def _describe_censoring(context: Context, censored_count: int) -> str:
    if not censored_count:
        return "No record was censored before the horizon."
    return (
        f"Records censored before the horizon: {context.privacy.text(censored_count)}. They are "
        "taken to have stayed at risk, like the rest. If something ruled the outcome out for them, "
        "such as discharge alive, these risks are too high: code it as a competing event."
    )


def _ranking(auroc: Line, about: Line, is_useful: bool) -> str:
    if about["before_onset"]:
        pair = "two moments before any onset, of which only the first is followed by the outcome"
    elif about["dynamic"]:
        pair = "a moment with the outcome and one without"
    else:
        pair = "one patient who had the outcome and one who did not"
    pair += " at the same site" * (auroc["metric"] == "auroc_within_sites")
    doubt = "" if is_useful else " That may be no better than chance."
    return (
        f"Given {pair}, the model puts the first at higher risk {100 * auroc['estimate']:.0f} "
        f"times in 100; a coin would manage 50.{doubt}"
    )


def _side(line: Line) -> int | None:
    """Whether an interval lies above 1, below it, or around it."""
    if line["lower"] is None:
        return None
    return 1 if line["lower"] > 1 else -1 if line["upper"] < 1 else 0


def _calibration(scores: Mapping[str, Line], is_useful: bool) -> str:
    ratio, slope, observed = (
        scores["observed_over_expected"],
        scores["calibration_slope"],
        scores["prevalence"]["estimate"],
    )
    if not ratio["estimate"]:
        return "The model gave no risk above zero."
    level = {1: "so its risks run too low", -1: "so its risks run too high"}.get(
        _side(ratio) or 0, "a gap that chance can explain"
    )
    words = (
        f"The model expected {observed / ratio['estimate']:.1%} and {observed:.1%} was observed, "
        f"{level}."
    )
    if not is_useful or (side := _side(slope)) is None:
        return words
    spread = {
        1: "Its risks are too cautious, or too near the average",
        -1: "Its risks are too extreme, the high ones too high and the low ones too low",
        0: "There is no clear sign that its risks are too extreme or too cautious",
    }[side]
    figures = wording.estimate(slope, show=lambda value: score(value, 2))
    return f"{words} {spread}: the slope is {figures}, and 1 is ideal."


def _in_use(context: Context, outcome: str, prevalence: float) -> Iterator[Text]:
    """At the threshold nearest to the prevalence: one picked for its results would flatter."""
    evaluation = context.evaluation
    table = "alarms" if evaluation.about[outcome]["dynamic"] else "thresholds"
    lines = [
        line
        for line in evaluation.lines(table, outcome)
        if line["lead_time" if table == "alarms" else "ppv"] is not None
    ]
    if not lines:
        return
    line = min(lines, key=lambda line: abs(line["threshold"] - prevalence))
    if table == "alarms":
        words = (
            f"An alarm at a risk of {100 * line['threshold']:g}% would come before "
            f"{percent(line['warned'])} of the onsets, "
            f"a median of {duration_text(round(line['lead_time'], 1), evaluation.time_unit)} "
            "ahead. "
            "It would "
            f"also sound in {percent(line['false_alarms'])} of the records that never have the "
            "outcome."
        )
    else:
        words = (
            f"Acting at a risk of {100 * line['threshold']:g}% or more would flag "
            f"{percent(line['flagged'])} of patients "
            f"and find {percent(line['sensitivity'])} of those with the outcome. Of those flagged, "
            f"{percent(line['ppv'])} would have it."
        )
    yield Text(words, lead="In use.")


def _weakest(context: Context, outcome: str, metric: str) -> Iterator[Text]:
    """Only subgroups whose whole interval lies under the score of everyone."""
    overall = context.evaluation.outcomes[outcome][metric]
    lines = [
        line
        for line in context.evaluation.lines("subgroups", outcome)
        if line[f"{metric}_upper"] is not None and line[f"{metric}_upper"] < overall
    ]
    lines = sorted(lines, key=lambda line: line[metric])[:3]
    if named := [
        f"{line['variable']} {line['level']} ({score(line[metric], 2)})" for line in lines
    ]:
        words = (
            f"{wording.METRICS[metric]} is lower for {in_a_row(named)}. Among many subgroups, "
            "some differ by chance."
        )
        yield Text(words, lead="Where it is weaker.")


def _comparison(context: Context, outcome: str) -> str:
    if not (lines := context.evaluation.lines("baselines", outcome)):
        return context.evaluation.skipped.get("baselines", "Skipped.")
    metric = next((line["metric"] for line in lines if line["score"] is not None), "auroc")
    phrases = {
        "model worse": "worse than",
        "no clear difference": "not clearly different from",
        "model better": "better than",
    }
    parts = []
    for verdict, phrase in phrases.items():
        names = [
            f"{line['baseline']} ({score(line['score'])})"
            for line in lines
            if line["metric"] == metric and wording.verdict(line) == verdict
        ]
        parts += [f"{phrase} {in_a_row(names)}"] if names else []
    words = f"By {wording.METRICS[metric]}, the model is {'; '.join(parts)}."
    if skipped := context.evaluation.skipped.get("baselines"):
        words += f" Fitted baselines. {skipped}"
    return words
