"""Concatenate consecutive small batches of NumPy arrays, so that they share the Python overhead of one batch."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

MAX_SMALL_BATCH_SIZE = 2**16  # the maximum size of X in a batch that is concatenated with others
MIN_GROUP_SIZE = 2**18  # the number of values of X from which a group is complete
MAX_GROUP_LENGTH = 1024  # the maximum number of batches in a group


def _get_layout(batch: object) -> list[object] | None:
    """Return the dtypes and column counts of `batch`; None unless it has few rows, in ndarrays of equal length."""
    if type(batch) not in (tuple, list):
        return None
    assert isinstance(batch, tuple | list)
    X = batch[0] if batch else None
    if type(X) is not np.ndarray or X.ndim != 2 or not 0 < X.size <= MAX_SMALL_BATCH_SIZE or X.dtype.kind not in "fiub":
        return None
    layout: list[object] = []
    for item in batch:
        if item is None:
            layout.append(None)
        elif type(item) is np.ndarray and item.shape[:1] == X.shape[:1] and item.dtype.kind in "fiubU":
            layout.append((item.dtype, item.shape[1:]))
        else:
            return None
    return layout


def group_small_batches(batches: Iterable[Any]) -> Iterator[list[Any]]:
    """Yield `batches` in order, in lists that are either one batch or copies of small batches with the same layout.

    Small batches are copied at once, because the source may overwrite its arrays with the next batch.
    """
    group: list[Any] = []
    group_layout, group_size = None, 0
    for batch in batches:
        layout = _get_layout(batch)
        if group and (layout != group_layout or group_size >= MIN_GROUP_SIZE or len(group) == MAX_GROUP_LENGTH):
            yield group
            group, group_size = [], 0
        if layout is None:
            yield [batch]
        else:
            group.append([None if item is None else item.copy() for item in batch])
            group_layout = layout
            group_size += batch[0].size
    if group:
        yield group


def concatenate_batches(group: list[Any]) -> list[Any]:
    """Return one batch with the rows of all batches in a `group` of small batches."""
    return [None if items[0] is None else np.concatenate(items) for items in zip(*group)]
