"""Plot a fit with Matplotlib. Each function draws on `ax`, or on a new figure, and returns the axes."""

from ._diagnostics import residuals, slices
from ._partial_dependence import partial_dependence
from ._reduced import reduced
from ._summaries import eigenvalues, loadings, scores
from ._survival import survival

__all__ = ["eigenvalues", "loadings", "partial_dependence", "reduced", "residuals", "scores", "slices", "survival"]
