"""Define type aliases for the containers that users pass, and for row and column indexers."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

if TYPE_CHECKING:
    import pandas as pd
    import polars as pl
    import pyarrow as pa
    from scipy.sparse import sparray, spmatrix

type ArrowFrame = pa.Table | pa.RecordBatch
type ArrowColumn = pa.Array | pa.ChunkedArray
type Frame = pd.DataFrame | pl.DataFrame | ArrowFrame
type FrameColumn = pd.Series | pl.Series | ArrowColumn
type SparseMatrix = sparray | spmatrix

type DenseInput = ArrayLike | Frame | FrameColumn  # y, weights or labels
type PredictorInput = DenseInput | SparseMatrix  # X
type Record = Mapping[Any, Any]  # one row, by column name
type Records = Record | Sequence[Record]

type IndexArray = NDArray[np.integer[Any]]  # of any integer dtype
type ColumnIndexer = slice | IndexArray
type RowIndexer = slice | IndexArray | NDArray[np.bool_]
