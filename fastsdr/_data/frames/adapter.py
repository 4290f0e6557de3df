"""Define the interface that the adapter of each data frame library implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..column_blocks import ColumnBlock, LazyBlock, to_indices
from ..input_types import ColumnIndexer, Frame, FrameColumn, IndexArray, RowIndexer

type ColumnConverter = Callable[[FrameColumn], NDArray[Any]]  # returns shape (rows, width)


def make_unknown_list_length_error(name: str) -> ValueError:
    """Return the error for the list column `name` when neither its type nor its values give the list length."""
    return ValueError(
        f"{name} holds no list of numbers, so the list length is unknown; give it a fixed-size list type, or start"
        " with a batch that holds a list"
    )


class FrameAdapter(ABC):
    """Provide uniform access to the frames and columns of one library."""

    @abstractmethod
    def get_names(self, frame: Frame) -> list[Hashable]:
        """Return the column names of `frame`."""

    @abstractmethod
    def get_columns(self, frame: Frame) -> list[FrameColumn]:
        """Return the columns of `frame`."""

    @abstractmethod
    def select_columns(self, frame: Frame, indices: list[int]) -> Frame:
        """Return the columns of `frame` at `indices`, as a frame."""

    @abstractmethod
    def to_single_block(self, frame: Frame) -> NDArray[Any] | None:
        """Return a numeric `frame` as one array if that needs no copy or only a small one, and otherwise None."""

    @abstractmethod
    def drop_missing(self, column: FrameColumn) -> FrameColumn:
        """Return `column` without its missing values."""

    @abstractmethod
    def take(self, column: FrameColumn, rows: slice | IndexArray) -> FrameColumn:
        """Return `rows` of `column`. A slice must have no step."""

    @abstractmethod
    def read_column(self, column: FrameColumn, name: str) -> ColumnBlock:
        """Return `column` as an array if it can be read in place, and otherwise as a lazy or categorical block."""

    def to_block(self, column: FrameColumn, name: str, width: int) -> ColumnBlock:
        """Convert `column` to a column block. `width` is its expected list length, or 0 if none is known.

        An empty column, or a list column with only missing values, becomes NaN whatever its dtype.
        """
        if len(self.drop_missing(column) if width else column) == 0:
            return np.full((len(column), width or 1), np.nan)
        return self.read_column(column, name)

    def make_lazy_block(self, column: FrameColumn, convert: ColumnConverter, width: int = 1) -> LazyBlock:
        """Return a block of `width` columns that applies `convert` to rows of `column` on demand."""
        return LazyBlock((len(column), width), partial(self._convert_rows, column, convert))

    def _convert_rows(
        self, column: FrameColumn, convert: ColumnConverter, rows: RowIndexer, columns: ColumnIndexer
    ) -> NDArray[Any]:
        """Apply `convert` to `rows` of `column`, and return `columns` of the result."""
        if isinstance(rows, slice) and rows.step is None:
            subset = self.take(column, slice(*rows.indices(len(column))[:2]))
        else:
            subset = self.take(column, to_indices(rows, len(column)))
        return convert(subset)[:, columns]
