"""Fit a candidate on all folds but one, and compute its losses on the held-out fold."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from .._data import Options
from .._typing import FloatArray, IntArray
from .columns import MIN_BASIS_SIZE, ColumnSubset, PrincipalComponents
from .conventions import MAX_TARGET_COUNT, MIN_ROWS_PER_TERM
from .elastic_net_path import ElasticNetFit, fit_elastic_net
from .krylov import truncate_columns
from .learners.elastic_net import ELASTIC_NET, make_regression_targets
from .models import Learner, Model, TrainingSet
from .preprocessing import FOLD_COUNT, SearchSample, assign_stratified_folds
from .selection_rule import ValidationWeights
from .stepwise_selection import MAX_SELECTED_COLUMNS, select_columns
from .targets import Targets


class Candidate(NamedTuple):
    """A learner, with or without column selection. The selection is stepwise, except for `ELASTIC_NET`."""

    learner: Learner
    selects_columns: bool


class FoldResult(NamedTuple):
    """The models fitted without one fold, and their losses on it.

    Each loss array has one row per dimension, starting at 0, and one column per held-out row.
    """

    columns: ColumnSubset
    models: list[Model]
    losses: FloatArray  # squared errors, summed over the scored outputs
    response_losses: FloatArray  # squared errors, summed over the response outputs

    @property
    def max_eligible_dimension(self) -> int:
        """The largest dimension that may be selected."""
        return sum(model.is_eligible for model in self.models)


class CrossValidator:
    """The folds of `sample`, which was drawn from `n` rows. Training sets are cached and shared by all learners."""

    def __init__(
        self, sample: SearchSample, n: int, columns: ColumnSubset, options: Options, threads: int | None
    ) -> None:
        self.sample = sample
        self.columns = columns
        self.options = options
        self.threads = threads
        self.n, self.targets = n, Targets(sample.y, sample.weights)
        self.outputs = self.targets.compute_outputs(sample.y)
        # Predictions are clipped to the range of the outputs, except for log hazard ratios.
        columns_of_outputs = np.ascontiguousarray(self.outputs.T)
        self.bounds = (
            (-np.inf, np.inf) if self.targets.hazard else (columns_of_outputs.min(1), columns_of_outputs.max(1))
        )
        first_response_outputs = self.outputs[:, self.targets.output_slices[0]]
        values = first_response_outputs[:, 0].round(9) if self.targets.hazard else sample.y[0].values
        self.folds = assign_stratified_folds(
            sample, first_response_outputs.argmax(axis=1) if sample.y[0].is_categorical else values
        )
        self._training_sets: dict[tuple[int | None, bool], TrainingSet | None] = {}
        self._elastic_nets: dict[int | None, ElasticNetFit | None] = {}
        self.allows_elastic_net = (
            # A training set has too few rows for a regression on all columns without a penalty.
            n * (FOLD_COUNT - 1) / FOLD_COUNT <= MIN_ROWS_PER_TERM * len(columns.indices)
            and n == len(sample.X)  # refinement on further rows would ignore the penalty
            and self.targets.is_response_output.sum() <= MAX_TARGET_COUNT
            and not isinstance(options.shrinkage, float)
        )

    def _get_initial_columns(self, fold: int | None) -> IntArray | None:
        """Return the columns from which the stepwise search without `fold` starts, or None to start from none.

        They are those of the elastic net. On all rows, the selections of the folds precede them, so that the final
        search does not miss a model that cross-validation scored.
        """
        if not (elastic_net := self._get_elastic_net(fold)):
            return None
        if fold is not None:
            return elastic_net.rank_columns()
        training_sets = (self._training_sets.get((other_fold, True)) for other_fold in range(len(self.folds)))
        counts = Counter(j for training in training_sets if training for j in training.columns.indices.tolist())
        indices = [j for j, _ in counts.most_common()] + elastic_net.rank_columns().tolist()
        return np.array(list(dict.fromkeys(indices)), np.int64)

    def _select_columns(self, fold: int | None, dimension: int) -> ColumnSubset | None:
        """Select columns of rank at least `dimension` without `fold`; return None if too many are needed."""
        row_indices = self._get_training_indices(fold)
        is_size_limited = fold is not None and not self.options.select
        initial_indices = self._get_initial_columns(fold)
        p = len(self.columns.indices)
        max_count = min(MAX_SELECTED_COLUMNS, p // 2) if is_size_limited else p
        targets = self.outputs[row_indices][:, self.targets.is_scored_output]
        min_count = dimension
        factors = (
            [indices for indices in self.sample.schema.get_variable_indices() if len(indices) > 1]
            if self.sample.schema.encoding
            else []
        )
        splines = self.sample.schema.encoding.spline_indices if self.sample.schema.encoding else []
        while min_count <= max_count:
            selected_indices = select_columns(
                self.sample.X,
                row_indices,
                targets,
                self.sample.weights[row_indices],
                factors,
                min_count,
                max_count,
                splines,
                initial_indices,
            )
            if selected_indices is None:
                break
            columns = ColumnSubset(self.sample, selected_indices)
            if columns.rank >= dimension or len(selected_indices) == p:
                return columns
            min_count = min(len(selected_indices) + max(dimension - columns.rank, len(selected_indices) // 4), p)
        return None

    def _get_training_indices(self, fold: int | None) -> IntArray:
        """Return the indices of the rows outside `fold`, or of all rows if `fold` is None."""
        row_indices = np.arange(len(self.outputs))
        return row_indices if fold is None else np.delete(row_indices, self.folds[fold])

    def _make_training_set(self, fold: int | None, selects_columns: bool, dimension: int) -> TrainingSet | None:
        """Build the training set without `fold`; return None if column selection exceeds its size limit."""
        columns = self._select_columns(fold, dimension) if selects_columns else self.columns
        return self._assemble_training_set(fold, columns) if columns else None

    def _fit_elastic_net(self, fold: int | None) -> ElasticNetFit | None:
        """Fit the elastic net without `fold`; return None if it selects no column."""
        row_indices = self._get_training_indices(fold)
        weights = self.sample.weights[row_indices]
        targets = make_regression_targets(self.targets, self.outputs[row_indices], weights)
        fit = fit_elastic_net(self.sample.X[row_indices], self.sample.schema.source_columns, targets, weights)
        return fit and fit.take_columns(self.sample.sd[fit.column_indices] > 0)

    def _get_elastic_net(self, fold: int | None) -> ElasticNetFit | None:
        """Return the cached elastic net fit without `fold`, or None if it is not allowed or selects no column."""
        if self.allows_elastic_net and fold not in self._elastic_nets:
            self._elastic_nets[fold] = self._fit_elastic_net(fold)
        return self._elastic_nets.get(fold)

    def _make_elastic_net_training_set(self, fold: int | None) -> TrainingSet | None:
        """Build the training set without `fold` on the columns that the elastic net selects, if there are any."""
        if not (fit := self._get_elastic_net(fold)):
            return None
        columns = ColumnSubset(self.sample, fit.column_indices, allows_dual=False)
        return self._assemble_training_set(fold, columns, fit)

    def _assemble_training_set(
        self, fold: int | None, columns: ColumnSubset, elastic_net: ElasticNetFit | None = None
    ) -> TrainingSet:
        """Return the training set of `columns` and the rows outside `fold`. An `elastic_net` needs no components."""
        row_indices = self._get_training_indices(fold)
        outputs, weights = self.outputs[row_indices], self.sample.weights[row_indices]
        if columns.needs_truncation:
            # The folds only rank the candidates, but the fit on all rows determines the accuracy.
            min_size = max(self.options.dimension or 0, 2 * MIN_BASIS_SIZE if fold is None else 0)
            columns = truncate_columns(
                columns, row_indices, weights, outputs, self.targets.is_response_output, min_size
            )
        if elastic_net:
            components = PrincipalComponents(np.empty(0), np.empty((len(columns.indices), 0)))
        else:
            components = columns.components if fold is None else columns.compute_components_without(self.folds[fold])
        return TrainingSet(
            columns=columns,
            components=components,
            row_indices=row_indices,
            targets=self.targets,
            outputs=outputs,
            weights=weights,
            shrinkage=self.options.shrinkage if isinstance(self.options.shrinkage, float) else None,
            sampling_fraction=len(row_indices) / self.n if fold is None else 1.0,
            threads=self.threads if fold is None else 1,  # the folds already run in parallel
            elastic_net=elastic_net,
        )

    def get_training_set(self, fold: int | None, selects_columns: bool) -> TrainingSet | None:
        """Return the cached training set of the rows outside `fold`, or of all rows if `fold` is None.

        Return None if `selects_columns` is true and the selection exceeds its size limit.
        """
        if (fold, selects_columns) not in self._training_sets:
            self._training_sets[fold, selects_columns] = self._make_training_set(
                fold, selects_columns, self.options.dimension or 1
            )
        return self._training_sets[fold, selects_columns]

    def get_final_training_set(self, candidate: Candidate, dimension: int) -> TrainingSet | None:
        """Return a training set of all rows for `dimension` directions, or None if the elastic net has fewer."""
        if candidate.learner is ELASTIC_NET and dimension:
            training = self._make_elastic_net_training_set(None)
            return training if training and ELASTIC_NET.is_applicable(training, dimension) else None
        training = (
            self._make_training_set(None, True, dimension)
            if candidate.selects_columns and dimension
            else self.get_training_set(None, False)
        )
        assert training
        return training

    def evaluate_fold(self, candidate: Candidate, fold: int) -> FoldResult | None:
        """Fit `candidate` without `fold` and compute its losses on `fold`; return None if it is not applicable."""
        training = (
            self._make_elastic_net_training_set(fold)
            if candidate.learner is ELASTIC_NET
            else self.get_training_set(fold, candidate.selects_columns)
        )
        dimension = self.options.dimension
        if not training or not candidate.learner.is_applicable(training, dimension):
            return None
        models = candidate.learner.fit_path(training, dimension)
        values = training.columns.values[self.folds[fold]]
        outputs = self.outputs[self.folds[fold]]
        losses = [self.targets.compute_losses(training.normalized_weights @ training.outputs, outputs)]
        losses += [
            self.targets.compute_losses(model.compute_outputs(values).clip(*self.bounds), outputs) for model in models
        ]
        return FoldResult(training.columns, models, *np.stack(losses, axis=1))

    def get_validation_weights(self, folds: Iterable[int]) -> ValidationWeights:
        """Return the normalized weights and the clusters of the rows in `folds`."""
        row_indices = np.concatenate([self.folds[fold] for fold in folds])
        weights, clusters = self.sample.weights_and_clusters
        return ValidationWeights(
            weights[row_indices] / weights[row_indices].sum(), None if clusters is None else clusters[row_indices]
        )

    def predict_fold(self, result: FoldResult, fold: int, dimension: int) -> FloatArray:
        """Predict the outputs of `fold` with the largest model in `result` of at most `dimension` directions."""
        model = result.models[:dimension][-1]
        return model.compute_outputs(result.columns.values[self.folds[fold]])
