"""Convert the three input layouts of `fit_many` to one: flat y and weights, with an index range per problem."""

from typing import Any, NamedTuple, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._data import (
    EMPTY,
    ColumnSchema,
    DataMetadata,
    Dataset,
    MissingPolicy,
    Table,
    encode_table,
    format_label,
    read_table,
    validate_dataset,
    validate_table,
)
from .._data.arrays import check_not_lazy, find_missing, to_array_with_missing, validate_row_vector
from .._data.dataset import check_indexes
from .._data.encoding_statistics import EncodingStatistics
from .._data.frames import is_frame
from .._data.input_types import PredictorInput
from .._data.options import check_choice
from .._data.response import check_not_blank, check_not_numeric_text, get_class_order, is_categorical, read_response
from .._typing import IntArray


class ProblemSet(NamedTuple):
    """The inputs of all problems. Problem i has the entries `bounds[i]:bounds[i + 1]` of `y` and `weights`."""

    X: Table | NDArray[Any]  # An array has shape (k, n, p).
    y: NDArray[Any]
    weights: NDArray[Any] | None
    bounds: IntArray
    is_categorical: bool  # Whether the input type of y marks it as class labels.
    shares_X: bool = False  # Whether every problem uses all rows of X.
    row_order: IntArray | None = None  # The row of X for each entry of y, or None if their order is the same.
    groups: NDArray[Any] | None = None  # The label of each problem.
    class_order: tuple[str, ...] | None = None
    drops_incomplete_rows: bool = False  # Whether `missing` is "drop".

    @property
    def size(self) -> int:
        """The number of problems."""
        return len(self.bounds) - 1

    @property
    def p(self) -> int:
        """The number of columns of each problem."""
        return self.X.p if isinstance(self.X, Table) else int(self.X.shape[2])

    @property
    def metadata(self) -> DataMetadata:
        """The column schema and class order that all problems share."""
        schema = self.X.schema if isinstance(self.X, Table) else ColumnSchema(self.p, None)
        return DataMetadata(schema, self.class_order, drops_incomplete_rows=self.drops_incomplete_rows)

    def get_table(self, start: int, stop: int) -> Table:
        """Return the concatenated rows of the problems `start:stop` as a kernel-readable table.

        If the problems share X, the table contains its rows once.
        """
        if not isinstance(self.X, Table):
            return validate_table(self.X[start:stop].reshape(-1, self.p)).to_kernel_readable(slice(None))
        rows = slice(None) if self.shares_X else slice(int(self.bounds[start]), int(self.bounds[stop]))
        return self.X.to_kernel_readable(rows if self.row_order is None else self.row_order[rows])

    def get_dataset(self, i: int, threads: int | None) -> Dataset:
        """Return problem `i` as a dataset, validated as in `fit`."""
        rows = slice(self.bounds[i], self.bounds[i + 1])
        X = self.get_table(i, i + 1) if isinstance(self.X, Table) else self.X[i]
        weights = None if self.weights is None else self.weights[rows]
        missing: MissingPolicy = "drop" if self.drops_incomplete_rows else "raise"
        data = validate_dataset(
            X, self.y[rows], weights, threads=threads, missing=missing, categorical=self.is_categorical
        )
        if self.is_categorical:
            return data._replace(y=(data.y[0]._replace(class_order=self.class_order),))
        return data

    def describe_problem(self, i: int) -> str:
        """Return the prefix that identifies problem `i` in an error message."""
        if self.groups is None:
            return f"problem {i}"
        return f"problem {i} (group {format_label(self.groups[i])}; row indices are relative to the group)"


