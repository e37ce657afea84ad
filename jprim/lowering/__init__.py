"""Decides between a kernel and the decomposition, and hands the result to XLA."""
