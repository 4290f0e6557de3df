"""Partial SIR and SAVE (Chiaromonte, Cook and Li 2002; Shao, Cook and Weisberg 2009): reduce X given a factor.

y is sliced within each level, and each level's X is shifted to the overall mean. For SAVE it is also transformed to the
pooled covariance, with symmetric square roots. The ordinary estimator on these aligned slices is the partial estimator.
For SIR, a level is multiplied by its own inverse covariance if a test rejects that the levels share one.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from .._data import CLASS_SLICES, EMPTY, Dataset, Options, Response, SliceSpec, Table, TooFewRowsError, format_label
from .._kernels.moments import SliceMoments, compute_total_moments
from .._kernels.slicing import SliceRequirements
from .._kernels.whitening import RANK_TOLERANCE, compute_principal_axes
from .._moments.map_reduce import Projection, merge_results
from .._moments.slice_moments import aggregate_slices, compute_slice_moments
from .._moments.slice_statistics import SliceStatistics, SlicingCandidates
from .._moments.slicing import (
    CONSTANT_Y_MESSAGE,
    check_class_count,
    check_slice_sizes,
    choose_slicing,
    count_observations,
    make_index_slicing,
    slice_response,
)
from .._moments.source import Source
from .._typing import FloatArray, IntArray
from .level_whitening import (
    HOMOGENEITY_ALPHA,
    LevelCovariance,
    LevelWhitenedAnalysis,
    compute_homogeneity_p_value,
    compute_level_covariance,
    has_enough_rows,
)
from .sliced import SlicedAnalysis, SlicedDimensionKernel, SlicedEstimator, needs_slice_per_value
from .trend import compute_slice_order_sign, compute_slice_trend
from .whitening import Whitening, change_basis_parallel, compute_checked_whitening, compute_whitening

BATCH_VALUE_COUNT = 2**21  # The approximate maximum number of values of X in one batch of aligned rows.
RELATIVE_ROUNDING_VARIANCE = 1e-12  # A level's variance below this fraction of the pooled variance is rounding error.


class Level(NamedTuple):
    """One level of the conditioning factor."""

    name: str  # for error messages
    row_indices: IntArray  # of the rows with positive weight


def split_by_level(data: Dataset) -> list[Level]:
    """Group the rows of `data` that have positive weight by their level of the conditioning factor."""
    factor = data.conditioning_factor
    assert factor
    row_indices = np.flatnonzero(data.weights) if len(data.weights) else np.arange(data.X.n)
    order = row_indices[np.argsort(factor.values[row_indices], kind="stable")]
    starts = np.flatnonzero(np.diff(factor.values[order], prepend=-np.inf))
    labels = factor.take(order[starts]).to_original()
    return [
        Level(f"level {format_label(label)!r} of given", level_rows)
        for label, level_rows in zip(labels, np.split(order, starts[1:]))
    ]


def _iterate_level_batches(data: Dataset, level: Level) -> Iterator[Dataset]:
    """Yield the rows of `data` in `level`, in batches of bounded size."""
    batch_size = BATCH_VALUE_COUNT // data.X.p + 1
    for start in range(0, len(level.row_indices), batch_size):
        yield data.take(level.row_indices[start : start + batch_size])


class _AffineMap(NamedTuple):
    """The map that aligns a row of one level: `scaled x @ matrix + offset`."""

    matrix: FloatArray
    offset: FloatArray


class _AlignedSource(Source):
    """A source of the aligned rows, ordered by level, whose y is the slice index."""

    def __init__(
        self,
        original: Source,
        data: Dataset,
        levels: list[Level],
        affine_maps: list[_AffineMap],
        slice_statistics: SliceStatistics,
    ) -> None:
        self.original = original
        self.dataset = data
        self.levels = levels
        self.affine_maps = affine_maps
        self.slice_statistics = slice_statistics
        self.metadata = original.metadata
        self.weight_scale = data.weight_scale
        self.threads = data.threads
        self.has_frequencies = data.has_frequencies

    def _iterate_batches(self) -> Iterator[Dataset]:
        """Yield batches of bounded size, each from one level and transformed by that level's affine map."""
        scaler = self.slice_statistics.moments.scaler
        for level, (matrix, offset) in zip(self.levels, self.affine_maps):
            projection = Projection(scaler, matrix / scaler.scale, -scaler.inverse_transform(offset))
            for batch in _iterate_level_batches(self.dataset, level):
                yield batch._replace(X=Table([projection(batch.X, self.threads)]))

    def reduce[PartialResult](self, map_function: Callable[[Dataset], PartialResult]) -> PartialResult:
        """Apply `map_function` to each aligned batch, and merge the results."""
        return reduce(merge_results, map(map_function, self._iterate_batches()))

    def compute_slice_statistics(
        self, slices: SliceSpec, get_requirements: Callable[[int], SliceRequirements]
    ) -> SlicingCandidates:
        """Return the precomputed statistics of the aligned slices, whatever the arguments."""
        return SlicingCandidates(self.slice_statistics)

    def deduplicate(self) -> Source | None:
        """Deduplicate the original, unaligned source."""
        return self.original.deduplicate()


