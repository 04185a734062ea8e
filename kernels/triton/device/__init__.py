"""Triton programs, imported at their first launch."""
