"""Fit and transform Dask arrays and DataFrames, by computing moments per partition and merging them in a tree."""

import warnings
from functools import partial, reduce
from itertools import pairwise
from math import isnan
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from ._argument_types import SlicesLike
from ._data import ColumnSchema, MissingPolicy, check_count, validate_options
from ._data.events import has_records
from ._data.input_types import PredictorInput
from ._optional import import_optional
from ._results import Fit
from ._streaming.batch_reader import BatchReader, BatchResult
from ._streaming.batches import StreamSource
from ._streaming.dask_lineage import RowLineage, get_task_name, trace_row_lineage
from ._typing import FloatArray

if TYPE_CHECKING:
    import pandas as pd
    from dask.array import Array
    from dask.dataframe import DataFrame, Series
    from dask.delayed import Delayed

_dask = import_optional("dask", "dask")

__all__ = ["fit", "transform"]

type _Collection = Array | DataFrame | Series
type _DelayedBatch = Delayed | tuple[Delayed, ...]  # Computes to X, y and the row arguments that were passed.

MERGE_FAN_IN = 8  # Maximum number of partial results that one task merges.
PERSIST_ADVICE = "call persist() once, on the whole DataFrame, and then take X, y and weights from the result"


def _has_known_row_count(collection: _Collection) -> bool:
    """Return whether `collection` is a Dask array whose row count is known without computing it."""
    return hasattr(collection, "chunks") and not isnan(collection.shape[0])


def _is_frame(collection: _Collection) -> bool:
    """Return whether `collection` is a Dask DataFrame or Series."""
    return hasattr(collection, "map_partitions")


def _check_collections(X: _Collection, row_arguments: dict[str, _Collection]) -> None:
    """Raise unless `X` is a 2-D Dask collection and each of `row_arguments` is a non-scalar Dask collection."""
    for name, collection in {"X": X, **row_arguments}.items():
        if not hasattr(collection, "to_delayed"):
            raise TypeError(f"{name} must be a Dask array, frame or series, not {type(collection).__name__}")
        if collection.ndim == 0:
            raise ValueError(f"{name} must have a row for each row of X, but is a scalar")
    if X.ndim != 2:
        raise ValueError(f"X must be 2-D (rows, predictors), but has shape {X.shape}")


def _make_tuple[Item](*items: Item) -> tuple[Item, ...]:
    """Return `items` as a tuple."""
    return items


def _get_partitions(name: str, collection: _Collection, X: _Collection) -> list[Delayed]:
    """Return the row partitions of `collection`, each with all columns. Errors refer to it as `name`.

    An array is rechunked to the row chunks of `X` if both row counts are known.
    """
    if not hasattr(collection, "rechunk"):
        return collection.to_delayed(optimize_graph=False)
    chunks: dict[int, int | tuple[int, ...]] = dict.fromkeys(range(1, collection.ndim), -1)
    if _has_known_row_count(X) and _has_known_row_count(collection):
        if X.shape[0] != collection.shape[0]:
            raise ValueError(f"X has shape {X.shape}, but {name} has shape {collection.shape}")
        chunks[0] = X.chunks[0]
    return list(collection.rechunk(chunks).to_delayed(optimize_graph=False).ravel())


def _trace_partitions(partitions: list[Delayed]) -> RowLineage:
    """Return the row lineage of `partitions`, which share one graph."""
    return trace_row_lineage(dict(partitions[0].__dask_graph__()), [partition.key for partition in partitions])


def _is_identifying_index(index: pd.Index, has_known_divisions: bool) -> bool:
    """Return whether the labels in the `index` of one partition identify its rows. A merge numbers them from 0."""
    return index.is_unique and (has_known_divisions or len(index) < 2 or not np.array_equal(index, range(len(index))))


def _has_identifying_index(frame: DataFrame | Series) -> bool:
    """Compute whether the index of `frame` identifies the rows of each partition."""
    is_identifying = _dask.delayed(_is_identifying_index)
    return all(_dask.compute(*(is_identifying(index, frame.known_divisions) for index in frame.index.to_delayed())))