def _slice_within_levels(
    data: Dataset, levels: list[Level], slices: SliceSpec, requirements: SliceRequirements, has_class_codes: bool
) -> tuple[FloatArray, IntArray]:
    """Slice y within each of `levels`, and return each row's global slice index and each slice's level index."""
    slice_indices = np.zeros(data.X.n)
    slice_counts: list[int] = []
    min_size = requirements.min_size
    for level in levels:
        y = tuple(response.take(level.row_indices) for response in data.y)
        weights = data.weights[level.row_indices] if len(data.weights) else EMPTY
        frequencies = data.frequencies[level.row_indices] if data.has_frequencies else EMPTY
        try:
            level_data = Dataset(Table([y[0].values[:, None]]), y, weights, frequencies=frequencies)
            default, per_value = choose_slicing(level_data, slices, requirements)
            slicing = per_value if has_class_codes and per_value else default
            check_class_count(slicing, slices)
            local_indices = slicing.assign_slices(y)
            sizes = count_observations(level_data, local_indices, slicing.size)
            if np.count_nonzero(sizes) > 1:  # Within a level, slices may be empty and y may be constant.
                check_slice_sizes(slicing, np.where(sizes > 0, sizes, min_size), min_size)
        except ValueError as error:
            raise ValueError(f"{level.name}: {error}") from error
        slice_indices[level.row_indices] = sum(slice_counts) + (np.cumsum(sizes > 0) - 1)[local_indices]
        slice_counts.append(int(np.count_nonzero(sizes)))
    if max(slice_counts) == 1:
        raise TooFewRowsError(f"within each level of given ({len(levels)} for {data.n} rows), {CONSTANT_Y_MESSAGE}")
    return slice_indices, np.repeat(np.arange(len(levels)), slice_counts)


def _has_class_codes(data: Dataset, slices: SliceSpec, requirements: SliceRequirements) -> bool:
    """Return whether a fit of `data` without the conditioning factor would use one slice per value of y."""
    if len(data.y) > 1 or not (slicings := choose_slicing(data, slices, requirements))[1]:
        return False
    default, per_value = SlicingCandidates.from_dataset(*slicings, False, data)
    return bool(
        per_value
        and needs_slice_per_value(default.moments, per_value.moments, compute_whitening(default.moments, 0.0, False))
    )


def _compute_order_sign(data: Dataset, slices: SliceSpec) -> float:
    """Return 1 if y increases with the slice index within a level, -1 if it decreases, and 0 if y has no order."""
    y = data.y[0]
    if len(data.y) > 1:
        return 0.0
    if y.is_categorical or slices.response_type == "classes":
        return compute_slice_order_sign(slice_response(y, data.weights, CLASS_SLICES), y.class_order)
    return 1.0


