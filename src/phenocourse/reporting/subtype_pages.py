"""The section on subtypes, for any model."""

from functools import partial
from typing import Any

import numpy as np
import polars as pl

from phenocourse.errors import InputError
from phenocourse.evaluation.subtypes import STABLE, Subtypes, subtype
from phenocourse.evaluation.wording import score
from phenocourse.reporting import plots
from phenocourse.reporting.blocks import Block, Group, Plot, Section, Table, Text
from phenocourse.reporting.context import Context, data_words


def subtype_pages(context: Context, wanted: Any) -> tuple[list[Block], list[Section]]:
    """Findings and sections. A number, or "auto", is fitted to the training data if it is here."""
    if wanted is None:
        return [], []
    model = context.model
    found = (
        wanted
        if isinstance(wanted, Subtypes)
        else subtype(model, context.cohort if context.train is None else context.train, wanted)
    )
    if (found.model.digest_, found.model.params_) != (model.digest_, model.params_):
        raise InputError("subtypes are those of another model. Give the model that they came from.")
    findings: list[Block] = [Text("Subtypes", "heading")]
    if found.count > 1:
        findings.append(Text(f"The trajectories fall into {found.count} subtypes."))
    findings += [Text(flag, "warning" if found.count > 1 else "plain") for flag in found.flags]
    rows = [
        [
            f"{line['subtypes']}{' (chosen)' * line['chosen']}",
            *(score(line[name], 2) for name in ("log_likelihood", "stability", "separation")),
        ]
        for line in found.search.to_dicts()
    ]
    note = (
        "Stability is the agreement of fits to separate halves of the people: 1 is full, and "
        f"under {STABLE} is doubtful. Separation is in standard deviations."
    )
    search = Table(
        "subtype-search",
        "Numbers of subtypes",
        ["Subtypes", "Held-out log-likelihood", "Stability", "Separation"],
        rows,
        found.search,
        note=note,
    )
    return findings, [
        Section("Subtypes", [*(_described(context, found) if found.count > 1 else []), search])
    ]


def _described(context: Context, found: Subtypes) -> list[Block]:
    labels, persons = (
        found.predict(context.cohort)["subtype"].to_numpy(),
        np.array(context.cohort.persons),
    )
    members = [labels == n for n in found.table["subtype"]]
    counts, is_rounded = context.privacy.parts(
        [int(own.sum()) for own in members], [len(set(persons[own])) for own in members]
    )
    rows = [
        [str(n), context.privacy.text(count, is_rounded), score(stability, 2)]
        for n, count, stability in zip(
            found.table["subtype"], counts, found.table["stability"], strict=True
        )
    ]
    curves, unit = (
        context.privacy.shown(found.curves(context.sample)),
        context.model.schema_.time_unit,
    )
    drawn = [
        Plot(
            f"subtypes-{context.names(name)}",
            "",
            partial(plots.subtype_curves, curves, name, unit=unit),
            curves.filter(pl.col("feature") == name),
            (4.4, 2.9),
        )
        for name in (curves["feature"].unique(maintain_order=True) if len(curves) else ())
    ]
    words = (
        f"Mean measurements in {data_words(context.data)}, for the features that differ most. "
        "Subtypes are drawn from "
        "whole records, so they differ by construction, and can't be tested against these "
        "features, or against outcomes in the same period."
    )
    return [
        Table("subtypes", "Subtypes", ["Subtype", "Records", "Stability"], rows),
        Text(words + context.sample_note(len(context.sample)), "note"),
        Group("row", drawn),
    ]
