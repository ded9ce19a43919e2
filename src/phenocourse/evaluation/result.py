"""What an evaluation found."""

from dataclasses import dataclass, fields
from html import escape
from typing import Any

import polars as pl

from phenocourse.cohort import Cohort
from phenocourse.cohort.digests import labels_digest
from phenocourse.core.estimator import Estimator
from phenocourse.errors import InputError, suggestion
from phenocourse.evaluation import wording
from phenocourse.notebooks import fact_sheet, html_table
from phenocourse.options import checked

TABLES = [
    "scores",
    "baselines",
    "all_rows",
    "calibration",
    "thresholds",
    "net_benefit",
    "roc",
    "subgroups",
    "folds",
    "horizons",
    "over_time",
    "alarms",
    "likelihood",
    "forecasts",
    "staging",
    "repeat_visits",
    "stage_associations",
    "pseudotime",
    "across_horizons",
    "single_inputs",
    "shifts",
]
_WARNING_STYLE = "border-left:4px solid #d55e00;padding-left:.6em"


@dataclass(frozen=True, repr=False)
class Evaluation:
    """`data` is "training", "held out" or "overlap unchecked"; `split` says how it was held out.

    `outcomes` maps each outcome to its counts and scores, and `about` to what kind it is. Those
    with `too_few` events have counts alone. `unlabelled` lists those with no labels here;
    `other_classes` counts labels of classes that the model lacks. The `concurrent` outcomes
    describe the same period as the data, so their scores are not those of a prediction.
    It is `retrospective` if static outcomes were estimated from whole records.
    `findings` has the scores of the model's own family in words. `do_not_use` maps each outcome,
    or other result, that is no better than a trivial predictor to the reason.
    `flags` are warnings, `skipped` says what was not done and why, and `left_out` counts records.
    `digest` is that of the scored records, and `source` says what was evaluated, and by what call.
    """

    data: str
    split: str
    records: int
    people: int
    outcomes: dict[str, dict[str, Any]]
    about: dict[str, dict[str, Any]]
    too_few: list[str]
    unlabelled: list[str]
    other_classes: dict[str, int]
    concurrent: list[str]
    hidden_entry_fit: dict[str, float | None]
    findings: dict[str, str]
    do_not_use: dict[str, str]
    flags: list[str]
    skipped: dict[str, str]
    left_out: dict[str, int]
    time_unit: str | None
    options: dict[str, Any]
    digest: str
    source: dict[str, Any]
    tables: dict[str, pl.DataFrame]
    retrospective: bool = False

    def table(self, name: str | None = None) -> pl.DataFrame:
        """One of `tables`; by default a line for each outcome, and a column for each metric."""
        if name is None:
            lines = [{"outcome": name, **scores} for name, scores in self.outcomes.items()]
            return frame_of(lines, self.data, self.retrospective)
        if name in self.tables:
            return self.tables[name]
        if name not in TABLES:
            raise InputError(f"There is no table {name!r}. {suggestion(name, self.tables)}")
        reason = self.skipped.get(
            name, "It does not apply to these outcomes, or events are too few."
        )
        raise InputError(f"This evaluation has no table {name!r}. {reason}")

    def lines(self, table: str, outcome: str | None = None) -> list[dict[str, Any]]:
        """A table's lines, or those of one outcome; none if there is no such table."""
        found = self.tables[table].to_dicts() if table in self.tables else []
        return [line for line in found if outcome is None or line["outcome"] == outcome]

    def is_of(self, model: Estimator, cohort: Cohort) -> bool:
        is_same = source_of(model, cohort, self.source["call"]) == self.source
        has_labels = not self.source["call"] or model.has_labels_of(cohort)
        return is_same and has_labels and self.source["training"] == model.digest_

    def to_dict(self) -> dict[str, Any]:
        own = {declared.name: getattr(self, declared.name) for declared in fields(self)}
        return own | {"tables": {name: table.to_dicts() for name, table in self.tables.items()}}

    def __repr__(self) -> str:
        lines = [f"  {name}: {words}" for name, words in wording.headlines(self).items()]
        left_out = [f"{count:,} {reason}" for reason, count in self.left_out.items()]
        warnings = [" ".join(warning) for warning in wording.list_do_not_use(self)]
        return "\n".join([wording.title(self), *warnings, *left_out, *lines, *self.flags])

    def _repr_html_(self) -> str:
        checks = {f"Check {n}": flag for n, flag in enumerate(self.flags, 1)} | self.skipped
        scores = html_table(
            wording.title(self),
            ("outcome", "scores (95% interval)"),
            wording.headlines(self).items(),
        )
        warnings = "".join(
            f'<p class="tex2jax_ignore mathjax_ignore" style="{_WARNING_STYLE}">'
            f"<b>{escape(lead)}</b> {escape(reason)}</p>"
            for lead, reason in wording.list_do_not_use(self)
        )
        return warnings + scores + fact_sheet("Notes", checks | {"tables": ", ".join(self.tables)})


def source_of(model: Estimator, cohort: Cohort, call: str = "") -> dict[str, Any]:
    """A `call` fitted copies to parts of the cohort, which is thus the training data."""
    params = getattr(model, "params_", None) or checked(model)
    return {
        "model": type(model).__name__,
        "params": params | {"progress": None},
        "training": cohort.digest() if call else model.digest_,
        "training labels": None if call else model.labels_digest_,
        "cohort": cohort.digest(),
        "labels": labels_digest(cohort.outline().shards),
        "design": cohort.schema.design.describe(cohort.schema.time_unit),
        "call": call,
    }


def frame_of(lines: list[dict[str, Any]], data: str, retrospective: bool = False) -> pl.DataFrame:
    """Every line says what kind of data it comes from, wherever it is copied to."""
    design = {"design": "retrospective"} if retrospective else {}
    frame = pl.DataFrame(
        [{"data": data} | line | design for line in lines], infer_schema_length=None
    )
    frame = frame.with_columns(pl.col(pl.Null).cast(pl.Float64)).fill_nan(None)
    return frame.select(pl.exclude("data"), "data") if lines else frame
