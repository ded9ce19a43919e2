"""Writing a cohort for other tools, as MEDS or EHRData."""

from collections.abc import Iterable
from pathlib import Path

from phenocourse.cohort import Cohort
from phenocourse.errors import InputError
from phenocourse.files.disk import PathLike, new_folder, write_atomically
from phenocourse.formats.ehrdata_writer import encode_ehrdata
from phenocourse.formats.meds_writer import write_meds
from phenocourse.formats.overwrite import check_output_directory, check_output_file

_BY_ENDING = {".h5ed": "ehrdata", ".pcc": "cohort", "": "meds"}


def export(cohort: Cohort, path: PathLike, format: str | None = None) -> None:
    """Write, whole or not at all, EHRData (.h5ed), a saved cohort (.pcc) or a MEDS folder."""
    if not isinstance(cohort, Cohort) or not len(cohort):
        raise InputError(
            "export takes a Cohort with records in it. Build one with phenocourse.read."
        )
    format = export_format(path, format)
    check_export_path(path, format, cohort.input_paths)
    if format == "cohort":
        cohort.save(path)
    elif format == "meds":
        with new_folder(path) as folder:
            write_meds(cohort, cohort.stacked(), folder)
    else:
        write_atomically(path, encode_ehrdata(cohort, cohort.stacked()))


def check_export_path(path: PathLike, format: str, inputs: Iterable[object]) -> None:
    """Refuse an export that would alter an input.

    Parameters
    ----------
    path
        The file or directory to write.
    format
        The result of `export_format`.
    inputs
        The files and directories that the cohort is read from.
    """
    if format == "meds":
        check_output_directory(path, inputs, is_dataset=True)
    else:
        check_output_file(path, inputs)


def export_format(path: PathLike, format: str | None) -> str:
    format = format or _BY_ENDING.get(Path(path).suffix.lower())
    if format not in _BY_ENDING.values():
        raise InputError(
            "Export to a name that ends in .h5ed (EHRData) or .pcc, or to a new folder (MEDS); or "
            "name one of the formats 'ehrdata', 'cohort' and 'meds'."
        )
    return str(format)
