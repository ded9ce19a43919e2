"""What every format's `read` is asked."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from phenocourse.cohort.built import Expected
from phenocourse.cohort.scratch import IN_MEMORY, Store
from phenocourse.errors import InputError, listing
from phenocourse.reading_options import ReadOptions


@dataclass(frozen=True)
class Request:
    """`purpose` is 'fit' or 'evaluate', where that decides which of a format's splits is read.

    Tables and databases keep their features in the `store`. Other formats ignore it.
    """

    path: Path
    records: Any
    options: ReadOptions
    expected: Expected
    purpose: str | None = None
    store: Store = IN_MEMORY

    def with_defaults(self, layout: dict[str, Any], defaults: dict[str, Any]) -> ReadOptions:
        """The user's options over a format's defaults. Its `layout` is not theirs to change."""
        given = self.options.given()
        if fixed := [name for name, value in given.items() if layout.get(name, value) != value]:
            raise InputError(f"This format fixes {listing(fixed)}. Drop those options.")
        return ReadOptions.of(defaults | given | layout)

    def expecting(self, *optional: str) -> Expected:
        return replace(self.expected, optional=[*self.expected.optional, *optional])
