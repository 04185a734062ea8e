"""Errors that any part of the package may raise."""


class UsageError(Exception):
    """A mistake that the user can mend. The command prints its message without a traceback."""
