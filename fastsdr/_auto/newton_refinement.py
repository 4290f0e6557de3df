"""Refine the directions fitted on a sample, and count the outliers, with passes over all rows.

One pass computes the gradient on all rows, and the sample supplies the Hessian (Shamir, Srebro and Zhang 2014).
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from .._data import Dataset
from .._decomposition.whitening import compute_whitening
from .._kernels.linear_algebra import decompose_symmetric
from .._kernels.moments import SliceMoments
from .._kernels.rows import ColumnScaler
from .._moments.map_reduce import CHUNK_SIZE, read_scaled_rows, sum_over_chunks
from .._moments.slice_moments import compute_slice_moments
from .._moments.source import Source
from .._prediction.outlier_bounds import OutlierBounds
from .._typing import FloatArray, IntArray
from .model_selection import ModelSelectionResult
from .models import Model, TrainingSet
from .preprocessing import SearchSample
from .targets import Targets

MAX_PASS_COUNT = 3  # maximum number of gradient passes
ROW_RATIO_PER_PASS = 8  # pass i, counted from 0, runs if n exceeds the sample size times ROW_RATIO_PER_PASS**i
MAX_CG_STEPS = 4  # maximum number of conjugate gradient steps
ROWS_PER_UNKNOWN = 50  # required for each step after the first; with fewer, the sample Hessian is too noisy
FINITE_DIFFERENCE_STEP = 0.02  # step of a Hessian-vector product, in standard deviations of u
DAMPING = 1e-3  # fraction of the largest eigenvalue of the expected Hessian that is added to each eigenvalue
MIN_CURVATURE_RATIO = 0.1  # below this ratio of observed to expected curvature, the quadratic model is unreliable


class FullDataSummary(NamedTuple):
    """Statistics of all rows. `mean`, `rank` and `moments` omit the excluded rows."""

    n: int
    mean: FloatArray
    rank: int
    outlier_counts: IntArray  # number of low and of high outliers in each column
    excluded_count: int  # number of rows excluded for containing an outlier
    moments: SliceMoments | None = None  # None if the sample holds all rows


def summarize_sample(sample: SearchSample, rank: int) -> FullDataSummary:
    """Return the summary of data that `sample` contains entirely."""
    return FullDataSummary(
        len(sample.X) + sample.duplicate_count + sample.excluded_count,
        sample.mean,
        rank,
        sample.outlier_counts,
        sample.excluded_count,
    )


class _GradientSums(NamedTuple):
    """Sums over the rows without outliers, and counts of the outliers."""

    negative_gradient: FloatArray  # weighted sum of outer(standardized row, negative gradient in u)
    weight: float
    outlier_counts: IntArray
    excluded_count: int


def _accumulate_gradient(
    scaler: ColumnScaler, bounds: OutlierBounds, model: Model | None, targets: Targets, data: Dataset
) -> _GradientSums:
    """Sum the negative gradient of `model` over `data`, and count the values outside `bounds`.

    `bounds` and `model` apply to rows standardized by `scaler`. If `model` is None, no gradient is computed.
    """
    p = data.X.p
    min_abs_bound = min(bounds.high.min(), -bounds.low.max())

    def compute_partial_sum(x: FloatArray, rows: slice) -> _GradientSums:
        """Return the sums for the standardized chunk `x`, which holds `rows` of `data`."""
        weights = data.weights[rows] if len(data.weights) else np.ones(len(x))
        outlier_counts = np.zeros((2, p), np.int64)
        excluded_count = 0
        negative_gradient = np.zeros(0)
        if max(x.max(), -x.min()) > min_abs_bound and (is_outlier := bounds.find_outliers(x)).any():
            counts = (weights > 0) * (data.frequencies[rows].astype(np.int64) if data.has_frequencies else 1)
            outlier_counts = bounds.count_outliers(x, counts)
            x[is_outlier] = 0
            has_outlier = is_outlier.any(axis=1)
            excluded_count = int(counts @ has_outlier)
            weights = weights * ~has_outlier
        if model:
            outputs = targets.compute_outputs(tuple(y.take(rows) for y in data.y))
            negative_gradient = (
                model.link.compute_negative_gradient((model.directions.T @ x.T).T, outputs).T * weights @ x
            ).T
        return _GradientSums(negative_gradient, float(weights.sum()), outlier_counts, excluded_count)

    read_chunk = partial(read_scaled_rows, data.X, scaler)
    return sum_over_chunks(
        data.X,
        compute_partial_sum,
        write_chunk=read_chunk,
        width=p,
        cycles=300 + 8 * p,
        threads=data.threads,
        min_chunk_rows=512,
    )


def _compute_full_gradient(
    source: Source, sample: SearchSample, training: TrainingSet, model: Model | None
) -> _GradientSums:
    """Return the gradient sums of `model` and the outlier counts, from one pass over `source`."""
    scales = np.divide(1, sample.sd, np.zeros_like(sample.sd), where=sample.sd > 0)
    with np.errstate(invalid="ignore", over="ignore"):
        low, median, high = ((bound - sample.mean) * scales for bound in sample.outlier_bounds)
    bounds = OutlierBounds(np.where(scales > 0, low, -np.inf), median, np.where(scales > 0, high, np.inf))
    if model:
        directions = np.zeros((len(scales), model.dimension))
        directions[training.columns.indices] = model.directions
        model = model._replace(directions=directions)
    return source.reduce(
        partial(_accumulate_gradient, ColumnScaler(sample.mean, scales), bounds, model, training.targets)
    )


def _take_newton_step(training: TrainingSet, model: Model, sums: _GradientSums) -> Model:
    """Return `model` after one Newton step in its directions, solved by preconditioned conjugate gradients.

    The link is unchanged.
    """
    values = training.columns.values
    link = model.link
    weights = training.normalized_weights
    variances, axes = training.components
    u = values @ model.directions
    negative_gradients = link.compute_negative_gradient(u, training.outputs)
    expected_hessian = link.compute_expected_hessian(u, weights)
    sd = u.T.copy().std(axis=1)
    eigenvalues, eigenvectors = decompose_symmetric(expected_hessian, True)
    inverse_hessian = eigenvectors / (abs(eigenvalues) + DAMPING * eigenvalues[0] + 1e-300) @ eigenvectors.T

    def multiply_by_hessian(step: FloatArray) -> FloatArray:
        """Return the product of the sample Hessian and `step`, by finite differences."""
        u_change = step.T @ values.T
        step_size = FINITE_DIFFERENCE_STEP / (u_change.std(axis=1) / sd).max()
        perturbed_gradients = link.compute_negative_gradient(u + step_size * u_change.T, training.outputs)
        gradient_change = (negative_gradients - perturbed_gradients) / step_size
        return (gradient_change.T * weights @ values).T + model.ridge * step @ expected_hessian

    residual = (
        sums.negative_gradient[training.columns.indices] / sums.weight
        - model.ridge * model.directions @ expected_hessian
    )
    update = np.zeros_like(residual)
    step = np.zeros_like(residual)
    previous_squared_norm = np.inf
    for _ in range(min(1 + len(values) // (ROWS_PER_UNKNOWN * residual.size), MAX_CG_STEPS)):
        preconditioned = axes @ (axes.T @ residual / (variances + model.ridge)[:, None]) @ inverse_hessian
        squared_norm = float(np.vdot(preconditioned, residual))
        if not squared_norm > 0:
            break
        step = preconditioned + squared_norm / previous_squared_norm * step
        hessian_product = multiply_by_hessian(step)
        if not np.vdot(step, hessian_product) > MIN_CURVATURE_RATIO * squared_norm:
            break
        step_size = squared_norm / np.vdot(step, hessian_product)
        update = update + step_size * step
        residual = residual - step_size * hessian_product
        previous_squared_norm = squared_norm
    return model._replace(directions=model.directions + update)


def _compute_inlier_moments(bounds: OutlierBounds, data: Dataset) -> SliceMoments:
    """Return the moments of the rows of `data` that have no value outside `bounds`."""
    weights = data.get_full_weights().copy()
    chunk_size = CHUNK_SIZE // data.X.p + 1
    for start in range(0, data.X.n, chunk_size):
        rows = slice(start, start + chunk_size)
        weights[rows] *= ~bounds.find_outliers(data.X.take(rows)).any(axis=1)
    return compute_slice_moments(data._replace(weights=weights))


def refine_on_all_rows(
    source: Source, sample: SearchSample, selection: ModelSelectionResult, moments: SliceMoments
) -> tuple[ModelSelectionResult, FullDataSummary]:
    """Return `selection` with its directions refined on all rows of `source`, and a summary of those rows."""
    training = selection.training
    model = selection.model
    n = int(moments.sizes[0])
    # At full rank the subspace is fixed. Requested shrinkage moves the directions more than sampling error does.
    refines_directions = (
        model
        and model.dimension < training.components.rank
        and not training.shrinkage
        and len(training.columns.indices) <= len(sample.X)
        and not selection.fallback_method
    )
    for pass_index in range(MAX_PASS_COUNT if refines_directions else 1):
        if n > len(sample.X) * ROW_RATIO_PER_PASS**pass_index:
            sums = _compute_full_gradient(source, sample, training, model if refines_directions else None)
            if refines_directions and model and sums.weight:
                model = _take_newton_step(training, model, sums)
    if sums.excluded_count and sums.weight:
        moments = source.reduce(partial(_compute_inlier_moments, sample.outlier_bounds))
    whitening = compute_whitening(moments, 0.0, False)
    summary = FullDataSummary(
        n,
        whitening.scaler.inverse_transform(whitening.mean),
        whitening.rank,
        sums.outlier_counts,
        sums.excluded_count,
        moments,
    )
    return selection._replace(model=model), summary
