"""Checkpoints of transformers models whose experts are in block FP8 or MXFP4."""
