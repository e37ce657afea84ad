"""Compiles for an H100 on a machine that has no GPU, and reads the compiler's plan."""
