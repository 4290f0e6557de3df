"""Statistics of a fit per variable, where all indicator columns of a factor form one variable."""

from functools import cached_property
from itertools import count
from typing import Any

import numpy as np

from .._data import format_label
from .._data.factors import Factor
from .._prediction.conditional import ClassModel
from .._typing import FloatArray, IntArray


class VariableSummary:
    """The names, loadings, correlations and effects of the variables of the `Fit` `fit`, in the order of its columns.

    The loading of a factor is the standard deviation of its contribution to a reduced predictor.
    """

    def __init__(self, fit: Any) -> None:  # `Fit` imports this module, so naming the type would form a cycle.
        self.fit = fit
        encoding = fit._encoding
        names = list(fit.feature_names or (f"x{j}" for j in range(len(fit.mean))))[: fit._schema.basis_start]
        factors = encoding.factors if encoding else ()
        self.factor_slices: dict[Factor, slice] = {factor: encoding.get_factor_slice(factor) for factor in factors}
        self.is_first_column = np.ones(len(names), bool)  # The first column of a factor represents the factor.
        for factor, columns in self.factor_slices.items():
            names[columns.start] = encoding.get_column_name(factor.column)
            self.is_first_column[columns.start + 1 : columns.stop] = False
        self.names = np.array(names, object)[self.is_first_column]
        factor_starts = [columns.start for columns in self.factor_slices.values()]
        self.is_factor = np.isin(np.flatnonzero(self.is_first_column), factor_starts)

    def aggregate_loadings(self, loadings: FloatArray) -> FloatArray:
        """Convert `loadings` of shape (..., p, dimension) from one row per column to one row per variable."""
        aggregated = loadings.copy()
        for columns in self.factor_slices.values():
            proportions = self.fit.mean[columns, None]
            sd = np.sqrt(abs(self.fit.mean * (1 - self.fit.mean))[columns, None])
            effects = loadings[..., columns, :] / np.where(sd > 0, sd, np.inf)
            centered = effects - (proportions * effects).sum(axis=-2, keepdims=True)
            aggregated[..., columns.start, :] = np.sqrt((abs(proportions) * centered**2).sum(axis=-2))
        return aggregated[..., self.is_first_column, :]

    @property
    def loadings(self) -> FloatArray:
        """The loading of each variable in each direction."""
        return self.aggregate_loadings(self.fit.loadings)

    @property
    def correlations(self) -> FloatArray:
        """The correlation of each variable with each reduced predictor; for a factor, that of its contribution."""
        correlations = self.fit.correlations.copy()
        covariances = self.fit.loadings * self.fit.correlations
        loadings = self.loadings
        variable_indices = self.is_first_column.cumsum() - 1
        for columns in self.factor_slices.values():
            sd = loadings[variable_indices[columns.start]]
            correlations[columns.start] = np.clip(
                covariances[columns].sum(axis=0) / np.where(sd > 0, sd, np.inf), -1, 1
            )
        return correlations[self.is_first_column]

    @cached_property
    def effect_indices(self) -> dict[str, int]:
        """The column of `fit.marginal_effects` for each class or response, by name. Empty if the fit stores none.

        The first of two classes is omitted, since its effects are the negatives.
        """
        if self.fit._marginal_effects is None:
            return {}
        models = self.fit._predictor.models
        counter = count()
        indices: dict[str, int] = {}
        for index, model in enumerate(models):
            if isinstance(model, ClassModel):
                prefix = f"y{index}=" if len(models) > 1 else ""
                class_indices = [(prefix + format_label(label), next(counter)) for label in model.decoder.classes]
                indices.update(class_indices[1:] if len(class_indices) == 2 else class_indices)
            else:
                indices[f"y{index}"] = next(counter)
        return indices

    @cached_property
    def column_effects(self) -> dict[str, FloatArray]:
        """The marginal effects of the encoded columns, with the keys of `effect_indices`."""
        effects, row_count = self.fit._marginal_effects, len(self.is_first_column)
        return {name: effects.reshape(row_count, -1)[:, index] for name, index in self.effect_indices.items()}

    @cached_property
    def effects(self) -> dict[str, FloatArray]:
        """`column_effects` per variable. A factor has the standard deviation over rows of the effect of their level."""
        effects = {}
        for name, column_effects in self.column_effects.items():
            aggregated = column_effects.copy()
            for columns in self.factor_slices.values():  # The effects of the levels have a weighted mean of 0.
                aggregated[columns.start] = np.hypot.reduce(
                    np.sqrt(abs(self.fit.mean[columns])) * column_effects[columns], initial=0.0
                )
            effects[name] = aggregated[self.is_first_column]
        return effects

    def rank_by_importance(self) -> IntArray:
        """Return the variable indices by decreasing sum of |loading * correlation| * sqrt(importance) over directions.

        Loadings are clipped at 1, because only nearly collinear columns that cancel each other exceed it. A fit
        without standard deviations is ranked by its unit directions.
        """
        if self.fit.sd is None:
            return np.argsort(-abs(self.fit.unit_directions).max(axis=1, initial=0), kind="stable")
        contributions = np.minimum(abs(self.loadings), 1) * abs(self.correlations)
        return np.argsort(-(contributions @ np.sqrt(self.fit.importance)), kind="stable")

    def get_factors(self, variable_indices: IntArray) -> list[Factor]:
        """Return the factors among the variables at `variable_indices`, in that order."""
        factors_by_start = {columns.start: factor for factor, columns in self.factor_slices.items()}
        starts = np.flatnonzero(self.is_first_column)[variable_indices].tolist()
        return [factors_by_start[start] for start in starts if start in factors_by_start]

    def find_extreme_levels(self, factor: Factor) -> tuple[int, str, str]:
        """Return the index of the direction to which `factor` contributes most, and its lowest and highest level."""
        columns = self.factor_slices[factor]
        k = int((self.loadings[self.is_first_column[: columns.start].sum()] * np.sqrt(self.fit.importance)).argmax())
        effects = np.where(self.fit.mean[columns] > 0, self.fit.directions[columns, k], np.nan)
        level_names = factor.get_group_names()
        return k, level_names[np.nanargmin(effects)], level_names[np.nanargmax(effects)]

    def find_extreme_effects(self, factor: Factor) -> tuple[str, list[tuple[str, float]]]:
        """Return the key of `effects` that `factor` affects most, and its lowest and highest level with their effects.

        Responses differ in units, so an effect on one is compared with the largest effect of any variable on it.
        """
        columns = self.factor_slices[factor]
        index = self.is_first_column[: columns.start].sum()
        has_common_unit = self.fit.classes is not None
        sizes = {
            name: values[index] / (1.0 if has_common_unit else abs(values).max() or 1.0)
            for name, values in self.effects.items()
        }
        key = max(sizes, key=sizes.__getitem__)
        effects = np.where(self.fit.mean[columns] > 0, self.column_effects[key][columns], np.nan)
        level_names = factor.get_group_names()
        return key, [(level_names[j], float(effects[j])) for j in (np.nanargmin(effects), np.nanargmax(effects))]
