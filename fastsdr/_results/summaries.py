"""Format results as plain text of bounded length.

The result types import this module, so their parameters here are annotated as `Any` to avoid an import cycle.
"""

from collections.abc import Iterable, Sequence
from textwrap import fill
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._data import format_label
from .._data.factors import Factor
from .._prediction.conditional import NumericModel
from .._typing import FloatArray
from .variables import VariableSummary

MAX_TABLE_ROWS = 30  # Rows in a printed table of tests.
MAX_VARIABLES = 12  # Rows in a printed table of loadings.
MAX_DIRECTIONS = 4  # Directions in the printed table of a fit.
MAX_BOOTSTRAP_DIRECTIONS = 3  # Directions in the printed table of a bootstrap, which has three columns for each.
MAX_EFFECT_COLUMNS = 6  # Classes or responses in the printed table of marginal effects.
MAX_LISTED_VALUES = 10  # Values in a comma-separated list.
MAX_CELL_WIDTH = 40  # Characters in a table cell.
MIN_CELL_WIDTH = 12  # Lower bound on the width to which cells are shortened for a table to fit in a line.
LINE_WIDTH = 100  # Characters in a line of wrapped text.
# The description of a direction for each value of `Fit.found_by`.
_DIRECTION_DESCRIPTIONS = {
    "least squares": "is the linear trend",
    "the residuals' Hessian": "is a direction of curvature",
}


def _format_cell(value: object, max_width: int = MAX_CELL_WIDTH) -> str:
    """Format `value` on one line: a float to four significant digits, and text to at most `max_width`."""
    if isinstance(value, float):
        return f"{value:.4g}"
    text = " ".join(str(value).splitlines())
    suffix_width = max_width // 4
    return text if len(text) <= max_width else f"{text[: max_width - suffix_width - 3]}...{text[-suffix_width:]}"


def format_table(rows: Iterable[Sequence[object]], max_cell_width: int = MAX_CELL_WIDTH) -> str:
    """Format `rows` as a table whose first column is left-aligned and whose other columns are right-aligned."""
    cells = [[_format_cell(value, max_cell_width) for value in row] for row in rows]
    first_width, *widths = [max(map(len, column)) for column in zip(*cells)]
    lines = ("  ".join([row[0].ljust(first_width), *map(str.rjust, row[1:], widths)]) for row in cells)
    return "\n".join(line.rstrip() for line in lines)


def _select_fitting_table(tables: Iterable[str]) -> str:
    """Return the first of `tables` whose lines are within `LINE_WIDTH`, or else the last."""
    for table in tables:
        if max(map(len, table.splitlines())) <= LINE_WIDTH:
            break
    return table


