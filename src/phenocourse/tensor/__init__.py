"""The tensor family: PARAFAC2 models."""
