"""Kernels for the built-in ops, one package per platform."""
