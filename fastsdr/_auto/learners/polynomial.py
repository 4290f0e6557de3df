"""The polynomial learner: add one direction at a time from moment-based proposals, and optimize all jointly.

It is not regularized, so it suits few directions and many rows, where it is fast and statistically efficient. Gains on
the training rows only guide and stop the search; held-out rows determine the dimension.
"""

import numpy as np

from ..._decomposition.whitening import standardize_in_place
from ..._kernels.lbfgs import orthonormalize_rows, project_out
from ..._prediction.polynomial import PolynomialLink
from ..._typing import FloatArray
from ..models import Model, TrainingSet
from ..selection_rule import ELIMINATION_MARGIN_SE, MIN_RELATIVE_GAIN, ValidationWeights, compute_effective_sample_size
from ..stepwise_selection import MAX_SELECTED_COLUMNS
from .initial_directions import InverseMoments, compute_inverse_moments, propose_directions
from .polynomial_regression import (
    MAX_DEGREES,
    PARAMETER_PENALTY,
    VARIANCE_FLOOR,
    PolynomialFit,
    PolynomialRegression,
)

MAX_DIMENSION = len(MAX_DEGREES)  # maximum number of directions
MAX_TARGET_COUNT = 8  # maximum number of scored outputs, because the cost grows with each
MIN_ROWS_PER_RANK = 32  # with fewer rows, the directions need regularization
SCREENING_DEGREE = 4  # degree limit for comparing proposals, unless the current fit has a higher degree
MAX_REFINED_PROPOSALS = 2  # maximum number of proposals optimized for each new direction
PROPOSAL_SEARCH_DF = 3  # degrees of freedom charged for choosing among the proposals
AUXILIARY_EXTRA_DEGREES = 2  # by how much the degree of an auxiliary output may exceed that of the objective
MIN_REFINE_GAIN_RATIO = 0.5  # minimum initial gain of the second proposal, relative to the null gain threshold


def _compute_gain(regression: PolynomialRegression, base: PolynomialFit, extended: PolynomialFit) -> float:
    """Return n times the decrease in loss from `base` to `extended`."""
    return regression.n * (base.loss - extended.loss)


def _compute_null_gain_threshold(
    regression: PolynomialRegression, base: PolynomialFit, extended: PolynomialFit
) -> float:
    """Return an approximate upper bound on the training gain of `extended` if its new direction is noise."""
    k, r = extended.directions.shape
    return (
        regression.variance_inflation
        * PARAMETER_PENALTY
        * (max(extended.parameter_count - base.parameter_count, r - k + 1) + PROPOSAL_SEARCH_DF)
    )


def _is_gain_significant(regression: PolynomialRegression, base: PolynomialFit, extended: PolynomialFit) -> bool:
    """Return whether the gain from `base` to `extended` exceeds the null threshold."""
    return _compute_gain(regression, base, extended) > _compute_null_gain_threshold(regression, base, extended)


def _fit_proposals(
    regression: PolynomialRegression, inverse_moments: InverseMoments, base: PolynomialFit
) -> list[PolynomialFit]:
    """Return `base` extended by each proposed direction, sorted by the information criterion."""
    residuals = regression.compute_derivatives(base)[0] * np.sqrt(base.precision)[:, None]
    vectors = [
        vector for vector in propose_directions(regression, inverse_moments, base.directions, residuals) if vector.any()
    ]
    if not vectors:
        complement = project_out(np.eye(base.directions.shape[1]), base.directions)
        vectors.append(orthonormalize_rows(complement[[complement.diagonal().argmax()]])[0])
    degree = max(base.degree, SCREENING_DEGREE)
    return sorted(
        (regression.fit(np.vstack([base.directions, vector]), degree) for vector in vectors),
        key=regression.compute_information_criterion,
    )


def _add_direction(
    regression: PolynomialRegression, proposals: list[PolynomialFit], base: PolynomialFit, is_required: bool
) -> tuple[PolynomialFit, bool]:
    """Return the best of the optimized `proposals`, and whether its gain over `base` exceeds the null threshold.

    Unless `is_required`, the optimization stops early when it cannot reach that threshold.
    """
    rejected = list[PolynomialFit]()
    for fit in proposals[:MAX_REFINED_PROPOSALS]:
        gain = _compute_gain(regression, base, fit)
        null_threshold = _compute_null_gain_threshold(regression, base, fit)
        if rejected and gain < MIN_REFINE_GAIN_RATIO * null_threshold:
            break
        fit = regression.refine(
            fit,
            np.inf if is_required else regression.compute_information_criterion(fit) + gain - null_threshold,
            MIN_RELATIVE_GAIN,
        )
        if _is_gain_significant(regression, base, fit):
            return fit, True
        rejected.append(fit)
    return min(rejected, key=regression.compute_information_criterion), False


