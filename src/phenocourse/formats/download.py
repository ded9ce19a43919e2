"""Downloading the open PhysioNet 2012 files."""

from pathlib import Path
from tempfile import TemporaryDirectory

from phenocourse.errors import InputError
from phenocourse.files.disk import PathLike
from phenocourse.formats.reader import read

PHYSIONET_2012 = "https://physionet.org/files/challenge-2012/1.0.0/"


def download_physionet2012(
    folder: PathLike, set: str = "a", url: str | None = None
) -> tuple[Path, Path]:
    """Fetch set a, b or c into `folder`, and return the paths of its records and outcomes.

    Files already there are kept. New ones get their names only once they read as a cohort.
    """
    import pooch

    if set not in ("a", "b", "c"):
        raise InputError(f"set must be 'a', 'b' or 'c', not {set!r}.")
    url = url or PHYSIONET_2012
    home = Path(folder).expanduser()
    archive, outcomes = home / f"set-{set}.tar.gz", home / f"Outcomes-{set}.txt"
    missing = [path for path in (archive, outcomes) if not path.exists()]
    if not missing:
        return archive, outcomes
    try:
        home.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=home) as scratch:
            drafts = {path: Path(scratch, path.name) for path in missing}
            for draft in drafts.values():
                pooch.HTTPDownloader(timeout=60)(
                    f"{url.rstrip('/')}/{draft.name}", str(draft), None
                )
            read(
                drafts.get(archive, archive),
                "physionet2012",
                records=drafts.get(outcomes, outcomes),
            )
            for path, draft in drafts.items():
                draft.replace(path)
    except (OSError, InputError) as error:
        raise InputError(
            f"Downloading set {set} from {url} to {home} failed; nothing was kept. {error}"
        ) from error
    return archive, outcomes
