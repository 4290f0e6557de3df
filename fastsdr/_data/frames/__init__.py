"""Read the columns of pandas, Polars and Arrow frames as column blocks, importing a library only when it is used."""

from collections.abc import Hashable

from ..input_types import Frame, FrameColumn
from .adapter import FrameAdapter
from .arrow import ArrowAdapter
from .pandas import PandasAdapter
from .polars import PolarsAdapter

_PANDAS_ADAPTER = PandasAdapter()
_POLARS_ADAPTER = PolarsAdapter()
_ARROW_ADAPTER = ArrowAdapter()


def is_frame(values: object) -> bool:
    """Return whether `values` is a data frame, judged by a `columns` attribute on its type."""
    return hasattr(type(values), "columns")


def get_adapter(frame: Frame) -> FrameAdapter:
    """Return the adapter for the library that `frame` belongs to."""
    if hasattr(type(frame), "iloc"):
        return _PANDAS_ADAPTER
    return _ARROW_ADAPTER if hasattr(type(frame), "column_names") else _POLARS_ADAPTER


def get_named_columns(values: object) -> list[tuple[Hashable, FrameColumn]]:
    """Return the (name, column) pairs of `values`, or an empty list if it is not a frame."""
    if not is_frame(values):
        return []
    adapter = get_adapter(values)
    return list(zip(adapter.get_names(values), adapter.get_columns(values)))
