"""Compute a `Fit`, or the analyses that the tests need, from a validated in-memory dataset."""

from contextlib import suppress

import numpy as np

from .._data import Dataset, Options, SliceSpec, TooFewRowsError
from .._decomposition.analysis import Analysis
from .._decomposition.partial import split_by_level
from .._moments.slicing import slice_response
from .._moments.source import InMemorySource
from .method import Estimate, Method, NamedMethod


def estimate_in_memory(method: Method, data: Dataset, options: Options) -> Estimate:
    """Fit `method` to the in-memory rows of `data`."""
    return method.estimate_in_memory(data, options)


def analyze_for_testing(method: NamedMethod, data: Dataset, options: Options) -> Analysis:
    """Run `method` on `data`, with the statistics that its general test needs. Raise TooFewRowsError if p >= n."""
    if data.X.p >= data.X.n and data.X.p >= data.n:
        raise TooFewRowsError(
            f"tests need more rows than predictors, but n = {data.n} and p = {data.X.p};"
            " fit(..., shrinkage='auto') chooses the dimension by a rule that is valid for p >= n"
        )
    return method.estimator.analyze(InMemorySource(data), options, needs_test=True)


def analyze_each_level(method: NamedMethod, data: Dataset, options: Options) -> list[Analysis]:
    """Run `analyze_for_testing` within each level of `data.conditioning_factor`, or once if there is no such factor.

    Levels with too few rows or a constant y are skipped.
    """
    if not data.conditioning_factor:
        return [analyze_for_testing(method, data, options)]
    data.X.check_finite()
    analyses = []
    for level in split_by_level(data):
        level_data = data.take(level.row_indices)._replace(conditioning_factor=None)
        slices = options.slices
        if slices.cuts is not None:  # Remove the cut points of slices that are empty in this level.
            slicing = slice_response(level_data.y[0], level_data.weights, slices)
            nonempty_slices = np.unique(slicing.assign_slices(level_data.y))
            if len(nonempty_slices) > 1:
                slices = SliceSpec(cuts=slices.cuts[nonempty_slices[:-1]])
        with suppress(TooFewRowsError):
            analyses.append(analyze_for_testing(method, level_data, options._replace(slices=slices)))
    if not analyses:
        raise ValueError("no level of given has more rows than predictors and enough rows in each slice of y")
    return analyses
