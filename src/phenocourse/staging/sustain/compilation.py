"""Numba compilation, with a disk cache wherever one can be written."""

# mypy: allow-untyped-calls

from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

import numba
from numba.core.caching import FunctionCache


class _OptionalCache(FunctionCache):
    """A cache whose I/O errors, such as a full disk, cost only a compilation."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        with suppress(OSError):
            return super().load_overload(signature, context)

    def save_overload(self, signature: Any, result: Any) -> None:
        with suppress(OSError):
            super().save_overload(signature, result)


def compile_kernel[Kernel: Callable[..., Any]](function: Kernel, fastmath: bool = False) -> Kernel:
    """Compile a function on its first call, releasing the GIL.

    Parameters
    ----------
    function
        A function that Numba can compile in nopython mode.
    fastmath
        Whether floating-point operations may be reordered.
    """
    dispatcher: Any = numba.njit(nogil=True, error_model="numpy", fastmath=fastmath)(function)
    # Numba raises RuntimeError if neither the installation nor the home directory is writable.
    with suppress(RuntimeError):
        dispatcher._cache = _OptionalCache(function)
    return cast(Kernel, dispatcher)
