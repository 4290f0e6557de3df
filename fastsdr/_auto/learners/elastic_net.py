"""The elastic net learner: a linear link along sparse directions, for many columns that are individually weak."""

import numpy as np

from ..._prediction.decoders import ClassDecoder
from ..._typing import FloatArray
from ..columns import compute_stable_signs
from ..conventions import RANK_TOLERANCE
from ..models import Learner, Model, TrainingSet
from ..ranks import compute_normal_scores
from ..targets import Targets
from .linear import LinearLink


def make_regression_targets(targets: Targets, outputs: FloatArray, weights: FloatArray) -> FloatArray:
    """Return uncorrelated combinations, with variance 1, of the class indicators and the normal scores of numeric y.

    Normal scores are robust to heavy tails as ranks are, and lose no efficiency if y is normal. For censored y, the
    target is the martingale residual, because a function of it would depend on the censoring.
    """
    weights = weights / weights.sum()
    values = np.column_stack(
        [
            outputs[:, output_slice][:, targets.is_response_output[output_slice]]
            if isinstance(target.decoder, ClassDecoder) or target.hazard
            else compute_normal_scores(outputs[:, output_slice.start + (target.width > 1)], weights)
            for target, output_slice in zip(targets.per_response, targets.output_slices)
        ]
    )
    values -= weights @ values
    variances, axes = np.linalg.eigh(values.T * weights @ values)
    return values @ (axes[:, variances > RANK_TOLERANCE] / np.sqrt(variances[variances > RANK_TOLERANCE]))


def _fit_models(training: TrainingSet) -> list[Model]:
    """Return the reduced-rank approximations of `training.elastic_net`, from rank 1 to its own rank."""
    assert training.elastic_net
    coefficients, targets = training.elastic_net.coefficients, training.elastic_net.targets
    weights = training.normalized_weights
    fitted = training.columns.values[training.row_indices] @ coefficients
    fitted_means = weights @ fitted
    _, sd, axes = np.linalg.svd((fitted - fitted_means) * np.sqrt(weights)[:, None], full_matrices=False)
    rank = int((sd > 1e-6 * sd[0]).sum())
    sd, axes = sd[:rank], axes[:rank].T
    axes = axes * compute_stable_signs(coefficients @ axes)
    directions = coefficients @ axes / sd
    # Regress the outputs on the targets. A regression on the fitted values would undo the shrinkage.
    slopes = (training.outputs.T * weights @ targets @ axes).T
    models = []
    for k in range(1, rank + 1):
        intercepts = weights @ training.outputs - fitted_means @ axes[:, :k] @ slopes[:k]
        link = LinearLink.from_training_set(training, intercepts, slopes[:k] * sd[:k, None])
        models.append(Model(directions[:, :k], link))
    return models


def _is_applicable(training: TrainingSet, dimension: int | None) -> bool:
    """Return whether `training` has an elastic net fit of rank at least `dimension`."""
    return training.elastic_net is not None and (
        (dimension or 1) == 1 or len(_fit_models(training)) >= (dimension or 1)
    )


ELASTIC_NET = Learner(
    is_applicable=_is_applicable,
    fit_path=lambda training, dimension: _fit_models(training),
    refit=lambda training, model: _fit_models(training)[model.dimension - 1],
)
