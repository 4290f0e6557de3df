"""Replace the principal components of a large, wide training set by a basis of a block Krylov subspace.

The block Lanczos method starts from the outputs and from random vectors. Its subspace then approximates the ridge
regression directions at every penalty, and the leading principal components. The random vectors also estimate the
distribution of all eigenvalues (stochastic Lanczos quadrature), which gives the degrees of freedom at each penalty.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from .._kernels.linear_algebra import decompose_symmetric
from .._kernels.whitening import RANK_TOLERANCE
from .._parallel import raise_if_cancelled
from .._typing import FloatArray, IntArray
from .columns import MIN_BASIS_SIZE, ColumnSubset, Spectrum, check_search_memory, compute_stable_signs
from .ridge import choose_ridge
from .row_gram import RowGram
from .selection_rule import MIN_RELATIVE_GAIN, compute_effective_sample_size

PROBE_COUNT = 8  # number of random starting vectors


def _orthonormalize_block(block: FloatArray, basis: FloatArray, tolerance: float) -> FloatArray:
    """Return orthonormal rows that span the parts of the rows of `block` beyond `basis` that exceed `tolerance`."""
    vectors, norms, _ = np.linalg.svd((block - block @ basis.T @ basis).T, full_matrices=False)
    vectors = vectors[:, norms > tolerance].T
    return vectors - vectors @ basis.T @ basis  # normalizing amplified the rounding error of the first projection


def _iterate_bases(
    gram: RowGram, sqrt_weights: FloatArray, start: FloatArray, size: int
) -> Iterator[tuple[FloatArray, FloatArray]]:
    """Yield Krylov bases of the weighted `gram` from the rows of `start`, each with `basis * sqrt_weights @ gram`.

    The first has about `size` rows, and each doubles the previous one. The last spans an invariant subspace.
    """
    n = len(sqrt_weights)
    tolerance = RANK_TOLERANCE * float(gram.matrix.diagonal() @ sqrt_weights**2)
    basis = products = np.empty((0, n))
    block = _orthonormalize_block(start, basis, RANK_TOLERANCE**0.5 * float(np.linalg.norm(start)))
    count = 0
    while 2 * size <= np.count_nonzero(sqrt_weights):
        basis, products = (np.r_[rows[:count], np.empty((size + len(block) - count, n))] for rows in (basis, products))
        while count < size and len(block):
            raise_if_cancelled()
            rows = slice(count, count := count + len(block))
            basis[rows] = block
            products[rows] = gram.multiply(block * sqrt_weights)
            block = _orthonormalize_block(products[rows] * sqrt_weights, basis[:count], tolerance)
        yield basis[:count], products[:count]
        if not len(block):
            return
        size = 2 * count
    check_search_memory(n, n)
    has_weight = sqrt_weights > 0  # a further doubling would cost more than the full decomposition
    yield np.eye(n)[has_weight], gram.matrix[has_weight] * sqrt_weights[has_weight, None]


def truncate_columns(
    columns: ColumnSubset,
    row_indices: IntArray,
    weights: FloatArray,
    outputs: FloatArray,
    is_response_output: NDArray[np.bool_],
    min_size: int = 0,
) -> ColumnSubset:
    """Return `columns` restricted to a Krylov subspace of their rows `row_indices`, with `weights` and `outputs`.

    The subspace grows until it has `min_size` dimensions, and the penalized loss of the ridge regression of the
    response outputs is within `MIN_RELATIVE_GAIN` of its minimum.
    """
    gram = columns.row_gram
    weights = weights / weights.sum()
    effective_n = compute_effective_sample_size(weights)
    sqrt_weights = np.zeros(len(gram.matrix))
    sqrt_weights[row_indices] = np.sqrt(weights)
    start = np.zeros((PROBE_COUNT + outputs.shape[1], len(gram.matrix)))
    probes, weighted_outputs = start[:PROBE_COUNT], start[PROBE_COUNT:]
    probes[:, row_indices] = np.random.default_rng(0).choice([-1.0, 1.0], (PROBE_COUNT, len(weights)))
    weighted_outputs[:, row_indices] = (outputs - weights @ outputs).T * np.sqrt(weights * len(weights))
    responses = weighted_outputs[is_response_output]
    responses /= np.linalg.norm(responses) or 1.0

    for basis, products in _iterate_bases(gram, sqrt_weights, start, max(MIN_BASIS_SIZE, min_size + len(start))):
        variances, vectors = decompose_symmetric(products * sqrt_weights @ basis.T, True)
        variances = abs(variances)
        spectrum = Spectrum(variances, ((probes @ basis.T @ vectors) ** 2).mean(axis=0))
        projections = responses @ basis.T @ vectors
        ridge = choose_ridge(variances, (projections**2).sum(axis=0), spectrum, effective_n, columns.total_variance)
        solutions = projections / (variances + ridge) @ vectors.T
        residuals = solutions @ products * sqrt_weights + ridge * solutions @ basis - responses
        # The left side is the duality gap, and the sum is the dual objective.
        if (residuals**2).sum() <= MIN_RELATIVE_GAIN * ridge * (projections**2 / (variances + ridge)).sum():
            break
    is_kept = variances > RANK_TOLERANCE * variances[0] + gram.rounding_variance * weights.max()
    vectors = vectors[:, is_kept] / np.sqrt(variances[is_kept])
    row_coefficients = basis.T @ vectors * sqrt_weights[:, None]
    signs = compute_stable_signs(row_coefficients)
    return columns.restrict_to_scores(products.T @ (vectors * signs), row_coefficients * signs, spectrum)
