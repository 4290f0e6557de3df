"""Unpenalized estimates of the loadings and marginal effects over all columns, with their sampling covariance."""
