"""Emit the instructions that keep a block of a matrix in registers: products and the transpose."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import batched
from typing import Any

from llvmlite import ir
from numba import types

from ..numba_internals import cgutils
from ..target import LANES
from . import reference
from .definition import MATRIX_OPERAND, ArrayOperand, define_instruction, float_type, int_type, lanes_type
from .emitters import (
    INT32,
    INT64,
    VECTOR,
    emit_broadcast,
    emit_load,
    emit_multiply_add,
    emit_offset,
    emit_prefetch,
    emit_switch,
)
from .reference import DTYPES, END_OF_LIST, MAX_ROW_PRODUCT_WIDTH

# Columns of a register block, which is LANES rows by 3 vectors. It occupies 24 of the 32 AVX-512 registers, 12 of the
# 16 AVX2 registers, or 24 of the 32 NEON registers (two per vector).
PANEL_WIDTH = 3 * LANES


@define_instruction(types.void, *MATRIX_OPERAND, lanes_type, *MATRIX_OPERAND)
def transpose(
    builder: ir.IRBuilder,
    a: ArrayOperand,
    a_start: ir.Value,
    a_stride: ir.Value,
    factor: ir.Value,
    b: ArrayOperand,
    b_start: ir.Value,
    b_stride: ir.Value,
) -> None:
    """Emit the scaled transpose of a square block of `a` into `b`, as log2(LANES) rounds of interleaving shuffles."""
    half = LANES // 2
    masks = [
        ir.VectorType(INT32, LANES)([start + i // 2 + LANES * (i % 2) for i in range(LANES)]) for start in (0, half)
    ]
    rows = [builder.fmul(a.load(builder.add(a_start, builder.mul(INT64(r), a_stride))), factor) for r in range(LANES)]
    for _ in range(LANES.bit_length() - 1):
        rows = [builder.shuffle_vector(rows[r], rows[r + half], mask) for r in range(half) for mask in masks]
    for r, row in enumerate(rows):
        b.store(builder.add(b_start, builder.mul(INT64(r), b_stride)), row)


@define_instruction(
    types.void,
    int_type,
    int_type,
    float_type,
    [*MATRIX_OPERAND, int_type],
    MATRIX_OPERAND,
    MATRIX_OPERAND,
    [int_type, int_type],
)
def add_block_product(
    builder: ir.IRBuilder, vector_count: ir.Value, depth: ir.Value, factor: ir.Value, *operands: list[Any]
) -> None:
    """Emit `c += factor * a @ b` for one register block, unrolled separately for each `vector_count` from 1 to 3."""
    a, a_start, a_row_stride, a_column_stride = operands[0]
    b, b_start, b_row_stride = operands[1]
    c, c_start, c_row_stride = operands[2]
    prefetch_start, prefetch_stride = operands[3]
    lane_count = b.vector_type.count
    factor = builder.fptrunc(factor, c.item_type)
    offset_index, multiply_add = partial(emit_offset, builder), partial(emit_multiply_add, builder)

    def widen_to_output(vector: ir.Value) -> list[ir.Value]:
        """Convert `vector` to the dtype of `c`. One float32 vector becomes two float64 vectors."""
        if b.bit_width == c.bit_width:
            return [vector]
        masks = [ir.VectorType(INT32, LANES)(list(range(start, start + LANES))) for start in (0, LANES)]
        return [builder.fpext(builder.shuffle_vector(vector, vector, mask), VECTOR) for mask in masks]

    def emit_block(width: int) -> None:
        """Emit the product for a block of LANES rows by `width` vectors."""
        register_indices = [(r, v) for r in range(LANES) for v in range(width)]
        sums = {index: cgutils.alloca_once_value(builder, b.vector_type(None)) for index in register_indices}
        for r in range(LANES):  # c is read only after the loop over depth, which hides the latency of this prefetch.
            for offset in range(0, width * lane_count + 1, 8):
                c_index = builder.add(offset_index(c_start, r, c_row_stride), INT64(offset))
                emit_prefetch(builder, builder.ptrtoint(builder.gep(c.data, [c_index]), INT64))
        with cgutils.for_range(builder, depth) as loop:
            emit_prefetch(builder, offset_index(prefetch_start, loop.index, prefetch_stride))
            b_row = [
                b.load(offset_index(offset_index(b_start, loop.index, b_row_stride), v, INT64(lane_count)))
                for v in range(width)
            ]
            for r in range(LANES):
                a_index = offset_index(offset_index(a_start, loop.index, a_column_stride), r, a_row_stride)
                a_value = emit_broadcast(builder, a.load(a_index, a.item_type), lane_count)
                for v in range(width):
                    builder.store(multiply_add(a_value, b_row[v], builder.load(sums[r, v])), sums[r, v])
        for r, v in register_indices:
            for half, total in enumerate(widen_to_output(builder.load(sums[r, v]))):
                c_index = builder.add(offset_index(c_start, r, c_row_stride), INT64(v * lane_count + half * LANES))
                factors = emit_broadcast(builder, factor, c.vector_type.count)
                c.store(c_index, multiply_add(factors, total, c.load(c_index)))

    emit_switch(builder, vector_count, {width: partial(emit_block, width) for width in (1, 2, 3)})


@define_instruction(
    int_type,
    int_type,
    [int_type, int_type, ArrayOperand, int_type],
    ArrayOperand,
    [ArrayOperand, int_type],
    [ArrayOperand, int_type],
    [int_type, int_type],
)
def add_row_products(builder: ir.IRBuilder, column_count: ir.Value, *operands: Any) -> ir.Value:
    """Emit the sums and products of short rows, unrolled separately for each vector count.

    The accumulators are divided into groups that fit in registers, and each group is one loop over the rows.
    """
    address, stride, next_rows, first_row = operands[0]
    shift = operands[1]
    sums, sums_start = operands[2]
    products, products_start = operands[3]
    prefetch_start, prefetch_stride = operands[4]
    row_count = cgutils.alloca_once_value(builder, INT64(0))

    def emit_increment(pointer: ir.Value, step: ir.Value) -> None:
        """Emit the addition of `step` to the integer at `pointer`."""
        builder.store(builder.add(builder.load(pointer), step), pointer)

    @contextmanager
    def emit_row_loop() -> Iterator[ir.Value]:
        """Emit a loop over the linked list that counts its rows. The block emits the body, given the row's address."""
        cursor = cgutils.alloca_once_value(builder, first_row)
        builder.store(INT64(0), row_count)
        condition_block, body_block, exit_block = (builder.append_basic_block() for _ in range(3))
        builder.branch(condition_block)
        builder.position_at_end(condition_block)
        row = builder.load(cursor)
        builder.cbranch(builder.icmp_signed("==", row, INT64(END_OF_LIST)), exit_block, body_block)
        builder.position_at_end(body_block)
        builder.store(builder.zext(next_rows.load(row, INT32), INT64), cursor)
        emit_increment(row_count, INT64(1))
        # A compiler barrier. Otherwise LLVM hoists the loads of `shift` out of the loop, and spills accumulators.
        builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)
        yield builder.add(address, builder.mul(row, stride))
        builder.branch(condition_block)
        builder.position_at_end(exit_block)

    def emit_shifted_vector(row_address: ir.Value, column: ir.Value) -> ir.Value:
        """Emit the shifted vector that starts at `column` of the row at `row_address`."""
        values = emit_load(builder, builder.add(row_address, builder.mul(column, INT64(8))), DTYPES[0], True)
        return builder.fsub(values, shift.load(column))

    def emit_term(vectors: list[ir.Value], b: int, product: tuple[int, int] | None) -> ir.Value:
        """Emit `vectors[b]` or, if `product` is (a, r), its rotation by r lanes times `vectors[a]`."""
        if product is None:
            return vectors[b]
        a, r = product
        mask = ir.VectorType(INT32, LANES)([(lane + r) % LANES for lane in range(LANES)])
        return builder.fmul(vectors[a], builder.shuffle_vector(vectors[b], vectors[b], mask), flags=["contract"])

    def emit_loops(vector_count: int) -> None:
        """Emit the loops for rows of `vector_count` vectors."""
        columns = [*(INT64(v * LANES) for v in range(vector_count - 1)), builder.sub(column_count, INT64(LANES))]
        terms = [(b, product) for b in range(vector_count) for product in (None, *reference.list_lane_products(b))]
        groups = list(batched(terms, PANEL_WIDTH, strict=False))  # A register block has as many accumulators.
        prefetch_step = builder.sdiv(prefetch_stride, INT64(len(groups)))
        prefetch_address = cgutils.alloca_once_value(builder, prefetch_start)
        for group in groups:
            totals = [cgutils.alloca_once_value(builder, VECTOR(None)) for _ in group]
            with emit_row_loop() as row_address:
                emit_prefetch(builder, builder.load(prefetch_address))
                emit_increment(prefetch_address, prefetch_step)
                vectors = [emit_shifted_vector(row_address, column) for column in columns]
                for total, term in zip(totals, group):
                    value = builder.fadd(builder.load(total), emit_term(vectors, *term), flags=["contract"])
                    builder.store(value, total)
            for total, (b, product) in zip(totals, group):
                out, out_start, row = (sums, sums_start, 0)
                if product:
                    out, out_start, row = (products, products_start, product[0] * LANES + product[1])
                index = builder.add(out_start, INT64((row * vector_count + b) * LANES))
                out.store(index, builder.fadd(out.load(index), builder.load(total)))

    vector_count = builder.sdiv(builder.add(column_count, INT64(LANES - 1)), INT64(LANES))
    supported_counts = range(1, MAX_ROW_PRODUCT_WIDTH // LANES + 1)
    emit_switch(builder, vector_count, {count: partial(emit_loops, count) for count in supported_counts})
    return builder.load(row_count)


@define_instruction(types.void, int_type, [*MATRIX_OPERAND, int_type], MATRIX_OPERAND, MATRIX_OPERAND, types.boolean)
def multiply_float32_block(
    builder: ir.IRBuilder, depth: ir.Value, a: list[Any], b: list[Any], c: list[Any], accumulates: ir.Value
) -> None:
    """Emit `c = a @ b`, or `c += a @ b` if `accumulates`, for a block of 4 rows by 2 vectors."""
    offset_index, vector_type = partial(emit_offset, builder), b[0].vector_type
    vector_size = INT64(vector_type.count)
    c_indices = {(r, v): offset_index(offset_index(c[1], r, c[2]), v, vector_size) for r in range(4) for v in range(2)}
    sums = {key: cgutils.alloca_once_value(builder, vector_type(None)) for key in c_indices}
    with builder.if_then(accumulates):
        for key, index in c_indices.items():
            builder.store(c[0].load(index), sums[key])
    with cgutils.for_range(builder, depth) as loop:
        b_row = [b[0].load(offset_index(offset_index(b[1], loop.index, b[2]), v, vector_size)) for v in range(2)]
        for r in range(4):
            a_item = a[0].load(offset_index(offset_index(a[1], loop.index, a[3]), r, a[2]), a[0].item_type)
            a_value = emit_broadcast(builder, a_item, vector_type.count)
            for v in range(2):
                builder.store(emit_multiply_add(builder, a_value, b_row[v], builder.load(sums[r, v])), sums[r, v])
    for key, index in c_indices.items():
        c[0].store(index, builder.load(sums[key]))


def _emit_four_sums(builder: ir.IRBuilder, vectors: list[ir.Value]) -> ir.Value:
    """Emit a vector with the sum of the lanes of each of four float32 `vectors`."""

    def add_shuffles(left: ir.Value, right: ir.Value, lanes: Sequence[int], distance: int) -> ir.Value:
        """Emit the sum of the `lanes` of `left` and `right`, concatenated, and of the lanes `distance` after them."""
        masks = (ir.VectorType(INT32, len(lanes))([lane + shift for lane in lanes]) for shift in (0, distance))
        return builder.fadd(*(builder.shuffle_vector(left, right, mask) for mask in masks))

    count = vectors[0].type.count
    # Shuffles within groups of four lanes are the cheapest, so they come first.
    even_lanes = [group + lane for group in range(0, count, 4) for lane in (0, 2, count, count + 2)]
    pairs = [add_shuffles(left, right, even_lanes, 1) for left, right in (vectors[:2], vectors[2:])]
    sums = add_shuffles(pairs[0], pairs[1], even_lanes, 1)
    while (count := count // 2) >= 4:
        sums = add_shuffles(sums, sums, range(count), count)
    return sums


@define_instruction(types.void, MATRIX_OPERAND, MATRIX_OPERAND, MATRIX_OPERAND)
def set_float32_dot_products(builder: ir.IRBuilder, a: list[Any], b: list[Any], c: list[Any]) -> None:
    """Emit the dot products of 2 rows of `a` with 4 rows of `b`, and their store to a block of `c`."""
    offset_index, vector_type = partial(emit_offset, builder), b[0].vector_type
    vector_size = INT64(vector_type.count)
    sums = [[cgutils.alloca_once_value(builder, vector_type(None)) for _ in range(4)] for _ in range(2)]
    with cgutils.for_range(builder, builder.udiv(a[2], vector_size)) as loop:
        left, right = (
            [array.load(offset_index(offset_index(start, r, stride), loop.index, vector_size)) for r in range(count)]
            for (array, start, stride), count in ((a, 2), (b, 4))
        )
        for left_vector, row_sums in zip(left, sums):
            for right_vector, total in zip(right, row_sums):
                builder.store(emit_multiply_add(builder, left_vector, right_vector, builder.load(total)), total)
    for r, row_sums in enumerate(sums):
        c[0].store(offset_index(c[1], r, c[2]), _emit_four_sums(builder, [builder.load(total) for total in row_sums]))
