"""The kernel that samples the rows of a stream, and stores hashes of them instead of their values."""

from typing import Annotated, NamedTuple

import numpy as np
from numba import types
from numpy.typing import NDArray

from .._jit import empty, internal_kernel, jitable, kernel, zeros
from .._jit.simd import load_address, mix_bits, select, to_bits
from .._kernels.gram import pad_width
from .._kernels.row_hashes import hash_rows
from .._kernels.rows import (
    FLOAT64,
    RowRangeView,
    get_row_address,
    get_sparse_entry,
    get_sparse_row_range,
    make_identity_scaler,
    make_index_range,
    read_rows,
)
from .._typing import IndexVector, MutableIndexMatrix, MutableIndexVector, MutableMatrix, Vector

type MutableCodeMatrix = Annotated[NDArray[np.uint16], types.uint16[:, ::1]]

KEY, ROW_HASH, PREDICTOR_HASH = range(3)  # the columns of `SampleStorage.hashes`
RESPONSE, COUNT, WEIGHT, SQUARED_WEIGHT = range(4)  # the columns of `SampleStorage.values`
ENTRY_COUNT, MAX_KEY = range(2)  # the elements of `SampleStorage.header`
# The low bits of a key, which come from the fingerprint, so that a sample can split rows that share the other bits.
TIE_BREAK_MASK = 2**30 - 1
FINGERPRINT_MASK = 2**40 - 1  # A fingerprint identifies a row in a sample, but has too few bits to encode its values.
SLOT_COUNT = 2**13  # the size of the hash table of `sample_rows`; it must exceed the capacity of `by_value`
CHUNK_SIZE = 1024  # the number of rows whose keys are computed at a time


class SampleStorage(NamedTuple):
    """Preallocated entries for the rows whose keys are at most `header[MAX_KEY]`."""

    header: MutableIndexVector
    hashes: MutableIndexMatrix
    values: MutableMatrix
    column_codes: MutableCodeMatrix  # a 16-bit hash of each value of X; it has either p columns or none


@jitable
def _hash_value(state: int, value: float) -> int:
    """Return the hash of `value` combined with the hash `state`. The values -0.0 and 0.0 have the same hash."""
    return mix_bits(mix_bits(state ^ to_bits(value + 0.0)))


@jitable
def _compute_fingerprint(predictor_hash: int, y: float) -> int:
    """Return the hash of a whole row, from that of its predictors and from its `y`."""
    return _hash_value(predictor_hash, y) >> 24 & FINGERPRINT_MASK


@jitable
def _is_high_precision(value: float) -> bool:
    """Return whether `value` has more than one decimal digit, which suggests that few other rows share it."""
    return bool(10 * value != np.floor(10 * value))


@internal_kernel
def _read_first_sparse_value(X: RowRangeView, row: int) -> float:
    """Return the value of `row` in the first column of `X`, whose first block is sparse."""
    begin, end = get_sparse_row_range(X, 0, row)
    for index in range(begin, end):
        column, value = get_sparse_entry(X, 0, index)
        if column == 0:
            return value
    return 0.0


@internal_kernel
def _write_keys(X: RowRangeView, y: Vector, keys: MutableIndexVector) -> None:
    """Write a key for each row to `keys`, such that equal rows have equal keys.

    Hashing all of X costs about as much as accumulating its moments. So a key is the hash of y alone if y has high
    precision; otherwise of y and the first column if that has high precision; and otherwise of the whole row. The bits
    of `TIE_BREAK_MASK` are 0, except in the key of a whole row, which is odd.
    """
    low_precision_count = 0
    for i in range(X.n):
        keys[i] = mix_bits(to_bits(y[i] + 0.0)) & ~TIE_BREAK_MASK
        low_precision_count += not _is_high_precision(y[i])
    if low_precision_count == 0:
        return
    block = X.blocks[0]
    address, stride, dtype_code = get_row_address(X, 0, 0), block["row_stride"], block["dtype_code"]
    first_column = empty(X.n)
    if block["indptr_address"]:
        for i in range(X.n):
            first_column[i] = _read_first_sparse_value(X, i)
    elif dtype_code == FLOAT64:  # A separate loop avoids testing `dtype_code` for every row.
        for i in range(X.n):
            first_column[i] = load_address(address + i * stride, FLOAT64)
    else:
        for i in range(X.n):
            first_column[i] = load_address(address + i * stride, dtype_code)
    low_precision_count = 0
    for i in range(X.n):
        is_y_enough = _is_high_precision(y[i])
        keys[i] = select(is_y_enough, keys[i], mix_bits(keys[i] ^ to_bits(first_column[i])) & ~TIE_BREAK_MASK)
        low_precision_count += not (is_y_enough | _is_high_precision(first_column[i]))
    if low_precision_count == 0:
        return
    row_hashes = empty(X.n, np.int64)
    hash_rows(X, row_hashes)
    for i in range(X.n):
        if not (_is_high_precision(y[i]) | _is_high_precision(first_column[i])):
            keys[i] = _hash_value(mix_bits(row_hashes[i]), y[i]) | 1


