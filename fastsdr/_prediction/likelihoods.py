"""One class for each response type. It encodes y, so that training and calibration know no response types."""

from abc import ABC, abstractmethod
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr, softmax

from .._data import CLASS_SLICES, Response
from .._kernels import mixture
from .._kernels.mixture import COMPONENT_COUNT
from .._kernels.network import allocate_float32
from .._moments.slicing import slice_response
from .._typing import Float32Array, FloatArray, IntArray
from .conditional import ClassModel, ConditionalModel, ConditionalNetwork, NumericModel
from .decoders import ClassDecoder, choose_origin, number_by_first_appearance
from .latent_scale import LatentScale, RankIntervals
from .reducer import SINGLE_DRAW

LOGISTIC_SCALE = 3**0.5 / np.pi  # of a logistic distribution with variance 1
TAIL_OFFSET, TAIL_LOGIT = 2.0, -2.0  # initial location and logit of a tail component, relative to the central one


class ReducedRows(NamedTuple):
    """Rows of reduced predictors and outlier indicators, with one response."""

    inputs: FloatArray
    y: Response
    weights: FloatArray

    def take(self, indices: IntArray | NDArray[np.bool_]) -> Self:
        """Return the rows at `indices`."""
        return type(self)(self.inputs[indices], self.y.take(indices), self.weights[indices])


class HeldOutLoss(NamedTuple):
    """Mean squared errors on held-out rows, of the model and of their mean; for numbers, relative to the latter."""

    model: float
    baseline: float


class Likelihood(ABC):
    """The distribution of a response as a function of the outputs of a network."""

    softmax_range: IntArray  # as in `ConditionalNetwork`
    is_categorical: bool

    @abstractmethod
    def encode_targets(self, y: Response) -> FloatArray:
        """Return the two columns of `Observations.targets` for `y`."""

    @abstractmethod
    def encode_observed(self, y: Response) -> FloatArray:
        """Return the columns whose conditional means `compute_expectations` gives."""

    @abstractmethod
    def initialize_linear_weights(self, design: FloatArray, targets: FloatArray, weights: FloatArray) -> FloatArray:
        """Return a first map from `design`, whose last column is 1, to the outputs."""

    @abstractmethod
    def get_dispersion_map(self, log_dispersion: float) -> tuple[FloatArray, FloatArray]:
        """Return the factor and the offset for each output that make the distribution less certain by that amount."""

    @abstractmethod
    def compute_dispersion_gradients(self, outputs: Float32Array, targets: FloatArray) -> FloatArray:
        """Return the derivative of each row's negative log-likelihood in the log dispersion. `outputs` has logits."""

    @abstractmethod
    def make_model(self, network: ConditionalNetwork, rows: ReducedRows) -> ConditionalModel:
        """Return the model for `network`, which was trained on `rows`."""

    def compute_held_out_loss(self, models: list[ConditionalModel], folds: list[ReducedRows]) -> HeldOutLoss:
        """Return the squared errors of each of `models` on its fold."""
        observed = np.concatenate([self.encode_observed(rows.y) for rows in folds])
        predicted = np.concatenate(
            [model.compute_expectations(rows.inputs, SINGLE_DRAW) for model, rows in zip(models, folds)]
        )
        weights = np.concatenate([rows.weights for rows in folds])
        weights /= weights.sum()
        size = np.ptp(observed) or 1.0  # keeps the squares finite in any units
        loss, baseline = (
            weights @ (((observed - mean) / size) ** 2).sum(axis=1) for mean in (predicted, weights @ observed)
        )
        unit = 1.0 if self.is_categorical else baseline or 1.0
        return HeldOutLoss(float(loss / unit), float(baseline / unit))


