"""The pass that finds layers in plain JAX, and puts ops in their place.

The `matcher` looks in a graph for each of the `patterns`, which `pattern` declares, and follows
axes with `layout`. `screening` spares it most of the search. `backward` finds a match's gradient,
and `rewriting` chooses among the matches and splices each in as a `raised` op. `pairs` and
`checkpoints` bring a forward and a backward pass together where they lie in two bodies.
"""
