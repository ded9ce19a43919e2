"""How well each outcome is predicted."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import polars as pl

from phenocourse.cohort.clock import duration_text
from phenocourse.evaluation import wording
from phenocourse.evaluation.alarms import UTILITY_THRESHOLD
from phenocourse.evaluation.persistence import PERSISTENCE
from phenocourse.evaluation.settings import FEWEST_EVENTS
from phenocourse.evaluation.wording import METRICS, estimate, score
from phenocourse.reporting.blocks import Block, Group, Section, Table, Text
from phenocourse.reporting.context import Context, number, percent
from phenocourse.reporting.outcome_plots import outcome_plots

Line = Mapping[str, Any]

_MEANINGS = {
    "prevalence": "The share with the outcome",
    "auroc": "0.5 is chance, 1 is perfect",
    "auroc_within_sites": "Of pairs at one site. Pooled, it also reflects that sites' rates differ",
    "auprc": "Chance is the prevalence",
    "concordance": "Earlier events get higher risks; 0.5 is chance",
    "utility": (
        f"Of the 2019 sepsis challenge, alarming at {UTILITY_THRESHOLD:.0%}; 0 is silence, 1 the "
        "best"
    ),
    "always_alarm_utility": "The utility of an alarm in every hour, which a model must exceed",
    "accuracy": "The share whose likeliest class is right",
    "log_loss": "Lower is better",
    "brier": "Mean squared error of the risks; lower is better",
    "observed_over_expected": "Ideal 1; above it, risks are too low",
    "r2": "0 is the average, 1 is perfect",
    "correlation": "Of predicted with observed",
    "rmse": "In the outcome's units",
    "mae": "In the outcome's units",
    "calibration_slope": "Ideal 1; below it, predictions are too extreme",
    "calibration_intercept": "Ideal 0; above it, predictions are too low",
}
_MOST_DRAWN = 6


def performance(context: Context) -> Iterator[Section]:
    evaluation = context.evaluation
    blocks: list[Block] = []
    scored = dict.fromkeys(line["outcome"] for line in evaluation.lines("scores"))
    outcomes = [name for name in scored if wording.is_shown(evaluation, name)]
    for position, outcome in enumerate(outcomes):
        blocks += _Outcome(context, outcome, position < _MOST_DRAWN).blocks()
    for outcome in (name for name in context.outcomes if name in evaluation.too_few):
        blocks += [
            Text(context.title(outcome), "heading"),
            Text(wording.too_few(evaluation.outcomes[outcome], context.privacy.least)),
        ]
    if blocks:
        method = (
            f"Brackets hold 95% intervals, from {evaluation.options['replicates']:,} bootstrap "
            "samples of the people, or more where a verdict is close. "
            "They show the chance in who was tested, not in how the model was fitted."
        )
        if len(outcomes) > _MOST_DRAWN:
            method += f" Figures are for the first {_MOST_DRAWN} outcomes; the export has them all."
        yield Section("Performance", [Text(method, "note"), *blocks])


class _Outcome:
    def __init__(self, context: Context, outcome: str, is_drawn: bool) -> None:
        self.context, self.evaluation, self.outcome, self.is_drawn = (
            context,
            context.evaluation,
            outcome,
            is_drawn,
        )
        self.about = self.evaluation.about.get(outcome)
        self.is_risk = bool(self.about and self.about["kind"] != "continuous")

    def blocks(self) -> Iterator[Block]:
        yield Text(self.context.title(self.outcome) + ", all classes" * (not self.about), "heading")
        scores = sorted(self._lines("scores"), key=lambda line: list(METRICS).index(line["metric"]))
        rows = [
            [_capital(METRICS[line["metric"]]), _MEANINGS[line["metric"]], estimate(line)]
            for line in scores
        ]
        censored = "Those lost before the horizon are made up for by weighting the rest." * bool(
            self.about and self.about["kind"] == "time to event"
        )
        yield self._table(
            "scores", "Scores", ["Measure", "How to read it", "Estimate"], rows, 2, censored
        )
        yield from self._baselines()
        yield from self._build_all_rows_table()
        name = self.context.names(self.outcome)
        drawn = outcome_plots(self.evaluation, self.outcome, name, self.is_risk, self.is_drawn)
        yield Group("row", list(drawn))
        yield from self._thresholds()
        yield from self._alarms()
        unit = self.evaluation.time_unit
        yield from self._parts(
            "horizons", "By horizon", "Within", lambda line: duration_text(line["horizon"], unit)
        )
        yield from self._parts("over_time", "Over time", (unit or "time").capitalize(), _window)
        yield from self._parts("folds", "By fold", "Fold", lambda line: line["fold"])
        yield from self._parts(
            "subgroups",
            "By subgroup",
            "Subgroup",
            lambda line: f"{line['variable']}: {line['level']}",
        )

    def _baselines(self) -> Iterator[Block]:
        if not (lines := self._lines("baselines")):
            yield Text(self.evaluation.skipped.get("baselines", "Skipped."), "note", "Baselines.")
            return
        rows = []
        for metric in dict.fromkeys(line["metric"] for line in lines):
            for n, line in enumerate(line for line in lines if line["metric"] == metric):
                name = "" if n else f"{_capital(METRICS[metric])}: {score(line['model'])}"
                rows.append(
                    [
                        name,
                        line["baseline"],
                        score(line["score"]),
                        wording.difference(line),
                        wording.verdict(line),
                    ]
                )
        note = (
            "The baselines were fitted to the model's training data. Regression and boosting read "
            "summaries of every feature, and the covariates."
        )
        if skipped := self.evaluation.skipped.get("baselines"):
            note = f"Fitted baselines. {skipped}"
        elif self.about and self.about["before_onset"]:
            note += " They learnt from rows before onset alone."
        if any(line["baseline"] == PERSISTENCE for line in lines):
            note += " Persistence needs no fit: it repeats the latest known label."
        yield self._table(
            "baselines",
            "Against the baselines",
            ["Model", "Baseline", "Its score", "Model less baseline", "Verdict"],
            rows,
            2,
            note,
        )

    def _build_all_rows_table(self) -> Iterator[Block]:
        rows = [
            [
                _capital(METRICS[line["metric"]]),
                estimate(line),
                estimate(line, "persistence"),
                wording.difference(line),
            ]
            for line in self._lines("all_rows")
        ]
        if rows:
            header = ["Measure", "Model", "Persistence", "Model less persistence"]
            note = (
                "These count the rows in which the outcome has already begun. All the other tables "
                "and figures are of the rows before onset, except the alarms and the utility."
            )
            yield self._table("all_rows", "On all rows", header, rows, 1, note)

    def _thresholds(self) -> Iterator[Block]:
        shares = {
            "flagged": "Flagged",
            "sensitivity": "Sensitivity",
            "specificity": "Specificity",
            "ppv": "Positive predictive value",
            "npv": "Negative predictive value",
        }
        lines = self._lines("thresholds")
        rows = [
            [
                f"{100 * line['threshold']:g}%",
                *(estimate(line, name, percent) for name in shares),
                estimate(line, "net_benefit"),
            ]
            for line in lines
            if line["flagged"] is not None
        ]
        yield from self._by_threshold(
            "thresholds",
            "At each threshold",
            ["Risk from", *shares.values(), "Net benefit"],
            rows,
            "",
        )

    def _alarms(self) -> Iterator[Block]:
        lines = [line for line in self._lines("alarms") if line["warned"] is not None]
        has_utility = any(line.get("utility") is not None for line in lines)
        rows = [
            [
                f"{100 * line['threshold']:g}%",
                estimate(line, "warned", percent),
                estimate(line, "lead_time", number),
                estimate(line, "false_alarms", percent),
                *([estimate(line, "utility")] if has_utility else []),
            ]
            for line in lines
        ]
        header = [
            "Risk from",
            "Onsets warned of",
            f"Median lead, {self.evaluation.time_unit or 'time units'}",
            "Records with a false alarm",
            *["Utility"] * has_utility,
        ]
        note = (
            "The lead is from a record's first alarm to its onset. False alarms are in records "
            "that never have the outcome."
        )
        if has_utility:
            note += f" Always alarming has a utility of {score(lines[0]['always_alarm_utility'])}."
        yield from self._by_threshold("alarms", "As an alarm", header, rows, note)

    def _by_threshold(
        self, table: str, caption: str, header: list[str], rows: list[list[str]], note: str
    ) -> Iterator[Block]:
        shown = {row[0] for row in rows}
        asked = (f"{100 * line['threshold']:g}%" for line in self._lines(table))
        if hidden := [threshold for threshold in asked if threshold not in shown]:
            note += (
                f" Left out, as a rate would stand on under {self.context.privacy.least} people: "
                f"{', '.join(hidden)}."
            )
        if rows:
            yield self._table(table, caption, header, rows, 1, note.strip())
        elif hidden:
            yield Text(note.strip(), "note", f"{caption}.")

    def _parts(
        self, table: str, caption: str, title: str, name: Callable[[Line], str]
    ) -> Iterator[Table]:
        count, lines = self.context.privacy.text, self._lines(table)
        metrics = (
            ("auroc", "auprc", "brier", "observed_over_expected")
            if self.is_risk
            else ("r2", "mae", "calibration_intercept")
        )
        rows = []
        for line in lines:
            sizes = [count(line["people"], line["rounded"])]
            if self.is_risk:
                sizes.append(
                    "hidden"
                    if line["people_with_event"] is None
                    else count(line["people_with_event"], line["rounded"])
                )
            rows.append([name(line), *sizes, *(estimate(line, metric) for metric in metrics)])
        if any(line[metrics[0]] is not None for line in lines) or (rows and table != "folds"):
            least = self.context.privacy.least
            note = (
                f"A score needs {FEWEST_EVENTS} people"
                + " with the event, and as many without" * self.is_risk
            )
            note += (
                f". Counts under {least} are hidden, as are groups that small."
                if least > 1
                else "."
            )
            header = [
                title,
                "People",
                *["With the event"] * self.is_risk,
                *(_capital(METRICS[metric]) for metric in metrics),
            ]
            yield self._table(table, caption, header, rows, 1, note)

    def _table(
        self,
        table: str,
        caption: str,
        header: Sequence[str],
        rows: list[list[str]],
        labels: int,
        note: str,
    ) -> Table:
        return Table(
            self._name(table),
            f"{caption} ({self.evaluation.data})",
            header,
            rows,
            self._frame(table),
            labels,
            note,
        )

    def _lines(self, table: str) -> list[dict[str, Any]]:
        return self.evaluation.lines(table, self.outcome)

    def _frame(self, table: str) -> pl.DataFrame:
        return self.evaluation.table(table).filter(pl.col("outcome") == self.outcome)

    def _name(self, table: str) -> str:
        return f"{table.replace('_', '-')}-{self.context.names(self.outcome)}"


def _window(line: Line) -> str:
    ends = [
        f"{word} {line[key]:g}"
        for word, key in (("over", "after"), ("up to", "until"))
        if line[key] is not None
    ]
    return ", ".join(ends) or "all"


def _capital(words: str) -> str:
    return words[0].upper() + words[1:]
