"""Decoders that convert the outputs of a link to values of y."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._data import Response
from .._typing import FloatArray, IntArray


def number_by_first_appearance(labels: NDArray[np.generic]) -> IntArray:
    """Encode `labels` as 0, 1, ... in order of first appearance, so that the codes do not depend on their values."""
    _, first_indices, codes = np.unique(labels, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first_indices))[codes]


def choose_origin(y: Response) -> NDArray[Any] | None:
    """Return the value from which dates or very large integers in `y` are measured, or None for other numbers."""
    return None if y.levels is None else y.levels[[len(y.levels) // 2]]


def restore_response_dtype(values: FloatArray, origin: NDArray[Any] | None) -> NDArray[Any]:
    """Return `origin + values`. For dates and durations, `values` are seconds, and the result has their dtype."""
    if origin is None:
        return values
    if origin.dtype.kind not in "mM":
        return values + origin.astype(np.float64)
    time_unit = np.array(1, f"m8[{np.datetime_data(origin.dtype)[0]}]")
    seconds_per_unit = Response(np.zeros(1), time_unit[None]).to_numeric()
    return origin + np.round(values / seconds_per_unit).astype(np.int64) * time_unit


def stack_responses(columns: list[NDArray[Any]]) -> NDArray[Any]:
    """Return the only one of `columns`, or all of them along axis 1, as objects if their dtypes differ in kind."""
    if len(columns) == 1:
        return columns[0]
    if len({column.dtype.kind for column in columns}) > 1:
        columns = [np.fromiter(column, object, len(column)) for column in columns]
    return np.stack(columns, axis=1)


class NumericDecoder(NamedTuple):
    """Decodes y = origin + clip(mean + sd * output, low, high). For dates, all fields but `origin` are in seconds."""

    origin: NDArray[Any] | None
    mean: float
    sd: float
    low: float
    high: float

    def encode_response(self, y: Response) -> FloatArray:
        """Return `y` relative to `origin`, clipped and standardized."""
        return (y.to_numeric(self.origin).clip(self.low, self.high) - self.mean) / self.sd

    def decode_values(self, outputs: FloatArray) -> NDArray[Any]:
        """Convert the first column of `outputs` to the units of y."""
        return restore_response_dtype((self.mean + self.sd * outputs[:, 0]).clip(self.low, self.high), self.origin)


class ClassDecoder(NamedTuple):
    """The class labels, and the index of the output that holds the probability of each."""

    classes: NDArray[Any]
    output_indices: IntArray

    def decode_probabilities(self, outputs: FloatArray) -> FloatArray:
        """Return the normalized class probabilities in `outputs`, in the order of `classes`."""
        probabilities = outputs[:, self.output_indices]
        return probabilities / probabilities.sum(axis=1, keepdims=True)

    def decode_values(self, outputs: FloatArray) -> NDArray[Any]:
        """Return the most probable class for each row of `outputs`."""
        return self.classes[outputs[:, self.output_indices].argmax(axis=1)]

    def reorder(self, permutation: IntArray) -> ClassDecoder:
        """Return a decoder whose class i is class `permutation[i]` of this one."""
        return ClassDecoder(self.classes[permutation], self.output_indices[permutation])
