"""Midranks and normal scores of weighted values with ties."""

import numpy as np
from scipy.special import ndtri

from .._typing import FloatArray


def compute_midranks(group_weights: FloatArray) -> FloatArray:
    """Return the midrank, between 0 and 1, of each of the ordered groups of tied values that have `group_weights`."""
    return np.asarray((np.cumsum(group_weights) - group_weights / 2) / group_weights.sum())


def compute_normal_scores(values: FloatArray, weights: FloatArray | None = None) -> FloatArray:
    """Return the standard normal quantile at the midrank of each of `values`, under `weights` if they are given."""
    labels = np.unique(values, return_inverse=True)[1]
    midranks = compute_midranks(np.bincount(labels, weights).astype(np.float64))
    return np.asarray(ndtri(midranks.clip(1e-6, 1 - 1e-6))[labels])  # a negligible weight must not give infinity
