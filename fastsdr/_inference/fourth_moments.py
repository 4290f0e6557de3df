"""The null distribution of the squared norm of the mean of e w(v), where w(v) lists v_i^2 - 1 and sqrt(2) v_i v_j.

The tests of SAVE, DOC and pHd all use it. Its chi-square weights are the eigenvalues of var(e w), which has order
q = r (r + 1) / 2 for v of length r.
"""

from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from .._data import EMPTY, Dataset, Response, Table
from .._decomposition.analysis import Analysis
from .._kernels.norms import (
    NormSums,
    ProductParameters,
    ProjectedRows,
    compute_norm_sums,
    draw_importance_sample,
    make_projected_rows,
)
from .._kernels.rows import ColumnScaler
from .._moments.map_reduce import Projection, estimate_gram_cycles, merge_results, split_gram_blocks
from .._moments.sampling import MergeableSample, make_standardizer
from .._moments.slicing import GridSlicing, Slicing, assign_slices
from .._parallel import map_parallel
from .._typing import FloatArray
from .fourth_moment_kernels import (
    IMPORTANCE_SAMPLE_SIZE,
    MAX_UNSAMPLED_ROW_COUNT,
    FourthMoments,
    LinearMap,
    ProductGrams,
    compute_alternative_mean_ratio,
    compute_df_correction,
    compute_fourth_moment_covariance,
    compute_product_grams,
    compute_product_null,
    compute_squared_weight_sum,
    has_few_weights,
    make_linear_map,
)
from .null_distributions import CumulantApproximation, NullDistribution, get_corrections

CUMULANT_SAMPLE_SIZE = 512  # the number of rows whose inner products estimate the second and third cumulants
STRIP_ROW_COUNT = 64  # the number of those rows in one block of the triangular matrix product
MAX_CUMULANT_SAMPLE_SIZE = 3 * CUMULANT_SAMPLE_SIZE  # the largest importance sample; heavy tails inflate its size
INITIAL_TEST_COUNT = 4  # minimum number of tests that the first pass covers, if a second pass is possible
MAX_DISPERSION = 3  # the largest variance / mean of the draw histogram: about the multiplicity of a sampled row

_NO_SLICE_INDICES = np.empty(0, np.uint32)


def _get_predictors(data: Dataset) -> Table:
    """Return `data.X`."""
    return data.X


class ProductVariables(NamedTuple):
    """The definition of v and e: `scaled_row - center`, times `basis` and `residual_coefficients` respectively."""

    setting: ProductParameters
    scaler: ColumnScaler
    centers: FloatArray  # one row, or one row per slice
    basis: FloatArray
    triangular_basis: FloatArray  # any orthonormal basis of the same subspace; a triangular one halves the cost
    get_table: Callable[[Dataset], Table] = _get_predictors
    residual_coefficients: FloatArray = EMPTY  # empty for e = 1
    slicing: Slicing | GridSlicing | None = None

    @property
    def is_centered_by_slice(self) -> bool:
        """Whether each slice has a separate center."""
        return len(self.centers) > 1

    def make_map(self, *bases: FloatArray) -> LinearMap:
        """Return the map from a row to its coordinates in each of `bases`, followed by e."""
        return make_linear_map(
            self.scaler, self.centers, np.ascontiguousarray(np.concatenate(bases, axis=1)), self.residual_coefficients
        )


class ProductNull(NamedTuple):
    """The null distribution for one m, and the ratio of the alternative mean estimate to its mean."""

    null: NullDistribution
    mean_ratio: float


def _accumulate_sums[Sum](
    variables: ProductVariables,
    linear_map: LinearMap,
    compute_partial_sum: Callable[[ProjectedRows], Sum],
    cycles_per_row: float,
    data: Dataset,
) -> Sum:
    """Apply `linear_map` to `data` in chunks, and sum `compute_partial_sum` over the chunks."""
    needs_slices = variables.is_centered_by_slice or len(variables.setting.per_row_factors)
    keys, cuts = variables.slicing.get_keys_and_cuts(data.y) if variables.slicing and needs_slices else (EMPTY, EMPTY)
    weights, frequencies = data.observation_weights, data.frequencies

    def sum_chunk(t: FloatArray, rows: slice) -> Sum:
        """Return the partial sum for `t`, the projection of `rows`."""
        slice_indices = assign_slices(keys[rows], cuts) if len(keys) else _NO_SLICE_INDICES
        return compute_partial_sum(
            make_projected_rows(
                t, weights[rows], frequencies[rows], slice_indices, linear_map.offsets, variables.setting.r
            )
        )

    projection = Projection(linear_map.scaler, linear_map.matrix, linear_map.offsets[0])
    return projection.accumulate_sums(variables.get_table(data), sum_chunk, data.threads, cycles_per_row)


