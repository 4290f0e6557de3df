"""The permutation null (Cook and Yin 2001): keep y with the first m reduced predictors, and permute the others."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import chdtri

from .._data import DEFAULT_SLICES, EMPTY, Dataset, Response, Table, check_memory
from .._data.table import MAX_CYCLES_PER_CALL
from .._decomposition.analysis import Analysis, Estimator
from .._decomposition.compiled_solver import Problem, Solver
from .._decomposition.sliced import SlicedEstimator
from .._decomposition.whitening import Whitening, compute_whitening, make_empty_whitening
from .._jit import expensive_kernel
from .._kernels.permutation import IDENTITY_SEED, SplitWeights, permute_columns
from .._kernels.slicing import SliceRule
from .._moments.map_reduce import estimate_gram_cycles
from .._moments.slice_moments import compute_slice_moments
from .._moments.slicing import assign_slices, require_slice_count, slice_response
from .._parallel import MIN_BLOCK_CYCLES, get_default_thread_count, map_parallel, raise_if_cancelled, split_into_blocks
from .._typing import FloatArray, IndexVector, IntArray, Matrix, MutableMatrix, MutableVector
from .first_order_permutation import make_first_order_statistic
from .null_distributions import HypothesisResult

# The count and minimum size of the strata of y. Within a stratum, row weights are assumed to depend on X only.
STRATUM_REQUIREMENTS = require_slice_count(10, min_default_size=10)
ANOVA_LEVEL = 1e-3  # the significance level of the test that row weights depend on y
TIE_TOLERANCE = 1e-9  # the largest difference between tied statistics, relative to 1 or to their magnitude
STOPPING_POINTS = [32, 64, 128]  # the counts of statistics after which a test may stop early
MIN_EXCEEDANCE_COUNT = 10  # early stopping needs more exceedances, which bounds the p-value's relative error by 1/3
MAX_EXPANDED_ROW_COUNT = 2**16  # the largest total of frequencies whose observations are all permuted
SEED_CHUNK_SIZE = 32  # the maximum number of permutations per call of a `PermutedStatistic`

# Maps seeds to statistics of unweighted rows, faster than a solver can. NaN marks a seed that needs the solver.
type PermutedStatistic = Callable[[IntArray], FloatArray]


class PermutedStatisticProvider(ABC):
    """A base class for an estimator that has its own `PermutedStatistic`."""

    @abstractmethod
    def make_permuted_statistic(self, Z: FloatArray, y: FloatArray, m: int) -> PermutedStatistic | None:
        """Return the statistic for `m` under permutations of `Z[:, m:]`, or None if the solver must compute it."""


def _make_permuted_statistic(
    estimator: Estimator, Z: FloatArray, y: FloatArray, rule: SliceRule, m: int
) -> PermutedStatistic | None:
    """Return the `PermutedStatistic` of `estimator` for `m`, if it has one."""
    if isinstance(estimator, PermutedStatisticProvider):
        return estimator.make_permuted_statistic(Z, y, m)
    if isinstance(estimator, SlicedEstimator) and not estimator.is_second_order:
        return make_first_order_statistic(estimator.compute_matrix_factor, Z, y, rule.cuts, m)
    return None


class _PermutationProblem(NamedTuple):
    """The permutation kernel's inputs. Each permutation of `Z` is written to `scratch`, which `problem.X` views."""

    problem: Problem
    Z: Matrix
    weights: SplitWeights
    scratch: MutableMatrix


@expensive_kernel()
def _compute_permuted_statistics(
    solve: Solver, inputs: _PermutationProblem, m: int, seeds: IndexVector, out: MutableVector
) -> None:
    """Write to `out[b]` the statistic for `m` after permuting the columns `inputs.Z[:, m:]` with `seeds[b]`."""
    X, y, _, rule, shared_whitening, needs_statistics, alpha = inputs.problem
    for b in range(len(seeds)):
        weights = permute_columns(inputs.Z, m, inputs.weights, seeds[b], inputs.scratch)
        solution = solve(Problem(X, y, weights, rule, shared_whitening, needs_statistics, alpha))
        if not solution.is_solved or solution.whitening.matrix.shape[1] < X.p:
            out[b] = np.inf  # a permutation that makes X singular counts as an exceedance, which is conservative
        else:
            out[b] = solution.statistics[m] if m < len(solution.statistics) else 0.0


def _are_means_different(values: FloatArray, strata: NDArray[np.uint32]) -> bool:
    """Return whether an analysis of variance rejects equal means of `values` across `strata`, at `ANOVA_LEVEL`."""
    centered, stratum_sizes = values - values.mean(), np.bincount(strata)
    between_square_sum = (np.bincount(strata, centered) ** 2 / np.maximum(stratum_sizes, 1)).sum()
    critical_value = chdtri(len(stratum_sizes) - 1, ANOVA_LEVEL)
    return bool(len(values) * between_square_sum > critical_value * (centered @ centered))


