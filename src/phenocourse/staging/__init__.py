"""Progression with no follow-up: subtypes and stages, and pseudotime."""
