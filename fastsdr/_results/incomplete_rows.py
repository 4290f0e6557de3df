"""Give a missing result for each incomplete row of X, as a fit with ``missing="drop"`` does."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._data import ColumnSchema, Table, encode_table, read_table
from .._data.input_types import PredictorInput


def read_complete_rows(X: PredictorInput | Table, schema: ColumnSchema) -> tuple[Table, NDArray[np.bool_] | None]:
    """Return the rows of `X` without missing values, encoded by `schema`, and their mask, or None if that is all rows.

    An infinite value raises ValueError.
    """
    table = read_table(X, schema, allow_masked=True)
    table.check_not_infinite()
    is_complete = ~table.nonfinite.rows
    if is_complete.all():
        return encode_table(table, schema.encoding), None
    return encode_table(table.select_rows(np.flatnonzero(is_complete)), schema.encoding), is_complete


def insert_missing_rows(
    values: NDArray[Any], is_complete: NDArray[np.bool_] | None, are_labels: bool = False
) -> NDArray[Any]:
    """Return the rows of `values` where `is_complete` is true, and NaN or NaT elsewhere; None for class labels."""
    if is_complete is None:
        return values
    shape = (len(is_complete), *values.shape[1:])
    if values.dtype.kind in "fmM" and not are_labels:
        result = np.full(shape, np.nan if values.dtype.kind == "f" else "NaT", values.dtype)
    else:
        result = np.full(shape, None, object)
        if values.dtype.kind in "mM":  # `astype(object)` would convert nanosecond times to integers.
            values = np.fromiter(values.flat, object).reshape(values.shape)
    result[is_complete] = values
    return result
