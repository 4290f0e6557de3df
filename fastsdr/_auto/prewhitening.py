"""Remove the autocorrelation of serially dependent held-out rows before they are tested (Cochrane-Orcutt)."""

import numpy as np

from .._typing import FloatArray, IntArray


def prewhiten_folds(
    predictions: FloatArray, outputs: FloatArray, fold_positions: list[IntArray]
) -> tuple[FloatArray, FloatArray]:
    """Return `predictions` and `outputs` without the AR(1) component of `outputs`, and centered in each fold.

    Both arrays hold the rows of consecutive folds, whose indices in the series are `fold_positions`. The first row of
    each fold becomes 0. A common filter keeps independent series independent and preserves a linear relation, and the
    filtered rows are nearly uncorrelated, so a test on them has a valid level and more power than one on a few blocks.
    """
    starts = np.cumsum([0, *map(len, fold_positions)])
    fold_rows = [start + np.argsort(positions) for start, positions in zip(starts, fold_positions)]
    centered = outputs - outputs.mean(axis=0)
    autocovariances = sum((centered[rows[1:]] * centered[rows[:-1]]).sum(axis=0) for rows in fold_rows)
    variances = sum(np.square(centered[rows[:-1]]).sum(axis=0) for rows in fold_rows)
    coefficients = np.clip(autocovariances / (variances + 1e-300), 0, 1)

    def apply_filter(values: FloatArray) -> FloatArray:
        """Return the centered innovations of `values` in each fold."""
        filtered = np.zeros(values.shape)
        for rows in fold_rows:
            if len(rows) > 1:
                innovations = values[rows[1:]] - coefficients * values[rows[:-1]]
                filtered[rows[1:]] = innovations - innovations.mean(axis=0)
        return filtered

    return apply_filter(predictions), apply_filter(outputs)
