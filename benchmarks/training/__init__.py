"""Training steps of the networks in `models`, in jprim, plain JAX and PyTorch."""