def _check_row_order(
    name: str, collection: _Collection, lineage: RowLineage, X: _Collection, X_lineage: RowLineage
) -> None:
    """Raise ValueError if `collection` and `X` come from separate runs of a shuffle, and warn if that is unknown."""
    are_persisted_separately = bool(
        lineage.persisted_tasks - X_lineage.persisted_tasks and X_lineage.persisted_tasks - lineage.persisted_tasks
    )
    are_shuffled_separately = lineage.unordered_tasks != X_lineage.unordered_tasks or (
        are_persisted_separately and lineage.has_persisted_merge and X_lineage.has_persisted_merge
    )
    are_from_frames = (_is_frame(X) or X_lineage.has_frame_conversion) and (
        _is_frame(collection) or lineage.has_frame_conversion
    )
    if not (are_shuffled_separately or (are_persisted_separately and are_from_frames)):
        return
    if _is_frame(X) and _is_frame(collection) and _has_identifying_index(X if lineage.unordered_tasks else collection):
        return  # `_read_partition` compares the indexes.
    if are_shuffled_separately:
        raise ValueError(
            f"X and {name} each run their own copy of a merge or shuffle, or were persisted separately after one, so"
            f" their rows may be in different orders; {PERSIST_ADVICE}"
        )
    warnings.warn(
        f"X and {name} were persisted separately, and no index identifies their rows. If they come from a merge or"
        f" shuffle, their rows may be paired incorrectly; {PERSIST_ADVICE}",
        skip_file_prefixes=(__file__.removesuffix(".py"),),
    )


def _has_shared_row_order(batches: list[Delayed]) -> bool:
    """Return whether all members of `batches`, which compute to tuples, come from the same runs of any shuffles."""
    graph = dict(batches[0].__dask_graph__())
    keys_by_name: dict[str, list[object]] = {}
    for batch in batches:
        for key in _dask.core.get_dependencies(graph, batch.key):
            keys_by_name.setdefault(get_task_name(key), []).append(key)
    return len({trace_row_lineage(graph, keys).unordered_tasks for keys in keys_by_name.values()}) <= 1


def _make_batches(X: _Collection, row_arguments: dict[str, _Collection]) -> list[_DelayedBatch]:
    """Return one delayed batch per row partition, with the rows of `X` and of each of `row_arguments`."""
    _check_collections(X, row_arguments)
    X_partitions = _get_partitions("X", X, X)
    X_lineage = _trace_partitions(X_partitions)
    argument_partitions = {name: _get_partitions(name, collection, X) for name, collection in row_arguments.items()}
    for name, partitions in argument_partitions.items():
        if len(partitions) != len(X_partitions):
            raise ValueError(
                f"X has {len(X_partitions)} partitions, but {name} has {len(partitions)}; repartition them identically"
            )
        _check_row_order(name, row_arguments[name], _trace_partitions(partitions), X, X_lineage)
    if all(map(_is_frame, (X, *row_arguments.values()))):
        # Frames that are simplified as one expression share a single read of only the columns they use. A full
        # optimization could change their partitioning, and even simplification can duplicate a shuffle.
        joined = X.map_partitions(
            _make_tuple, *row_arguments.values(), meta=X._meta, enforce_metadata=False, align_dataframes=False
        )
        batches = joined.simplify().to_delayed(optimize_graph=False)
        if _has_shared_row_order(batches):
            return batches
    return list(zip(X_partitions, *argument_partitions.values()))


