"""One score at several horizons, from baseline: the fused sparse group lasso."""
