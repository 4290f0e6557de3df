"""Optimized NumPy implementations on threaded BLAS, as a speed baseline. They skip validation and ignore ties in y."""

import numpy as np
from scipy import linalg, sparse


def _solve_eigenproblem(matrix, covariance):
    """Return the generalized eigenvalues and eigenvectors, in decreasing order of magnitude."""
    eigenvalues, eigenvectors = linalg.eigh(matrix, covariance, check_finite=False)
    order = abs(eigenvalues).argsort()[::-1]
    return eigenvalues[order], eigenvectors[:, order]


def _compute_slice_edges(n, slices):
    """Return the `slices` + 1 offsets that split n sorted rows into slices of nearly equal size."""
    return np.arange(0, n * slices + 1, n) // slices


def fit_sir(X, y, slices):
    """Return the eigenvalues and directions of sliced inverse regression."""
    n, edges = len(X), _compute_slice_edges(len(X), slices)
    centered = X - X.mean(0)
    scaled_means = sparse.csr_array((np.ones(n), y.argsort(), edges), (slices, n)) @ centered
    scaled_means /= np.sqrt(n * np.diff(edges))[:, None]
    return _solve_eigenproblem(scaled_means.T @ scaled_means, centered.T @ centered / n)


def fit_save(X, y, slices):
    """Return the eigenvalues and directions of sliced average variance estimation."""
    (n, p), edges, order = X.shape, _compute_slice_edges(len(X), slices), y.argsort()
    sizes, means, scatters = np.diff(edges), np.empty((slices, p)), np.empty((slices, p, p))
    for index in range(slices):
        rows = X.take(order[edges[index] : edges[index + 1]], 0)
        means[index] = rows.mean(0)
        rows -= means[index]
        np.matmul(rows.T, rows, out=scatters[index])
    means -= sizes @ means / n
    covariance = (scatters.sum(0) + means.T * sizes @ means) / n
    cholesky = np.linalg.cholesky(covariance)
    # In place, each scatter matrix becomes sqrt(slice proportion) * (covariance - slice covariance).
    scatters /= -sizes[:, None, None]
    scatters += covariance
    scatters *= np.sqrt(sizes / n)[:, None, None]
    factor = (linalg.solve_triangular(cholesky, np.eye(p), lower=True, check_finite=False) @ scatters).reshape(-1, p)
    return _solve_eigenproblem(factor.T @ factor, covariance)


def fit_phd_residual(X, y):
    """Return the eigenvalues and directions of principal Hessian directions on the least-squares residuals."""
    centered, residuals = X - X.mean(0), y - y.mean()
    gram = centered.T @ centered
    residuals -= centered @ np.linalg.solve(gram, residuals @ centered)
    return _solve_eigenproblem(centered.T * residuals @ centered / len(X), gram / len(X))