def _split_weights(weights: FloatArray, y: FloatArray, rule: SliceRule) -> SplitWeights:
    """Factor `weights` into the median of each stratum of `y`, which stays fixed, and a remainder that is permuted.

    Unless `rule` has cut points, the strata are unweighted quantiles: weighted ones would isolate a heavy row.
    """
    if not len(weights):
        return SplitWeights(EMPTY, EMPTY)
    cuts = (
        rule.cuts if len(rule.cuts) else slice_response(Response(y), EMPTY, DEFAULT_SLICES, STRATUM_REQUIREMENTS).edges
    )
    strata = assign_slices(y, cuts)
    if not _are_means_different(np.log(weights), strata):  # the medians would only add noise to each permutation
        return SplitWeights(fixed=np.ones(len(weights)), permuted=weights)
    order, stratum_sizes = np.lexsort([weights, strata]), np.bincount(strata)
    medians = weights[order[np.cumsum(stratum_sizes) - 1 - stratum_sizes // 2]][strata]
    return SplitWeights(fixed=medians, permuted=weights / medians)


def iterate_dimension_tests(
    analysis: Analysis, data: Dataset, resamples: int, rng: np.random.Generator, alpha: float = 1.0
) -> Iterator[HypothesisResult]:
    """Return the tests of m = 0, 1, ... for `analysis`, each from `resamples` permutations of its rows, `data`.

    A test stops early once its p-value is certain to exceed `alpha` and has more than `MIN_EXCEEDANCE_COUNT`
    exceedances.

    If `data.frequencies` sum to more than `MAX_EXPANDED_ROW_COUNT`, the statistic is that of all observations, and its
    null distribution comes from proportionally fewer. That distribution converges as n grows.
    """
    observation_count = data.n
    if data.has_frequencies:
        data = data.expand_rows(MAX_EXPANDED_ROW_COUNT)
    is_reduced = data.n < observation_count
    threads = data.threads or get_default_thread_count()
    check_memory((3 + threads) * data.n * data.X.p, "the permutation null", "use fewer threads or null='general'")
    if data.n < data.X.n:
        data = data.drop_zero_weight_rows()
    Z = analysis.whitening.make_projection(analysis.spectrum.vectors)(data.X, threads)
    y, rule = analysis.get_solver_inputs(data)
    weights = _split_weights(data.weights, y, rule)
    cycles_per_permutation = 20_000 + 2 * len(Z) * estimate_gram_cycles(analysis.estimator.get_gram_width(Z.shape[1]))
    chunk_size = int(MAX_CYCLES_PER_CALL / cycles_per_permutation) + 1

    @cache
    def get_shared_whitening(m: int) -> Whitening:
        """Return the whitening of Z if the permutations for `m` preserve its covariance, or else an empty one."""
        if m or len(data.weights):
            return make_empty_whitening()
        return compute_whitening(compute_slice_moments(data._replace(X=Table([Z]))), 0.0, False)

    def solve_permutations(m: int, seeds: IntArray) -> FloatArray:
        """Return the statistic for `m` under the permutation of each of `seeds`, from the estimator's solver."""
        statistics, shared_whitening = np.empty(len(seeds)), get_shared_whitening(m)

        def compute_block(block: tuple[int, int]) -> None:
            """Fill the index range `block` of `statistics`, checking for cancellation between chunks."""
            scratch = np.empty_like(Z)
            problem = Problem(
                Table([scratch]).view_all_rows(), y, EMPTY, rule, shared_whitening, needs_statistics=True, alpha=0.0
            )
            inputs = _PermutationProblem(problem, Z, weights, scratch)
            for start in range(*block, chunk_size):
                raise_if_cancelled()
                chunk = slice(start, min(start + chunk_size, block[1]))
                _compute_permuted_statistics(analysis.estimator.solve, inputs, m, seeds[chunk], statistics[chunk])

        map_parallel(compute_block, split_into_blocks(len(seeds), cycles_per_permutation), threads)
        return statistics

    def compute_statistics(m: int, statistic: PermutedStatistic | None, seeds: IntArray) -> FloatArray:
        """Return the values of `statistic` for `seeds`. The solver computes those that it cannot."""
        statistics = np.full(len(seeds), np.nan)
        if statistic and len(seeds):
            chunks = np.split(seeds, range(SEED_CHUNK_SIZE, len(seeds), SEED_CHUNK_SIZE))
            is_large = len(seeds) * cycles_per_permutation > MIN_BLOCK_CYCLES
            statistics = np.concatenate(map_parallel(statistic, chunks, threads if is_large else 1))
        if (is_missing := np.isnan(statistics)).any():
            statistics[is_missing] = solve_permutations(m, seeds[is_missing])
        return statistics

    def test_dimension(m: int) -> HypothesisResult:
        """Run the permutation test of dimension `m`. The first seed gives the observed statistic."""
        seeds = np.r_[IDENTITY_SEED, rng.integers(1, 2**63, resamples)]
        statistic = None if len(data.weights) else _make_permuted_statistic(analysis.estimator, Z, y, rule, m)
        statistics = np.empty(0)
        for seed_batch in np.split(seeds, STOPPING_POINTS if alpha < 1 else []):
            statistics = np.r_[statistics, compute_statistics(m, statistic, seed_batch)]
            if is_reduced:
                statistics[0] = np.r_[analysis.compute_statistics(), np.zeros(m + 1)][m]
            observed = statistics[0] if np.isfinite(statistics[0]) else 0.0
            exceedance_count = np.count_nonzero(~(statistics < observed - TIE_TOLERANCE * max(observed, 1)))
            if exceedance_count > max(alpha * len(seeds), MIN_EXCEEDANCE_COUNT):
                break
        return HypothesisResult(observed, exceedance_count / len(statistics), is_approximate=is_reduced)

    return map(test_dimension, range(analysis.max_dimension))
