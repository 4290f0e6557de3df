"""Factorization of a fixed-width text array with a hash table."""

import numpy as np

from .._jit import empty, kernel, zeros
from .._typing import ByteMatrix, IntArray
from .hashing import HASH_BITS, hash_integer


@kernel
def factorize_labels(labels: ByteMatrix) -> tuple[IntArray, IntArray]:
    """Return the integer code of each row of bytes in `labels`, and the first row index of each code.

    Codes are assigned in order of first appearance.
    """
    n, width = labels.shape
    slot_count = 1024
    label_count = 0
    slots = zeros(slot_count, np.int64)  # 1 + a label's code, or 0 if the slot is empty.
    codes = empty(n, np.int64)
    first_rows = empty(n, np.int64)
    hashes = empty(n, np.int64)
    multipliers = empty(width, np.int32)
    for j in range(width):
        multipliers[j] = hash_integer(hash_integer(j + 1)) >> 7
    for row in range(n):
        total = np.int64(0)
        for j in range(width):
            total += np.int64(labels[row, j] * multipliers[j])
        label_hash = hash_integer(int(total))
        slot = label_hash * slot_count >> HASH_BITS
        while slots[slot]:
            is_match = hashes[slots[slot] - 1] == label_hash
            first_row = np.uint64(first_rows[slots[slot] - 1])
            if is_match:
                for j in range(width):
                    is_match &= labels[row, j] == labels[first_row, j]
            if is_match:
                break
            slot = (slot + 1) & (slot_count - 1)
        if slots[slot] == 0:
            first_rows[label_count] = row
            hashes[label_count] = label_hash
            slots[slot] = label_count + 1
            label_count += 1
        codes[row] = slots[slot] - 1
        if 4 * label_count > slot_count:
            slot_count *= 8
            slots = zeros(slot_count, np.int64)
            for code in range(label_count):
                slot = hashes[code] * slot_count >> HASH_BITS
                while slots[slot]:
                    slot = (slot + 1) & (slot_count - 1)
                slots[slot] = code + 1
    return codes, first_rows[:label_count]
