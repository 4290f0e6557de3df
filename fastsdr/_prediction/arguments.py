"""Validate the arguments that select quantiles and thresholds of a conditional distribution."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._data.response import read_response
from .._typing import FloatArray


def _to_vector(values: ArrayLike, name: str) -> NDArray[Any]:
    """Return the scalar or sequence `values` as a 1-D array."""
    array = np.atleast_1d(values)
    if array.ndim != 1:
        raise ValueError(f"{name} must be a scalar or a 1-D sequence, but has shape {array.shape}")
    return array


def validate_probabilities(quantiles: ArrayLike) -> FloatArray:
    """Return `quantiles` as a vector of probabilities."""
    array = _to_vector(quantiles, "quantiles")
    if array.dtype.kind not in "fiu":
        raise TypeError(f"quantiles must be numbers from 0 to 1, not {quantiles!r}")
    if len(invalid := array[~((array >= 0) & (array <= 1))]):
        raise ValueError(f"quantiles must be from 0 to 1, not {invalid[0]}")
    return array.astype(np.float64)


def validate_thresholds(thresholds: ArrayLike, origin: NDArray[Any] | None) -> FloatArray:
    """Return `thresholds` minus the `origin` of y, which they must match in being numbers, dates or durations."""
    array = _to_vector(thresholds, "thresholds")
    expected_kind = origin.dtype.kind if origin is not None and origin.dtype.kind in "mM" else "f"
    if array.dtype.kind == expected_kind == "f":  # These may be infinite.
        if np.isnan(array).any():
            raise ValueError(f"thresholds has a missing value at index {np.isnan(array).argmax()}")
        return array.astype(np.float64) - (0.0 if origin is None else float(origin[0]))
    response = read_response(array, "thresholds")
    kind = response.to_original().dtype.kind
    if response.is_categorical or (kind if kind in "mM" else "f") != expected_kind:
        expected = {"f": "numbers", "m": "durations", "M": "dates"}[expected_kind]
        raise TypeError(f"thresholds must be {expected}, as y was, not {thresholds!r}")
    return response.to_numeric(origin)