def _format_truncated_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Format `header` and the first `MAX_TABLE_ROWS` of `rows`, followed by the number of omitted rows."""
    footer = [f"({len(rows) - MAX_TABLE_ROWS} more; to_frame() has all)"] if len(rows) > MAX_TABLE_ROWS else []
    return "\n".join([format_table([header, *rows[:MAX_TABLE_ROWS]]), *footer])


def format_list(values: Sequence[object]) -> str:
    """Join the first `MAX_LISTED_VALUES` of `values` with commas, and add their total count if some are omitted."""
    text = ", ".join(map(_format_cell, values[:MAX_LISTED_VALUES]))
    return f"{text}, ... ({len(values)} in all)" if len(values) > MAX_LISTED_VALUES else text


def format_count(count: int, noun: str) -> str:
    """Format `count` followed by `noun`, in the plural unless `count` is 1."""
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def make_variable_table(variables: VariableSummary, **matrices: FloatArray) -> dict[str, Any]:
    """Return a table of `variables` by decreasing importance, with one column of each of `matrices` per direction."""
    order = variables.rank_by_importance()
    directions = range(variables.fit.dimension)
    columns = {f"{name} {k + 1}": matrix[order, k] for k in directions for name, matrix in matrices.items()}
    return {"column": variables.names[order], **columns}


def make_effect_columns(variables: VariableSummary) -> dict[str, FloatArray]:
    """Return the columns of marginal effects, if the fit has any, in the row order of `make_variable_table`."""
    order = variables.rank_by_importance()
    effects = variables.effects
    return {"effect" if len(effects) == 1 else f"effect on {name}": values[order] for name, values in effects.items()}


def _format_effects(effects: ArrayLike) -> list[str]:
    """Format `effects` with the decimals that give the largest three digits, or in scientific notation if extreme."""
    values = np.asarray(effects)
    largest = abs(values).max() or 1.0
    specification = f"z,.{max(2 - int(np.floor(np.log10(largest))), 0)}f" if 1e-4 <= largest < 1e9 else "z.2e"
    return [format(value, specification) for value in values]


def _format_omitted_counts(counts: dict[str, int]) -> str:
    """Return a line break and a footer with the positive `counts` of omitted items by noun, or "" if there are none."""
    omitted = " and ".join(
        f"{count} more {noun}{'s' if count > 1 else ''}" for noun, count in counts.items() if count > 0
    )
    return f"\n({omitted}; to_frame() has all)" if omitted else ""


def _format_variable_table(
    columns: dict[str, Any], dimension: int, max_directions: int, effects: FloatArray | None = None
) -> str:
    """Format the first `MAX_VARIABLES` rows and `max_directions` directions of a `make_variable_table` result.

    `effects` are appended as a last column.
    """
    header = list(columns)[: 1 + (len(columns) - 1) // dimension * max_directions]
    cells = [["column", *columns["column"][:MAX_VARIABLES]]]
    cells += [[name, *(f"{value:.3f}" for value in columns[name][:MAX_VARIABLES])] for name in header[1:]]
    if effects is not None:
        cells.append(["effect", *_format_effects(effects[:MAX_VARIABLES])])
    omitted_counts = {"column": len(columns["column"]) - MAX_VARIABLES, "direction": dimension - max_directions}
    return format_table(zip(*cells)) + _format_omitted_counts(omitted_counts)


def _format_effect_table(variables: VariableSummary, max_columns: int) -> str:
    """Format the effects of the first `MAX_VARIABLES` variables on the first `max_columns` classes or responses."""
    order = variables.rank_by_importance()[:MAX_VARIABLES]
    cells = [["effect on", *variables.names[order]]]
    cells += [[name, *_format_effects(values[order])] for name, values in list(variables.effects.items())[:max_columns]]
    return format_table(zip(*cells)) + _format_omitted_counts({"effect": len(variables.effects) - max_columns})


def _describe_effects(fit: Any) -> str:
    """Return the sentence that defines the marginal effects of `fit`."""
    models = fit._predictor.models
    if fit.classes is not None and len(fit.classes) == 2:
        quantity = f"the probability of {_format_cell(format_label(fit.classes[1]))}"
    elif fit.classes is not None:
        quantity = "the probability of a class"
    elif len(models) == 1:
        quantity = "the predicted y"
    else:
        quantity = "the prediction of a response (y0 is the first)"
    origins = [model.origin for model in models if isinstance(model, NumericModel) and model.origin is not None]
    unit = ", in seconds for dates and durations," if any(origin.dtype.kind in "mM" for origin in origins) else ""
    return f"An effect is the average change in {quantity}{unit} per standard deviation of the column."


def _format_variables(fit: Any) -> list[str]:
    """Return the paragraphs with the loadings, correlations and marginal effects of the variables of `fit`."""
    variables = VariableSummary(fit)
    effect_columns = make_effect_columns(variables)
    columns = {name: values for name, values in fit._make_table().items() if name not in effect_columns}
    caption = "Loadings are coefficients per standard deviation; correlations are with the reduced predictor."
    if fit.sd is None:
        caption = "Loadings and correlations are not stored in this checkpoint; fit again. Unit-length directions:"
    if not effect_columns:
        return [f"{fill(caption, LINE_WIDTH)}\n{_format_variable_table(columns, fit.dimension, MAX_DIRECTIONS)}"]
    effect_caption = fill(_describe_effects(fit), LINE_WIDTH)
    table = _select_fitting_table(
        _format_variable_table(columns, fit.dimension, count, effect_columns.get("effect"))
        for count in range(MAX_DIRECTIONS, 0, -1)
    )
    if len(effect_columns) == 1:
        return [f"{caption}\n{effect_caption}\n{table}"]
    effect_table = _select_fitting_table(
        _format_effect_table(variables, count) for count in range(MAX_EFFECT_COLUMNS, 0, -1)
    )
    return [f"{caption}\n{table}", f"{effect_caption}\n{effect_table}"]


def format_dimension_test(test: Any) -> str:
    """Format the `DimensionTest` `test` as a table, or as one line if it covers several problems."""
    if test.statistic.ndim > 1:
        return f"Tests of dimension for {test.method!r} ({test.null} null) in {len(test.statistic)} problems"
    columns = test._make_table()
    approximation = ", from cumulants" if test.approximate else ""
    title = f"Tests of dimension for {test.method!r} ({test.null} null{approximation})"
    return f"{title}\n{_format_truncated_table(list(columns), list(zip(*columns.values())))}"


def format_predictor_tests(title: str, columns: dict[str, Any]) -> str:
    """Format `title` and the `columns` of names, statistics and p-values. A NaN p-value prints as "aliased"."""
    rows = [
        (name, "", "aliased") if np.isnan(p_value) else (name, statistic, p_value)
        for name, statistic, p_value in zip(*columns.values())
    ]
    return f"{fill(title, LINE_WIDTH)}\n{_format_truncated_table(list(columns), rows)}"


def get_score_name(fit: Any) -> str:
    """Return the name of the metric in `fit.scores`."""
    if fit.horizon is not None:
        return "Likelihood-ratio R^2"
    return "R^2" if fit.classes is None else "Brier skill"


def _format_scores(fit: Any) -> list[str]:
    """Return the paragraph with the link of `fit` and its scores near `fit.dimension`, if it has any."""
    if not fit.dimension or len(fit.scores) < 2:
        return []
    dimensions = range(max(fit.dimension - MAX_LISTED_VALUES + 2, 1), min(fit.dimension + 3, len(fit.scores)))
    rows: list[list[object]] = [
        ["Dimension", *dimensions],
        [f"{get_score_name(fit)} on held-out rows", *(f"{fit.scores[k]:.3f}" for k in dimensions)],
    ]
    return [f"y was fitted with a {fit.found_by[0]} link.\n{format_table(rows)}"]


def _format_encoding(fit: Any) -> list[str]:
    """Return the lines that describe the dropped rows, the factors, the splines and the imputation of `fit`."""
    lines = []
    encoding = fit._encoding
    if fit.dropped:
        lines.append(f"Dropped: {format_count(fit.dropped, 'incomplete row')}")
    if encoding and encoding.factors:
        factor_count = format_count(len(encoding.factors), "factor")
        lines.append(f"X has {format_count(encoding.p, 'column')}, with {factor_count}")
    if encoding and encoding.splines:
        spline_count = format_count(len(encoding.splines), "column")
        basis_count = len(encoding.source_columns) - encoding.basis_start
        description = f"Splines: {spline_count}, whose basis functions add {basis_count} to p."
        lines.append(fill(f"{description} A spline's loading is the standard deviation of its function.", LINE_WIDTH))
    if encoding and encoding.imputed_values is not None:
        incomplete_factors = [
            factor.column for factor in encoding.factors if any("" in group for group in factor.groups)
        ]
        indicator_columns = sorted([*incomplete_factors, *encoding.missing_indicator_columns])
        names = format_list([encoding.get_column_name(j) for j in indicator_columns])
        indicators = f"; columns with a missing-value indicator: {names}" if names else ""
        lines.append(fill(f"Missing values are imputed{indicators}", LINE_WIDTH))
    return lines


def _format_level_effects(variables: VariableSummary, factors: list[Factor]) -> str:
    """Format the lowest and the highest level of each of `factors`, with their marginal effects."""
    has_several_effects = len(variables.effects) > 1
    header = [
        "factor",
        "levels",
        *(["effect on"] if has_several_effects else []),
        "lowest",
        "effect",
        "highest",
        "effect",
    ]
    rows: list[Sequence[object]] = [header]
    for factor in factors:
        key, ((lowest, low), (highest, high)) = variables.find_extreme_effects(factor)
        low_text, high_text = _format_effects([low, high])
        name = variables.fit._encoding.get_column_name(factor.column)
        keys = [key] if has_several_effects else []
        rows.append([name, len(factor.groups), *keys, lowest, low_text, highest, high_text])
    caption = (
        "A factor's loading and effect are standard deviations over its levels, so they have no sign. The effect of a"
        " level is relative to the average over the levels."
    )
    table = _select_fitting_table(format_table(rows, width) for width in range(MAX_CELL_WIDTH, MIN_CELL_WIDTH - 1, -1))
    return f"{fill(caption, LINE_WIDTH)}\n{table}"


def _format_factors(fit: Any) -> list[str]:
    """Return the paragraph with the extreme levels of the factors in the printed table of `fit`, if it has any."""
    variables = VariableSummary(fit)
    printed_factors = variables.get_factors(variables.rank_by_importance()[:MAX_VARIABLES])
    factors = [factor for factor in printed_factors if fit.directions[variables.factor_slices[factor]].any()]
    if not factors:
        return []
    if variables.effects:
        return [_format_level_effects(variables, factors)]
    rows = []
    for factor in factors:
        k, lowest, highest = variables.find_extreme_levels(factor)
        rows.append([fit._encoding.get_column_name(factor.column), len(factor.groups), k + 1, lowest, highest])
    caption = "A factor's loading is the standard deviation of the effects of its levels, so it has no sign."
    return [f"{caption}\n{format_table([['factor', 'levels', 'in direction', 'lowest', 'highest'], *rows])}"]


def _format_header(fit: Any) -> str:
    """Format the method, the data sizes, the slices and the eigenvalues of `fit`."""
    shrinkage = f", shrinkage = {fit.shrinkage:.3g}" if fit.shrinkage else ""
    lines = [
        f"{fit.title} ({fit.method!r}): dimension {fit.dimension}",
        f"n = {fit.n}, p = {len(fit.mean)}, rank = {fit.rank}{shrinkage}",
        *_format_encoding(fit),
    ]
    if fit.event_count is not None:
        censored_count = fit.n - fit.event_count
        lines.append(f"Events: {fit.event_count}; censored: {censored_count} ({censored_count / fit.n:.1%})")
    if fit.classes is not None:
        lines.append(f"Classes: {format_list(list(map(format_label, fit.classes)))}")
    if fit.slice_sizes is not None:
        lines.append(f"Rows in each slice: {format_list(fit.slice_sizes)}")
    if fit.eigenvalues is not None:
        lines.append(f"Eigenvalues: {format_list(fit.eigenvalues)}")
    elif fit.dimension > 1 and fit.scores is not None:
        lines.append(f"Importance of each direction: {format_list([f'{value:.0%}' for value in fit.importance])}")
    return "\n".join(lines)


def _format_direction_sources(fit: Any) -> str:
    """Format one line per direction of `fit`, with how it was found and its importance."""
    lines = []
    for k, (source, importance) in enumerate(zip(fit.found_by[:MAX_LISTED_VALUES], fit.importance), 1):
        description = _DIRECTION_DESCRIPTIONS.get(source, f"was found by {source}")
        lines.append(f"Direction {k} {description}, and explains {importance:.1%}.")
    return "\n".join(lines)


def format_fit(fit: Any) -> str:
    """Format the summary of the `Fit` `fit`."""
    paragraphs = [_format_header(fit)]
    if fit.dimension:
        paragraphs += [*_format_variables(fit), *_format_factors(fit)]
    elif fit.scores is None or not fit.notes:
        paragraphs.append("No direction was found.")
    if fit.notes:
        paragraphs.append("\n".join(fill(note, LINE_WIDTH) for note in fit.notes))
    if fit.scores is not None:
        paragraphs += _format_scores(fit)
    elif fit.found_by:
        paragraphs.append(_format_direction_sources(fit))
    if fit.test:
        paragraphs.append(format_dimension_test(fit.test))
    if fit.assumes:
        paragraphs.append(fill(f"Assumes: {fit.assumes}.", LINE_WIDTH))
    return "\n\n".join(paragraphs)


def format_bootstrap(bootstrap: Any) -> str:
    """Format the summary of the `Bootstrap` `bootstrap`."""
    fit = bootstrap.fit
    title = f"Bootstrap of {fit.method!r} at dimension {fit.dimension}, with {len(bootstrap.distances)} resamples"
    if fit.dimension == 0:
        paragraphs = [f"{title}\nNo direction was found, so there are no loadings."]
    elif isinstance(bootstrap._debiased_loadings, str):
        paragraphs = [f"{title}\n{_format_message(bootstrap._debiased_loadings)}"]
    else:
        median, upper_quantile = np.quantile(bootstrap.distances, [0.5, 0.95])
        distances = f"Distance from the fit's subspace (0 to 1): median {median:.3f}, 95% within {upper_quantile:.3f}"
        table = _format_variable_table(bootstrap._make_loading_table(), fit.dimension, MAX_BOOTSTRAP_DIRECTIONS)
        note = "" if bootstrap._debiased_loadings is None else ", estimated without selection or shrinkage"
        paragraphs = [f"{title}\n{distances}", f"Loadings with their 95% intervals{note}\n{table}"]
    return "\n\n".join(paragraphs + _format_effect_intervals(bootstrap))


def _format_message(message: str) -> str:
    """Format the error `message` as a sentence."""
    return fill(f"{message[0].upper()}{message[1:]}.", LINE_WIDTH)


def _format_effect_intervals(bootstrap: Any) -> list[str]:
    """Return the paragraph with the marginal effects of `bootstrap` on its first class or response, if it has any."""
    if isinstance(bootstrap._debiased_effects, str):
        return [_format_message(bootstrap._debiased_effects)]
    if not (effects := bootstrap._compute_effect_intervals()):
        return []
    variables = VariableSummary(bootstrap.fit)
    heading, intervals = next(iter(effects.items()))
    values = np.transpose(intervals)[:MAX_VARIABLES]
    cells = np.reshape(_format_effects(np.nan_to_num(values).ravel()), values.shape).astype(object)
    cells[np.isnan(values[:, 0])] = "aliased", "", "", ""
    names = variables.names[variables.rank_by_importance()]
    table = format_table([["column", heading, "se", "low", "high"], *([name, *row] for name, row in zip(names, cells))])
    footer = _format_omitted_counts({"column": len(names) - MAX_VARIABLES, "effect": len(effects) - 1})
    caption = "Marginal effects with their standard errors and 95% intervals, estimated without selection or shrinkage."
    return [f"{fill(f'{caption} {_describe_effects(bootstrap.fit)}', LINE_WIDTH)}\n{table}{footer}"]
