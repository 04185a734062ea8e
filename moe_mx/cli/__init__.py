"""The `moe-mx` command."""

from moe_mx.cli.commands import main

__all__ = ["main"]
