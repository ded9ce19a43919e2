"""Pseudotime: an order for samples that have no clock."""
