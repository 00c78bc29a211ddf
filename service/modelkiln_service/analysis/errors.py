"""The exceptions that end the analysis of a node, or of a model, without a diagnostic."""


class TooCostly(Exception):
    """The analysis passed the number of steps that its caller allowed."""


class AlreadyReported(Exception):
    """Something depends on a value that failed. The cause has its diagnostic, and this gets none."""
