"""Fit bootstrap resamples and align their directions to those of the original fit."""

from collections.abc import Callable

import numpy as np

from .._data import Dataset
from .._data.table import MAX_CYCLES_PER_CALL
from .._decomposition.analysis import Estimator
from .._decomposition.compiled_solver import Problem, ReductionStack, Solver, make_fit_arrays, write_reduction
from .._decomposition.whitening import Reduction, make_empty_whitening
from .._jit import expensive_kernel
from .._kernels.resampling import IDENTITY_SEED, draw_bootstrap_weights
from .._kernels.slicing import SliceRule
from .._moments.map_reduce import estimate_gram_cycles
from .._parallel import map_parallel, raise_if_cancelled, split_into_blocks
from .._results import Bootstrap, Fit
from .._results.bootstrap import compute_subspace_distances
from .._results.spline_terms import merge_spline_deviations
from .._typing import FloatArray, IndexVector, IntArray

MIN_EVENT_COUNT = 20  # For censored y. With 10 events, 95% intervals covered 88%.


def get_resampling_unit_ids(data: Dataset) -> IntArray:
    """Return the cluster index of each row of `data`, or its row index if there are no clusters.

    Rows with the same id receive the same bootstrap multiplier.
    """
    return np.arange(data.X.n) if data.clusters is None else np.unique(data.clusters.values, return_inverse=True)[1]


def draw_resample_weights(data: Dataset, unit_ids: IntArray, seed: int) -> FloatArray:
    """Return the row weights of the bootstrap resample of `data` that `seed` determines.

    The multipliers of c independent observations in one row sum to a gamma variable of shape c.
    """
    if not data.has_frequencies or data.clusters is not None or seed == IDENTITY_SEED:
        return draw_bootstrap_weights(data.weights, unit_ids, seed)
    return data.observation_weights * np.random.default_rng(seed).standard_gamma(data.frequencies)


@expensive_kernel()
def _solve_resamples(
    solve: Solver, problem: Problem, unit_ids: IndexVector, seeds: IndexVector, out: ReductionStack
) -> None:
    """Write to `out` the reduction of `problem` under each seed's weights; skip resamples that `solve` rejects."""
    X, y, weights, rule, shared_whitening, needs_statistics, alpha = problem
    for b in range(len(seeds)):
        resample_weights = draw_bootstrap_weights(weights, unit_ids, seeds[b])
        solution = solve(Problem(X, y, resample_weights, rule, shared_whitening, needs_statistics, alpha))
        fit_arrays = make_fit_arrays(solution, out.directions.shape[2])
        if fit_arrays.n:
            write_reduction(fit_arrays.reduction, b, out)


def run_compiled_resamples(
    estimator: Estimator, data: Dataset, y: FloatArray, rule: SliceRule, seeds: IntArray, out: ReductionStack
) -> None:
    """Fit one resample of `data` per seed with the compiled solver of `estimator`, and write the results to `out`.

    Kernels must be able to read `data.X` in place. Entries of `out` that need the Python fallback remain zero.
    """
    problem = Problem(
        data.X.view_all_rows(), y, data.weights, rule, make_empty_whitening(), needs_statistics=False, alpha=0.0
    )
    unit_ids = get_resampling_unit_ids(data)
    cycles_per_resample = 50_000 + data.X.n * estimate_gram_cycles(estimator.get_gram_width(data.X.p))
    chunk_size = int(MAX_CYCLES_PER_CALL / cycles_per_resample) + 1

    def solve_block(block: tuple[int, int]) -> None:
        """Solve the resamples in the index range `block`, checking for cancellation between chunks."""
        for start in range(*block, chunk_size):
            raise_if_cancelled()
            chunk = slice(start, min(start + chunk_size, block[1]))
            _solve_resamples(estimator.solve, problem, unit_ids, seeds[chunk], out.select(chunk))

    map_parallel(solve_block, split_into_blocks(len(seeds), cycles_per_resample), data.threads)


def run_remaining_resamples(
    fit_resample: Callable[[int], Fit | Reduction], seeds: IntArray, out: ReductionStack, threads: int | None
) -> None:
    """Set each entry b of `out` that is still zero to `fit_resample(seeds[b])`."""
    remaining_indices = np.flatnonzero(~out.directions.any(axis=(1, 2))).tolist()
    map_parallel(lambda b: out.set_item(b, fit_resample(int(seeds[b]))), remaining_indices, threads)


def _compute_matrix_power(matrices: FloatArray, exponent: float) -> FloatArray:
    """Raise each of the symmetric `matrices` to `exponent`, with eigenvalues floored at 1e-14 times the largest."""
    eigenvalues, eigenvectors = np.linalg.eigh(matrices)
    eigenvalues = np.maximum(eigenvalues, 1e-14 * eigenvalues[..., -1:])
    return eigenvectors * eigenvalues[..., None, :] ** exponent @ eigenvectors.mT


def align_resamples(fit: Fit, resamples: ReductionStack) -> Bootstrap:
    """Rotate the reduced predictors of each of `resamples` to best match those of `fit` (orthogonal Procrustes).

    Entry 0 of `resamples` is for the original weights. Its difference from `fit` is subtracted from the other entries.
    """
    assert fit.sd is not None
    loadings = resamples.directions * resamples.sd[:, :, None]
    if fit.dimension == 0:
        return Bootstrap(fit, loadings[1:, : len(fit.loadings)], np.zeros(len(loadings) - 1))
    fit_loadings, fit_correlations = fit._compute_encoded_statistics()
    reduced_covariance = fit_loadings.T @ fit_correlations
    whiteners = _compute_matrix_power(loadings.mT @ resamples.correlations, -0.5)
    cross_covariances = (
        (resamples.directions * fit.sd[:, None] @ whiteners).mT
        @ fit_correlations
        @ _compute_matrix_power(reduced_covariance, -0.5)
    )
    U, _, Vh = np.linalg.svd(cross_covariances)
    transforms = whiteners @ U @ Vh @ _compute_matrix_power(reduced_covariance, 0.5)
    loadings = loadings @ transforms
    directions = resamples.directions * fit.sd[:, None] @ transforms
    distances = compute_subspace_distances(directions[1:] - directions[0] + fit_loadings, fit_loadings)
    return Bootstrap(fit, fit.loadings + merge_spline_deviations(fit, loadings[1:] - loadings[0]), distances)
