"""`phenocourse describe`."""

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

import phenocourse as pc
from phenocourse.cli.arguments import Model, Out, app
from phenocourse.cli.printing import print_model
from phenocourse.cli.steps import check_out, method_of, model_of, write_table
from phenocourse.errors import InputError

if TYPE_CHECKING:
    import polars as pl


class Part(StrEnum):
    inputs = "inputs"
    phenotypes = "phenotypes"
    profiles = "profiles"
    rates = "rates"
    effects = "effects"
    sojourn_times = "sojourn-times"
    misclassification = "misclassification"
    loadings = "loadings"
    markers = "markers"
    events = "events"
    fractions = "fractions"
    diagnostics = "diagnostics"
    coefficients = "coefficients"
    branches = "branches"
    stability = "stability"
    changing_features = "changing-features"


@app.command()
def describe(
    model: Model,
    table: Annotated[Part | None, typer.Option(help="Write this one table, as CSV.")] = None,
    out: Out = None,
) -> None:
    """Print what a model has learnt."""
    check_out(out, model)
    fitted = model_of(saved := pc.load(model))
    if table:
        write_table(learnt(fitted, table), out)
    elif out:
        raise InputError("--out needs --table.")
    else:
        print_model(fitted)
        if saved is not fitted:
            print(saved)


def learnt(model: object, table: Part) -> pl.DataFrame:
    if table == Part.stability and hasattr(model, "phenotypes"):
        raise InputError("The stability of phenotypes needs the data. Use 'phenocourse rank'.")
    return method_of(model, table.name)()
