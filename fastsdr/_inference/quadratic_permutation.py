"""The permuted statistics of quadratic pHd on unweighted rows, without a Gram matrix of all terms per permutation.

Each entry of that Gram matrix is the sum over rows of a monomial in the fixed columns (`Z[:, :m]` and y) times a
monomial in the permuted columns. It changes only if both are nonconstant. Few such mixed moments are distinct, and one
matrix product per degree sums them for many permutations. With y counted as degree 2, none exceeds degree 4.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._decomposition.compiled_solver import Spectrum
from .._decomposition.hessian import compute_phd_statistics
from .._jit import empty, expensive_kernel, internal_kernel, zeros
from .._jit.lapack import load_routine
from .._kernels.gram import pad_width
from .._kernels.linear_algebra import FLAG_LOWER, copy_submatrix, decompose_symmetric, matmul, transpose_matrix
from .._kernels.permutation import MIN_PIVOT_RATIO, draw_row_order
from .._kernels.products import add_products
from .._parallel import raise_if_cancelled
from .._typing import FloatArray, IndexVector, IntArray, Matrix, MutableIndexMatrix, MutableMatrix, MutableVector

MAX_VALUE_COUNT = 2**22  # the approximate maximum size of an array of monomials
TILE_VALUE_COUNT = 2**16  # the number of monomial values per tile of rows, so that they stay in the L2 cache
MIN_TILE_ROW_COUNT = 64

_dpotrf = load_routine("lapack", "dpotrf")


def _compute_monomials(variables: NDArray[Any], multiply: np.ufunc, max_degree: int = 3) -> list[NDArray[Any]]:
    """Return the monomials of each degree from 1 to `max_degree` in the rows of `variables`, in lexicographic order."""
    monomials = [variables]
    counts = np.ones(len(variables), int)  # The number of monomials whose first variable is each row.
    for _ in range(max_degree - 1):
        counts = counts[::-1].cumsum()[::-1]
        products, start = np.empty((counts.sum(), *variables.shape[1:]), variables.dtype), 0
        for variable, count in zip(variables, counts.tolist()):
            multiply(variable, monomials[-1][-count:], products[start : start + count])
            start += count
        monomials.append(products)
    return monomials


def _compute_fixed_monomials(z: NDArray[Any], y: NDArray[Any], multiply: np.ufunc) -> list[NDArray[Any]]:
    """Return the monomials of degrees 1, 2 and 3 in the rows of `z` and in `y`, which has degree 2."""
    linear, quadratic, cubic = _compute_monomials(z, multiply)
    return [linear, np.concatenate([quadratic, y[None]]), np.concatenate([cubic, multiply(y, z)])]


def _index_mixed_moments(p: int, m: int) -> IntArray:
    """Return the index among the mixed moments of each entry of the Gram matrix, or -1 if the entry is invariant.

    Each variable gets a random key, and a monomial is identified by the sum of the keys of its factors.
    """
    keys = np.random.default_rng(0).integers(2**60, size=p + 1)
    fixed = _compute_fixed_monomials(keys[:m], keys[p], np.add)
    permuted = _compute_monomials(keys[m:p], np.add)
    moment_keys = np.concatenate([np.add.outer(np.concatenate(fixed[: 3 - d]), permuted[d]).ravel() for d in range(3)])
    term_keys = np.concatenate([[0], *_compute_monomials(keys[:p], np.add, 2), keys[p:]])
    entry_keys = np.add.outer(term_keys, term_keys)
    order = np.argsort(moment_keys)
    indices = order[np.searchsorted(moment_keys[order[:-1]], entry_keys)]
    return np.where(moment_keys[indices] == entry_keys, indices, -1)


@expensive_kernel()
def _scatter_monomials(monomials: Matrix, seeds: IndexVector, out: MutableMatrix) -> None:
    """Set `out[k * len(seeds) + b, order[i]] = monomials[k, i]`, for the row order of each seed b."""
    n = monomials.shape[1]
    for b in range(len(seeds)):
        order = draw_row_order(n, seeds[b])
        for k in range(len(monomials)):
            destination, source = out[k * len(seeds) + b], monomials[k]
            for i in range(n):
                destination[np.uint64(order[i])] = source[i]


@internal_kernel
def _compute_statistic(R: Matrix, p: int, m: int) -> float:
    """Return the statistic for `m` from the upper Cholesky factor `R` of the Gram matrix of 1, z, z_i z_j and y."""
    q = len(R) - 1
    coefficients = empty(q)
    for a in range(q - 1, p, -1):
        remainder = R[a, q]
        for b in range(np.uint64(a + 1), np.uint64(q)):
            remainder -= R[a, b] * coefficients[b]
        coefficients[a] = remainder / R[a, a]
    A, root = empty((p, p)), zeros((p, p))  # `root.T @ root` is the covariance of the permuted z.
    index = p + 1
    for i in range(p):
        for j in range(i, p):
            A[i, j] = A[j, i] = coefficients[index] if i == j else coefficients[index] / 2
            root[i, j] = R[i + 1, j + 1] / R[0, 0]
            index += 1
    values, vectors = decompose_symmetric(matmul(matmul(root, A), transpose_matrix(root)), False)
    n = R[0, 0] ** 2
    return float(compute_phd_statistics(Spectrum(values, vectors), R[q, q] ** 2 / n, n)[m])


@expensive_kernel()
def _compute_statistics(
    gram: Matrix, moment_indices: MutableIndexMatrix, moments: Matrix, p: int, m: int, out: MutableVector
) -> None:
    """Write the statistic for `m` of each row of mixed `moments` to `out`; NaN if the terms are nearly collinear."""
    order = len(moment_indices)
    diagonal = empty(order)
    for b in range(len(moments)):
        R = copy_submatrix(gram, (0, order), (0, order))
        for i in range(order):
            for j in range(np.uint64(i), np.uint64(order)):
                if moment_indices[i, j] >= 0:
                    R[i, j] = moments[b, np.uint64(moment_indices[i, j])]
            diagonal[i] = R[i, i]
        is_regular = _dpotrf((FLAG_LOWER, order, R, order, 0)) == 0
        for i in range(order):
            is_regular = is_regular and R[i, i] ** 2 > MIN_PIVOT_RATIO * diagonal[i]
        out[b] = _compute_statistic(R, p, m) if is_regular else np.nan


def make_quadratic_statistic(Z: FloatArray, y: FloatArray, m: int) -> Callable[[IntArray], FloatArray] | None:
    """Return the function that maps seeds to the statistics for `m`, or None if it would need too much memory."""
    n, p = Z.shape
    if n * ((m + 1) * (m + 2) * (m + 3) // 6 + m) > MAX_VALUE_COUNT:
        return None
    y = np.ldexp(y, -np.frexp(abs(y).max())[1])  # Exact, and prevents overflow.
    y -= y.mean()
    moment_indices = _index_mixed_moments(p, m)
    gram = np.zeros((pad_width(len(moment_indices)),) * 2)
    add_products(np.column_stack([Z, y]), np.empty(0), True, gram)
    fixed_by_degree = _compute_fixed_monomials(Z[:, :m].T, y, np.multiply)
    fixed_counts = np.cumsum([len(monomials) for monomials in fixed_by_degree])[::-1]  # For permuted degree 1, 2, 3.
    fixed = np.ascontiguousarray(np.concatenate(fixed_by_degree))
    permuted_columns = Z[:, m:].T.copy()
    max_degree = 3 if m else 2
    permuted_counts = [len(monomials) for monomials in _compute_monomials(np.ones(p - m), np.multiply)]
    tile_size = max(TILE_VALUE_COUNT // permuted_counts[max_degree - 1], MIN_TILE_ROW_COUNT)
    chunk_size = max(MAX_VALUE_COUNT // max(fixed.size, int(moment_indices.max()) + 1), 1)

    def compute_mixed_moments(seeds: IntArray) -> FloatArray:
        """Return one row of mixed moments per seed."""
        scattered = np.empty((len(fixed) * len(seeds), n))
        _scatter_monomials(fixed, seeds, scattered)
        sums = [np.zeros((rows * len(seeds), columns)) for rows, columns in zip(fixed_counts, permuted_counts)]
        for start in range(0, n, tile_size):
            raise_if_cancelled()
            tile = slice(start, start + tile_size)
            for total, monomials in zip(sums, _compute_monomials(permuted_columns[:, tile], np.multiply, max_degree)):
                total += scattered[: len(total), tile] @ monomials.T
        by_seed = [total.reshape(-1, len(seeds), total.shape[1]).swapaxes(0, 1) for total in sums[:max_degree]]
        return np.ascontiguousarray(np.hstack([total.reshape(len(seeds), -1) for total in by_seed]))

    def compute_statistics(seeds: IntArray) -> FloatArray:
        statistics = np.empty(len(seeds))
        for start in range(0, len(seeds), chunk_size):
            chunk = slice(start, start + chunk_size)
            _compute_statistics(gram, moment_indices, compute_mixed_moments(seeds[chunk]), p, m, statistics[chunk])
        return statistics

    return compute_statistics