def _compute_symmetric_power(
    matrix: FloatArray, rounding_variance: FloatArray, exponent: float
) -> tuple[FloatArray, int]:
    """Return the symmetric `matrix` raised to `exponent` on its range, and its rank."""
    values, vectors = compute_principal_axes(matrix, rounding_variance)
    return vectors * values**exponent @ vectors.T, len(values)


def _compute_alignment_matrices(
    covariances: FloatArray, pooled_whitening: Whitening, levels: list[Level]
) -> list[FloatArray]:
    """Return, for each of `levels`, the matrix that transforms its entry of `covariances` to the pooled covariance.

    The square roots are those of the standardized columns, so that the result does not depend on the units of X.
    """
    is_nonconstant = pooled_whitening.matrix.any(axis=1)
    sd = np.where(is_nonconstant, np.sqrt(abs(pooled_whitening.covariance.diagonal())), 0.0)
    inverse_sd = np.divide(1, sd, np.zeros_like(sd), where=is_nonconstant)
    rounding_variance = np.full(len(sd), RELATIVE_ROUNDING_VARIANCE)
    pooled_correlation = pooled_whitening.covariance * inverse_sd * inverse_sd[:, None]
    pooled_root, pooled_rank = _compute_symmetric_power(pooled_correlation, rounding_variance, 0.5)
    matrices: list[FloatArray] = []
    for level, covariance in zip(levels, covariances):
        standardized_covariance = covariance * inverse_sd * inverse_sd[:, None]
        inverse_root, rank = _compute_symmetric_power(standardized_covariance, rounding_variance, -0.5)
        if rank < pooled_rank:
            raise ValueError(
                f"in {level.name}, X has rank {rank} in {len(level.row_indices)} rows, but partial SAVE needs the full"
                f" rank {pooled_rank} in each level; merge small levels, drop columns that are constant within a level,"
                " or use 'sir'"
            )
        matrices.append(inverse_sd[:, None] * (inverse_root @ pooled_root) * sd)
    return matrices


def _find_unequal_covariances(
    data: Dataset, levels: list[Level], level_moments: SliceMoments, whitening: Whitening
) -> dict[int, LevelCovariance]:
    """Return the covariance of each level that can estimate its own, by index, if they differ significantly."""
    proportions = level_moments.weights / level_moments.weights.sum()
    effective_sizes = (level_moments.weights / level_moments.weight_norms) ** 2 * (1 + 1e-9)
    covariances = {}
    for i, level in enumerate(levels):
        if len(levels) > 1 and has_enough_rows(effective_sizes[i], whitening.rank):
            batches = _iterate_level_batches(data, level)
            if covariance := compute_level_covariance(batches, level_moments.means[i], proportions[i], whitening):
                covariances[i] = covariance
    p_value = compute_homogeneity_p_value(list(covariances.values()), len(levels))
    return covariances if p_value <= HOMOGENEITY_ALPHA else {}


def _transform_slice_moments(
    moments: SliceMoments, mean: FloatArray, deviations: FloatArray, matrices: list[FloatArray]
) -> SliceMoments:
    """Return `moments` with slice s transformed by `matrices[s]` and its level recentered at `mean`.

    `deviations[s]` is the mean of slice s minus the mean of its level. A pooled covariance is not transformed,
    because only the tests read SIR's covariances, and they need one per slice.
    """
    means = mean + np.array([deviation @ matrix for deviation, matrix in zip(deviations, matrices)])
    if moments.is_pooled:
        return moments._replace(means=means)
    covariances = [
        change_basis_parallel(covariance[None], matrix)[0] for covariance, matrix in zip(moments.covariances, matrices)
    ]
    return moments._replace(means=means, covariances=np.array(covariances))


