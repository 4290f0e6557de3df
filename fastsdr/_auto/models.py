"""Models (directions with a link), their training sets, and the interface of the learners that fit them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._kernels.linear_algebra import decompose_symmetric
from .._prediction.link import Link
from .._typing import FloatArray, IntArray
from .columns import ColumnSubset, PrincipalComponents
from .elastic_net_path import ElasticNetFit
from .targets import Targets


class Model(NamedTuple):
    """Directions, and a link from the reduced predictors to the outputs."""

    directions: FloatArray  # one column per direction, as coefficients of `ColumnSubset.values`
    link: Link
    ridge: float = 0.0
    is_eligible: bool = True  # false if the last direction gained no more than noise would, even on the training rows

    @property
    def dimension(self) -> int:
        """The number of directions."""
        return int(self.directions.shape[1])

    def compute_outputs(self, values: FloatArray) -> FloatArray:
        """Predict the outputs for the rows of `values`."""
        return self.link.compute_outputs(values @ self.directions)


class TrainingSet(NamedTuple):
    """The rows and columns on which a model is fitted."""

    columns: ColumnSubset
    components: PrincipalComponents
    row_indices: IntArray
    targets: Targets
    outputs: FloatArray  # one row per entry of `row_indices`, as in `weights`
    weights: FloatArray
    shrinkage: float | None  # as requested by the caller
    sampling_fraction: float  # size relative to the data that will refine the model; scales the ridge penalty
    threads: int | None
    elastic_net: ElasticNetFit | None = None  # the fit that selected `columns`, if any

    @property
    def normalized_weights(self) -> FloatArray:
        """The weights, scaled to sum to 1."""
        return self.weights / self.weights.sum()


class Learner(NamedTuple):
    """An algorithm that fits directions jointly with a link."""

    is_applicable: Callable[[TrainingSet, int | None], bool]  # at the given dimension, or at any if None
    # Returns models of dimension 1, 2, and so on, which reach the given dimension if the rank allows.
    fit_path: Callable[[TrainingSet, int | None], list[Model]]
    refit: Callable[[TrainingSet, Model], Model]  # starts from a model fitted on other rows


def compute_principal_directions(covariance: FloatArray, expected_hessian: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the matrix that maps u to uncorrelated axes of variance 1, and the importance of each axis.

    `covariance` is that of u. An axis's importance is its fraction of the link's `expected_hessian`. The axes are
    sorted by decreasing importance.
    """
    variances, axes = decompose_symmetric(covariance, True)
    sd = np.sqrt(np.maximum(variances, 1e-10 * variances[0] + 1e-200))
    eigenvalues, rotation = decompose_symmetric((axes * sd).T @ expected_hessian @ (axes * sd), True)
    return axes / sd @ rotation, abs(eigenvalues) / (abs(eigenvalues).sum() or 1.0)