def _read_partition(
    reader: BatchReader, schema: ColumnSchema | None, names: tuple[str, ...], index: int, batch: tuple[Any, ...]
) -> BatchResult:
    """Apply `reader` to `batch`, the computed partition number `index`, whose columns must match `schema`.

    `names` holds the argument name of each item of `batch`.
    """
    arguments = dict(zip(names, batch))
    indexes = {name: item.index for name, item in arguments.items() if hasattr(item, "iloc")}
    for (name, labels), (other_name, other_labels) in pairwise(indexes.items()):
        if not labels.equals(other_labels):
            raise ValueError(
                f"partition {index}: the indexes of {name} and {other_name} differ, so their rows cannot be paired;"
                f" join them in one DataFrame. After a merge or shuffle, {PERSIST_ADVICE}"
            )
    batch = tuple(map(arguments.get, ("X", "y", "weights", "frequency_weights", "events")))
    return reader(batch, f"partition {index}", schema)


def _merge_results(*results: BatchResult) -> BatchResult:
    """Merge `results` from left to right."""
    return reduce(BatchResult.merge, results)


class _PartitionStream(StreamSource):
    """A source whose batches are Dask partitions."""

    changed_data_advice = f"each pass recomputes the collections, and must get the same values; {PERSIST_ADVICE}"

    def __init__(
        self,
        batches: list[_DelayedBatch],
        names: tuple[str, ...],
        has_records: bool,
        threads: int | None,
        missing: MissingPolicy,
        splines: bool,
    ) -> None:
        super().__init__(threads, missing, splines)
        self.batches = batches
        self.names = names  # The argument name of each item of a batch.
        self.has_records = has_records  # Whether y holds (event, time) records.

    def detect_events(self) -> bool:
        """Return whether `events` was passed, or y holds records."""
        return self.has_records or "events" in self.names

    def run_pass(self, reader: BatchReader) -> BatchResult:
        """Apply `reader` to each partition on the current scheduler, and merge the results in a tree."""
        make_read_task = _dask.delayed(partial(_read_partition, reader, self.first_pass.schema, self.names), pure=False)
        tasks = [make_read_task(index, batch) for index, batch in enumerate(self.batches)]
        while len(tasks) > 1:
            tasks = [
                _dask.delayed(_merge_results)(*tasks[start : start + MERGE_FAN_IN])
                for start in range(0, len(tasks), MERGE_FAN_IN)
            ]
        return tasks[0].compute()


def fit(
    X: Array | DataFrame,
    y: Array | DataFrame | Series,
    method: str = "auto",
    *,
    dimension: int | None = None,
    slices: SlicesLike = None,
    events: Array | Series | None = None,
    weights: Array | Series | None = None,
    frequency_weights: Array | Series | None = None,
    shrinkage: float | Literal["auto"] | None = None,
    alpha: float = 0.01,
    select: bool | None = None,
    missing: MissingPolicy = "raise",
    splines: bool = False,
    threads: int | None = 1,
) -> Fit:
    """Fit a reduction to Dask collections, on the current scheduler.

    This makes the same passes over the data as `fastsdr.fit_batches`, with one partition as each batch.

    Parameters
    ----------
    X : Dask array or DataFrame of shape (n_samples, n_features)
        Predictors.
    y : Dask array, Series or DataFrame with n_samples rows
        Response.
    method : str, default "auto"
        Name of the method, as in `fastsdr.fit`.
    dimension : int, optional
        Number of directions. By default it is chosen from the data, and can be 0.
    slices : int, array-like or {"classes", "numbers"}, optional
        Slicing of y, as in `fastsdr.fit`.
    events : Dask array or Series of shape (n_samples,), optional
        For "auto" and "sir": whether each time in `y` was observed, or is right-censored, as in `fastsdr.fit`.
    weights : Dask array or Series of shape (n_samples,), optional
        Non-negative row weights. Only their ratios matter.
    frequency_weights : Dask array or Series of shape (n_samples,), optional
        Number of independent observations that each row represents, as in `fastsdr.fit`.
    shrinkage : float or "auto", optional
        Shrinkage of the correlation matrix toward the identity, from 0 to 1, as in `fastsdr.fit`.
    alpha : float, default 0.01
        Significance level of the tests that choose the dimension. For "auto", the level of the test that there is
        any direction.
    select : bool, optional
        For "auto": whether to restrict the directions to a subset of the columns. By default it does so if that
        improves the score on held-out rows.
    missing : {"raise", "drop", "impute"}, default "raise"
        Handling of missing values, as in `fastsdr.fit`.
    splines : bool, default False
        Whether each numeric column enters through its own smooth function, as in `fastsdr.fit`.
    threads : int or None, default 1
        Maximum number of threads per task. The default is 1 because Dask runs the tasks in parallel.

    Returns
    -------
    Fit
        The fitted reduction.

    Notes
    -----
    Rows are paired by position, and each run of a merge or shuffle can order them differently. Take X, y and
    `weights` from one DataFrame, and if you call ``persist()``, call it on that DataFrame. Collections from separate
    runs raise ValueError, unless a unique index shows that their rows match. Persisting discards the graph, so
    columns that were persisted separately and have no such index can give a warning instead.

    Examples
    --------
    >>> import dask.array as da
    >>> import fastsdr.dask
    >>> X = da.random.default_rng(0).normal(size=(1000, 4), chunks=(250, 4))
    >>> result = fastsdr.dask.fit(X, X[:, 0] + X[:, 1], "sir", dimension=1)
    >>> fastsdr.dask.transform(result, X).compute().shape
    (1000, 1)
    """
    options = validate_options(
        dimension=dimension, slices=slices, shrinkage=shrinkage, alpha=alpha, threads=threads, select=select
    )
    optional_arguments = {"weights": weights, "frequency_weights": frequency_weights, "events": events}
    row_arguments = {"y": y} | {name: values for name, values in optional_arguments.items() if values is not None}
    batches, names = _make_batches(X, row_arguments), ("X", *row_arguments)
    return _PartitionStream(batches, names, has_records(y), threads, missing, splines).fit(method, options)