@dataclass
class PartialEstimator(SlicedEstimator):
    """A sliced estimator that conditions on the factor passed as `given`."""

    def make_solver(self, choose_dimension: SlicedDimensionKernel) -> None:
        """Return None, because partial estimators have no compiled solver."""

    def make_slice_rule(self, y: Response, p: int, options: Options) -> None:
        """Return None, because only `analyze` supports a conditioning factor."""

    def check_options(self, options: Options) -> None:
        """Raise ValueError if `options` requests shrinkage."""
        if options.shrinkage:
            raise ValueError("given cannot be combined with shrinkage")

    def analyze(
        self, source: Source, options: Options, needs_test: bool = False, whitening: Whitening | None = None
    ) -> SlicedAnalysis:
        """Slice y within each level of the in-memory `source`, align the levels, and analyze the aligned slices.

        `whitening` is ignored, because the whitening is that of the aligned rows.
        """
        data = source.data
        assert data
        levels = split_by_level(data)
        requirements = self.get_requirements(options.dimension, needs_test, data.X.p)
        has_class_codes = _has_class_codes(data, options.slices, requirements)
        slice_indices, slice_levels = _slice_within_levels(data, levels, options.slices, requirements, has_class_codes)
        y = (Response(slice_indices),)
        slicing = make_index_slicing(len(slice_levels))
        moments = compute_slice_moments(data, *slicing.get_keys_and_cuts(y), requirements.needs_covariances)
        level_moments = aggregate_slices(
            len(levels), [(moments, slice_levels)], not self.is_second_order, moments.scaler
        )
        _, mean, covariance = compute_total_moments(moments)
        deviations = moments.means - level_moments.means[slice_levels]
        within_covariance = compute_total_moments(moments._replace(means=deviations)).covariance
        # A column that is constant within every level is a function of the factor, and is excluded.
        is_nonconstant = within_covariance.diagonal() > RANK_TOLERANCE * covariance.diagonal()
        deviations = deviations * is_nonconstant
        moments = moments._replace(covariances=moments.covariances * is_nonconstant * is_nonconstant[:, None])

        aligned_moments = moments._replace(means=mean + deviations)
        whitening = compute_checked_whitening(aligned_moments, options)
        if whitening.rank >= whitening.n - len(levels):
            raise TooFewRowsError(
                f"{len(levels)} levels of given and X of rank {whitening.rank} fit any y of {whitening.n} rows"
            )
        trend = compute_slice_trend(aligned_moments, slice_levels, _compute_order_sign(data, options.slices))
        matrices: list[FloatArray] = [np.eye(data.X.p)] * len(levels)
        level_covariances = {}
        if self.is_second_order:
            matrices = _compute_alignment_matrices(level_moments.covariances, whitening, levels)
        else:
            level_covariances = _find_unequal_covariances(data, levels, level_moments, whitening)
            for i, level_covariance in level_covariances.items():
                inverse_whitening = whitening.matrix.T @ whitening.covariance
                matrices[i] = whitening.matrix @ level_covariance.compute_scaled_inverse() @ inverse_whitening
        if self.is_second_order or level_covariances:
            slice_matrices = [matrices[level] for level in slice_levels]
            aligned_moments = _transform_slice_moments(moments, mean, deviations, slice_matrices)

        affine_maps = [
            _AffineMap(matrix, mean - level_mean @ matrix) for matrix, level_mean in zip(matrices, level_moments.means)
        ]
        slice_statistics = SliceStatistics(slicing, aligned_moments)
        aligned_source = _AlignedSource(source, data._replace(y=y), levels, affine_maps, slice_statistics)
        analysis = self.analyze_slice_statistics(slice_statistics, aligned_source, options, whitening, needs_test)
        analysis = replace(analysis, slice_levels=slice_levels, trend=trend)
        if level_covariances:
            return LevelWhitenedAnalysis(**vars(analysis), level_covariances=level_covariances)
        return analysis
