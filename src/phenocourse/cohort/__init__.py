"""The data type: building, binning and splitting cohorts."""

from phenocourse.cohort.cohort import Cohort

__all__ = ["Cohort"]
