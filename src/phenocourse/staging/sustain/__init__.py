"""Subtype and Stage Inference."""
