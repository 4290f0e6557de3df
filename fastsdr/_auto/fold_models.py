"""The search's model without each fold, in terms of all columns of the sample."""

from typing import NamedTuple

import numpy as np

from .._parallel import map_parallel
from .._prediction.link import Link
from .._typing import FloatArray, IntArray
from .columns import ColumnSubset
from .cross_validation import CrossValidator, FoldResult
from .model_selection import concatenate_fold_losses
from .pipeline import AutoFitState


class FoldModel(NamedTuple):
    """The directions and the link that were fitted without one fold."""

    directions: FloatArray  # one row per column of the sample
    link: Link


def _extract_models(validator: CrossValidator, results: dict[int, FoldResult]) -> dict[int, FoldModel]:
    """Return the model of each fold in `results`, at the dimension of lowest loss.

    That can exceed the reported dimension: a direction too weak to report still shows that its variables matter.
    """
    if not results:
        return {}
    weights = validator.get_validation_weights(list(results)).normalized_weights
    losses = concatenate_fold_losses([result.losses for result in results.values()]) @ weights
    dimension = 1 + int(losses[1:].argmin())
    models = {}
    for fold, result in results.items():
        model = result.models[:dimension][-1]
        directions = np.zeros((len(validator.sample.sd), model.dimension))
        directions[result.columns.indices] = result.columns.to_column_directions(model.directions)
        models[fold] = FoldModel(directions, model.link)
    return models


def fit_fold_models(state: AutoFitState) -> dict[int, FoldModel]:
    """Return the selected candidate's model for each fold; no models if the search found no direction."""
    results = state.selector.evaluate_all_folds(state.selection.candidate) if state.selection.model else {}
    return _extract_models(state.selector.validator, results)


def refit_fold_models(state: AutoFitState, dropped_indices: IntArray) -> dict[int, FoldModel]:
    """Return the selected candidate's model for each fold where it applies, without the columns `dropped_indices`.

    At least one other column must vary.
    """
    original = state.selector.validator
    is_kept = ~np.isin(np.arange(len(original.sample.sd)), dropped_indices)
    sample = original.sample.mask_columns(is_kept)
    columns = ColumnSubset.from_sample(sample, original.n, original.options, original.threads)
    if not columns.needs_truncation:
        _ = columns.gram  # shared by the folds
    validator = CrossValidator(sample, original.n, columns, original.options, threads=1)
    results = map_parallel(
        lambda fold: validator.evaluate_fold(state.selection.candidate, fold),
        range(len(validator.folds)),
        original.threads,
    )
    return _extract_models(validator, {fold: result for fold, result in enumerate(results) if result})
