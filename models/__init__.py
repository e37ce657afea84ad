"""One definition of each network, for the tests, the benchmarks and the examples.

`networks` holds the architectures, which are written against `layers.Layers`. An adapter computes
the layers: `op_layers` with the ops of jprim, plain JAX or PyTorch, and `linen_layers` and
`nnx_layers` with Flax's own.
"""
