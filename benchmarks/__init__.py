"""Times jprim beside plain JAX and PyTorch. Run `python -m benchmarks`."""
