"""Integer hashes, and the counter-based random draws derived from them."""

import numpy as np

from .._jit import empty, internal_kernel, jitable
from .._jit.simd import mix_bits
from .._typing import IntArray

HASH_BITS = 29  # Bits in the result of `hash_integer`; its product with any count fits in an int64.


@jitable
def hash_integer(value: int) -> int:
    """Return a hash of `value` in `range(2**HASH_BITS)`."""
    return mix_bits(value) >> (64 - HASH_BITS) & (2**HASH_BITS - 1)


@jitable
def hash_below(count: int, value: int) -> int:
    """Return a hash of `value` in `range(count)`."""
    return hash_integer(value) * count >> HASH_BITS


@jitable
def draw_uniform(seed: int, index: int) -> float:
    """Return a uniform random number strictly between 0 and 1, determined by `seed` and `index`."""
    return ((mix_bits(mix_bits(mix_bits(seed ^ index))) >> 12 & (2**52 - 1)) + 0.5) * 2.0**-52


@internal_kernel
def draw_permutation(n: int, seed: int) -> IntArray:
    """Return a random permutation of `range(n)`, determined by `seed`, using the Fisher-Yates shuffle."""
    order = empty(n, np.int64)
    for i in range(n):
        order[i] = i
    for i in range(n - 1, 0, -1):
        swap_index = np.uint64(draw_uniform(seed, i) * (i + 1))
        order[i], order[swap_index] = order[swap_index], order[i]
    return order
