"""SIMD instructions for kernels. Numba's auto-vectorizer does no register blocking and is slow on short rows.

`reference` defines what each instruction computes. `elementary` and `microkernels` emit its LLVM IR, and export the
reference function, which is then callable from both compiled and interpreted kernels.
"""

from ..target import LANES
from .elementary import (
    add_to,
    count_below,
    from_bits,
    load,
    load_address,
    load_address_lanes,
    mix_bits,
    prefetch,
    select,
    splat,
    sqrt,
    store,
    sum_lanes,
    to_bits,
)
from .microkernels import (
    PANEL_WIDTH,
    add_block_product,
    add_row_products,
    multiply_float32_block,
    set_float32_dot_products,
    transpose,
)
from .reference import COUNT_BLOCK_SIZE, DTYPES, END_OF_LIST, HASH_MULTIPLIER, MAX_ROW_PRODUCT_WIDTH

__all__ = [
    "COUNT_BLOCK_SIZE",
    "DTYPES",
    "END_OF_LIST",
    "HASH_MULTIPLIER",
    "LANES",
    "MAX_ROW_PRODUCT_WIDTH",
    "PANEL_WIDTH",
    "add_block_product",
    "add_row_products",
    "add_to",
    "count_below",
    "from_bits",
    "load",
    "load_address",
    "load_address_lanes",
    "mix_bits",
    "multiply_float32_block",
    "prefetch",
    "select",
    "set_float32_dot_products",
    "splat",
    "sqrt",
    "store",
    "sum_lanes",
    "to_bits",
    "transpose",
]
