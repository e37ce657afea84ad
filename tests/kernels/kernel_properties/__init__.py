"""Random calls of every CPU kernel. Each family's module lists its own in `PROPERTIES`."""
