"""Define the exception that callers distinguish from other validation errors."""


class TooFewRowsError(ValueError):
    """Signal that the current rows cannot be fitted, although a fit may succeed with more rows."""
