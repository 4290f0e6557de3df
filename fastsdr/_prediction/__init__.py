"""Prediction for `method="auto"`: links from the reduced predictors to outputs, and decoders from outputs to y."""
