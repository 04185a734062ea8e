"""Operators and autograd Functions: the three products, and the expert MLP."""