class IntervalLikelihood(Likelihood):
    """The latent score of a numeric y lies in the interval of its rank."""

    softmax_range = np.array([[2 * COMPONENT_COUNT, 3 * COMPONENT_COUNT]])
    is_categorical = False

    def __init__(self, y: Response, weights: FloatArray) -> None:
        self.origin = choose_origin(y)
        values = y.to_numeric(self.origin)
        intervals = RankIntervals.from_response(values, weights)
        self.intervals = intervals.add_value_offsets()
        self.scale = LatentScale.from_intervals(intervals)
        self.mean = float(values @ (weights / weights.sum()))

    def encode_targets(self, y: Response) -> FloatArray:
        """Return the lower and upper latent score of each row."""
        return self.intervals.get_intervals(y.to_numeric(self.origin))

    def encode_observed(self, y: Response) -> FloatArray:
        """Return y minus its origin."""
        return y.to_numeric(self.origin)[:, None]

    def initialize_linear_weights(self, design: FloatArray, targets: FloatArray, weights: FloatArray) -> FloatArray:
        """Center one component on the least-squares fit to the expected scores, with a wide one in each tail.

        A narrow component gets no gradient from distant rows. Rare extreme values of y would then remain unexplained,
        and marginal matching would attribute them to the rows with extreme inputs.
        """
        densities = np.exp(-(targets**2) / 2) / np.sqrt(2 * np.pi)
        scores = -np.diff(densities)[:, 0] / np.maximum(np.diff(ndtr(targets))[:, 0], 1e-300)
        scores = scores.clip(targets[:, 0], np.minimum(targets[:, 1], abs(targets[:, 0]) + 1))  # for the far tail
        weighted = design.T * weights
        coefficients = np.linalg.solve(weighted @ design + np.eye(len(weighted)), weighted @ scores)
        fitted = design @ coefficients
        variances = np.array([1 - fitted**2, (scores - fitted) ** 2]) @ weights / weights.sum()
        sd = np.sqrt(variances.max())  # The first counts the variance within the intervals too.
        matrix = np.zeros((len(coefficients), mixture.OUTPUT_COUNT))
        matrix[:, :COMPONENT_COUNT] = coefficients[:, None]
        locations, log_scales, logits = matrix[-1].reshape(3, COMPONENT_COUNT)
        locations += TAIL_OFFSET * np.array([-1, 0, 1])
        log_scales[:] = np.log(LOGISTIC_SCALE * np.array([1, sd, 1]) + 1e-3)
        logits[[0, 2]] = TAIL_LOGIT
        return matrix

    def get_dispersion_map(self, log_dispersion: float) -> tuple[FloatArray, FloatArray]:
        """Add `log_dispersion` to the log scales."""
        return np.ones(mixture.OUTPUT_COUNT), np.repeat([0.0, log_dispersion, 0.0], COMPONENT_COUNT)

    def compute_dispersion_gradients(self, outputs: Float32Array, targets: FloatArray) -> FloatArray:
        """Return the sum of the gradients in the log scales."""
        errors = self._compute_errors(outputs, targets)
        return errors[COMPONENT_COUNT : 2 * COMPONENT_COUNT].sum(axis=0, dtype=np.float64)

    def _compute_errors(self, outputs: Float32Array, targets: FloatArray) -> Float32Array:
        """Return the gradients of the negative log-likelihoods in `outputs`, with one column per row."""
        errors = allocate_float32(mixture.OUTPUT_COUNT, len(outputs))
        scratch = allocate_float32(mixture.SCRATCH_ROW_COUNT, len(outputs))
        mixture.compute_mixture_errors(outputs.T.copy(), np.ascontiguousarray(targets.T, np.float32), errors, scratch)
        return errors

    def make_model(self, network: ConditionalNetwork, rows: ReducedRows) -> NumericModel:
        """Return the model whose average distribution over `rows` is the empirical distribution of y."""
        scale = self.scale.match_marginal(network.compute_outputs(rows.inputs), rows.weights)
        return NumericModel(network, scale, self.origin, self.mean)


class ClassLikelihood(Likelihood):
    """The class has a softmax distribution. Outputs are in order of first appearance, whatever the labels are."""

    is_categorical = True

    def __init__(self, y: Response, weights: FloatArray) -> None:
        self.slicing = slice_response(y, weights, CLASS_SLICES)
        assert self.slicing.classes is not None
        labels = self.slicing.assign_slices((y,))
        output_indices = np.empty(self.slicing.size, np.int64)
        output_indices[labels] = number_by_first_appearance(labels)
        self.decoder = ClassDecoder(self.slicing.classes, output_indices)
        self.softmax_range = np.array([[0, self.slicing.size]])
        self.proportions = np.bincount(output_indices[labels], weights) / weights.sum()

    def encode_targets(self, y: Response) -> FloatArray:
        """Return the output index of each row's class, twice."""
        return np.repeat(self.decoder.output_indices[self.slicing.assign_slices((y,)), None], 2, axis=1) + 0.0

    def encode_observed(self, y: Response) -> FloatArray:
        """Return the indicators of the classes."""
        return np.equal.outer(self.slicing.assign_slices((y,)), np.arange(self.slicing.size)) + 0.0

    def initialize_linear_weights(self, design: FloatArray, targets: FloatArray, weights: FloatArray) -> FloatArray:
        """Predict the proportions of the classes."""
        matrix = np.zeros((design.shape[1], self.slicing.size))
        matrix[-1] = np.log(self.proportions)
        return matrix

    def get_dispersion_map(self, log_dispersion: float) -> tuple[FloatArray, FloatArray]:
        """Divide the logits by the temperature exp(`log_dispersion`), about those of the class proportions."""
        factor = np.exp(-log_dispersion)
        return np.full(self.slicing.size, factor), (1 - factor) * np.log(self.proportions)

    def compute_dispersion_gradients(self, outputs: Float32Array, targets: FloatArray) -> FloatArray:
        """Return the observed class's centered logit minus the expected one."""
        centered = outputs - np.log(self.proportions)
        observed = centered[np.arange(len(targets)), targets[:, 0].astype(np.int64)]
        return observed - (softmax(outputs, axis=1) * centered).sum(axis=1)

    def make_model(self, network: ConditionalNetwork, rows: ReducedRows) -> ClassModel:
        """Return the model of the classes."""
        return ClassModel(network, self.decoder)
