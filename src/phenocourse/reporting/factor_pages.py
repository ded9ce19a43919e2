"""The sections of MultiPar and Parafac2: a card for each phenotype, and how the fit went."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import polars as pl

from phenocourse.core.columns import ScoreColumns
from phenocourse.core.training import FitResult
from phenocourse.errors import InputError
from phenocourse.evaluation import wording
from phenocourse.evaluation.phenotypes import EVERYONE, FOLLOWED, Phenotypes, described
from phenocourse.evaluation.scoring import NEEDS_TRAIN
from phenocourse.reporting import plots
from phenocourse.reporting.blocks import Bar, Block, Group, Plot, Section, Table, Text
from phenocourse.reporting.context import Context, data_words, number, percent
from phenocourse.reporting.families import FamilyPages, family_pages
from phenocourse.reporting.plots.phenotypes import direction_colour
from phenocourse.reporting.plots.style import BLUE, GREY
from phenocourse.tensor.base import FactorModel
from phenocourse.tensor.ranks import STABLE

Line = dict[str, Any]

_MOST_DRAWN = 30


@family_pages.register
def _(model: FactorModel, context: Context) -> FamilyPages:
    timed = (
        a["horizon"] for a in context.evaluation.about.values() if a["kind"] == "time to event"
    )
    found = context.privacy.phenotypes(
        described(model, context.cohort, context.data, next(timed, None))
    )
    cards = _Cards(model, context, found)
    kind = "supervised PARAFAC2" if model.tasks_ else "PARAFAC2"
    return FamilyPages(
        f"{type(model).__name__}, a {kind} model with {model.rank_} "
        f"phenotype{'s' * (model.rank_ > 1)}",
        list(cards.findings()),
        [cards.section()],
        [_training(model, context)],
        _tripod(model),
    )


class _Cards:
    def __init__(self, model: FactorModel, context: Context, found: Phenotypes) -> None:
        self.model, self.context, self.found = model, context, found
        self.sizes = {line["phenotype"]: line for line in found.sizes.to_dicts()}
        self.rates = {
            (line["phenotype"], line["outcome"]): line for line in found.outcomes.to_dicts()
        }
        self.stability: list[float] = []
        self.why_not = NEEDS_TRAIN if context.train is None else "Skipped, as asked."
        if context.train is not None and context.repeats:
            try:
                self.stability = model.stability(context.train, context.repeats)[
                    "stability"
                ].to_list()
            except InputError as error:
                self.why_not = f"Skipped. {error}"

    def findings(self) -> Iterator[Block]:
        yield Text("Phenotypes", "heading")
        rank = self.model.rank_
        words = (
            f"The model describes patients by {rank} pattern{'s' * (rank > 1)} of measurements. "
        )
        if self.stability:
            stable = sum(value >= STABLE for value in self.stability)
            words += (
                "When it is fitted again to separate halves of the training data, "
                f"{stable or 'none'} {'recur' if stable > 1 else 'recurs'}"
            )
            words += (
                "."
                if stable == rank
                else "; read little into " + ("the rest." if stable else "them.")
            )
            words += " That is from one split, which is rough." * (self.context.repeats == 1)
        else:
            words += "Whether they would recur in other patients was not checked."
        yield Text(words)
        fit = self.context.evaluation.hidden_entry_fit
        if (
            not self.model.tasks_
            and fit["model"] is not None
            and fit["model"] <= (fit["feature_means"] or 0)
        ):
            yield Text(
                "It guesses hidden measurements no better than each feature's mean does. Try "
                "fewer phenotypes, or preset 'clinical'.",
                "warning",
                "Check this.",
            )
        for outcome in self.context.outcomes[:3]:
            rates = [
                line
                for (r, name), line in self.rates.items()
                if name == outcome and r != EVERYONE and line["value"] is not None
            ]
            if len({self._rate(line["phenotype"], outcome) for line in rates}) > 1:
                top = max(rates, key=lambda line: line["value"])
                r = top["phenotype"]
                doubt = " That phenotype is not stable." * bool(
                    self.stability and self.stability[r - 1] < STABLE
                )
                yield Text(
                    f"Of the groups large enough to show, it is highest where phenotype {r} "
                    f"dominates ({self.sizes[r]['name']}): "
                    f"{self._rate(r, outcome)}, against {self._rate(EVERYONE, outcome)} in "
                    f"everyone ({self.found.data}).{doubt}",
                    lead=self._title(outcome) + ".",
                )

    def section(self) -> Section:
        found, numbers = self.found, range(1, self.model.rank_ + 1)
        blocks: list[Block] = [
            Text(
                "A phenotype is a pattern of measurements that go together, not a diagnosis or a "
                "cause. "
                "Everyone has some of each. Here, a record is counted under the one in which it "
                "stands out most. "
                f"Shares, means and rates are those of {data_words(found.data)}"
                + ", where rates can look further apart than they are" * (found.data == "training")
                + "."
            ),
            self._overview(),
            Group("row", list(self._survival())),
            Text(
                "In the cards, 'measured' means that having the test at all is the sign. Solid "
                "lines are a feature's mean in the phenotype, and dashed ones in everyone."
                + self.context.sample_note(found.sampled or len(self.context.cohort), "Each mean"),
                "note",
            ),
            Group("cards", [self._card(r) for r in numbers]),
        ]
        stability = pl.Series(
            "stability", [math.nan, *(self.stability or [math.nan] * len(numbers))]
        ).fill_nan(None)
        frames = {
            "phenotypes": found.sizes.with_columns(stability),
            "phenotype-terms": found.terms,
            "phenotype-outcomes": found.outcomes,
            "phenotype-trajectories": found.trajectories,
            "phenotype-survival": found.survival,
        }
        return Section(
            "Phenotypes", blocks, {name: frame for name, frame in frames.items() if len(frame)}
        )

    def _overview(self) -> Table:
        outcomes = self.context.outcomes[:3]
        rows: list[list[str | Bar]] = [
            [
                str(r or ""),
                line["name"],
                self._share(r),
                *(self._bar(r, name) for name in outcomes),
                *([f"{self.stability[r - 1]:.2f}" if r else ""] if self.stability else []),
            ]
            for r, line in self.sizes.items()
        ]
        repeats = self.context.repeats
        note = (
            "Stability is a phenotype's likeness between fits to two halves of the training "
            f"data, over {repeats} split{'s' * (repeats > 1)}: 1 is identical, and under {STABLE} "
            "is doubtful."
            if self.stability
            else f"Stability. {self.why_not}"
        )
        note += " The cards have the other outcomes." * (len(self.context.outcomes) > len(outcomes))
        header = [
            "",
            "Phenotype",
            "Records",
            *map(self._title, outcomes),
            *["Stability"] * bool(self.stability),
        ]
        return Table("", f"Overview ({self.found.data})", header, rows, labels=2, note=note)

    def _survival(self) -> Iterator[Plot]:
        curves = self.found.survival
        drawn: Any = (
            curves.filter(pl.col("phenotype") == EVERYONE)["curve"].unique(maintain_order=True)
            if len(curves)
            else []
        )
        for curve in drawn:
            method = (
                "Kaplan\N{EN DASH}Meier curves"
                if curve == "no event"
                else "Aalen\N{EN DASH}Johansen curves, which allow for the competing events,"
            )
            least = self.context.privacy.least
            caption = (
                f"{method} by phenotype."
                + f" Each runs straight until {least} events, and stops at {least} people."
                * (least > 1)
            )
            yield Plot(
                f"survival-{self.context.names(curve)}",
                caption,
                partial(plots.survival, self.found, curve),
            )

    def _card(self, r: int) -> Group:
        terms = self.found.terms.filter(pl.col("phenotype") == r).to_dicts()
        rows: list[list[str | Bar]] = [
            [
                f"{term['feature']} {term['direction']}" + f", {term['unit']}" * bool(term["unit"]),
                Bar(
                    f"{term['weight']:.2f}",
                    min(term["weight"], 1),
                    direction_colour(term["direction"]),
                ),
                *(_mean(term, key) for key in ("mean", "overall_mean")),
            ]
            for term in terms
        ]
        blocks: list[Block] = [Text(self._share(r), lead="Records:")]
        blocks += [
            Text(
                f"{self._rate(r, name)} (everyone: {self._rate(EVERYONE, name)})",
                lead=f"{self._title(name)}:",
            )
            for name in self.context.outcomes
        ]
        blocks.append(Table("", "", ["Feature", "Weight", "Mean", "Everyone"], rows, labels=2))
        if terms:
            blocks.append(
                Plot(
                    f"phenotype-{r}-weights",
                    "",
                    partial(plots.weights, self.found, r),
                    size=(4.4, 2.0),
                    shown=False,
                )
            )
        curves = self.found.trajectories
        if len(curves) and curves.filter(phenotype=r)["mean"].count():
            draw = partial(plots.trajectories, self.found, r)
            blocks.append(
                Plot(
                    f"phenotype-{r}-trajectories",
                    "",
                    draw,
                    size=(5.0, 1.55),
                    panels=FOLLOWED,
                    shown=r <= _MOST_DRAWN,
                )
            )
        value = self.stability[r - 1] if self.stability else None
        badge = (
            "" if value is None else f"{'stable' if value >= STABLE else 'unstable'} {value:.2f}"
        )
        return Group("card", blocks, f"{r}. {self.sizes[r]['name']}", badge)

    def _share(self, r: int) -> str:
        line = self.sizes[r]
        count = self.context.privacy.text(line["records"], line["rounded"])
        return count + (f" ({percent(line['share'])})" if line["share"] is not None else "")

    def _bar(self, r: int, outcome: str) -> Bar:
        values = [line["value"] or 0 for (_, name), line in self.rates.items() if name == outcome]
        own = self.rates.get((r, outcome), {}).get("value") or 0
        share = own / max(values) if own > 0 <= min(values) else 0
        return Bar(self._rate(r, outcome), share, GREY if r == EVERYONE else BLUE)

    def _title(self, outcome: str) -> str:
        about = self.context.evaluation.about[outcome]
        if about["kind"] == "continuous":
            return f"Mean {outcome}"
        return self.context.title(outcome) + ", ever" * about["dynamic"]

    def _rate(self, r: int, outcome: str) -> str:
        if (line := self.rates.get((r, outcome))) is None:
            return "-"
        if line["value"] is None:
            return f"<{self.context.privacy.least} events" if line["few_events"] else "too few"
        return (
            number if self.context.evaluation.about[outcome]["kind"] == "continuous" else percent
        )(line["value"])


def _mean(term: Line, key: str) -> str:
    if term[key] is None:
        return "too few"
    if term["kind"] in ("binary", "categorical"):
        return percent(term[key])
    return number(term[key])


def _training(model: FactorModel, context: Context) -> Section:
    drawn = [
        Plot(
            "training-losses",
            "An outcome's loss is relative to a constant guess's, and the reconstruction's to "
            "its start."
            if model.tasks_
            else "The loss on the training data.",
            partial(plots.training_losses, model),
            size=(4.4, 2.6),
        )
    ]
    if isinstance(model.result_, FitResult):
        watched = (
            "On training people who were set aside"
            if model.params_["validation"]
            else "On the training data"
        )
        drawn += [
            Plot(
                "stopping-score",
                f"{watched}. The line marks the epoch that was kept.",
                partial(plots.stopping_score, model),
                size=(4.4, 2.6),
            ),
            Plot(
                "task-weights",
                "How much each task counted in each epoch.",
                partial(plots.task_weights, model),
                size=(4.4, 2.6),
            ),
        ]
        history = model.result_.history()
    else:
        history = pl.DataFrame({"loss": model.result_.losses}).with_row_index("sweep", 1)
    fit, data = context.evaluation.hidden_entry_fit, context.evaluation.data
    rows = [
        [name, wording.score(fit[key])]
        for key, name in ({"model": "the model"} | wording.GUESSES).items()
    ]
    note = "A tenth of the measurements was hidden, and guessed from the rest. 1 is perfect."
    table = Table(
        "hidden-entries",
        f"FIT on hidden measurements ({data})",
        ["Guessed by", "FIT"],
        rows,
        note=note,
    )
    return Section(
        "Training",
        [Text(model.result_.message), Group("row", [*drawn, table])],
        {"training": history},
    )


def _tripod(model: FactorModel) -> dict[str, str]:
    is_scored = isinstance(model.preparation_.columns, ScoreColumns)
    scaling = (
        "normal scores by the training quantiles"
        if is_scored
        else "log(1 + x)"
        if getattr(model.preparation_.columns, "logged", False)
        else "the values as given"
    )
    gaps = (
        "A value is carried forward, never backward, and whether it was measured is an input."
        if is_scored and model.tasks_
        else "An absent code counts as zero."
        if model.schema_.features[0].kind == "count"
        else "The fit uses the measured values alone."
    )
    return {
        "11": f"{gaps} No record is excluded for a missing value; missing labels are skipped.",
        "12b": f"Features enter as {scaling}, and are reduced to {model.rank_} phenotypes"
        + (", which small networks read with the covariates." if model.tasks_ else "."),
        "13": "The model used no resampling or class weights."
        + " Its intercepts were set so that training predictions add up to the outcomes."
        * bool(model.tasks_),
    }
