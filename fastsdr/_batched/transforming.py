"""Implement `Fits.transform` for the three input layouts of `fit_many`."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._data import ColumnSchema, Table, format_label, read_table
from .._data.arrays import check_not_lazy, to_array_with_missing, validate_row_vector
from .._data.dataset import check_indexes
from .._data.frames import is_frame
from .._data.input_types import PredictorInput
from .._data.response import read_response
from .._typing import FloatArray

# Maps a problem index and rows of X to the reduced predictors, padded to the largest dimension.
type ProblemTransform = Callable[[int, Table | NDArray[Any]], FloatArray]


def read_stack(X: PredictorInput, problem_count: int, schema: ColumnSchema) -> Table | NDArray[Any]:
    """Return `X` as an array of shape (k, n, p) or (n, p), or as a table if it is a DataFrame or sparse."""
    check_not_lazy(X)
    if is_frame(X) or hasattr(X, "tocsr"):
        return read_table(X, schema, allow_masked=True)
    array = to_array_with_missing(X, "X")
    p = schema.input_schema.p
    if array.ndim < 2 or array.shape[-1] != p or array.shape[:-2] not in ((), (problem_count,)):
        raise ValueError(f"X must have shape ({problem_count}, n, {p}) or (n, {p}), not {array.shape}")
    return array


def transform_groups(
    X: PredictorInput,
    groups: ArrayLike,
    fitted_groups: NDArray[Any],
    schema: ColumnSchema,
    transform_problem: ProblemTransform,
    dimension: int,
) -> FloatArray:
    """Transform each row of `X` by the problem whose entry of `fitted_groups` is the row's label in `groups`."""
    check_indexes(X=X, groups=groups)
    table = read_table(X, schema, allow_masked=True)
    labels = validate_row_vector(to_array_with_missing(groups, "groups"), table.n, "groups")
    reduced = np.empty((table.n, dimension))
    if table.n == 0:
        return reduced
    response = read_response(labels, "groups").match_classes(fitted_groups)
    order = np.argsort(response.values, kind="stable")
    starts = np.flatnonzero(np.diff(response.values[order], prepend=-np.inf))
    problem_indices = {label: i for i, label in enumerate(fitted_groups)}
    for label, rows in zip(response.take(order[starts]).to_original(), np.split(order, starts[1:])):
        if label not in problem_indices:
            raise ValueError(f"groups has the label {format_label(label)!r} in row {rows[0]}, which was not fitted")
        reduced[rows] = transform_problem(problem_indices[label], table.select_rows(rows))
    return reduced
