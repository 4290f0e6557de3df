"""Select a candidate and a dimension by cross-validated racing, and refit the selected candidate on all rows."""

from collections.abc import Callable
from math import ceil
from typing import NamedTuple

import numpy as np

from .._parallel import map_parallel
from .._typing import FloatArray
from .cross_validation import Candidate, CrossValidator, FoldResult
from .independence_test import compute_independence_p_value, rank_predictions
from .learners.elastic_net import ELASTIC_NET
from .learners.linear import LINEAR
from .learners.nonlinear import NONLINEAR
from .learners.polynomial import MIN_ROWS_PER_RANK
from .learners.single_column import SINGLE_COLUMN
from .models import Model, TrainingSet
from .preprocessing import FOLD_COUNT
from .prewhitening import prewhiten_folds
from .selection_rule import (
    MIN_RELATIVE_GAIN,
    CandidateKey,
    CandidateRanking,
    ValidationWeights,
    rank_candidates,
)

# Ties between learners go to the simplest, whose directions vary least.
LEARNER_PREFERENCE = (LINEAR, NONLINEAR, ELASTIC_NET, SINGLE_COLUMN)
MAX_HELD_OUT_ROWS = 1400  # more rows are held out only while dependence is not significant
INTERIM_ALPHA_DIVISOR = 10  # divides alpha in the independence tests before the last fold
# Minimum X.size for parallel polynomial fits; smaller fits spend most of their time in Python.
MIN_PARALLEL_SIZE = 2**14
FOLDS_PER_ROUND = 2  # number of folds that each round adds


class ModelSelectionResult(NamedTuple):
    """The selected candidate, refitted on all rows. `model` is None if the dimension is 0."""

    training: TrainingSet
    model: Model | None
    candidate: Candidate
    scores: FloatArray
    fallback_method: str | None = None  # the named method that supplied the direction, if the sample showed none


def concatenate_fold_losses(losses: list[FloatArray]) -> FloatArray:
    """Concatenate the (dimension, row) `losses` of the folds, repeating the last dimension of a shorter path."""
    dimensions = np.arange(max(map(len, losses)))
    return np.concatenate([fold_losses[np.minimum(dimensions, len(fold_losses) - 1)] for fold_losses in losses], axis=1)


