"""Merging of slice moments, without another pass over the rows."""

from typing import NamedTuple

import numpy as np

from .._jit import empty, kernel
from .._typing import IndexVector, MutableMatrix, MutableMatrixStack, MutableVector, Vector
from .moments import SliceMoments
from .rows import ColumnScaler, compute_binary_scale


class RunningMoments(NamedTuple):
    """A mutable `SliceMoments`, which `add_moments` updates in place."""

    scaler: ColumnScaler
    row_counts: MutableVector
    weights: MutableVector
    weight_norms: MutableVector
    means: MutableMatrix
    covariances: MutableMatrixStack


class SliceTransfers(NamedTuple):
    """Transfer i adds `fractions[i]` of the slice `source_indices[i]` to the slice `target_indices[i]`."""

    target_indices: IndexVector
    source_indices: IndexVector
    fractions: Vector


@kernel
def combine_scalers(primary: ColumnScaler, secondary: ColumnScaler) -> ColumnScaler:
    """Return a scaler with the shift of `primary`, and a scale that suits both scalers and their shifts' distance."""
    scale = empty(len(primary.scale))
    for j in range(len(scale)):
        shift_distance = abs(primary.shift[j] - secondary.shift[j])
        scale[j] = compute_binary_scale(max(max(shift_distance, 1 / primary.scale[j]), 1 / secondary.scale[j]))
    return ColumnScaler(primary.shift, scale)


@kernel
def add_moments(source: SliceMoments, transfers: SliceTransfers, target: RunningMoments) -> None:
    """Add the slices of `source` to those of `target`, in place, as listed in `transfers`.

    This is the pairwise update of Chan, Golub and LeVeque (1979).
    """
    p = len(target.scaler.scale)
    scale_ratio = empty(p)
    shift = empty(p)
    mean_difference = empty(p)
    for j in range(p):
        scale_ratio[j] = target.scaler.scale[j] / source.scaler.scale[j]
        shift[j] = (source.scaler.shift[j] - target.scaler.shift[j]) * target.scaler.scale[j]
    total_weight = 0.0
    for target_index in range(len(target.weights)):
        total_weight += target.weights[target_index]
    for transfer in range(len(transfers.fractions)):
        target_index = transfers.target_indices[transfer]
        source_index = transfers.source_indices[transfer]
        fraction = transfers.fractions[transfer]
        weight = fraction * source.weights[source_index]
        if weight == 0:
            continue
        previous_weight = target.weights[target_index]
        merged_weight = previous_weight + weight
        total_weight += weight
        target.weights[target_index] = merged_weight
        target.row_counts[target_index] += fraction * source.row_counts[source_index]
        target.weight_norms[target_index] = np.hypot(
            target.weight_norms[target_index], np.sqrt(fraction) * source.weight_norms[source_index]
        )
        for j in range(p):
            mean_difference[j] = (
                shift[j] + source.means[source_index, j] * scale_ratio[j] - target.means[target_index, j]
            )
            target.means[target_index, j] += mean_difference[j] * (weight / merged_weight)

        target_covariance = target.covariances[min(target_index, len(target.covariances) - 1)]
        source_covariance = source.covariances[min(source_index, len(source.covariances) - 1)]
        source_fraction = weight / (merged_weight if len(target.covariances) > 1 else total_weight)
        target_fraction = 1 - source_fraction
        between_factor = source_fraction * previous_weight / merged_weight
        for i in range(p):
            covariance_factor = source_fraction * scale_ratio[i]
            difference_factor = between_factor * mean_difference[i]
            for j in range(p):
                target_covariance[i, j] = (
                    target_fraction * target_covariance[i, j]
                    + covariance_factor * scale_ratio[j] * source_covariance[i, j]
                    + difference_factor * mean_difference[j]
                )
