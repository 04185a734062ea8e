"""`moe-mx train`: a model from random weights."""