class ModelSelector:
    """Cross-validated racing of candidates. `report_progress` is called after each fit of a candidate to a fold."""

    def __init__(self, validator: CrossValidator, report_progress: Callable[[], None]) -> None:
        self.validator = validator
        self.options = validator.options
        self.threads = validator.threads
        self.report_progress = report_progress
        self.results: dict[Candidate, dict[int, FoldResult | None]] = {}
        self.fold_count = 0  # number of folds that the current losses cover
        n, p = len(validator.outputs), len(validator.columns.indices)
        self.is_wide = p >= n
        needs_network = validator.targets.hazard is not None or n < MIN_ROWS_PER_RANK * p
        self.is_expensive = needs_network or n * p > MIN_PARALLEL_SIZE
        self.selection_modes = [bool(self.options.select)]
        # Irrelevant columns add about rank / n of the noise variance, so selection cannot help if n is large.
        if self.options.select is None and validator.columns.rank > max(MIN_RELATIVE_GAIN * validator.n, 1):
            self.selection_modes.append(True)

    def _count_folds(self, row_count: int) -> int:
        """Return the number of folds needed to hold out `row_count` rows, at most the number that exist.

        The information about a censored response is in its events, so only those rows count.
        """
        folds, events = self.validator.folds, self.validator.sample.y[0].events
        if self.validator.sample.positions is not None:  # one contiguous fold does not represent a series
            return len(folds)
        total_count = len(self.validator.outputs) if events is None else max(int(events.sum()), 1)
        return min(ceil(row_count * len(folds) / total_count), len(folds))

    def _evaluate_candidates(self, candidates: list[Candidate], fold_count: int) -> list[Candidate]:
        """Evaluate `candidates` on the first `fold_count` folds; return those applicable to all, by preference."""
        self.fold_count = fold_count
        tasks = dict[tuple[bool, int], list[Candidate]]()
        for candidate in candidates:
            for fold in range(len(self.results.setdefault(candidate, {})), fold_count):
                tasks.setdefault((candidate.selects_columns, fold), []).append(candidate)

        def evaluate_task(task: tuple[bool, int]) -> None:
            """Evaluate the candidates that share the training set of `task`, a (selects_columns, fold) pair."""
            _, fold = task
            for candidate in tasks[task]:
                self.results[candidate][fold] = self.validator.evaluate_fold(candidate, fold)
                self.report_progress()

        map_parallel(evaluate_task, sorted(tasks), self.threads if self.is_expensive else 1)
        applicable = [candidate for candidate in candidates if all(self.results[candidate].values())]
        return sorted(
            applicable, key=lambda candidate: (candidate.selects_columns, LEARNER_PREFERENCE.index(candidate.learner))
        )

    def _get_fold_results(self, candidate: Candidate) -> list[FoldResult]:
        """Return the results of `candidate` on the folds in use."""
        return [result for fold in range(self.fold_count) if (result := self.results[candidate][fold])]

    def _get_validation_weights(self) -> ValidationWeights:
        """Return the weights and clusters of the rows in the folds in use."""
        return self.validator.get_validation_weights(range(self.fold_count))

    def _is_sparse_model_sufficient(self, candidates: list[Candidate]) -> bool:
        """Return whether a significant sparse linear model eliminates ridge regression on all columns.

        The network on all columns has the same penalty as ridge regression, so it is eliminated too. In a Krylov
        subspace it is cheap enough to evaluate, and its link can gain more than the linear losses suggest.
        """
        ridge = Candidate(LINEAR, False)
        if ridge not in candidates or self.validator.columns.needs_truncation:
            return False
        linear = [candidate for candidate in candidates if candidate.learner in (LINEAR, ELASTIC_NET)]
        ranking = self._apply_selection_rule(linear)
        best = ranking.lowest_loss
        return linear.index(ridge) not in ranking.surviving_candidates and self._is_dependence_significant(
            linear[best.candidate_index], best.dimension
        )

    def _apply_selection_rule(self, candidates: list[Candidate]) -> CandidateRanking:
        """Rank `candidates` at each eligible dimension, or at the requested one, by their held-out losses."""
        losses_by_key = {}
        for index, candidate in enumerate(candidates):
            results = self._get_fold_results(candidate)
            losses = concatenate_fold_losses([result.losses for result in results])
            # The largest dimension that is eligible in at least half of the folds.
            max_dimension = sorted(result.max_eligible_dimension for result in results)[self.fold_count // 2]
            if requested_dimension := self.options.dimension:
                losses_by_key[CandidateKey(requested_dimension, index)] = losses[: requested_dimension + 1][-1]
            else:
                losses_by_key |= {CandidateKey(k, index): losses[k] for k in range(1, max_dimension + 1)}
        is_serial = self.validator.sample.positions is not None
        ranking = rank_candidates(losses_by_key, losses[0], self._get_validation_weights(), is_serial)
        best = ranking.lowest_loss
        # The elastic net is regularized, so a tie does not indicate that it overfits. With the lowest loss, select it.
        if candidates[best.candidate_index].learner is ELASTIC_NET and best.dimension == ranking.selected.dimension:
            return ranking._replace(selected=best)
        return ranking

    def _is_dependence_significant(self, candidate: Candidate, dimension: int) -> bool:
        """Return whether the held-out predictions of `candidate` at `dimension` reject independence of y and X."""
        validator = self.validator
        is_scored = self.validator.targets.is_scored_output
        predictions = [
            validator.predict_fold(result, fold, dimension)
            for fold, result in enumerate(self._get_fold_results(candidate))
        ]
        # The elastic net shrinks a spurious column toward 0 and mixes it with others, so it needs no such correction.
        is_stepwise = candidate.selects_columns and candidate.learner is not ELASTIC_NET
        folds = validator.folds[: self.fold_count]
        ranks = np.concatenate([rank_predictions(values[:, is_scored]) for values in predictions])
        outputs = validator.outputs[np.concatenate(folds)][:, is_scored]
        if (positions := validator.sample.positions) is not None:
            ranks, outputs = prewhiten_folds(ranks, outputs, [positions[fold] for fold in folds])
        p_value = compute_independence_p_value(
            predictions=ranks,
            outputs=outputs,
            validation=self._get_validation_weights(),
            searched_column_count=len(validator.columns.indices) if is_stepwise else 1,
            is_heteroscedastic=validator.targets.hazard is not None,
        )
        # Interim tests use a stricter level, so that repeated testing barely raises the type I error rate.
        return p_value <= self.options.alpha / (1 if self.fold_count == len(validator.folds) else INTERIM_ALPHA_DIVISOR)

    def _run_first_round(self) -> list[Candidate]:
        """Evaluate every candidate on the first folds, and return those that are applicable."""
        candidates = [Candidate(learner, mode) for learner in (LINEAR, NONLINEAR) for mode in self.selection_modes]
        if True in self.selection_modes and self.validator.allows_elastic_net:
            candidates.append(Candidate(ELASTIC_NET, True))
        fold_count = self._count_folds(MAX_HELD_OUT_ROWS)
        if self.validator.sample.positions is None:
            fold_count = min(fold_count, FOLDS_PER_ROUND)
        if self.is_wide:
            cheap_candidates = [candidate for candidate in candidates if candidate != Candidate(NONLINEAR, False)]
            applicable = self._evaluate_candidates(cheap_candidates, fold_count)
            if self._is_sparse_model_sufficient(applicable):
                return applicable
        return self._evaluate_candidates(candidates, fold_count)

    def _race_candidates(self, candidates: list[Candidate]) -> tuple[Candidate, int]:
        """Add folds until dependence and the ranking are decided; return the selected candidate and its dimension."""
        if not candidates:  # the survivors may not be applicable to a later fold, but this one always is
            candidates = self._evaluate_candidates([Candidate(NONLINEAR, self.selection_modes[0])], self.fold_count)
        ranking = self._apply_selection_rule(candidates)
        selected, best = candidates[ranking.selected.candidate_index], ranking.lowest_loss
        dimension = self.options.dimension
        if dimension is None and not self._is_dependence_significant(candidates[best.candidate_index], best.dimension):
            dimension, max_fold_count = 0, len(self.validator.folds)
        else:
            dimension = ranking.selected.dimension if dimension is None else dimension
            candidates = [candidates[index] for index in ranking.surviving_candidates]
            is_decided = ranking.is_decisive and len(candidates) == 1
            max_fold_count = 0 if is_decided else self._count_folds(MAX_HELD_OUT_ROWS)
        if self.fold_count >= max_fold_count:
            return selected, dimension
        fold_count = min(self.fold_count + FOLDS_PER_ROUND, max_fold_count)
        return self._race_candidates(self._evaluate_candidates(candidates, fold_count))

    def _get_response_losses(self, candidate: Candidate) -> FloatArray:
        """Return the held-out squared errors in y of `candidate`, with one row per dimension."""
        return concatenate_fold_losses([result.response_losses for result in self._get_fold_results(candidate)])

    def _try_single_column(self, selected: Candidate, dimension: int) -> tuple[Candidate, int]:
        """Return `selected` and `dimension`, unless the selection rule prefers one heavy-tailed column to them."""
        candidate = Candidate(SINGLE_COLUMN, selects_columns=False)
        training = None if self.validator.columns.is_dual else self.validator.get_training_set(None, False)
        is_preferred = (
            self.options.select is not False
            and training
            and SINGLE_COLUMN.is_applicable(training, self.options.dimension)
            and self._evaluate_candidates([candidate], self.fold_count)
            and self._apply_selection_rule([selected, candidate]).selected.candidate_index == 1
        )
        return (candidate, 1) if is_preferred else (selected, dimension)

    def _refit_selected(self, selected: Candidate, dimension: int, scores: FloatArray) -> ModelSelectionResult:
        """Refit `selected` at `dimension` on all rows, starting from a fold's model if one has the same columns."""
        training = self.validator.get_final_training_set(selected, dimension)
        if not training:
            return self._refit_selected(selected._replace(learner=NONLINEAR), dimension, scores)
        if dimension == 0:
            return ModelSelectionResult(training, None, selected, scores)
        results = [
            result
            for result in (self.results.get(selected, {}).get(fold) for fold in range(self.fold_count))
            if result and result.max_eligible_dimension >= dimension
            if np.array_equal(result.columns.indices, training.columns.indices)
        ]
        if results:
            model = results[0].models[dimension - 1]
            model = model._replace(directions=training.columns.convert_directions(model.directions, results[0].columns))
        else:
            model = selected.learner.fit_path(training, dimension)[dimension - 1]
        model = selected.learner.refit(training, model)
        return ModelSelectionResult(training, model, selected, scores)

    def _compute_scores(self, selected: Candidate) -> FloatArray:
        """Return the cross-validated R^2 of `selected` at each dimension, extended by candidates with longer paths."""
        mean_losses = np.zeros(0)
        for candidate in (selected, *self.results):
            if all(self.results[candidate].get(fold) for fold in range(self.fold_count)):
                extra_losses = self._get_response_losses(candidate)[len(mean_losses) :]
                mean_losses = np.r_[mean_losses, extra_losses @ self._get_validation_weights().normalized_weights]
        return self.validator.targets.to_scores(mean_losses)

    def compute_row_losses(self, selection: ModelSelectionResult, fold_count: int) -> FloatArray | None:
        """Return the loss of `selection` on each row of the first `fold_count` folds, if it is applicable to all."""
        previous_fold_count = self.fold_count
        is_applicable = self._evaluate_candidates([selection.candidate], fold_count)
        losses = [result.losses for result in self._get_fold_results(selection.candidate)]
        self.fold_count = previous_fold_count
        dimension = selection.model.dimension if selection.model else 0
        return concatenate_fold_losses(losses)[: dimension + 1][-1] if is_applicable else None

    def evaluate_all_folds(self, candidate: Candidate) -> dict[int, FoldResult]:
        """Evaluate `candidate` on all folds, and return the results by fold where it is applicable."""
        if len(self.validator.outputs) < FOLD_COUNT or len(self.validator.folds) < 2:
            return {}
        self._evaluate_candidates([candidate], len(self.validator.folds))
        return {fold: result for fold, result in sorted(self.results[candidate].items()) if result}

    def select_model(self) -> ModelSelectionResult:
        """Select a candidate and a dimension, and return the model refitted on all rows."""
        if len(self.validator.outputs) < FOLD_COUNT or len(self.validator.folds) < 2:
            return self._refit_selected(
                Candidate(NONLINEAR, self.selection_modes[0]), self.options.dimension or 0, np.zeros(1)
            )
        selected, dimension = self._race_candidates(self._run_first_round())
        if dimension:
            selected, dimension = self._try_single_column(selected, dimension)
        return self._refit_selected(selected, dimension, self._compute_scores(selected))
