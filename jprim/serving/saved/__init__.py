"""The file that `save` writes and `load` reads. docs/shipping.md defines its format."""
