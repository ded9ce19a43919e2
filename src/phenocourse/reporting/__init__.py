"""Figures, and the page that holds them. `phenocourse.report` is the function that makes it."""
