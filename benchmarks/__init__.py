"""`python -m benchmarks` runs suites, stores their rows, and draws the docs' figures from them."""
