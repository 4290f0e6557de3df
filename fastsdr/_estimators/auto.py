"""Adapt the subspace search of `fastsdr._auto` to the `Method` interface, with a fallback to SIR and SAVE."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from .._auto import feature_importance, pipeline
from .._auto.preprocessing import SearchSample
from .._auto.resampling import run_bootstrap
from .._data import Dataset, Options, TooFewRowsError
from .._kernels.slicing import MAX_HASHED_CLASS_COUNT
from .._moments.duplicates import count_distinct
from .._moments.slice_moments import fits_in_memory
from .._moments.source import InMemorySource, Source
from .._results import Bootstrap, DropOne, Fit
from .._results.hypothesis_tests import CROSS_VALIDATION_NULL
from .._typing import IntArray
from . import save, sir
from .method import Estimate, Method

FALLBACK_METHODS = {method.name: method for method in (sir.SIR, save.SAVE)}
# The significance level of each fallback method, as a fraction of `alpha`. The test on the search sample is
# conservative and uses less than half of `alpha`, so the total stays below it.
FALLBACK_ALPHA_FRACTION = 0.25


def _is_fallback_applicable(sample: SearchSample, options: Options) -> bool:
    """Return whether the fallback methods support the data of `sample` and would override none of `options`."""
    if options.dimension is not None or options.select or options.shrinkage not in (None, "auto"):
        return False
    if sample.clusters is not None or len(sample.y) > 1:
        return False
    n, p = sample.X.shape
    distinct_count = count_distinct(sample.y[0].values)
    has_slice_per_value = sample.y[0].is_categorical or distinct_count <= MAX_HASHED_CLASS_COUNT
    slice_count = distinct_count if has_slice_per_value else sir.ESTIMATOR.default_slice_count
    return p <= n and fits_in_memory(slice_count, p)


def _search_with_fallback(source: Source, options: Options) -> pipeline.AutoFitState:
    """Search a sample of `source` for directions. If it has none, try the fallback methods on all rows.

    All rows can reveal a direction that is too weak for the sample. The fallback methods' tests of dimension 0 are
    valid for any distribution of X.
    """
    state = pipeline.search_subspace(source, options)
    sample, _, selection, moments, _ = state
    if selection.model or not moments or not _is_fallback_applicable(sample, options):
        return state
    for method in FALLBACK_METHODS.values():
        if sample.y[0].events is not None and not method.accepts_argument("events"):
            continue
        with suppress(TooFewRowsError):  # A class can be too small for the method.
            fit = method.estimate(source, Options(alpha=FALLBACK_ALPHA_FRACTION * options.alpha)).fit
            if fit.dimension and fit.directions[selection.training.columns.indices, 0].any():
                return pipeline.adopt_fallback_direction(state, fit)
    return state


class _AutoMethod(Method):
    """The method "auto", which chooses the directions and their number by cross-validation."""

    def accepts_argument(self, argument: str) -> bool:
        """Return True unless `argument` is "given"."""
        return argument != "given"

    def check_options(self, options: Options) -> None:
        """Raise ValueError if `options.slices` is a slice count or cut points."""
        if options.slices.slice_count or options.slices.cuts is not None:
            raise ValueError("'auto' makes its own slices, so slices must be None, 'classes' or 'numbers'")

    def _make_fit(self, state: pipeline.AutoFitState, source: Source, options: Options) -> Fit:
        """Build the `Fit` for the search result `state`, with this method's title and assumption."""
        # The signs depend on the class order, which a sample that was merged from batches does not store.
        y = state.sample.y[0]._replace(class_order=source.metadata.class_order)
        state = state._replace(sample=state.sample._replace(y=(y, *state.sample.y[1:])))
        return replace(pipeline.make_fit(state, source, options), title=self.title, assumes=self.assumes)

    def estimate(self, source: Source, options: Options) -> Estimate:
        """Search the rows of `source` for directions, and return their fit."""
        return Estimate(self._make_fit(_search_with_fallback(source, options), source, options))

    def resample(self, data: Dataset, options: Options, seeds: IntArray) -> Bootstrap:
        """Return the fit to `data`, and resamples of its debiased loadings and marginal effects."""
        source = InMemorySource(data)
        state = _search_with_fallback(source, options)
        fit = self._make_fit(state, source, options)
        return run_bootstrap(state, data, fit, len(seeds) - 1, np.random.default_rng(seeds))

    def drop_one(self, data: Dataset, options: Options) -> DropOne:
        """Test each predictor of `data` given the others, and measure the decrease in held-out score without it."""
        state = pipeline.search_subspace(InMemorySource(data), options)
        importances, p_values = feature_importance.compute_feature_importances(state)
        predictors = data.X.schema.get_column_keys(range(len(importances)))
        return DropOne(self.name, CROSS_VALIDATION_NULL, predictors, importances, p_values)


AUTO = _AutoMethod(
    name="auto", title="Automatic reduction", assumes="y depends smoothly on a few directions", has_eigenvalues=False
)
