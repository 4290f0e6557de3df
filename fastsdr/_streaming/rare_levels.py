"""Pool the rare factor levels of a stream. Pooling is linear in the indicators, so it needs only the moments."""

import numpy as np

from .._data import ColumnSchema, Encoding, TooFewRowsError
from .._data.encoding_statistics import EncodingStatistics
from .._decomposition.whitening import change_basis_parallel
from .._kernels.moments import SliceMoments
from .._kernels.rows import ColumnScaler


def pool_rare_levels(
    moments: SliceMoments, declared: Encoding, statistics: EncodingStatistics
) -> tuple[SliceMoments, ColumnSchema]:
    """Convert `moments` from the `declared` encoding, with one column per level, to the encoding of `statistics`.

    Return the converted moments and their schema.
    """
    try:
        pooled = statistics.to_encoding()
    except ValueError as error:
        raise TooFewRowsError(str(error)) from None
    matrix = np.zeros((len(declared.source_columns), len(pooled.source_columns)))
    matrix[~declared.is_indicator, ~pooled.is_indicator] = 1.0
    for declared_factor, pooled_factor in zip(declared.factors, pooled.factors):
        if (
            len(pooled_factor.groups) > 1
        ):  # a factor with one group is constant, and must stay exactly constant despite rounding
            levels = [level for (level,) in declared_factor.groups]
            indicators = pooled_factor.make_indicator_rows(levels, impute=False).toarray()
            matrix[declared.get_factor_slice(declared_factor), pooled.get_factor_slice(pooled_factor)] = indicators
    shift = np.where(matrix.any(axis=0), moments.scaler.shift @ matrix, 1.0)
    scale = np.ones(len(pooled.source_columns))
    scale[~pooled.is_indicator] = moments.scaler.scale[~declared.is_indicator]
    matrix = matrix * scale / moments.scaler.scale[:, None]
    means = moments.means @ matrix
    covariances = change_basis_parallel(moments.covariances, matrix)
    pooled_moments = moments._replace(scaler=ColumnScaler(shift, scale), means=means, covariances=covariances)
    return pooled_moments, ColumnSchema.from_encoding(pooled)
