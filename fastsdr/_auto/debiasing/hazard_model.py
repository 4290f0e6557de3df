"""A hazard regression on a series in the reduced predictors, linearized in the directions, for censored y.

Least squares on a transformation of a censored time would need a model of the censoring. The likelihood needs none.
"""

from functools import cached_property
from math import ceil
from typing import NamedTuple

import numpy as np

from ..._prediction.hazard import HazardLoss
from ..._typing import FloatArray
from ..conventions import RANK_TOLERANCE
from ..hazard_regression import HazardRegression, minimize_loss
from .rows import Chunk, Rows
from .sandwich import MIN_DEGREES_OF_FREEDOM, NoIntervalError, count_degrees_of_freedom
from .series import MAX_TERM_COUNT, Series, compute_size_penalty, make_nested_bases

# The prior precision of the log hazard ratio per standard deviation of a column. It is negligible relative to the data,
# except for a level without events, whose coefficient it keeps finite.
PRIOR_PRECISION = 0.1


class HazardDesign(NamedTuple):
    """The columns of a `HazardRegression`, as functions of the standardized X."""

    hazard: HazardLoss
    term_count: int  # of the cosine series in time; 1 gives proportional hazards
    directions: FloatArray
    series: Series  # each function of `X @ directions` has a coefficient for each term
    linear: FloatArray  # each column of `X @ linear` has a proportional effect
    complement: FloatArray  # the directions take a step along these columns
    link: Series | None = None  # one function per term, at which the step is linearized

    @property
    def basis(self) -> FloatArray:
        """The terms in each slice of time: cosines of its rank among the events, which are nearly orthonormal.

        They are flat at the last events. A polynomial would extrapolate its trend over the long time that those span.
        """
        fractions = self.hazard.event_fractions / self.hazard.event_fractions.sum()
        basis = np.cos(np.pi * np.outer(fractions.cumsum() - fractions / 2, np.arange(self.term_count)))
        basis[:, 1:] *= 2**0.5
        return basis

    @property
    def step_size(self) -> int:
        """The number of coefficients of the step, which are the last ones."""
        return int(self.complement.shape[1] * self.directions.shape[1]) if self.link else 0

    @property
    def slope_count(self) -> int:
        """The number of coefficients besides the intercepts."""
        return int(self.linear.shape[1]) + self.term_count * self.series.size + self.step_size

    def make_regression(self, X: FloatArray, outputs: FloatArray, weights: FloatArray) -> HazardRegression:
        """Return the regression of the rows `X`, which have the `outputs` of `hazard` and `weights`."""
        u = X @ self.directions
        blocks = [np.eye(self.term_count)[:, :, None] * self.series.evaluate(u).T[:, None, None]]
        if self.link:
            blocks.append(self.link.compute_gradients(u).T[..., None] * (X @ self.complement)[:, None, None])
        varying = np.concatenate([block.reshape(len(X), self.term_count, -1) for block in blocks], axis=2)
        exposures, events = self.hazard.compute_exposures(outputs), self.hazard.count_events(outputs)
        return HazardRegression(exposures, events, weights, X @ self.linear, varying, self.basis)


def count_events(rows: Rows) -> float:
    """Return the number of observations of `rows` that have an event."""
    assert rows.y[0].events is not None
    return float(rows.frequencies @ rows.y[0].events[rows.indices])


class HazardFit:
    """The maximum likelihood estimate of `design` on `rows`. Raises `NoIntervalError` if there are too few events."""

    def __init__(self, rows: Rows, design: HazardDesign) -> None:
        self.rows, self.design = rows, design
        event_count, slice_count = count_events(rows), len(design.basis)
        if event_count - design.slope_count <= MIN_DEGREES_OF_FREEDOM:
            raise NoIntervalError(
                f"an estimate without selection or shrinkage needs more than {event_count:,.0f} events for its"
                f" {design.slope_count:,} coefficients; use fewer columns, chosen without regard to y"
            )
        self.df = min(count_degrees_of_freedom(rows, design.slope_count), event_count - design.slope_count)
        self.variance_factor = rows.unit_count / (rows.unit_count - 1) if rows.has_clusters else 1.0
        size = slice_count + design.slope_count
        self.width = (design.term_count + 1) * size + len(design.directions)
        self.penalties = np.full(size, PRIOR_PRECISION / rows.effective_count)
        self.coefficients, self.loss, hessian = minimize_loss(
            self._compute_derivatives, self.penalties, np.zeros(size), rows.effective_count
        )
        self.inverse_hessian = np.linalg.inv(hessian)

    @property
    def criterion(self) -> float:
        """The information criterion per row."""
        return 2 * self.loss + compute_size_penalty(self.design.slope_count, self.rows)

    def _make_regression(self, chunk: Chunk) -> HazardRegression:
        """Return the regression of the rows of `chunk`."""
        outputs = self.design.hazard.encode_response(self.rows.y[0].take(chunk.indices))
        return self.design.make_regression(chunk.X, outputs, chunk.weights)

    def _compute_derivatives(self, coefficients: FloatArray) -> list[FloatArray]:
        """Return the sum of `HazardRegression.compute_derivatives` over all rows."""
        return self.rows.sum_over_chunks(
            lambda chunk: self._make_regression(chunk).compute_derivatives(coefficients), self.width
        )

    def get_link(self) -> Series:
        """Return the fitted function of the reduced predictors for each term."""
        start, size = len(self.design.basis) + self.design.linear.shape[1], self.design.series.size
        coefficients = self.coefficients[start : start + self.design.term_count * size]
        return self.design.series.combine(coefficients.reshape(self.design.term_count, size).T)

    def compute_influence(self, chunk: Chunk) -> FloatArray:
        """Return the influence of each unit of `chunk` on the coefficients, corrected for the leverage of its rows.

        The correction is that of HC2 for a linear link, and of HC3 for any other, whose design depends on y.
        """
        regression = self._make_regression(chunk)
        expected = regression.compute_expected_events(self.coefficients)
        gradients = regression.compute_row_gradients(expected)
        leverages = np.einsum("ij,ij->i", gradients @ self.inverse_hessian, gradients) / (expected.sum(axis=1) + 1e-300)
        remainders = np.maximum(1 - leverages * chunk.weights / chunk.frequencies, RANK_TOLERANCE)
        exponent = 1.0 if self.design.term_count * self.design.series.size > 1 else 0.5
        residuals = (regression.events - expected) / remainders[:, None] ** exponent
        scores = chunk.sum_by_unit(regression.compute_row_gradients(residuals * chunk.weights[:, None]))
        return scores @ self.inverse_hessian * self.variance_factor**0.5

    @cached_property
    def prior_influence(self) -> FloatArray:
        """The influence of the prior, as of one unit per coefficient. It has the variance that no event shows."""
        return np.sqrt(self.penalties / self.rows.effective_count)[:, None] * self.inverse_hessian


