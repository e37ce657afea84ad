"""The machinery of `recompose`.

A jaxpr becomes a `graph`. The `matcher` looks in it for each of the `patterns`, which `pattern`
declares, and follows axes with `layout`. `screening` spares it most of the search. A match is a
`site`. `backward` finds a site's gradient, `members` maps a site over an axis that its op lacks,
and `rewriting` chooses among the sites and puts their ops into the graph.
"""