class _PolynomialProblem:
    """The whitened regression problems of a training set.

    `regression` determines the directions. `auxiliary_regression` fits the remaining outputs on those directions.
    """

    def __init__(self, training: TrainingSet) -> None:
        self.whitener = training.components.axes / np.sqrt(training.components.variances)
        z = (training.columns.take_rows(training.row_indices) @ self.whitener).T
        outputs = training.outputs.T.copy()
        self.low, self.high = outputs.min(axis=1), outputs.max(axis=1)
        self.is_in_objective = training.targets.is_scored_output.copy()
        for start, stop in training.targets.softmax_ranges:
            self.is_in_objective[start] &= stop - start != 2  # two classes need one indicator
        self.mean, self.sd = standardize_in_place(outputs.T, training.normalized_weights)
        self.is_auxiliary_output = ~self.is_in_objective
        self.regression = PolynomialRegression(z, outputs[self.is_in_objective], training.weights)
        self.auxiliary_regression = (
            PolynomialRegression(z, outputs[self.is_auxiliary_output], training.weights)
            if self.is_auxiliary_output.any()
            else None
        )

    def make_model(self, fit: PolynomialFit) -> Model:
        """Convert `fit` to a model of the columns, fitting the auxiliary outputs on its directions."""
        fits = [(self.is_in_objective, fit)]
        if self.auxiliary_regression:
            fits.append(
                (
                    self.is_auxiliary_output,
                    self.auxiliary_regression.fit(fit.directions, fit.degree + AUXILIARY_EXTRA_DEGREES),
                )
            )
        terms = max((output_fit.basis_terms for _, output_fit in fits), key=len)
        coefficients = np.zeros((len(self.sd), len(terms)))
        precision = np.zeros(len(self.sd))
        for output_mask, output_fit in fits:
            coefficients[output_mask, : len(output_fit.basis_terms)] = (
                output_fit.coefficients * self.sd[output_mask, None]
            )
            precision[output_mask] = output_fit.precision
        coefficients[:, 0] += self.mean
        precision = np.divide(precision, self.sd**2, np.zeros(len(self.sd)), where=self.is_in_objective & (self.sd > 0))
        link = PolynomialLink(terms, coefficients, precision, self.low, self.high)
        return Model(self.whitener @ fit.directions.T, link)


def _is_applicable(training: TrainingSet, dimension: int | None) -> bool:
    """Return whether the polynomial suits the size and the outputs of `training`, and supports `dimension`."""
    return (
        not training.shrinkage
        and not training.targets.hazard  # the polynomial minimizes squared errors
        and not training.columns.is_dual
        # Only a ridge penalty keeps many spline terms smooth.
        and not (training.columns.has_spline_basis and len(training.columns.indices) > MAX_SELECTED_COLUMNS)
        and (dimension or 0) <= MAX_DIMENSION
        and training.targets.is_scored_output.sum() <= MAX_TARGET_COUNT
        and round(compute_effective_sample_size(training.weights)) >= MIN_ROWS_PER_RANK * training.components.rank
    )


def _loses_magnitudes(training: TrainingSet, models: list[Model]) -> bool:
    """Return whether the second of `models` has significantly less than half the squared error in y of the first.

    The objective holds ranks, which order the extreme values of y but lose their magnitude.
    """
    if len(models) < 2 or training.targets.is_scored_output.all():
        return False
    rows, is_raw = training.columns.take_rows(training.row_indices), ~training.targets.is_scored_output
    errors = [(model.link.compute_outputs(rows @ model.directions) - training.outputs)[:, is_raw] for model in models]
    earlier, later = ((error**2).sum(axis=1) + VARIANCE_FLOOR for error in errors)
    weights = ValidationWeights(training.normalized_weights, None)
    return weights.is_gain_significant(earlier - 2 * later, ELIMINATION_MARGIN_SE)


def try_fit_path(training: TrainingSet, dimension: int | None) -> list[Model] | None:
    """Add directions while their gain is significant, and at least until `dimension` if the rank allows.

    The path ends with the first insignificant direction. Return None if the polynomial does not suit `training`, finds
    no direction, or may have left one unfound.
    """
    if not _is_applicable(training, dimension):
        return None
    problem = _PolynomialProblem(training)
    r = training.components.rank
    regression = problem.regression
    inverse_moments = compute_inverse_moments(regression, training.targets.assign_coarse_slices(training.outputs))
    fits = [regression.fit(np.empty((0, r)))]
    significant_count = 0
    is_significant = True
    while len(fits) <= min(r, MAX_DIMENSION) and (is_significant or len(fits) <= (dimension or 0)):
        proposals = _fit_proposals(regression, inverse_moments, fits[-1])
        if len(fits) == MAX_DIMENSION and _is_gain_significant(regression, fits[-1], proposals[0]):
            return None
        fit, is_significant = _add_direction(regression, proposals, fits[-1], len(fits) <= (dimension or 1))
        fits.append(fit)
        significant_count += is_significant
    if not significant_count or (is_significant and significant_count > 2):
        return None
    eligible_count = max(significant_count, dimension or 1)
    models = [problem.make_model(fit)._replace(is_eligible=len(fit.directions) <= eligible_count) for fit in fits[1:]]
    return None if _loses_magnitudes(training, models[-2:]) else models


def _whiten_directions(training: TrainingSet, model: Model) -> FloatArray:
    """Return the directions of `model` as orthonormal rows, in the whitened coordinates of `training`."""
    variances, axes = training.components
    return orthonormalize_rows(np.ascontiguousarray(model.directions.T @ axes * np.sqrt(variances)))


def refit_model(training: TrainingSet, model: Model) -> Model:
    """Optimize the directions and the link on `training`, starting from the directions of `model`."""
    problem = _PolynomialProblem(training)
    return problem.make_model(problem.regression.refine(problem.regression.fit(_whiten_directions(training, model))))
