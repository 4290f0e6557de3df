"""The subspace search of `method="auto"`: fit y on a few directions, and select the model by cross-validation."""
