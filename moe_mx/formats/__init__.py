"""Quantized tensors, their file, and the weight operand."""
