"""Build a `Fit` from a source: preprocess a sample, select a model on it, and refine the model on all rows."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from .._data import Dataset, Options, Response, check_memory
from .._decomposition.trend import compute_slice_order_sign, compute_trend_z_scores
from .._decomposition.whitening import Reduction, make_oriented_reduction
from .._kernels.moments import SliceMoments
from .._kernels.whitening import compute_rounding_error
from .._moments.sampling import MergeableSample, make_standardizer
from .._moments.slice_moments import compute_slice_moments
from .._moments.slicing import check_class_sizes
from .._moments.source import Source
from .._optional import import_optional
from .._prediction.conditional import ClassModel, NumericModel
from .._results import Fit
from .._typing import FloatArray
from . import notes
from .columns import ColumnSubset, check_search_memory, is_large_and_wide
from .conventions import MIN_ROWS_PER_TERM
from .cross_validation import Candidate, CrossValidator
from .krylov import truncate_columns
from .learners.network import fit_network_link
from .learners.nonlinear import NONLINEAR
from .marginal_effects import compute_marginal_effects
from .model_selection import ModelSelectionResult, ModelSelector
from .models import compute_principal_directions
from .newton_refinement import FullDataSummary, refine_on_all_rows, summarize_sample
from .ordered_sample import OrderedSample, attach_automatic_clusters, attach_row_indices
from .prediction_stage import fit_predictor
from .preprocessing import SearchSample, preprocess_sample
from .ranks import compute_midranks
from .response_type import SMOOTH_TERM_COUNT, are_class_codes, may_be_class_codes, may_be_rare_counts
from .sparse_columns import take_sparse_rows
from .spline_comparison import select_without_splines

SAMPLE_SIZE = 2**14  # maximum number of rows on which to search


def _compute_moments_and_sample(data: Dataset) -> tuple[SliceMoments, MergeableSample]:
    """Return the moments of `data`, and a sample of its rows that can be merged across batches."""
    check_search_memory(SAMPLE_SIZE, data.X.p)
    moments = compute_slice_moments(data)
    scaler = (
        make_standardizer(moments.scaler, moments.means[0], moments.covariances[0]) if data.X.n > SAMPLE_SIZE else None
    )
    return moments, MergeableSample.from_dataset(data, SAMPLE_SIZE, scaler, balance=True)


def _compute_moments_and_ordered_sample(batch: Dataset) -> tuple[SliceMoments, OrderedSample]:
    """Return the moments of `batch`, and a mergeable sample that records the order of its rows."""
    moments, sample = _compute_moments_and_sample(attach_row_indices(batch))
    return moments, OrderedSample.from_batch(sample, batch)


def _draw_search_sample(source: Source) -> tuple[SearchSample, SliceMoments | None, Dataset | None]:
    """Return a preprocessed sample of `source`, and either the moments of all rows or, if it has all, those rows."""
    if data := source.data:
        if data.n > SAMPLE_SIZE or not is_large_and_wide(data.n, data.X.p):
            check_search_memory(min(data.n, SAMPLE_SIZE), data.X.p)
        if data.n <= SAMPLE_SIZE and (sparse_dataset := take_sparse_rows(data)):
            return preprocess_sample(*attach_automatic_clusters(sparse_dataset)), None, data
        check_memory(3 * min(data.n, SAMPLE_SIZE) * data.X.p, "a working copy of X", "use fewer columns")
        if data.n <= SAMPLE_SIZE:  # skip the moments, which might not fit in memory for wide data
            data.X.check_finite()
            dataset = MergeableSample.from_dataset(data, SAMPLE_SIZE).to_dataset()
            return preprocess_sample(*attach_automatic_clusters(dataset)), None, data
        data, dependence_type = attach_automatic_clusters(data)
        moments, merged_sample = _compute_moments_and_sample(data)
        dataset = merged_sample.to_dataset()
    else:
        moments, ordered_sample = source.reduce(_compute_moments_and_ordered_sample)
        dataset, dependence_type = ordered_sample.to_dataset(int(moments.sizes[0]))
    sample = preprocess_sample(take_sparse_rows(dataset) or dataset, dependence_type)
    return (sample, moments, None) if moments.sizes[0] > dataset.X.n else (sample, None, dataset)


def _resolve_response_type(y: Response, sample: SearchSample, columns: ColumnSubset, options: Options) -> Response:
    """Return `y` marked as categorical or numeric, according to `options` or else to the data.

    Integers with at most three distinct values are categorical, unless they may be counts of a rare event.
    """
    if options.slices.response_type == "classes":
        if y.events is not None:
            raise ValueError("slices='classes' cannot be combined with events, which requires times as y")
        return y._replace(is_categorical=True)
    if options.slices.response_type == "numbers" or not may_be_class_codes(y):
        return y
    if len(np.unique(y.values)) <= SMOOTH_TERM_COUNT and not may_be_rare_counts(y.values):
        return y._replace(is_categorical=True)
    if columns.needs_truncation:
        n = len(y.values)
        columns = truncate_columns(columns, np.arange(n), sample.weights, np.empty((n, 0)), np.empty(0, bool))
    variances, axes = columns.components
    component_count = len(y.values) // MIN_ROWS_PER_TERM
    z = columns.values @ (axes[:, :component_count] / np.sqrt(variances[:component_count]))
    return y._replace(is_categorical=are_class_codes(sample.X, z, y.values, sample.weights))


@contextmanager
def _open_progress_bar(is_enabled: bool) -> Iterator[Callable[[], None]]:
    """Yield a callback that advances a progress bar, or that does nothing unless `is_enabled`."""
    if is_enabled:
        with import_optional("tqdm.auto", "progress").tqdm(desc="cross-validation", unit="fit") as bar:
            yield bar.update
    else:
        yield lambda: None


def _select_model(
    sample: SearchSample, population_size: int, options: Options, threads: int | None
) -> tuple[ModelSelector, ModelSelectionResult]:
    """Resolve the response types and select a model on `sample`; return the selector and its result.

    `population_size` is the number of rows from which `sample` was drawn, or 0 if it has all rows.
    """
    columns = ColumnSubset.from_sample(sample, population_size or len(sample.X), options, threads)
    if (options.dimension or 0) > (rank := columns.rank):
        context = (
            f" in the {len(sample.X)} rows that 'auto' searches" if population_size or sample.excluded_count else ""
        )
        raise ValueError(f"dimension can be at most {rank}, not {options.dimension}: that is the rank of X{context}")
    sample = sample._replace(y=tuple(_resolve_response_type(y, sample, columns, options) for y in sample.y))
    validator = CrossValidator(sample, population_size or len(sample.X), columns, options, threads)
    for target, y in zip(validator.targets.per_response, sample.y):
        if y.is_categorical and not population_size and not sample.duplicate_count:
            check_class_sizes(target.slicing, np.bincount(target.slicing.assign_slices((y,))).tolist())
    with _open_progress_bar(options.progress) as report_progress:
        selector = ModelSelector(validator, report_progress)
        selection = selector.select_model()
        if simpler := select_without_splines(selector, selection):
            return simpler
        return selector, selection


class AutoFitState(NamedTuple):
    """The search sample, and the model selected on it."""

    sample: SearchSample
    selector: ModelSelector
    selection: ModelSelectionResult
    moments: SliceMoments | None  # of all rows, unless the sample holds them all
    all_rows: Dataset | None  # before preprocessing, if the sample holds them all; they save a stream one pass


def search_subspace(source: Source, options: Options) -> AutoFitState:
    """Draw a sample from `source`, and select the directions and their number on it."""
    sample, moments, all_rows = _draw_search_sample(source)
    population_size = int(moments.sizes[0]) if moments else 0
    return AutoFitState(sample, *_select_model(sample, population_size, options, source.threads), moments, all_rows)


def adopt_fallback_direction(state: AutoFitState, fallback_fit: Fit) -> AutoFitState:
    """Return `state` with the first direction of `fallback_fit`, and a network link fitted for it on the sample."""
    sample, training = state.sample, state.selection.training
    direction = (fallback_fit.directions[:, :1] * sample.sd[:, None])[training.columns.indices]
    model = fit_network_link(training, direction)
    candidate = Candidate(NONLINEAR, selects_columns=False)
    return state._replace(
        selection=state.selection._replace(model=model, candidate=candidate, fallback_method=fallback_fit.method)
    )


def _compute_reduction(
    sample: SearchSample, selection: ModelSelectionResult, summary: FullDataSummary
) -> tuple[Reduction, FloatArray]:
    """Return the selected directions in the units of X, uncorrelated and of variance 1, and their importance."""
    training = selection.training
    model = selection.model
    p = len(sample.sd)
    sd = sample.sd
    if summary.moments:
        sd = np.sqrt(abs(summary.moments.covariances[0].diagonal())) / summary.moments.scaler.scale
        sd[sd <= compute_rounding_error(summary.mean)] = 0
    if not model:
        return Reduction(summary.mean, sd, np.zeros((p, 0)), np.zeros((p, 0))), np.zeros(0)
    column_indices = training.columns.indices
    u = training.columns.values @ model.directions
    raw_directions = np.zeros((p, model.dimension))
    raw_directions[column_indices] = (
        training.columns.to_column_directions(model.directions) / sample.sd[column_indices, None]
    )
    covariances = (u.T * training.normalized_weights @ sample.X).T  # with the standardized columns
    if summary.moments:
        scale = summary.moments.scaler.scale[:, None]
        covariances = (
            summary.moments.covariances[0]
            @ (raw_directions / scale)
            / np.where(sd[:, None] > 0, sd[:, None] * scale, np.inf)
        )
    loadings = raw_directions * sd[:, None]
    transform, importance = compute_principal_directions(
        loadings.T @ covariances, model.link.compute_expected_hessian(u, training.weights)
    )
    trend_z_scores: FloatArray = np.zeros(len(importance))
    slicing = training.targets.per_response[0].slicing
    if training.targets.hazard:  # a large martingale residual is an early event
        trend_z_scores = compute_trend_z_scores(u @ transform, -training.outputs[:, 0], training.weights)
    elif len(sample.y) == 1 and (order_sign := compute_slice_order_sign(slicing, sample.y[0].class_order)):
        slice_indices = slicing.assign_slices(sample.y)[training.row_indices]
        midranks = compute_midranks(np.bincount(slice_indices, training.weights))[slice_indices]
        trend_z_scores = order_sign * compute_trend_z_scores(u @ transform, midranks, training.weights)
    reduction = make_oriented_reduction(summary.mean, sd, loadings @ transform, covariances @ transform, trend_z_scores)
    return reduction, importance


def make_fit(state: AutoFitState, source: Source, options: Options) -> Fit:
    """Refine the model in `state` on all rows of `source` if it was fitted on a subsample, and return the `Fit`."""
    sample, selector, selection, moments, all_rows = state
    validator = selector.validator
    summary = summarize_sample(sample, validator.columns.rank)
    if moments:
        selection, summary = refine_on_all_rows(source, sample, selection, moments)
    reduction, importance = _compute_reduction(sample, selection, summary)
    row_source = source.replace_dataset(all_rows._replace(threads=source.threads)) if all_rows else source
    predictor, score, excluded_values = fit_predictor(row_source, selector, selection, reduction, summary)
    scores = selection.scores
    if score is not None:
        scores = np.pad(scores, (0, max(len(importance) + 1 - len(scores), 0)), "edge")
        scores[len(importance)] = score
    effects = compute_marginal_effects(validator.sample, reduction, predictor, source.threads)
    first_model = predictor.models[0]

    ridge = selection.model and selection.model.ridge
    messages = [] if selection.model or options.dimension == 0 else [notes.describe_null_result(sample)]
    if selection.fallback_method:
        messages.append(notes.describe_fallback(selection.fallback_method, len(sample.X)))
    if options.slices.response_type is None:
        messages += notes.describe_response_types(sample.y, validator.sample.y)
    messages += notes.describe_outliers(summary.outlier_counts, summary.excluded_count, source.metadata.schema.names)
    if isinstance(first_model, NumericModel) and first_model.is_censored:
        messages += notes.describe_horizon(first_model.horizon, excluded_values[0])
    else:
        messages += notes.describe_excluded_responses(excluded_values)
    messages += notes.describe_row_dependence(sample, is_subsample=moments is not None)
    return Fit._from_reduction(
        reduction,
        source.metadata,
        method="auto",
        n=summary.n,
        rank=summary.rank,
        importance=importance,
        classes=first_model.decoder.classes if len(sample.y) == 1 and isinstance(first_model, ClassModel) else None,
        found_by=(selection.model.link.name,) * len(importance) if selection.model else (),
        shrinkage=selection.training.shrinkage or (ridge / (1 + ridge) if ridge else 0.0),
        scores=scores,
        notes=tuple(messages),
        _predictor=predictor,
        _marginal_effects=effects[:, 0] if effects.shape[1] == 1 else effects,
    )
