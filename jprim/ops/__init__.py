"""The built-in ops, one module per family."""
