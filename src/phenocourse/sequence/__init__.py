"""Models of how records unfold in time."""
