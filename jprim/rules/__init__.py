"""One module per JAX transformation. None of them names an op."""
