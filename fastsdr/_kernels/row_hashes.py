"""Hashes of whole rows, for detecting duplicate rows."""

import numpy as np

from .._jit import empty, internal_kernel, kernel, zeros
from .._jit.simd import mix_bits, to_bits
from .._typing import MutableIndexVector
from .gram import pad_width
from .hashing import hash_below
from .rows import (
    RowRangeView,
    copy_rows,
    make_identity_scaler,
)


@kernel
def hash_rows(X: RowRangeView, hashes: MutableIndexVector) -> None:
    """Write a hash of each row of `X` to `hashes`. Equal rows get equal hashes, in any dtype and layout.

    The hash is applied to a sum of the values' bit patterns times odd multipliers.
    """
    chunk_size = max(2048 // X.p, 16)
    identity_scaler = make_identity_scaler(X.p)
    tile = zeros((chunk_size, pad_width(X.p)))
    multipliers = empty(X.p, np.int64)
    for j in range(X.p):
        multipliers[j] = mix_bits(mix_bits(mix_bits(j + 1))) | 1
    for start in range(0, X.n, chunk_size):
        row_count = min(chunk_size, X.n - start)
        copy_rows(X, start, identity_scaler, tile[:row_count])
        for i in range(row_count):
            total = np.uint64(0)
            for j in range(X.p):
                word = to_bits(tile[i, j] + 0.0)  # Converts -0.0 to 0.0.
                total += np.uint64(np.int64(word ^ word >> 44)) * np.uint64(multipliers[j])
            hashes[start + i] = mix_bits(mix_bits(np.int64(total)))


@internal_kernel
def has_repeated_rows(X: RowRangeView) -> bool:
    """Return whether two rows of `X` have the same hash."""
    hashes = empty(X.n, np.int64)
    slot_count = 8 * X.n  # A low load factor avoids collisions, each of which mispredicts a branch.
    hash_rows(X, hashes)
    slots = zeros(slot_count, np.int64)  # 1 + a row index, or 0 if the slot is empty.
    for i in range(X.n):
        slot = hash_below(slot_count, hashes[i])
        while slots[slot]:
            if hashes[slots[slot] - 1] == hashes[i]:
                return True
            slot = slot + 1 if slot + 1 < slot_count else 0
        slots[slot] = i + 1
    return False
