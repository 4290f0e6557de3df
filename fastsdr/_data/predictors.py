"""Convert the caller's X to a `Table` in two steps: read it in its original layout, and then encode it."""

import os
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .arrays import check_not_lazy, to_array, to_array_with_missing
from .column_blocks import ALL, CONVERSION_CHUNK_SIZE, ColumnBlock, SparseBlock
from .column_types import read_column_types
from .encoding import Encoding
from .encoding_statistics import EncodingStatistics
from .frames import get_adapter, is_frame
from .input_types import Frame, PredictorInput
from .table import ColumnSchema, Table
from .times import to_numeric_predictor

MAX_SILENT_ROW_COUNT = 20  # In a call with at most this many rows, unseen levels cause no warning.
_PACKAGE_PREFIX = f"{Path(__file__).parents[1]}{os.sep}"


def _reorder_columns(
    frame: Frame, names: tuple[str, ...], expected_names: tuple[str, ...]
) -> tuple[Frame, tuple[str, ...]]:
    """Return `frame` and its `names` in the order of `expected_names`, with unexpected columns last.

    A list column "a" is matched by the name of its first element, "a[0]".
    """
    index_by_name = {name: j for j, name in enumerate(expected_names)}
    ranks = [index_by_name.get(name, index_by_name.get(f"{name}[0]", len(index_by_name))) for name in names]
    order = sorted(range(len(names)), key=ranks.__getitem__)
    if order == list(range(len(names))):
        return frame, names
    return get_adapter(frame).select_columns(frame, order), tuple(names[j] for j in order)


def _check_names(names: tuple[str, ...], expected_names: tuple[str, ...]) -> None:
    """Raise ValueError, listing the missing and unexpected columns, unless `names` equals `expected_names`."""
    if names != expected_names:
        missing = sorted(set(expected_names) - set(names))
        unexpected = sorted(set(names) - set(expected_names))
        raise ValueError(f"X does not have the expected columns: missing {missing[:20]}, unexpected {unexpected[:20]}")


def drop_extra_columns(frame: Frame, expected_names: tuple[str, ...]) -> Frame:
    """Return the columns of `frame` that supply `expected_names`.

    If one is missing, return all of `frame`, so that the error also lists the columns that may be misnamed.
    """
    adapter = get_adapter(frame)
    names = tuple(map(str, adapter.get_names(frame)))
    if names == expected_names:
        return frame
    present_names = set(names)
    required_names = {name if name in present_names else name.rpartition("[")[0] or name for name in expected_names}
    if not required_names < present_names:
        return frame
    return adapter.select_columns(frame, [j for j, name in enumerate(names) if name in required_names])


def read_column_names(frame: Frame) -> tuple[str, ...]:
    """Return the column names of `frame` as text. Raise ValueError unless it has columns with distinct names."""
    names = tuple(map(str, get_adapter(frame).get_names(frame)))
    if not names or len(set(names)) < len(names):
        raise ValueError(f"X must have columns with distinct names, but has {list(names)}")
    return names


def _read_frame(frame: Frame, schema: ColumnSchema | None) -> Table:
    """Convert `frame` to an unencoded `Table`, matching its columns by name to `schema` if one is given."""
    adapter = get_adapter(frame)
    names = read_column_names(frame)
    expected_names = schema and schema.input_schema.names
    list_lengths: dict[str, int] = {}  # of the list columns in `schema`
    if expected_names and names != expected_names:
        list_lengths = Counter(name.rpartition("[")[0] for name in set(expected_names) - set(names))
        frame, names = _reorder_columns(frame, names, expected_names)
        known_names = set(expected_names)
        # Report an unexpected column by its name, before its conversion can fail.
        if not all(name in known_names or f"{name}[0]" in known_names for name in names):
            _check_names(names, expected_names)
    has_factors = schema and schema.encoding and schema.encoding.factors
    blocks: list[ColumnBlock]
    if not (has_factors or list_lengths) and (single_block := adapter.to_single_block(frame)) is not None:
        blocks = [single_block]
    else:
        blocks = [
            adapter.to_block(column, f"column {name!r} of X", list_lengths.get(name, 0))
            for name, column in zip(names, adapter.get_columns(frame))
        ]
        widths = [block.shape[1] for block in blocks]
        if max(widths) > 1:
            names = tuple(
                f"{name}[{j}]" if width > 1 else name for name, width in zip(names, widths) for j in range(width)
            )
    if expected_names:
        _check_names(names, expected_names)
    expected_types = schema.column_types if schema else None
    return Table(blocks, names, column_types=read_column_types(blocks, names, expected_types))