def select_link(rows: Rows, hazard: HazardLoss, directions: FloatArray, coefficient_count: int) -> HazardDesign:
    """Return the smallest adequate design in `X @ directions`, with its fitted link, as `fit_series` selects one."""
    fits, no_columns = list[tuple[float, HazardFit]](), directions[:, :0]
    max_size = count_events(rows) - coefficient_count
    # An interval needs a bias below its standard error, so the series has more terms than prediction would choose.
    max_term_count = min(ceil(count_events(rows) ** (1 / 3)), (len(hazard.basis) + 1) // 2)
    for term_count in dict.fromkeys([1, max_term_count]):
        criteria = list[float]()
        for series in make_nested_bases(rows, directions, max_size / term_count):
            if criteria and term_count * series.size > MAX_TERM_COUNT:
                break
            fit = HazardFit(rows, HazardDesign(hazard, term_count, directions, series, no_columns, no_columns))
            criteria.append(fit.criterion)
            fits.append((criteria[-1], fit))
            if len(criteria) - np.argmin(criteria) > 3:  # a symmetric link gains nothing from the odd degrees
                break
    threshold = min(criterion for criterion, _ in fits) + compute_size_penalty(coefficient_count, rows)
    # With proportional hazards, a linear function of several directions is a function of one.
    is_identified = [fit.design.slope_count > directions.shape[1] or directions.shape[1] == 1 for _, fit in fits]
    adequate = [fit for (criterion, fit), flag in zip(fits, is_identified) if criterion <= threshold and flag]
    fit = min(adequate or [min(fits, key=lambda pair: pair[0])[1]], key=lambda fit: fit.design.slope_count)
    return fit.design._replace(link=fit.get_link())


class HazardLinearization:
    """The likelihood estimate of a step from the orthonormal whitened `directions`, for `estimate_loadings`.

    The link is selected on `sample_rows`.
    """

    def __init__(
        self, rows: Rows, sample_rows: Rows, hazard: HazardLoss, whitener: FloatArray, directions: FloatArray
    ) -> None:
        rank, dimension = directions.shape
        self.rows, self.directions = rows, directions
        self.complement = np.linalg.qr(directions, "complete").Q[:, dimension:]
        self.column_complement = whitener @ self.complement
        design = select_link(sample_rows, hazard, whitener @ directions, (rank - dimension) * dimension)
        self.fit = HazardFit(rows, design._replace(complement=self.column_complement))
        self.width, self.df = self.fit.width + len(whitener) * dimension, self.fit.df
        self._step_indices = slice(len(self.fit.coefficients) - self.fit.design.step_size, None)
        self.step = self._extract_steps(self.fit.coefficients[None])[0].T

    def _extract_steps(self, coefficients: FloatArray) -> FloatArray:
        """Return the transposed step in each row of `coefficients`."""
        shape = len(coefficients), self.directions.shape[1], self.complement.shape[1]
        return coefficients[:, self._step_indices].reshape(shape)

    @property
    def signal_fraction(self) -> float:
        """The fraction of the step's Wald statistic that exceeds what noise alone would give."""
        step, indices = self.fit.coefficients[self._step_indices], self._step_indices
        statistic = step @ np.linalg.solve(self.fit.inverse_hessian[indices, indices], step) * self.rows.effective_count
        return float(1 - len(step) / statistic) if statistic > len(step) else 0.0

    def compute_shrunk_directions(self) -> FloatArray:
        """Return orthonormal directions after `signal_fraction` of the step."""
        U, _, Vh = np.linalg.svd(self.directions + self.signal_fraction * self.complement @ self.step, False)
        return np.asarray(U @ Vh)

    def compute_step_influence(self, chunk: Chunk) -> FloatArray:
        """Return the influence of each unit of `chunk` on `step.T`."""
        return self._extract_steps(self.fit.compute_influence(chunk))

    def get_prior_influence(self) -> FloatArray:
        """Return the part of `HazardFit.prior_influence` that is on `step.T`."""
        return self._extract_steps(self.fit.prior_influence)
