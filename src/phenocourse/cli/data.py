"""The commands that read and write data, and fit nothing."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

import phenocourse as pc
from phenocourse.cli.arguments import (
    Data,
    Format,
    Json,
    Records,
    app,
)
from phenocourse.cli.flags import chosen, with_flags
from phenocourse.cli.inspecting import print_inspection, print_proposal
from phenocourse.cli.printing import (
    note,
    print_summary,
)
from phenocourse.cli.steps import (
    check_out,
    opened,
)
from phenocourse.reading_options import ReadOptions


@app.command()
@with_flags(Reading=ReadOptions)
def inspect(
    data: Data, records: Records = None, format: Format = None, as_json: Json = False, **flags: Any
) -> None:
    """Show what is read, what is left out and why, and what looks wrong."""
    found = pc.inspect(data, format, records=records, **chosen(ReadOptions, flags))
    if as_json:
        print(json.dumps(found.to_dict(), indent=2))
    elif hasattr(found, "command"):
        print_proposal(found)  # type: ignore[arg-type]
    else:
        print_inspection(found)


@app.command()
@with_flags(Reading=ReadOptions)
def export(
    data: Data,
    out: Annotated[
        Path, typer.Option(help="A .h5ed (EHRData) or .pcc file, or a new folder (MEDS).")
    ],
    to: Annotated[
        str | None, typer.Option(help="ehrdata, cohort or meds; by default from --out.")
    ] = None,
    records: Records = None,
    format: Format = None,
    **flags: Any,
) -> None:
    """Read data, and write the cohort as MEDS, EHRData or a saved cohort."""
    from phenocourse.formats.export import check_export_path, export_format

    check_export_path(out, kind := export_format(out, to), [data, records])
    options = {"records": records, **chosen(ReadOptions, flags)}
    if kind == "cohort":
        cohort = pc.convert(data, out, format, purpose=None, **options)
    else:
        pc.export(cohort := pc.read(data, format, **options), out, to)
    print_summary(cohort.summary())
    note(f"Wrote {out}. It holds patient data.")


@app.command()
@with_flags(Reading=ReadOptions)
def convert(
    data: Data,
    out: Annotated[Path, typer.Option(help="Cohort file to write, such as study.pcc.")],
    records: Records = None,
    format: Format = None,
    like: Annotated[
        Path | None, typer.Option(help="A model file: read the data as its training data was.")
    ] = None,
    **flags: Any,
) -> None:
    """Turn data of any size into a saved cohort, which the other commands stream."""
    check_out(out, data, records, like)
    model = opened(like) if like else None
    cohort = pc.convert(
        data, out, format, records=records, like=model, **chosen(ReadOptions, flags)
    )
    print_summary(cohort.summary())
    note(f"Wrote {out}. It holds patient data.")


@app.command()
def download(
    folder: Annotated[Path, typer.Argument(help="Where to put the files.")],
    set: Annotated[str, typer.Option(help="a, b or c.")] = "a",
    url: Annotated[str | None, typer.Option(help="A mirror of the publisher's folder.")] = None,
) -> None:
    """Download a set of the open PhysioNet 2012 ICU records."""
    print(*pc.download_physionet2012(folder, set, url), sep="\n")
