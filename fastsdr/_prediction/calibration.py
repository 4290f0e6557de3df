"""Raise the dispersion of a conditional model by as much as held-out rows show that it is too certain."""

from typing import NamedTuple

import numpy as np

from .._kernels.network import Layers
from .._typing import FloatArray
from .censored_likelihood import CensoredLikelihood, TemperedLikelihood
from .conditional import ConditionalModel, ConditionalNetwork
from .likelihoods import HeldOutLoss, Likelihood, ReducedRows
from .network import to_padded_float32

TEMPERING_MARGIN_SE = 2.0  # Standard errors by which tempering must raise the held-out likelihood.
OVERFITTED_OPTIMISM = 0.5  # Above this log dispersion, the training rows do not represent new ones.
_LOG_DISPERSIONS = np.linspace(-1, 3, 9)  # The grid in which calibration searches.


class Fold(NamedTuple):
    """A split of the search sample. Its reduced predictors come from a search that did not see `held_out`."""

    training: ReducedRows
    held_out: ReducedRows
    in_sample_inputs: FloatArray  # of the held-out rows, from the final directions


def _estimate_log_dispersion(
    likelihood: Likelihood, logits: FloatArray, targets: FloatArray, weights: FloatArray
) -> float:
    """Return the log dispersion that maximizes the likelihood of `targets` under the outputs `logits`."""
    gradients = []
    for log_dispersion in _LOG_DISPERSIONS:
        factors, offsets = likelihood.get_dispersion_map(log_dispersion)
        outputs = (logits * factors + offsets).astype(np.float32)
        gradients.append(likelihood.compute_dispersion_gradients(outputs, targets) @ weights)
        if gradients[-1] > 0:
            break
    if len(gradients) == 1 or gradients[-1] <= 0:
        return float(_LOG_DISPERSIONS[len(gradients) - 1])
    return float(np.interp(0, gradients[-2:], _LOG_DISPERSIONS[len(gradients) - 2 : len(gradients)]))


def _estimate_optimism(
    likelihood: Likelihood, network: ConditionalNetwork, folds: list[Fold], fold_networks: list[ConditionalNetwork]
) -> float:
    """Return the log dispersion that the held-out rows need when unseen, beyond what they need in `network`.

    Both estimates use the same rows, so most of their sampling error cancels.
    """
    targets = np.concatenate([likelihood.encode_targets(fold.held_out.y) for fold in folds])
    weights = np.concatenate([fold.held_out.weights for fold in folds])
    unseen = [each.compute_outputs(fold.held_out.inputs, False) for each, fold in zip(fold_networks, folds)]
    seen = [network.compute_outputs(fold.in_sample_inputs, False) for fold in folds]
    held_out, in_sample = (
        _estimate_log_dispersion(likelihood, np.concatenate(logits, dtype=float), targets, weights)
        for logits in (unseen, seen)
    )
    return max(held_out - max(in_sample, 0.0 if likelihood.is_categorical else -np.inf), 0.0)


def _add_dispersion(likelihood: Likelihood, network: ConditionalNetwork, log_dispersion: float) -> ConditionalNetwork:
    """Return `network` with the dispersion map folded into its output weights."""
    factors, offsets = likelihood.get_dispersion_map(log_dispersion)
    first, second, last, linear = (to_padded_float32(matrix, *matrix.shape) for matrix in network.layers)
    last[:, : len(factors)] *= factors
    linear[:, : len(factors)] *= factors
    linear[-1, : len(offsets)] += offsets
    return network._replace(layers=Layers(first, second, last, linear))


def _make_fold_models(
    likelihood: Likelihood, networks: list[ConditionalNetwork], log_dispersion: float, matched_rows: list[ReducedRows]
) -> list[ConditionalModel]:
    """Return the model of each of `networks` with `log_dispersion`, matched to the marginal of its `matched_rows`."""
    return [
        likelihood.make_model(_add_dispersion(likelihood, network, log_dispersion), rows)
        for network, rows in zip(networks, matched_rows)
    ]


def _temper_fold_models(
    likelihood: TemperedLikelihood, network: ConditionalNetwork, folds: list[Fold], networks: list[ConditionalNetwork]
) -> tuple[float, list[ConditionalModel]]:
    """Return the log dispersion and the folds' models, tempered further while they are worse than Kaplan-Meier's."""
    optimism = _estimate_optimism(likelihood, network, folds, networks)
    for log_dispersion in (optimism, *_LOG_DISPERSIONS[optimism < _LOG_DISPERSIONS]):
        models = _make_fold_models(likelihood, networks, log_dispersion, [fold.training for fold in folds])
        loss = likelihood.compute_held_out_loss(models, [fold.held_out for fold in folds])
        if loss.model <= loss.baseline:
            break
    return log_dispersion, models


def _is_significantly_better(
    likelihood: CensoredLikelihood,
    models: list[ConditionalModel],
    others: list[ConditionalModel],
    folds: list[ReducedRows],
) -> bool:
    """Return whether `models` give their held-out `folds` a significantly higher likelihood than `others` do."""
    ratios, other_ratios = (
        np.concatenate(list(map(likelihood.compute_log_ratios, each, folds))) for each in (models, others)
    )
    gains, weights = ratios - other_ratios, np.concatenate([rows.weights for rows in folds])
    deviations = gains - np.average(gains, weights=weights)
    return bool(gains @ weights > TEMPERING_MARGIN_SE * np.linalg.norm(weights * deviations))


def calibrate_network(
    likelihood: Likelihood,
    network: ConditionalNetwork,
    rows: ReducedRows,
    folds: list[Fold],
    fold_networks: list[ConditionalNetwork],
    fold_fraction: float,
) -> tuple[ConditionalModel, HeldOutLoss]:
    """Return the calibrated model for `network`, which was trained on `rows`, and the loss of the folds' models."""
    log_dispersion = _estimate_optimism(likelihood, network, folds, fold_networks)
    held_out, matched_rows = [fold.held_out for fold in folds], [fold.training for fold in folds]
    # Overfitted reduced predictors vary more than those of new rows, so matching on them undoes the dispersion.
    is_overfitted = log_dispersion > OVERFITTED_OPTIMISM
    if is_overfitted and rows.y.events is None:
        unseen = np.concatenate([each.inputs for each in held_out])
        seen = np.concatenate([fold.in_sample_inputs for fold in folds])
        factors = np.minimum((unseen.std(axis=0) + 1e-12) / (seen.std(axis=0) + 1e-12), 1)
        rows, *matched_rows = (each._replace(inputs=each.inputs * factors) for each in (rows, *matched_rows))
    models = _make_fold_models(likelihood, fold_networks, log_dispersion, matched_rows)
    if is_overfitted and rows.y.events is not None:
        tempered = TemperedLikelihood(rows.y, rows.weights)
        log_temperature, tempered_models = _temper_fold_models(tempered, network, folds, fold_networks)
        if _is_significantly_better(tempered, tempered_models, models, held_out):
            likelihood, log_dispersion, models = tempered, log_temperature, tempered_models
    network = _add_dispersion(likelihood, network, np.log1p(fold_fraction * np.expm1(log_dispersion)))
    return likelihood.make_model(network, rows), likelihood.compute_held_out_loss(models, held_out)
