"""Matrices whose eigenvalues weight the chi-squares of the general tests, without forming Kronecker products."""

import numpy as np

from .._jit import empty, internal_kernel, kernel, zeros
from .._typing import FloatArray, Matrix, MatrixStack, Vector
from .gram import pad_width
from .linear_algebra import matmul


@kernel
def compute_suffix_sums(values: Vector, factor: float) -> FloatArray:
    """Return the array whose entry m is `factor * sum(values[m:])`."""
    sums = empty(len(values))
    total = 0.0
    for m in range(len(values) - 1, -1, -1):
        total += values[m]
        sums[m] = factor * total
    return sums


@internal_kernel
def compute_orthogonal_complement(U: Matrix) -> FloatArray:
    """Return `h - len(U)` orthonormal rows that are orthogonal to the rows of `U`, which have length h."""
    count, h = U.shape
    basis = zeros((h, h))
    for s in range(h):
        basis[s, s] = 1.0
    v = empty(h)
    for k in range(count):  # A Householder reflection of `basis[k:]` makes `basis[k + 1:]` orthogonal to U[k].
        squared_norm = 0.0
        for a in range(k, h):
            v[a] = 0.0
            for s in range(h):
                v[a] += basis[a, s] * U[k, s]
            squared_norm += v[a] ** 2
        if squared_norm < 1e-24:
            continue
        norm = np.sqrt(squared_norm)
        half_squared_length = squared_norm + norm * abs(v[k])
        v[k] += norm if v[k] > 0 else -norm
        for s in range(h):
            coefficient = 0.0
            for a in range(k, h):
                coefficient += v[a] * basis[a, s]
            coefficient /= half_squared_length
            for a in range(k, h):
                basis[a, s] -= coefficient * v[a]
    return basis[count:]


@internal_kernel
def compress_block_diagonal(blocks: MatrixStack, m: int, G: Matrix) -> FloatArray:
    """Return the block-diagonal matrix of `blocks[:, m:, m:]`, compressed by the orthonormal rows of `G`.

    Block (a, b) of the result is the sum over s of `G[a, s] * G[b, s] * blocks[s, m:, m:]`. Its order is padded with
    zeros to whole SIMD vectors.
    """
    rank, h = G.shape
    r = blocks.shape[1] - m
    flat_blocks = empty((h, r * r))
    weights = empty((rank * (rank + 1) // 2, h))
    for s in range(h):
        for i in range(r):
            for j in range(r):
                flat_blocks[s, i * r + j] = blocks[s, m + i, m + j]
    for a in range(rank):
        for b in range(a + 1):
            for s in range(h):
                weights[a * (a + 1) // 2 + b, s] = G[a, s] * G[b, s]
    sums = matmul(weights, flat_blocks)
    matrix = zeros((pad_width(rank * r), pad_width(rank * r)))
    for a in range(rank):
        for b in range(a + 1):
            pair = np.uint64(a * (a + 1) // 2 + b)
            for i in range(r):
                for j in range(r):
                    row, column = np.uint64(a * r + i), np.uint64(b * r + j)
                    matrix[row, column] = matrix[column, row] = sums[pair, np.uint64(i * r + j)]
    return matrix


@kernel
def compute_product_covariance(gram: Matrix, squared_weight_sum: float, slopes: Matrix, diagonal: Vector) -> FloatArray:
    """Return var(e w), given the `gram` matrix of e times the features of `add_products`.

    Dividing by `squared_weight_sum` converts the sums in `gram` to means. w has the entries v_i^2 - 1 and sqrt(2) v_i
    v_j, minus `v @ slopes` unless `slopes` is empty. The mean of e v v' is `diag(diagonal)`.
    """
    r = len(diagonal)
    q = r * (r + 1) // 2
    leading_count = 1 + len(slopes)
    coefficients = zeros((leading_count, q))
    factor = empty(q)
    mean = zeros(q)
    index = 0
    for i in range(r):
        coefficients[0, index] = 1.0
        mean[index] = diagonal[i]
        for j in range(i, r):
            factor[index] = 1.0 if i == j else np.sqrt(2.0)
            for k in range(1, leading_count):
                coefficients[k, index] = slopes[k - 1, index]
            index += 1
    # With G = `gram` in blocks, R = `coefficients` and H' = `half_cross`, the second moments are G22 - R'H - H'R, where
    # H = G12 - G11 R / 2.
    half_cross = empty((q, leading_count))
    for k in range(leading_count):
        for a in range(q):
            half_cross[a, k] = gram[k, leading_count + a]
        for other_index in range(leading_count):
            for a in range(q):
                half_cross[a, k] -= gram[min(k, other_index), max(k, other_index)] * coefficients[other_index, a] / 2
    cross = matmul(half_cross, coefficients)
    covariance = empty((q, q))
    for a in range(q):
        for b in range(a, q):
            second_moment = (
                gram[leading_count + a, leading_count + b] - cross[a, b] - cross[b, a]
            ) / squared_weight_sum
            covariance[a, b] = covariance[b, a] = factor[a] * factor[b] * second_moment - mean[a] * mean[b]
    return covariance
