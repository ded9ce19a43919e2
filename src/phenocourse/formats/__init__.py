"""One module for each file format, each ending in a Cohort."""

from phenocourse.formats.reader import read

__all__ = ["read"]