@jitable
def _find_slot(slots: MutableIndexVector, hashes: MutableIndexMatrix, key: int) -> int:
    """Return the index of the slot of `key` in the hash table `slots`, or of the empty slot where it belongs."""
    slot = key >> 8 & (SLOT_COUNT - 1)
    while slots[slot] and hashes[slots[slot] - 1, KEY] != key:
        slot = (slot + 1) & (SLOT_COUNT - 1)
    return slot


@jitable
def _append_entry(sample: SampleStorage, key: int, predictor_hash: int, y: float, weight: float) -> None:
    """Append the entry of one row to `sample`, which must have room for it, without its column codes."""
    index = sample.header[ENTRY_COUNT]
    sample.hashes[index, KEY] = key
    sample.hashes[index, ROW_HASH] = _compute_fingerprint(predictor_hash, y)
    sample.hashes[index, PREDICTOR_HASH] = predictor_hash
    sample.values[index, RESPONSE] = y
    sample.values[index, COUNT] = 1.0
    sample.values[index, WEIGHT] = weight
    sample.values[index, SQUARED_WEIGHT] = weight * weight
    sample.header[ENTRY_COUNT] = index + 1


@internal_kernel
def _find_candidates(
    keys: IndexVector, first_index: int, max_value_key: int, max_index_key: int, offsets: MutableIndexVector
) -> int:
    """Write the offsets of the `keys` that either sample may accept to `offsets`, and return their number."""
    count = 0
    for offset in range(len(keys)):
        key = keys[offset]
        offsets[np.uint64(count)] = offset
        count += (key <= max_value_key) | (mix_bits(key ^ (first_index + offset)) <= max_index_key)
    return count


@kernel
def sample_rows(
    X: RowRangeView,
    y: Vector,
    weights: Vector,
    first_index: int,
    by_value: SampleStorage,
    by_index: SampleStorage,
    slots: MutableIndexVector,
) -> int:
    """Add the sampled rows of `X` to both samples until one is full, and return the number of rows processed.

    In `by_value`, equal rows have equal keys. In `by_index`, the key also depends on the row's index in the stream,
    which starts at `first_index`. Rows of weight 0 are skipped, and empty `weights` mean weights of 1.

    `slots` is a hash table of the entries of `by_value` whose keys identify whole rows, so that discrete data does not
    fill that sample with repeats. A slot holds 1 + an entry's index, or 0 if it is empty.
    """
    keys, offsets = empty(CHUNK_SIZE, np.int64), empty(CHUNK_SIZE, np.int64)
    tile = zeros((1, pad_width(X.p)))
    tile_indices = make_index_range(1)
    scaler = make_identity_scaler(X.p)
    header, hashes, values, column_codes = by_value
    max_value_key, max_index_key = header[MAX_KEY], by_index.header[MAX_KEY]
    for start in range(0, X.n, CHUNK_SIZE):
        row_count = min(CHUNK_SIZE, X.n - start)
        _write_keys(RowRangeView(X.blocks, X.p, X.first_row + start, row_count), y[start : start + row_count], keys)
        for k in range(_find_candidates(keys[:row_count], first_index + start, max_value_key, max_index_key, offsets)):
            i, key = start + offsets[k], keys[offsets[k]]
            index_key = mix_bits(key ^ (first_index + i))
            weight = weights[i] if len(weights) else 1.0
            if weight == 0:
                continue
            if header[ENTRY_COUNT] == len(hashes) or by_index.header[ENTRY_COUNT] == len(by_index.hashes):
                return i
            is_new = key <= max_value_key
            if is_new and key & 1:
                slot = _find_slot(slots, hashes, key)
                if slots[slot]:
                    values[slots[slot] - 1, COUNT] += 1.0
                    values[slots[slot] - 1, WEIGHT] += weight
                    values[slots[slot] - 1, SQUARED_WEIGHT] += weight * weight
                    is_new = False
                else:
                    slots[slot] = header[ENTRY_COUNT] + 1
            if not is_new and index_key > max_index_key:
                continue
            read_rows(X, i, tile_indices, scaler, tile)
            predictor_hash = 0
            for j in range(X.p):
                predictor_hash ^= _hash_value(mix_bits(j + 1), tile[0, j])
            if index_key <= max_index_key:
                _append_entry(by_index, index_key, predictor_hash, y[i], weight)
            if not key & 1:
                key |= _compute_fingerprint(predictor_hash, y[i]) >> 10 & TIE_BREAK_MASK & ~1
            if is_new and key <= max_value_key:
                for j in range(X.p):
                    column_codes[header[ENTRY_COUNT], j] = _hash_value(1, tile[0, j]) >> 48 & 0xFFFF
                _append_entry(by_value, key, predictor_hash, y[i], weight)
    return X.n