def _compute_norm_sums(
    setting: ProductParameters, leading_offset: int, test_count: int, rows: ProjectedRows
) -> NormSums:
    """Return the `NormSums` of `rows` for m < `test_count`; the leading columns of v start at `leading_offset`."""
    return compute_norm_sums(rows, setting, leading_offset, test_count, get_corrections().max_leverage)


def _count_initial_tests(analysis: Analysis, r: int) -> int:
    """Return how many of the `r` tests the first pass covers: all for a stream, to avoid a pass, or for small data."""
    if analysis.source.data and analysis.whitening.n > CUMULANT_SAMPLE_SIZE:
        return min(max(INITIAL_TEST_COUNT, analysis.options.required_test_count), r)
    return r


def _sum_all_rows(setting: ProductParameters, rows: ProjectedRows) -> tuple[NormSums, ProductGrams]:
    """Return the norm sums for every m and the Gram matrices of `rows`, without sampling."""
    return _compute_norm_sums(setting, 0, setting.r, rows), compute_product_grams(rows, EMPTY, setting.is_detrended)


class _SampledSums(NamedTuple):
    """The exact `norms` of all rows, with the `grams` and `trace` that an importance sample estimates."""

    norms: NormSums
    grams: ProductGrams
    trace: FloatArray
    draw_histogram: FloatArray  # of the uniform draws that selected the sampled rows


def _are_draws_uniform(draw_histogram: FloatArray, expected_size: int) -> bool:
    """Return whether `draw_histogram` is consistent with about `expected_size` independent draws.

    Draws are derived from the values of the rows, so duplicate rows make the histogram overdispersed.
    """
    return bool(
        draw_histogram.sum() > expected_size / 4 and draw_histogram.var() < MAX_DISPERSION * draw_histogram.mean()
    )


def _sample_chunk(
    setting: ProductParameters, test_count: int, rows: ProjectedRows
) -> tuple[NormSums, list[ProjectedRows], list[FloatArray], FloatArray]:
    """Return the norm sums of `rows`, an importance sample, its inclusion probabilities and its draw histogram."""
    sample, probabilities, draw_histogram = draw_importance_sample(rows, setting, IMPORTANCE_SAMPLE_SIZE)
    return _compute_norm_sums(setting, 0, test_count, rows), [sample], [probabilities], draw_histogram


