"""Upper tail probability of a weighted sum of chi-squares, with a relative error of about 1e-8 at any magnitude.

The trapezoidal rule evaluates the inversion integral of the moment generating function M along a hyperbola through its
saddle point, where the integrand neither oscillates nor cancels.

The weights are the eigenvalues of a tridiagonal matrix T, so that M(s) = det(I - 2 s T) ** (-df / 2). A three-term
recurrence gives that determinant, so the eigenvalues need not be computed.
"""

import numpy as np

from .._jit import empty, internal_kernel, kernel, zeros
from .._jit.simd import LANES, load, splat, sqrt, store, sum_lanes
from .._typing import Matrix, MutableMatrix, Vector
from .tridiagonal import Tridiagonal

CONTOUR_SLOPE = 0.5  # Real part over imaginary part along the asymptotes of the hyperbola.
QUADRATURE_STEP = 0.1  # Spacing of the quadrature nodes in the parameter of the hyperbola.
MAX_NODE_COUNT = 400
NEGLIGIBLE_WEIGHT = 1e-14  # Relative to the largest weight.
# The rows of the array that `_compute_determinants` works in, which has one column per node and SIMD lane.
SHIFT_REAL, SHIFT_IMAG, REAL, IMAG, LOG_SCALE = range(5)
MAX_SQUARED_MODULUS = 1e200  # A larger determinant is rescaled.


@internal_kernel
def _find_saddle_point(x: float, matrix: Tridiagonal, df: float, is_upper_tail: bool) -> tuple[float, float]:
    """Return the saddle point s of `M(s) exp(-s x) / s`, and the width `1 / sqrt(curvature)` of its logarithm there.

    s is positive if `is_upper_tail`, and negative otherwise. The largest diagonal entry of `matrix` must be 1.
    """
    diagonal, squared_off_diagonal = matrix
    low, high = (0.0, 0.5) if is_upper_tail else (-(df * len(diagonal) / 2 + 1) / x, 0.0)
    s = (low + high) / 2
    curvature = 1.0
    for _ in range(200):
        slope = -x - 1 / s
        curvature = 1 / (s * s)
        # The determinant is the product of the pivots. `first` and `second` are a pivot's derivatives divided by it.
        inverse_pivot = pivot = 1.0
        first = second = 0.0
        for k in range(len(diagonal)):
            coupling = 4 * squared_off_diagonal[k] * inverse_pivot
            pivot = 1 - 2 * s * diagonal[k] - s * s * coupling
            if pivot <= 0:
                break
            inverse_pivot = 1 / pivot
            second = -coupling * (2 - 4 * s * first + s * s * (2 * first * first - second)) * inverse_pivot
            first = (-2 * diagonal[k] - coupling * s * (2 - s * first)) * inverse_pivot
            slope -= df / 2 * first
            curvature += df / 2 * (first * first - second)
        if pivot <= 0:  # s is beyond the first pole of M.
            high, s = s, (low + s) / 2
            continue
        if slope * slope < 1e-4 * curvature:
            break
        low, high = (low, s) if slope > 0 else (s, high)
        newton_iterate = s - slope / curvature
        s = newton_iterate if low < newton_iterate < high else (low + high) / 2
    return s, 1 / np.sqrt(curvature)


@internal_kernel
def _compute_determinants(coefficients: Matrix, saddle: float, nodes: MutableMatrix, history: MutableMatrix) -> None:
    """Compute `det(I - 2 (saddle + shift) T) / det(I - 2 saddle T)` for the shift in each column of `nodes`.

    With (a, b) = `coefficients[k]`, that ratio for the leading block of order k + 1 is
    `D[k] = (1 + b saddle**2 - a shift) D[k - 1] - b (saddle + shift)**2 D[k - 2]`. `history[k]` receives a positive
    multiple of its imaginary part.
    """
    shift_real, shift_imag = load(nodes, SHIFT_REAL * LANES), load(nodes, SHIFT_IMAG * LANES)
    s_real = splat(saddle) + shift_real
    square_real, square_imag = s_real * s_real - shift_imag * shift_imag, splat(2.0) * s_real * shift_imag
    real = splat(1.0)
    imag = previous_real = previous_imag = splat(0.0)
    store(nodes, LOG_SCALE * LANES, splat(0.0))
    for k in range(len(coefficients)):
        a, b = coefficients[k, 0], coefficients[k, 1]
        factor_real, factor_imag = splat(1 + b * saddle * saddle) - splat(a) * shift_real, splat(-a) * shift_imag
        coupled_real = splat(b) * (square_real * previous_real - square_imag * previous_imag)
        coupled_imag = splat(b) * (square_real * previous_imag + square_imag * previous_real)
        previous_real, previous_imag = real, imag
        real = factor_real * previous_real - coupled_real - factor_imag * previous_imag
        imag = factor_real * previous_imag - coupled_imag + factor_imag * previous_real
        store(history, k * LANES, imag)
        if sum_lanes(real * real + imag * imag) > MAX_SQUARED_MODULUS:
            modulus = sqrt(real * real + imag * imag)
            real, imag = real / modulus, imag / modulus
            previous_real, previous_imag = previous_real / modulus, previous_imag / modulus
            store(nodes, REAL * LANES, modulus)
            for i in range(LANES):
                nodes[LOG_SCALE, i] += np.log(nodes[REAL, i])
    store(nodes, REAL * LANES, real)
    store(nodes, IMAG * LANES, imag)


