"""`freeze` against dedicated inference engines."""
