"""The lines of MEDS that have no time, as covariates."""

import re

import polars as pl

from phenocourse.cohort.vocabulary import MOST_DATABASE_CATEGORIES
from phenocourse.formats.folder import Folder
from phenocourse.formats.giveaways import giving_away
from phenocourse.formats.request import Request

_MOST_COVARIATES = 50
# A static line has no time, so nothing else keeps these from coming early.
_ENDINGS_AND_IDS = re.compile(r"discharg|outcome|length of stay|\b(los|mrn|id|name|alive)\b", re.I)
# The outcome of a label file, unless the user names it.
LABEL = "label"


def with_static(
    records: pl.DataFrame, static: pl.DataFrame, request: Request, folder: Folder
) -> tuple[pl.DataFrame, list[str]]:
    """A static line is a covariate: a number, a word, the category in `SEX//F`, or else a flag."""
    is_bare = pl.col("value").is_null() & pl.col("word").is_null()
    is_category = is_bare.all().over("code") & pl.col("code").str.contains("//")
    parts = pl.col("code").str.splitn("//", 2).struct
    static = (
        static.drop_nulls("code")
        .unique()
        .with_columns(
            name=pl.when(is_category).then(parts[0]).otherwise("code"),
            word=pl.when(is_category).then(parts[1]).otherwise("word"),
            is_flag=is_bare.all().over("code") & ~is_category,
        )
    )
    # Codes of which a subject has several, such as ALLERGY//..., are a flag each.
    is_several = (pl.col("code").n_unique().over("owner", "name") > 1).any().over("name")
    static = static.with_columns(
        name=pl.when(is_several).then("code").otherwise("name"),
        is_flag=is_several | pl.col("is_flag"),
    )
    static = _without_unsafe(static, request, folder)
    ranked = static["name"].value_counts().sort("count", "name", descending=[True, False])["name"]
    usual = [
        name
        for name in ranked
        if name not in records.columns or (name == "age" and not records["age"].count())
    ]
    folder.ledger.note(
        "static codes beyond the most frequent, left out", len(usual[_MOST_COVARIATES:])
    )
    usual = list(
        dict.fromkeys(["age"] * bool(records["age"].count()) + sorted(usual[:_MOST_COVARIATES]))
    )
    model = (
        {v.name: v for v in request.expected.schema.covariates} if request.expected.schema else {}
    )
    for name in request.options.covariates or usual:
        lines = (
            static.filter(pl.col("name") == name).sort("value", "word").unique("owner", keep="last")
        )
        if len(lines) or (name in model and name not in records.columns):
            is_flag = lines["is_flag"].any() if len(lines) else model[name].kind == "binary"
            value = (
                pl.lit(1.0) if is_flag else pl.col("value" if lines["value"].count() else "word")
            )
            own = records.select("owner").join(
                lines.with_columns(own=value), "owner", "left", maintain_order="left"
            )["own"]
            records = records.with_columns((own.fill_null(0) if is_flag else own).alias(name))
    return records, usual


def _without_unsafe(static: pl.DataFrame, request: Request, folder: Folder) -> pl.DataFrame:
    gives_away, listed = (
        giving_away(request.options.outcomes or [LABEL]),
        request.options.covariates or [],
    )
    words = dict(
        static.group_by("name").agg(pl.col("word").drop_nulls().unique()).sort("name").iter_rows()
    )
    unsafe = [
        name
        for name, own in words.items()
        if name not in listed
        and (
            len(own) > MOST_DATABASE_CATEGORIES
            or any(
                gives_away(text) or _ENDINGS_AND_IDS.search(text.replace("_", " "))
                for text in (name, *own)
            )
        )
    ]
    reason = "static codes that are free text or ids, or could give an outcome away, left out"
    folder.ledger.note(reason, len(unsafe), unsafe)
    return static.filter(~pl.col("name").is_in(unsafe))
