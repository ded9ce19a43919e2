"""What models share: preparation, batches, losses, heads, training and model files."""