@internal_kernel
def _integrate_contour(x: float, matrix: Tridiagonal, df: float, is_upper_tail: bool) -> float:
    """Return the probability above `x` if `is_upper_tail`, and otherwise the negated probability below `x`."""
    saddle, width = _find_saddle_point(x, matrix, df, is_upper_tail)
    coefficients = empty((len(matrix.diagonal), 2))
    log_saddle_value = -saddle * x
    pivot = 1.0
    for k in range(len(coefficients)):
        coupling = 4 * matrix.squared_off_diagonal[k] / pivot
        decrement = 2 * saddle * matrix.diagonal[k] + saddle * saddle * coupling
        pivot = 1 - decrement
        log_saddle_value -= df / 2 * np.log1p(-decrement)
        coefficients[k, 0], coefficients[k, 1] = 2 * matrix.diagonal[k] / pivot, coupling / pivot
    integral = width / saddle / 2
    nodes, history = empty((LOG_SCALE + 1, LANES)), empty((len(coefficients), LANES))
    exponential = 1.0
    for node in range(MAX_NODE_COUNT):
        i = node % LANES
        if i == 0:
            for j in range(LANES):
                exponential *= np.exp(QUADRATURE_STEP)
                nodes[SHIFT_REAL, j] = width * CONTOUR_SLOPE * ((exponential + 1 / exponential) / 2 - 1)
                nodes[SHIFT_IMAG, j] = width * (exponential - 1 / exponential) / 2
            _compute_determinants(coefficients, saddle, nodes, history)
        winding_count = 0  # Each step of the recurrence rotates the determinant clockwise by less than pi.
        for k in range(np.uint64(1), np.uint64(len(history))):
            winding_count += (history[k - np.uint64(1), i] < 0) & (history[k, i] >= 0)
        shift = complex(nodes[SHIFT_REAL, i], nodes[SHIFT_IMAG, i])
        angle = np.arctan2(nodes[IMAG, i], nodes[REAL, i]) - 2 * np.pi * winding_count
        log_modulus = np.log(nodes[REAL, i] ** 2 + nodes[IMAG, i] ** 2) / 2 + nodes[LOG_SCALE, i]
        magnitude = np.exp(-df / 2 * log_modulus - shift.real * x)
        phase = -df / 2 * angle - shift.imag * x
        tangent = complex(width + shift.real / CONTOUR_SLOPE, -CONTOUR_SLOPE * shift.imag)  # Divided by i.
        integral += magnitude * (complex(np.cos(phase), np.sin(phase)) * tangent / (saddle + shift)).real
        if magnitude < 1e-11:
            break
    return np.exp(log_saddle_value) * integral * QUADRATURE_STEP / np.pi


@internal_kernel
def compute_quadratic_form_tail(x: float, matrix: Tridiagonal, df: float) -> float:
    """Return `P(sum of weights[j] * chi-square(df) > x)`, where the weights are the eigenvalues of `matrix`.

    `matrix` must be positive definite, or have no positive diagonal entry.
    """
    order = len(matrix.diagonal)
    scale = trace = 0.0
    max_weight = 1.0  # An upper bound on the eigenvalues, in units of `scale`.
    for k in range(order):
        scale = max(scale, matrix.diagonal[k])
    if scale == 0 or x <= 1e-30 * scale:
        return 1.0 if x <= 1e-12 or scale else 0.0
    diagonal, squared_off_diagonal = empty(order), empty(order)
    for k in range(order):
        diagonal[k] = matrix.diagonal[k] / scale
        squared_off_diagonal[k] = matrix.squared_off_diagonal[k] / scale / scale
        trace += diagonal[k]
        max_weight = 3.0 if squared_off_diagonal[k] else max_weight
    x = x / scale
    if x > 3000 * max_weight + 2 * df * trace:  # The tail underflows, by Chernoff's bound at s = 1 / (4 max_weight).
        return 0.0
    is_upper_tail = x > df * trace
    tail = _integrate_contour(x, Tridiagonal(diagonal, squared_off_diagonal), df, is_upper_tail)
    return tail if is_upper_tail else 1 + tail


@kernel
def compute_weighted_chi_square_tail(x: float, weights: Vector, df: float) -> float:
    """Return `P(sum of weights[j] * chi-square(df) > x)`. Weights up to 1e-14 times the largest count as 0."""
    max_weight = 0.0
    count = 0
    for weight in weights:
        max_weight = weight if weight > max_weight else max_weight
    positive_weights = empty(len(weights))
    for weight in weights:
        if weight > NEGLIGIBLE_WEIGHT * max_weight:
            positive_weights[count] = weight
            count += 1
    return compute_quadratic_form_tail(x, Tridiagonal(positive_weights[:count], zeros(count)), df)


@kernel
def compute_power_sums(weights: Vector, df: float) -> tuple[float, float, float]:
    """Return `df * sum(weights**k)` for k = 1, 2 and 3."""
    weight_sum = square_sum = cube_sum = 0.0
    for weight in weights:
        weight_sum += weight
        square_sum += weight**2
        cube_sum += weight**3
    return df * weight_sum, df * square_sum, df * cube_sum