def _read_array(array: NDArray[Any]) -> Table:
    """Convert the 2-D `array` to a `Table`, with no copy if its dtype is numeric."""
    if array.ndim != 2 or array.shape[1] == 0:
        raise ValueError(f"X must be 2-D (rows, predictors) with at least one column, but has shape {array.shape}")
    if array.dtype.kind in "fiub":
        return Table([array])
    return Table([to_numeric_predictor(column, f"column {j} of X")[:, None] for j, column in enumerate(array.T)])


def read_table(X: PredictorInput | Table, schema: ColumnSchema | None = None, allow_masked: bool = False) -> Table:
    """Convert `X` to a `Table` without encoding it.

    If `schema` is given, X must have the input columns of that schema, and named columns are put in its order.
    If `allow_masked` is true, masked values are read as missing values; otherwise they are an error.
    """
    if type(X) is Table:
        if X.encoding:
            return X
        table = X
    else:
        if type(X) is not np.ndarray:
            check_not_lazy(X)
        if is_frame(X):
            table = _read_frame(X, schema)
        elif schema and schema.encoding and schema.encoding.factors:
            raise TypeError(f"X must be a frame, since some expected columns are factors; not {type(X).__name__}")
        elif hasattr(X, "tocsr"):
            table = Table([SparseBlock.from_scipy(X)])
        else:
            table = _read_array(to_array_with_missing(X, "X") if allow_masked else to_array(X, "X"))
    if schema and table.p != schema.input_schema.p:
        raise ValueError(f"X has {table.p} columns, but {schema.input_schema.p} are expected")
    if schema and schema.encoding and table.has_categorical:
        return table.replace_blocks(schema.encoding.match_levels(table.blocks))
    return table


def encode_table(table: Table, encoding: Encoding | None) -> Table:
    """Apply `encoding` to `table`, unless it is already encoded. If `encoding` is None, `table` must be numeric."""
    if table.encoding or not (encoding or table.has_categorical):
        return table
    applied_encoding = encoding or Encoding(table.p, table.names)
    table = Table(applied_encoding.encode(table.blocks), applied_encoding.encoded_names, encoding, table.column_types)
    if not table.is_kernel_readable and table.n * table.p <= CONVERSION_CHUNK_SIZE:
        return table.to_kernel_readable(ALL)  # Convert a small table once, and not in every pass.
    return table


def _warn_about_unseen_levels(table: Table, encoding: Encoding) -> None:
    """Issue one warning if most rows of any column of the unencoded `table` have a level that `encoding` lacks."""
    if descriptions := encoding.describe_unseen_levels(table.blocks):
        warnings.warn(
            f"{'; '.join(descriptions)}. Such a level is encoded as the average of the fitted levels; check that the"
            " labels are written as they were in the fit",
            skip_file_prefixes=(_PACKAGE_PREFIX,),
        )


def validate_table(X: PredictorInput | Table, schema: ColumnSchema | None = None) -> Table:
    """Convert `X` to a `Table`, encoded by `schema` if one is given, and otherwise by its own levels."""
    encoding = schema.encoding if schema else None
    table = read_table(X, schema, allow_masked=encoding is not None and encoding.imputed_values is not None)
    if schema is None and table.has_categorical:
        encoding = EncodingStatistics.from_table(table, (), np.empty(0), 1.0, impute=False).to_encoding()
    encoded = encode_table(table, encoding)
    if schema and encoding and not table.encoding and table.n > MAX_SILENT_ROW_COUNT:
        _warn_about_unseen_levels(table, encoding)
    return encoded
