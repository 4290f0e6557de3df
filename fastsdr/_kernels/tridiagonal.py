"""Reduce a small symmetric matrix to tridiagonal form, for which LAPACK spends most of its time on call overhead."""

from typing import NamedTuple

import numpy as np

from .._jit import internal_kernel, zeros
from .._jit.simd import LANES, load, splat, store
from .._typing import MutableMatrix, Vector


class Tridiagonal(NamedTuple):
    """A symmetric tridiagonal matrix T. The signs of its off-diagonal entries do not affect its eigenvalues."""

    diagonal: Vector
    squared_off_diagonal: Vector  # Entry k is T[k, k - 1] ** 2, and entry 0 is 0.


@internal_kernel
def tridiagonalize(matrix: MutableMatrix, order: int) -> Tridiagonal:
    """Return a tridiagonal matrix with the eigenvalues of the symmetric `matrix[:order, :order]`, which is overwritten.

    `matrix` must be square, and padded with zeros to whole SIMD vectors. Step k applies the Householder reflection
    I - v v' that clears `matrix[k, : k - 1]`.
    """
    stride = len(matrix)
    diagonal, squared_off_diagonal = zeros(order), zeros(order)
    v, w = zeros(stride), zeros(stride)
    for k in range(order - 1, -1, -1):
        diagonal[k] = matrix[k, k]
        squared_norm = v[k] = 0.0
        for j in range(k):
            squared_norm += matrix[k, j] ** 2
        squared_off_diagonal[k] = squared_norm
        if k < 2 or squared_norm < 1e-280:
            continue
        norm = np.sqrt(squared_norm)
        factor = 1 / np.sqrt(squared_norm + norm * abs(matrix[k, k - 1]))
        for j in range(k):
            v[j] = factor * matrix[k, j]
        v[k - 1] += factor * (norm if matrix[k, k - 1] > 0 else -norm)
        for j in range(0, k, LANES):
            a = b = c = d = splat(0.0)  # Four sums hide the latency of the additions.
            for i in range(0, k, 4):
                index = np.uint64(i)
                a = a + splat(v[index]) * load(matrix, i * stride + j)
                b = b + splat(v[index + np.uint64(1)]) * load(matrix, (i + 1) * stride + j)
                c = c + splat(v[index + np.uint64(2)]) * load(matrix, (i + 2) * stride + j)
                d = d + splat(v[index + np.uint64(3)]) * load(matrix, (i + 3) * stride + j)
            store(w, j, (a + b) + (c + d))
        quadratic_form = 0.0
        for j in range(k):
            quadratic_form += v[j] * w[j]
        for j in range(0, k, LANES):
            store(w, j, load(w, j) - splat(quadratic_form / 2) * load(v, j))
        for j in range(0, k, LANES):
            v_lanes, w_lanes = load(v, j), load(w, j)
            for i in range(k):
                entries = load(matrix, i * stride + j) - splat(v[i]) * w_lanes
                store(matrix, i * stride + j, entries - splat(w[i]) * v_lanes)
    return Tridiagonal(diagonal, squared_off_diagonal)
