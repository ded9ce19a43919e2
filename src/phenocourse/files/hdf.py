"""Opening a pandas HDF5 store, whose pickles could otherwise run any code."""

import io
import pickle
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from phenocourse.errors import InputError, extra

# All that frames of numbers, text, dates and categories need.
_PLAIN = re.compile(
    r"numpy\.(_?core\.multiarray\.(_reconstruct|scalar)|ndarray|dtype)|_codecs\.encode"
    r"|datetime\.(date|datetime|timedelta|timezone)|(builtins|__builtin__)\.(frozen)?set"
    r"|pandas\._libs\.tslibs\.offsets\.[A-Z]\w+"
)


@contextmanager
def open_store(path: Path) -> Iterator[Any]:
    pandas, tables = extra("pandas", "hdf5"), extra("tables", "hdf5")
    pickles = extra("tables.ptpickle", "hdf5")

    class Plain(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if not _PLAIN.fullmatch(f"{module}.{name}"):
                raise tables.PickleNotAllowedError(f"{module}.{name}")
            return super().find_class(module, name)

    def loads(content: bytes, encoding: str = "latin1", **_: Any) -> Any:
        return Plain(io.BytesIO(content), encoding=encoding).load()

    usual, pickles.loads = pickles.loads, loads
    try:
        with pandas.HDFStore(path, "r") as store:
            yield store
    except tables.PickleNotAllowedError as error:
        raise InputError(
            f"{path} holds a Python object ({error}), which is not safe to open. Save its frames "
            "again with only numbers, text and dates."
        ) from error
    except (tables.HDF5ExtError, OSError) as error:
        if getattr(error, "errno", None) or "unable to lock" in str(error).lower():
            raise InputError(
                f"{path} could not be opened or locked. Close any program that is writing it. On a "
                "disk without file locks, set HDF5_USE_FILE_LOCKING=FALSE."
            ) from error
        raise InputError(f"{path} is not a whole HDF5 file. Copy it again.") from error
    finally:
        pickles.loads = usual