def _split_by_group(
    X: PredictorInput, y: ArrayLike, weights: ArrayLike | None, groups: ArrayLike, drops_incomplete_rows: bool
) -> ProblemSet:
    """Return one problem per distinct label in `groups`, in sorted label order, without copying `X`."""
    check_indexes(X=X, y=y, weights=weights, groups=groups)
    table = read_table(X, allow_masked=True)
    row_arguments = {"y": y, "groups": groups} | ({} if weights is None else {"weights": weights})
    arrays = {
        name: validate_row_vector(to_array_with_missing(values, name), table.n, name)
        for name, values in row_arguments.items()
    }
    if not is_categorical(y):
        check_not_numeric_text(arrays["y"])
    if drops_incomplete_rows:
        kept_indices = np.flatnonzero(~find_missing(arrays["groups"], "groups"))
    else:
        kept_indices = np.arange(table.n)
    labels = read_response(arrays["groups"][kept_indices], "groups")
    check_not_blank(labels, "groups")
    is_sorted = (labels.values[1:] >= labels.values[:-1]).all()
    sort_order = slice(None) if is_sorted else np.argsort(labels.values, kind="stable")
    row_order = None if is_sorted and len(kept_indices) == table.n else kept_indices[sort_order]
    rows = slice(None) if row_order is None else row_order
    labels = labels.take(sort_order)
    group_starts = np.flatnonzero(np.diff(labels.values, prepend=-np.inf))
    return ProblemSet(
        X=table,
        y=arrays["y"][rows],
        weights=None if weights is None else arrays["weights"][rows],
        bounds=np.r_[group_starts, len(kept_indices)],
        is_categorical=is_categorical(y),
        row_order=row_order,
        groups=labels.take(group_starts).to_original(),
        class_order=get_class_order(y),
    )


def _read_stacked_problems(X: PredictorInput, y: ArrayLike, weights: ArrayLike | None) -> ProblemSet:
    """Return one problem per row of `y`, for an `X` of shape (k, n, p) or a shared `X` of shape (n, p)."""
    if weights is not None and np.ndim(weights) == 1:
        check_indexes(X=X, weights=weights)
    check_not_lazy(X)
    X = X if is_frame(X) or hasattr(X, "tocsr") else to_array_with_missing(X, "X")
    predictors = X if isinstance(X, np.ndarray) and X.ndim == 3 else read_table(X)
    y = to_array_with_missing(y, "y")
    X_shape = (predictors.n, predictors.p) if isinstance(predictors, Table) else predictors.shape
    if y.ndim != 2 or y.shape[-(len(X_shape) - 1) :] != X_shape[:-1] or 0 in X_shape:
        raise ValueError(
            f"X has shape {X_shape} and y {y.shape}; fit_many takes X (k, n, p) or (n, p) with y (k, n),"
            " or X (N, p) and y (N,) with groups"
        )
    if weights is not None:
        weights = to_array_with_missing(weights, "weights")
        if weights.shape not in (y.shape, y.shape[1:]):
            raise ValueError(f"weights must have shape {y.shape} or {y.shape[1:]}, not {weights.shape}")
        weights = np.broadcast_to(weights, y.shape).ravel()
    check_not_numeric_text(y.ravel())
    bounds = np.arange(len(y) + 1) * y.shape[1]
    return ProblemSet(
        predictors, y.ravel(), weights, bounds, is_categorical=False, shares_X=isinstance(predictors, Table)
    )


def validate_problems(
    X: PredictorInput, y: ArrayLike, weights: ArrayLike | None, groups: ArrayLike | None, missing: MissingPolicy
) -> ProblemSet:
    """Validate the data arguments of `fit_many`, and encode `X`.

    Factor levels and imputed values are computed from all problems together, so that all have the same columns.
    """
    check_choice(missing, "missing", get_args(MissingPolicy))
    drops_incomplete_rows = missing == "drop"
    impute = missing == "impute"
    if groups is None:
        problems = _read_stacked_problems(X, y, weights)
    else:
        problems = _split_by_group(X, y, weights, groups, drops_incomplete_rows)
    problems = problems._replace(drops_incomplete_rows=drops_incomplete_rows)
    table = problems.X
    if impute and not isinstance(table, Table):
        table = read_table(table.reshape(-1, problems.p))
    if not (isinstance(table, Table) and table.n and (impute or table.has_categorical)):
        return problems
    # Rows that will be dropped get weight 0, so that they contribute no factor levels.
    row_weights = ~table.nonfinite.rows + 0.0 if drops_incomplete_rows else EMPTY
    row_weights = row_weights if row_weights.any() else EMPTY
    encoding = EncodingStatistics.from_table(table, (), row_weights, 1.0, impute).to_encoding()
    return problems._replace(X=encode_table(table, encoding))
