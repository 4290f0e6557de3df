"""Compare the model selected with splines to the one selected without them, on the same held-out rows."""

import numpy as np

from .columns import ColumnSubset
from .cross_validation import CrossValidator
from .model_selection import ModelSelectionResult, ModelSelector
from .selection_rule import CANDIDATE_MARGIN_SE


def select_without_splines(
    selector: ModelSelector, selection: ModelSelectionResult
) -> tuple[ModelSelector, ModelSelectionResult] | None:
    """Repeat the search of `selector` with linear terms only; return it unless `selection` predicts better.

    Return None too if there are no splines, or if the linear terms have too low a rank for the requested dimension.
    """
    validator = selector.validator
    sample, options = validator.sample, validator.options
    is_linear = np.arange(len(sample.sd)) < sample.schema.basis_start
    if is_linear.all() or not selector.fold_count:
        return None
    sample = sample.mask_columns(is_linear)
    columns = ColumnSubset.from_sample(sample, validator.n, options, validator.threads)
    if columns.rank < (options.dimension or 1):
        return None
    linear_validator = CrossValidator(sample, validator.n, columns, options, validator.threads)
    linear_selector = ModelSelector(linear_validator, selector.report_progress)
    linear_selection = linear_selector.select_model()

    fold_count = max(selector.fold_count, linear_selector.fold_count)
    spline_losses = selector.compute_row_losses(selection, fold_count)
    linear_losses = linear_selector.compute_row_losses(linear_selection, fold_count)
    if spline_losses is None or linear_losses is None:
        return None
    validation = validator.get_validation_weights(range(fold_count))
    if validation.is_gain_significant(linear_losses - spline_losses, CANDIDATE_MARGIN_SE):
        return None
    return linear_selector, linear_selection
