"""Scoring a model on a cohort: metrics, intervals, baselines and guards."""
