"""The statistical and numerical conventions that all parts of the automatic method share."""

from math import sqrt
from sys import float_info

# Significance level of the tests that change how the data are treated, such as those for class codes or row order.
DIAGNOSTIC_ALPHA = 1e-3
# Two-sided significance level of the tests that only refine a model or a diagnosis, such as those for further terms.
REFINEMENT_ALPHA = 0.05
MAX_ITERATION_COUNT = 200  # ends an iteration that fails to meet its own convergence criterion
MIN_ROWS_PER_TERM = 4  # a regression on n rows has at most n / MIN_ROWS_PER_TERM terms
MAX_TARGET_COUNT = 16  # maximum number of targets of one regression, because its cost grows with each
# A sum of squares below this fraction of its reference has lost half its digits, and counts as 0 in a rank.
RANK_TOLERANCE = sqrt(float_info.epsilon)
