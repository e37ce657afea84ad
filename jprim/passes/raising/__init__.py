"""The machinery of `recompose`: a graph, a matcher, and the patterns that it looks for."""