def _transform_block(block: PredictorInput, fit: Fit, threads: int | None) -> FloatArray:
    """Return `fit.transform(block)`. An error message states that it refers to one partition."""
    try:
        return fit.transform(block, threads=threads)
    except ValueError as error:
        raise ValueError(f"within a partition: {error}") from error


def _transform_frame(frame: pd.DataFrame, fit: Fit, threads: int | None) -> pd.DataFrame:
    """Return `fit.transform(frame)` as a DataFrame with the index of `frame`."""
    names = [f"reduced_{k + 1}" for k in range(fit.dimension)]
    return type(frame)(_transform_block(frame, fit, threads), index=frame.index, columns=names)


def transform(fit: Fit, X: Array | DataFrame, *, threads: int | None = 1) -> Array | DataFrame:
    """Compute the reduced predictors of a Dask collection lazily.

    Parameters
    ----------
    fit : Fit
        A fitted reduction.
    X : Dask array or DataFrame of shape (n_samples, n_features)
        Predictors, with the columns of `fit`.
    threads : int or None, default 1
        Maximum number of threads per task.

    Returns
    -------
    Dask array or DataFrame of shape (n_samples, fit.dimension)
        An array if `X` is an array. Otherwise a DataFrame with the index of `X` and the columns ``reduced_1``,
        ``reduced_2``, and so on.
    """
    if not isinstance(fit, Fit):
        raise TypeError(f"transform takes a Fit and then X, not a {type(fit).__name__}")
    check_count(threads, "threads", 1)
    _check_collections(X, {})
    if _is_frame(X):
        transform_frame = partial(_transform_frame, fit=fit, threads=threads)
        return X.map_partitions(transform_frame, meta=_transform_frame(X._meta, fit, 1))
    fit.transform(np.empty((0, X.shape[1])))  # Report a wrong column count before the graph is computed.
    transform_block = partial(_transform_block, fit=fit, threads=threads)
    chunks = (X.chunks[0], (fit.dimension,))
    return X.rechunk({1: -1}).map_blocks(transform_block, chunks=chunks, meta=np.empty((0, 0)))