def _sum_sampled_rows(
    variables: ProductVariables, linear_map: LinearMap, test_count: int, data: Dataset
) -> _SampledSums:
    """Return the `_SampledSums` of the batch `data`.

    The samples of the chunks are concatenated first, because each is too small to amortize a Gram matrix.
    """
    setting = variables.setting
    norms, chunk_samples, chunk_probabilities, draw_histogram = _accumulate_sums(
        variables, linear_map, partial(_sample_chunk, setting, test_count), 20 * test_count, data
    )
    sample = ProjectedRows._make(map(np.concatenate, zip(*chunk_samples)))
    probabilities = np.concatenate(chunk_probabilities)

    def compute_block_grams(block: tuple[int, int]) -> ProductGrams:
        """Return the Gram matrices of the sampled rows in the index range `block`."""
        rows = slice(*block)
        return compute_product_grams(
            ProjectedRows._make(array[rows] for array in sample), probabilities[rows], setting.is_detrended
        )

    blocks = split_gram_blocks(len(probabilities), setting.r * (setting.r + 1) // 2)
    reweighted_sample = sample._replace(weights=sample.weights / np.sqrt(probabilities))
    trace = _compute_norm_sums(setting._replace(per_row_factors=EMPTY), 0, test_count, reweighted_sample).trace
    grams = reduce(merge_results, map_parallel(compute_block_grams, blocks, data.threads))
    return _SampledSums(norms, grams, trace, draw_histogram)


def _iterate_exact_nulls(
    analysis: Analysis, variables: ProductVariables, eigenvalues: FloatArray
) -> Iterator[ProductNull]:
    """Yield the null for m = 0, 1, ... with the eigenvalues of var(e w) as chi-square weights.

    Above `MAX_UNSAMPLED_ROW_COUNT` rows, the sum of the weights comes from all rows and their ratios from a sample.
    """
    source, is_weighted = analysis.source, analysis.whitening.is_weighted
    setting, r = variables.setting, variables.setting.r
    # The mean is 0 under the hypothesis. With weights, subtracting its estimate could remove a heavy row's whole term.
    mean = eigenvalues if len(eigenvalues) and not is_weighted else np.zeros(r)
    shrinks_variance = is_weighted and not setting.has_residual and not variables.is_centered_by_slice
    linear_map = variables.make_map(variables.basis)

    def compute_moments(test_count: int) -> tuple[FourthMoments, FloatArray]:
        """Return the moments for at least `test_count` tests, and the factors that scale each trace to all rows."""
        sampled = None
        if setting.effective_n > MAX_UNSAMPLED_ROW_COUNT and not source.has_frequencies:
            sampled = source.reduce(partial(_sum_sampled_rows, variables, linear_map, test_count))
        if sampled and _are_draws_uniform(sampled.draw_histogram, IMPORTANCE_SAMPLE_SIZE):
            norms, grams = sampled.norms, sampled.grams
            trace_factors = sampled.norms.trace / np.maximum(sampled.trace, 1e-300)
        else:
            sum_rows = partial(_sum_all_rows, setting)
            cycles_per_row = estimate_gram_cycles(r * (r + 1) // 2)
            norms, grams = source.reduce(partial(_accumulate_sums, variables, linear_map, sum_rows, cycles_per_row))
            trace_factors = np.ones(r)
        covariance = compute_fourth_moment_covariance(grams, setting, mean)
        return FourthMoments(covariance, norms, setting, shrinks_variance), trace_factors

    moments, trace_factors = compute_moments(_count_initial_tests(analysis, r))
    for m in range(r):
        if m == len(trace_factors):
            moments, trace_factors = compute_moments(r)
        null, mean_ratio = compute_product_null(moments, m, get_corrections())
        yield ProductNull(null if trace_factors[m] == 1 else null.scale_weights(trace_factors[m : m + 1]), mean_ratio)


def _make_leading_map(variables: ProductVariables, test_count: int) -> LinearMap:
    """Return the map to v in the triangular basis, then the `test_count - 1` leading columns of v, then e."""
    return variables.make_map(variables.triangular_basis, variables.basis[:, : test_count - 1])


def _sum_norms_and_sample(
    variables: ProductVariables, test_count: int, standardizer: ColumnScaler, data: Dataset
) -> tuple[NormSums, MergeableSample]:
    """Return the norm sums of `data`, and a sample of its rows drawn in proportion to their squared weights.

    The sample has two responses: y (or the slice index, if e = 1) and the row weight.
    """
    if len(variables.residual_coefficients):
        y = data.y[0]
    elif variables.slicing and variables.is_centered_by_slice:
        y = Response(variables.slicing.assign_slices(data.y) + 0.0)
    else:
        y = Response(np.zeros(data.X.n))
    weights = data.observation_weights if data.has_frequencies else data.get_full_weights()
    population = data._replace(y=(y, Response(weights)), weights=data.weight_norms**2, weight_scale=1.0)
    sum_norms = partial(_compute_norm_sums, variables.setting, variables.setting.r, test_count)
    norms = _accumulate_sums(variables, _make_leading_map(variables, test_count), sum_norms, 20 * test_count, data)
    return norms, MergeableSample.from_dataset(population, CUMULANT_SAMPLE_SIZE, standardizer)


def _compute_v_and_e(variables: ProductVariables, sample: Dataset) -> tuple[FloatArray, FloatArray]:
    """Return v and e for each row of a `sample` from `_sum_norms_and_sample`."""
    scaler, matrix, offsets = variables.make_map(variables.basis)
    t = Projection(scaler, matrix, offsets[0])(variables.get_table(sample._replace(y=sample.y[:1])), 1)
    if variables.is_centered_by_slice:
        t -= (offsets - offsets[0])[sample.y[0].values.astype(np.intp)]
    return t[:, :-1], t[:, -1]


def _write_residual_covariances(
    scan: _NormSumsWithSample, setting: ProductParameters, buffer: FloatArray, out: FloatArray
) -> None:
    """Set `out` to minus the covariances that the regression induces between the weighted residuals of distinct rows.

    `buffer` has the shape of `out`, and is overwritten.
    """
    weighted_residuals, normalized_weights = scan.weighted_residuals[:, None], scan.regression_weights
    regressors = np.c_[np.ones(len(scan.v)), scan.v] if setting.is_detrended else np.ones((len(scan.v), 1))
    # The hat matrix of the regression is `regressors @ regressors.T * normalized_weights`.
    scaled = np.matmul(regressors * weighted_residuals, regressors.T, out=buffer)
    np.fill_diagonal(scaled, 0)
    np.matmul(scaled.T, scaled, out=out)
    out *= -compute_df_correction(setting) * normalized_weights[:, None]
    scaled *= 2 * weighted_residuals
    out += scaled
    out *= normalized_weights
    np.fill_diagonal(out, 0)


def _estimate_higher_traces(
    inner_products: FloatArray, weighted_residuals: FloatArray, pair_weights: FloatArray
) -> tuple[float, float]:
    """Estimate tr(S^2) / tr(S)^2 and tr(S^3) / tr(S)^3 for S = var(e w), from the `inner_products` of distinct rows.

    `pair_weights` is the strict upper triangle of the outer product of `weighted_residuals`. `inner_products` is
    overwritten.
    """
    row_terms = weighted_residuals**2 * inner_products.diagonal()
    trace = row_terms.sum() or 1.0
    fractions = row_terms / trace
    distinct_pair_fraction = 1 - fractions @ fractions
    distinct_triple_fraction = 1 - 3 * fractions @ fractions + 2 * fractions @ fractions**2
    if distinct_triple_fraction <= 1e-9:  # one or two rows contribute the whole trace, so one eigenvalue dominates
        return 1.0, 1.0
    upper = inner_products
    upper *= pair_weights
    upper *= 1 / trace
    # Each triple a < b < c occurs six times in the trace. Blocking over b skips most of the zero triangle.
    blocks = ((start, start + STRIP_ROW_COUNT) for start in range(0, len(upper), STRIP_ROW_COUNT))
    triple_sum = sum(np.einsum("ac,ac", upper[:j, i:j] @ upper[i:j, i:], upper[:j, i:]) for i, j in blocks)
    return float(2 * np.vdot(upper, upper) / distinct_pair_fraction), float(6 * triple_sum / distinct_triple_fraction)


def estimate_eigenvector_error_bias(traces: FloatArray, eigenvalues: FloatArray, n: float) -> float:
    """Estimate the increase in pHd's statistic that is due to sampling error in its leading eigenvectors.

    An eigenvector with noise h adds n |h|^4 / eigenvalue^2, where 2 n |h|^2 is the decrease in `traces` when it is
    removed. The bias is negligible if `n` is much larger than p.
    """
    if not len(eigenvalues):
        return 0.0
    noise = -np.diff(traces) / (2 * n)
    observed = abs(eigenvalues[: len(traces) - 1])
    debiased = (observed + np.sqrt(np.maximum(observed**2 - 4 * noise, 0))) / 2  # observed = true + |h|^2 / true
    return float(n * (noise**2 / (debiased**2 + 1e-300)).sum())


class _NormSumsWithSample(NamedTuple):
    """The norm sums of all rows, and the sample of rows that estimates the higher cumulants."""

    norms: NormSums
    v: FloatArray  # in any orthonormal basis
    leading_columns: FloatArray  # of v in the eigenvector basis
    weighted_residuals: FloatArray  # e times the square root of the row's fraction of the squared weights
    regression_weights: FloatArray = EMPTY  # normalized; empty if the covariances of the residuals are omitted


def _sum_norms_and_importance_sample(
    setting: ProductParameters, test_count: int, rows: ProjectedRows
) -> tuple[NormSums, list[FloatArray], FloatArray]:
    """Return the norm sums of `rows`, an importance sample of t with e reweighted, and its draw histogram."""
    sample, probabilities, draw_histogram = draw_importance_sample(rows, setting, CUMULANT_SAMPLE_SIZE)
    reweighted_t = np.c_[sample.t[:, :-1], sample.t[:, -1] * sample.weights / np.sqrt(probabilities)]
    norms = _compute_norm_sums(setting, setting.r, test_count, rows)
    return norms, [reweighted_t[: MAX_CUMULANT_SAMPLE_SIZE + 1]], draw_histogram


def _scan_with_importance_sample(
    analysis: Analysis, variables: ProductVariables, test_count: int
) -> _NormSumsWithSample | None:
    """Return the norm sums and an importance sample of `analysis`, or None if the sample is too large or not uniform.

    Residual covariances are omitted. That is valid for large n if only the mean was fitted; detrending also changes w.
    """
    r = variables.setting.r
    sum_chunk = partial(_sum_norms_and_importance_sample, variables.setting, test_count)
    norms, chunk_samples, draw_histogram = analysis.source.reduce(
        partial(_accumulate_sums, variables, _make_leading_map(variables, test_count), sum_chunk, 20 * test_count)
    )
    if draw_histogram.sum() > MAX_CUMULANT_SAMPLE_SIZE or not _are_draws_uniform(draw_histogram, CUMULANT_SAMPLE_SIZE):
        return None
    t = np.concatenate(chunk_samples)
    return _NormSumsWithSample(norms, t[:, :r], t[:, r:-1], t[:, -1])


def _scan_rows(analysis: Analysis, variables: ProductVariables, test_count: int) -> _NormSumsWithSample:
    """Read the rows of `analysis`, and return their norm sums for `test_count` tests and a sample of them."""
    whitening, setting = analysis.whitening, variables.setting
    has_many_rows = setting.effective_n > max(MAX_UNSAMPLED_ROW_COUNT, setting.r**2)
    uses_importance_sample = has_many_rows and not setting.is_detrended and not analysis.source.has_frequencies
    if uses_importance_sample and (scan := _scan_with_importance_sample(analysis, variables, test_count)):
        return scan
    standardizer = make_standardizer(whitening.scaler, whitening.mean, whitening.covariance)
    norms, merged_sample = analysis.source.reduce(partial(_sum_norms_and_sample, variables, test_count, standardizer))
    sample = merged_sample.to_dataset()
    v, e = _compute_v_and_e(variables, sample)
    weighted_residuals = np.sqrt(sample.get_full_weights() / sample.get_full_weights().sum()) * e
    if not setting.has_residual:
        return _NormSumsWithSample(norms, v, v, weighted_residuals)
    row_weights = sample.get_full_weights() / sample.y[1].values
    return _NormSumsWithSample(norms, v, v, weighted_residuals, row_weights / row_weights.sum())


def _compute_inner_products(v: FloatArray, leading_columns: FloatArray, out: FloatArray) -> FloatArray:
    """Return `out`, set to w_a . w_b = (v_a . v_b)^2 - |v_a|^2 - |v_b|^2 + r, for `v` without `leading_columns`."""
    products: FloatArray = np.matmul(np.c_[v, leading_columns], np.c_[v, -leading_columns].T, out=out)
    shifted_norms = products.diagonal() - (v.shape[1] - leading_columns.shape[1]) / 2
    products *= products
    products -= shifted_norms
    products -= shifted_norms[:, None]
    return products


def _iterate_cumulant_nulls(
    analysis: Analysis, variables: ProductVariables, eigenvalues: FloatArray
) -> Iterator[ProductNull]:
    """Yield the three-cumulant approximation of the null for m = 0, 1, ...

    The trace of var(e w) comes from all rows. The traces of its square and cube come from distinct rows of a sample,
    because the product of a row with itself would inflate them by about q / n.
    """
    setting, r = variables.setting, variables.setting.r
    test_count = 0
    for m in range(r):
        if m == test_count:
            scan = _scan_rows(analysis, variables, r if m else _count_initial_tests(analysis, r))
            norms, v, leading_columns, weighted_residuals, regression_weights = scan
            test_count = len(norms.trace)
            # One allocation serves all tests. The C library returns the memory of many short-lived matrices to the
            # operating system, and the page faults then take half as long as the arithmetic.
            buffer, pair_weights, residual_covariances = np.empty((3, len(v), len(v)))
            if len(regression_weights):
                _write_residual_covariances(scan, setting, buffer, residual_covariances)
            np.multiply(weighted_residuals[:, None], weighted_residuals, out=pair_weights)
            pair_weights[np.tri(len(v), dtype=bool)] = 0
        inner_products = _compute_inner_products(v, leading_columns[:, :m], buffer)
        traces = norms.trace[: m + 1] / compute_squared_weight_sum(setting)
        trace = traces[m]
        if len(regression_weights):
            trace -= np.clip(np.vdot(residual_covariances, inner_products), -trace, trace / 2)
        square_ratio, cube_ratio = _estimate_higher_traces(inner_products, weighted_residuals, pair_weights)
        null = CumulantApproximation(
            trace + estimate_eigenvector_error_bias(traces, eigenvalues, setting.effective_n),
            square_ratio * trace**2,
            cube_ratio * trace**3,
        )
        yield ProductNull(null, compute_alternative_mean_ratio(setting, norms, m, get_corrections()))


def iterate_product_nulls(
    analysis: Analysis, variables: ProductVariables, eigenvalues: FloatArray = EMPTY
) -> Iterator[ProductNull]:
    """Return the null distribution for the last r - m columns of v, for m = 0, 1, ...

    `eigenvalues` are pHd's, which equal the mean of e v^2. They are empty if e = 1.
    """
    if has_few_weights(variables.setting.r, variables.setting.effective_n):
        return _iterate_exact_nulls(analysis, variables, eigenvalues)
    return _iterate_cumulant_nulls(analysis, variables, eigenvalues)
