"""The application, and the arguments that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

# A rich traceback could print the values of local variables, and with them patients' data.
app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
fit_app = typer.Typer(no_args_is_help=True, help="Fit a model and save it.")
app.add_typer(fit_app, name="fit")

Data = Annotated[
    Path, typer.Argument(help="A table, a database's folder, an archive, or a saved cohort.")
]
Model = Annotated[Path, typer.Argument(help="A file written by 'phenocourse fit'.")]
Records = Annotated[
    Path | None, typer.Option(help="A table with a line a record: outcomes, covariates.")
]
Format = Annotated[
    str | None,
    typer.Option(
        help="table, meds, mimic, mimic-extract, eicu, omop, ehrdata, physionet2012, "
        "physionet2019 or cohort; by default recognised."
    ),
]
ModelOut = Annotated[Path, typer.Option(help="Model file to write, such as icu.pcm.")]
Out = Annotated[
    Path | None, typer.Option(help="CSV, .xlsx or .parquet file; by default standard output.")
]
Page = Annotated[
    Path | None, typer.Option("--report", help="Write the report too, to this HTML file.")
]
Train = Annotated[
    Path | None,
    typer.Option(
        help="The data that the model was fitted to: it checks the split, and adds baselines."
    ),
]
TrainRecords = Annotated[
    Path | None, typer.Option(help="The records table of --train; by default --records.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
