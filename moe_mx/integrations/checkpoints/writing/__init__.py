"""A model as a checkpoint to serve: `stream.py` yields its tensors by name, and `folder.py` writes those to files."""
