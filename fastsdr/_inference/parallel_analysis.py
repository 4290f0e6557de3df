"""Choose the dimension by permuting a sample, where no large-sample test applies. Fixed seeds make it deterministic.

A method without a large-sample test uses the permutation null. Under shrinkage, a direction is retained if its
eigenvalue exceeds the largest eigenvalue under a permuted y (parallel analysis: Horn 1965; Buja and Eyuboglu 1992).
That is an exact permutation test of m = 0 at any n and p, and is conservative for m > 0.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import cast

import numpy as np

from .._data import Dataset
from .._decomposition.analysis import Analysis
from .._jit import disable_interpreter_fallback
from .._moments.sampling import MergeableSample
from .._moments.source import InMemorySource
from .._parallel import map_parallel
from .._typing import FloatArray
from . import permutation
from .null_distributions import HypothesisResult

MAX_SAMPLE_SIZE = 16384  # the most rows to permute
MIN_PERMUTATION_COUNT = 199  # minimum number of permutations, at any alpha
MIN_ALPHA = 1e-4  # the smallest alpha, which bounds the permutation count of 2 / alpha
MIN_PARALLEL_WORK = 5e6  # the smallest n p^2 that uses threads; below it, Python overhead dominates a permutation


def _count_permutations(alpha: float) -> int:
    """Return the number of permutations for a test at level `alpha`."""
    if alpha < MIN_ALPHA:
        raise ValueError(
            f"alpha must be at least {MIN_ALPHA} when a permutation test chooses the dimension, not {alpha}"
        )
    return max(MIN_PERMUTATION_COUNT, round(2 / alpha) - 1)


def _analyze_sample[AnalysisType: Analysis](analysis: AnalysisType) -> tuple[AnalysisType, Dataset]:
    """Repeat `analysis` on at most `MAX_SAMPLE_SIZE` rows, and return the result and those rows.

    The rows are sorted by value, so that the permutations do not depend on the input order.
    """
    source = analysis.source
    options = analysis.options._replace(shrinkage=analysis.whitening.shrinkage)
    make_source: Callable[[Dataset], InMemorySource] = source.replace_dataset
    if analysis.whitening.n <= MAX_SAMPLE_SIZE:
        data = source.reduce(partial(MergeableSample.from_dataset, size=MAX_SAMPLE_SIZE)).to_dataset()
    else:
        data, slices = analysis.draw_balanced_sample(MAX_SAMPLE_SIZE)
        options = options._replace(slices=slices)
        # The y of a balanced sample does not hold the original classes, so the metadata of `source` does not apply.
        make_source = partial(InMemorySource, is_standardized=source.is_standardized)
    squared_distances = (analysis.whitening.make_projection()(data.X, source.threads) ** 2).sum(axis=1)
    data = data.take(np.lexsort([squared_distances, *data.response_key_columns]))
    sample_analysis = analysis.estimator.analyze(make_source(data), options, not options.shrinkage)
    return cast(AnalysisType, sample_analysis), data


def iterate_permutation_tests(analysis: Analysis) -> Iterator[HypothesisResult]:
    """Return the permutation tests of m = 0, 1, ... on a sample of the rows of `analysis`."""
    alpha = analysis.options.alpha
    permutation_count = _count_permutations(alpha)
    sample_analysis, data = _analyze_sample(analysis)
    rng = np.random.default_rng(0)
    return permutation.iterate_dimension_tests(sample_analysis, data, permutation_count, rng, alpha)


def run_parallel_analysis[AnalysisType: Analysis](
    analysis: AnalysisType, compute_statistics: Callable[[AnalysisType], FloatArray]
) -> list[HypothesisResult]:
    """Test each entry of `compute_statistics` on a sample of `analysis` against entry 0 under permutations of y."""
    permutation_count = _count_permutations(analysis.options.alpha)
    disable_interpreter_fallback()
    observed, data = _analyze_sample(analysis)

    def compute_permuted_statistic(seed: int) -> float:
        """Return the leading statistic after permuting y with `seed`."""
        order = np.random.default_rng(seed).permutation(data.X.n)
        source = observed.source.replace_dataset(data._replace(y=tuple(y.take(order) for y in data.y), threads=1))
        permuted = analysis.estimator.analyze(source, observed.options, False, observed.whitening)
        return float(compute_statistics(cast(AnalysisType, permuted))[0])

    threads = analysis.source.threads if data.X.n * data.X.p**2 > MIN_PARALLEL_WORK else 1
    null_statistics = np.array(map_parallel(compute_permuted_statistic, range(permutation_count), threads))
    results = []
    for statistic in compute_statistics(observed):
        exceedance_count = np.sum(null_statistics >= statistic * (1 - permutation.TIE_TOLERANCE))
        results.append(HypothesisResult(statistic, (1 + exceedance_count) / (1 + permutation_count)))
    return results
