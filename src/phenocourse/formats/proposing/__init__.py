"""Inference of the roles of a plain table's columns, for `inspect` to propose."""
