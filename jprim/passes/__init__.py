"""Functions that read or rewrite whole programs."""
