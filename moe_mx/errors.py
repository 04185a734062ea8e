"""Errors that any part of the package may raise."""

import importlib.util


class UsageError(Exception):
    """A mistake that the user can mend. The command prints its message without a traceback."""


def require(who: str, *packages: str) -> None:
    for package in packages:
        # A folder of that name, such as an earlier run's wandb/, would pass for an empty package.
        if not getattr(importlib.util.find_spec(package), "origin", None):
            raise UsageError(f"{who} needs {package}: pip install {package}")
