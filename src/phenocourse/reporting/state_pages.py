"""A hidden Markov model's states: their profiles, and the moves between them."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import polars as pl

from phenocourse.evaluation.courses import usual_reach
from phenocourse.evaluation.identified_effects import NOT_IDENTIFIED
from phenocourse.evaluation.wording import estimate, score
from phenocourse.reporting import plots
from phenocourse.reporting.blocks import (
    MOST_LISTED,
    Block,
    Group,
    Plot,
    Table,
    Text,
)
from phenocourse.reporting.context import Context, data_words, number, percent
from phenocourse.reporting.plots.sequences import MOST_ROWS, rate_unit
from phenocourse.sequence.base import SequenceModel
from phenocourse.sequence.hmm.estimator import HiddenMarkov


def has_profiles(model: SequenceModel) -> bool:
    return isinstance(model, HiddenMarkov) and (
        not model.params_["observed"] or len(model.schema_.features) > 1
    )


def profiles_plot(model: Any) -> Plot:
    caption = (
        "Each state's means, untreated. Orange is above everyone's, and blue below. A state is a "
        "summary, not a diagnosis. A dash is a mean of too few people to be identified."
    )
    table = model.profiles()
    return Plot(
        "state-profiles",
        caption,
        partial(plots.state_profiles, model),
        table,
        heat_size(table["feature"].n_unique(), table["state"].n_unique()),
    )


def heat_size(rows: int, columns: int) -> tuple[float, float]:
    return min(2.2 + 0.55 * columns, 9), 1 + 0.24 * min(rows, MOST_ROWS)


def state_findings(model: HiddenMarkov) -> Iterator[Block]:
    yield Text("States", "heading")
    (unit, size), profiles = rate_unit(model), model.profiles()
    stays = {line["state"]: line for line in model.sojourn_times().to_dicts()}
    is_timed = model.preparation_.clock.is_continuous or model.preparation_.clock.is_even
    for (state,), own in profiles.group_by("state", maintain_order=True):
        telling = (
            own.filter(pl.col("standardised").abs() >= 0.4)
            .sort(pl.col("standardised").abs(), descending=True)
            .head(3)
        )
        terms = [
            f"{line['feature']} {'above' if line['standardised'] > 0 else 'below'} average "
            f"({number(line['mean'])})"
            for line in telling.to_dicts()
        ]
        words = (
            []
            if model.params_["observed"]
            else [(", ".join(terms) or "Near this cohort's average") + "."]
        )
        if is_timed and (stay := stays.get(str(state))):
            words.append(
                f"The length of a stay is {NOT_IDENTIFIED} by this data."
                if stay["mean"] is None
                else f"A stay lasts {_format_estimate(stay, 1 / size, number)} {unit}s on average."
            )
        yield Text(" ".join(words) or "Nobody leaves it.", lead=f"State {state}.")
    if model._engine.has_death:
        yield Text(
            "Death, whose time is known exactly.",
            lead=f"State {model.states_[model._engine.form.structure.death]}.",
        )


def _format_estimate(line: dict[str, Any], factor: float, show: Callable[[Any], str]) -> str:
    """Return the estimate and interval in `line`, multiplied by `factor`, as text."""
    name = next(key for key in ("rate", "ratio", "mean", "probability") if key in line)
    if line[name] is None:
        return NOT_IDENTIFIED
    ends = {name: "estimate", "lower": "lower", "upper": "upper"}
    return estimate(
        {new: line.get(old) and line[old] * factor for old, new in ends.items()}, "", show
    )


def state_blocks(model: HiddenMarkov, context: Context) -> Iterator[Block]:
    (unit, size), rates = rate_unit(model), model.rates()
    if has_profiles(model):
        yield profiles_plot(model)
    shares = model.occupancy(context.sample, **usual_reach(model, context.sample))
    drawn = [
        Plot(
            "transitions",
            "With average covariates, and no treatment. Rare and unidentified moves are not drawn.",
            partial(plots.transitions, model),
            size=(4.4, 4.0),
        ),
        Plot(
            "occupancy",
            f"What the model expects of the people in {data_words(context.data)}, from their "
            "first visits." + context.sample_note(len(context.sample)),
            partial(plots.occupancy, shares, unit=model.schema_.time_unit),
            shares,
            (4.8, 3.6),
        ),
    ]
    is_few = context.privacy.is_small(len(set(context.cohort.persons)))
    yield Group("row", drawn[len(model.states_) == 1 : 2 - is_few])
    name = rates.columns[2]
    note = (
        "Brackets hold 95% intervals, which take the model's form and its number of states as "
        "given." * (name == "rate")
    )
    rows = [
        [
            line["from"],
            line["to"],
            _format_estimate(line, size if name == "rate" else 1, number),
        ]
        for line in rates.head(MOST_LISTED).to_dicts()
    ]
    header = ["From", "To", f"Rate for each {unit}" if name == "rate" else "Chance in a step"]
    yield Table("rates", "Transitions" + _cut_short(rates), header, rows, rates, 2, note)
    stays = model.sojourn_times()
    rows = [[line["state"], _format_estimate(line, 1 / size, number)] for line in stays.to_dicts()]
    yield Table(
        "sojourn-times", "Mean length of a stay", ["State", f"{unit.capitalize()}s"], rows, stays
    )
    if len(effects := model.effects()):
        rows = [
            [
                line["input"],
                line["from"],
                line["to"],
                _format_estimate(line, 1, partial(score, digits=2)),
            ]
            for line in effects.head(MOST_LISTED).to_dicts()
        ]
        note = (
            "For one unit more. These are associations, and none is adjusted for the many "
            f"comparisons. A ratio is {NOT_IDENTIFIED} where its prior outweighs the data."
        )
        yield Table(
            "effects",
            "Effects on the transitions" + _cut_short(effects),
            ["Input", "From", "To", "Ratio"],
            rows,
            effects,
            3,
            note,
        )
    if model.params_["misclassified"]:
        errors = model.misclassification()
        rows = [[state, recorded, percent(chance)] for state, recorded, chance in errors.rows()]
        yield Table(
            "misclassification",
            "How states are recorded",
            ["True state", "Recorded as", "Chance"],
            rows,
            errors,
            2,
        )


def _cut_short(table: pl.DataFrame) -> str:
    return f" (the first {MOST_LISTED}; the export has them all)" * (len(table) > MOST_LISTED)
