"""Compiles, loads, launches and replays the kernels of csrc/."""
