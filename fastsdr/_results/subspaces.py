"""The distance between two subspaces."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import orth

from .._data import ColumnSchema, validate_table
from .._data.input_types import PredictorInput
from .._typing import FloatArray
from .fit import Fit


def _to_matrix(subspace: Fit | ArrayLike, parameter_name: str) -> FloatArray:
    """Return the vectors that span `subspace` as the columns of a finite matrix. Errors name `parameter_name`."""
    array = np.asarray(subspace.directions if isinstance(subspace, Fit) else subspace, np.float64)
    array = array[:, None] if array.ndim == 1 else array
    if array.ndim != 2 or not np.isfinite(array).all():
        raise ValueError(
            f"{parameter_name} must be a Fit, or a finite vector or (p, d) matrix, but has shape {array.shape}"
        )
    return array


def _project_rows(
    matrix: FloatArray, parameter_name: str, X: PredictorInput, schema: ColumnSchema | None
) -> FloatArray:
    """Return the centered rows of `X`, encoded by `schema`, times `matrix`. Errors name `parameter_name`."""
    table = validate_table(X, schema)
    if table.p != len(matrix):
        raise ValueError(f"X has {table.p} columns, but {parameter_name} has {len(matrix)} rows")
    table.check_finite()
    rows = table.take(slice(None))
    return (rows - rows.mean(axis=0)) @ matrix


def _compute_orthonormal_basis(matrix: FloatArray) -> FloatArray:
    """Return an orthonormal basis of the column space of `matrix`, whatever the scales of its columns."""
    norms = np.hypot.reduce(matrix, axis=0, initial=0.0)
    return orth(matrix[:, norms > 0] / norms[norms > 0]) if norms.any() else matrix[:, :0]


def _get_schema(subspace: Fit | ArrayLike) -> ColumnSchema | None:
    """Return the schema of `subspace` if it is a fit with column names or an encoding, and otherwise None."""
    return subspace._schema if isinstance(subspace, Fit) and (subspace.feature_names or subspace._encoding) else None


def _match_schema(schema: ColumnSchema | None, matrix: FloatArray) -> ColumnSchema | None:
    """Return the other argument's `schema` for `matrix`, without its splines if `matrix` has no rows for them."""
    if schema and schema.encoding and len(matrix) == schema.basis_start < schema.p:
        return ColumnSchema.from_encoding(replace(schema.encoding, splines=()), schema.column_types)
    return schema


def subspace_distance(a: Fit | ArrayLike, b: Fit | ArrayLike, X: PredictorInput | None = None) -> float:
    """Compute the sine of the largest principal angle between two subspaces.

    Parameters
    ----------
    a, b : Fit or array-like of shape (p,) or (p, d)
        A fit, or a matrix whose columns span the subspace.
    X : array-like, sparse matrix or DataFrame of shape (n, p), optional
        If given, the angles are those between the reduced predictors of these rows, and do not depend on the units
        of X.

    Returns
    -------
    float
        The distance, from 0 for equal subspaces to 1. It is 1 if either subspace contains a direction orthogonal to
        the other, and therefore whenever their dimensions differ.

    Examples
    --------
    >>> import fastsdr
    >>> round(fastsdr.subspace_distance([1, 0], [1, 1]), 4)
    0.7071
    """
    matrix_a, matrix_b = _to_matrix(a, "a"), _to_matrix(b, "b")
    schema_a, schema_b = _get_schema(a), _get_schema(b)
    if X is not None:  # Each fit encodes X separately, so their factor levels may differ.
        matrix_a = _project_rows(matrix_a, "a", X, schema_a or _match_schema(schema_b, matrix_a))
        matrix_b = _project_rows(matrix_b, "b", X, schema_b or _match_schema(schema_a, matrix_b))
    elif schema_a and schema_b and schema_a.names and schema_b.names and schema_a.names != schema_b.names:
        if set(schema_a.names) != set(schema_b.names):
            raise ValueError(f"the fits have different columns: {list(schema_a.names)} and {list(schema_b.names)}")
        matrix_b = matrix_b[list(map(schema_b.names.index, schema_a.names))]
    basis_a, basis_b = _compute_orthonormal_basis(matrix_a), _compute_orthonormal_basis(matrix_b)
    if len(basis_a) != len(basis_b):
        raise ValueError(f"a has {len(basis_a)} rows, but b has {len(basis_b)}")
    if basis_a.shape != basis_b.shape or basis_a.size == 0:
        return float(basis_a.shape != basis_b.shape)
    return min(1.0, float(np.linalg.norm(basis_a - basis_b @ (basis_b.T @ basis_a), 2)))
