"""Dense linear algebra on row-major arrays, through the BLAS and LAPACK that SciPy ships.

Numba's `np.linalg` has no triangular or symmetric products, and takes seconds to compile.
"""

import numpy as np

from .._jit import empty, internal_kernel, kernel
from .._jit.lapack import load_routine
from .._typing import FloatArray, IndexVector, Matrix, MatrixStack, MutableMatrix, MutableMatrixStack

FLAG_NO, FLAG_LOWER, FLAG_VECTORS = (ord(flag) for flag in "NLV")

# Fortran sees each row-major matrix transposed, so its "lower" triangle is our upper one.
_dgemm, _dsyrk = (load_routine("blas", name) for name in ("dgemm", "dsyrk"))
_dpotrf, _dtrtri, _dsyevd, _dsygst = (load_routine("lapack", name) for name in ("dpotrf", "dtrtri", "dsyevd", "dsygst"))


@kernel
def mirror_upper_triangle(matrix: MutableMatrix) -> None:
    """Copy the upper triangle of `matrix` to its lower triangle."""
    p = len(matrix)
    for block_start in range(0, p, 16):
        for j in range(block_start, p):
            for i in range(block_start, min(block_start + 16, j)):
                matrix[j, i] = matrix[i, j]


@kernel
def matmul(a: Matrix, b: Matrix) -> FloatArray:
    """Return `a @ b`."""
    m, k = a.shape
    n = b.shape[1]
    out = empty((m, n))
    _dgemm((FLAG_NO, FLAG_NO, n, m, k, 1.0, b, n or 1, a, k or 1, 0.0, out, n or 1))
    return out


@internal_kernel
def transpose_matrix(matrix: Matrix) -> FloatArray:
    """Return a row-major copy of `matrix.T`."""
    out = empty((matrix.shape[1], len(matrix)))
    for i in range(len(matrix)):
        for j in range(len(out)):
            out[j, i] = matrix[i, j]
    return out


@internal_kernel
def copy_submatrix(matrix: Matrix, row_range: tuple[int, int], column_range: tuple[int, int]) -> FloatArray:
    """Return a copy of the block of `matrix` given by the half-open `row_range` and `column_range`."""
    out = empty((row_range[1] - row_range[0], column_range[1] - column_range[0]))
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            out[i, j] = matrix[row_range[0] + i, column_range[0] + j]
    return out


@kernel
def write_upper_gram(a: Matrix, out: MutableMatrix) -> None:
    """Write the upper triangle of `a.T @ a` to that of `out`."""
    m, p = a.shape
    _dsyrk((FLAG_LOWER, FLAG_NO, p, m, 1.0, a, p, 0.0, out, p))


@kernel
def compute_gram(a: Matrix) -> MutableMatrix:
    """Return `a.T @ a`."""
    out = empty((a.shape[1], a.shape[1]))
    write_upper_gram(a, out)
    mirror_upper_triangle(out)
    return out


@kernel
def invert_triangular(matrix: Matrix) -> FloatArray:
    """Return the inverse of the upper triangular `matrix`, whose diagonal must be nonzero."""
    p = len(matrix)
    inverse = copy_submatrix(matrix, (0, p), (0, p))
    _dtrtri((FLAG_LOWER, FLAG_NO, p, inverse, p, 0))
    return inverse


@kernel
def change_to_triangular_basis(
    columns: IndexVector, inverse_basis: Matrix, matrices: MatrixStack, out: MutableMatrixStack
) -> None:
    """Set `out[s] = basis.T @ matrix @ basis`, where `matrix` is the rows and `columns` of `matrices[s]`.

    The basis is upper triangular, with inverse `inverse_basis`. This takes a quarter of the operations of
    `change_basis`.
    """
    p = len(inverse_basis)
    for s in range(len(matrices)):
        for i in range(p):
            row = matrices[s, columns[i]]
            for j in range(np.uint64(i), np.uint64(p)):
                out[s, i, j] = row[np.uint64(columns[j])]
        _dsygst((1, FLAG_LOWER, p, out[s], p, inverse_basis, p, 0))
        mirror_upper_triangle(out[s])


@kernel
def change_basis_into(matrices: MatrixStack, basis: Matrix, out: MutableMatrixStack) -> None:
    """Set `out[s] = basis.T @ matrices[s] @ basis`, for symmetric `matrices`."""
    h = len(matrices)
    p, r = basis.shape
    right_products = empty((h * p, r))
    transposed = empty((h * r, p))
    _dgemm((FLAG_NO, FLAG_NO, r, h * p, p, 1.0, basis, r, matrices, p, 0.0, right_products, r))
    for s in range(h):
        for i in range(r):
            for j in range(p):
                transposed[s * r + i, j] = right_products[s * p + j, i]
    _dgemm((FLAG_NO, FLAG_NO, r, h * r, p, 1.0, basis, r, transposed, p, 0.0, out, r))


@internal_kernel
def invert_cholesky_factor(matrix: MutableMatrix) -> bool:
    """Overwrite `matrix` with the upper triangular W for which `W.T @ matrix @ W = I`.

    Return False if `matrix` is not positive definite.
    """
    p = len(matrix)
    if _dpotrf((FLAG_LOWER, p, matrix, p, 0)) or _dtrtri((FLAG_LOWER, FLAG_NO, p, matrix, p, 0)):
        return False
    for i in range(p):
        for j in range(i):
            matrix[i, j] = 0.0
    return True


@kernel
def compute_inverse_trace(matrix: MutableMatrix) -> float:
    """Return the trace of the inverse of the symmetric `matrix`, or inf if it is not positive definite.

    `matrix` is overwritten.
    """
    if not invert_cholesky_factor(matrix):
        return np.inf
    trace = 0.0
    for i in range(len(matrix)):
        for j in range(i, len(matrix)):
            trace += matrix[i, j] ** 2
    return trace


@kernel
def decompose_symmetric(matrix: Matrix, with_vectors: bool) -> tuple[FloatArray, FloatArray]:
    """Return the eigenvalues of the symmetric `matrix` by decreasing magnitude, and the eigenvectors as columns.

    The eigenvector matrix has no columns unless `with_vectors` is True.
    """
    p = len(matrix)
    workspace_size = 2 * p * p + 70 * p + 1
    ascending_values = empty(p)
    vector_rows = empty((p, p))
    workspace = empty(workspace_size + 5 * p + 3)
    for i in range(p):
        for j in range(p):
            vector_rows[i, j] = matrix[i, j]
    job = FLAG_VECTORS if with_vectors else FLAG_NO
    if _dsyevd(
        (
            job,
            FLAG_LOWER,
            p,
            vector_rows,
            p,
            ascending_values,
            workspace,
            workspace_size,
            workspace[workspace_size:],
            5 * p + 3,
            0,
        )
    ):
        raise ValueError("the eigenvalues of a moment matrix did not converge")
    values = empty(p)
    vectors = empty((p, p if with_vectors else 0))
    low = 0
    high = p - 1
    for k in range(p):
        if -ascending_values[low] > ascending_values[high]:
            index = low
            low = low + 1
        else:
            index = high
            high = high - 1
        values[k] = ascending_values[index]
        if with_vectors:
            for i in range(p):
                vectors[i, k] = vector_rows[index, i]
    return values, vectors


@kernel
def change_basis(matrices: MatrixStack, basis: Matrix) -> MutableMatrixStack:
    """Return `basis.T @ matrix @ basis` for each of the symmetric `matrices`."""
    out = empty((len(matrices), basis.shape[1], basis.shape[1]))
    if out.size:
        change_basis_into(matrices, basis, out)
    return out
