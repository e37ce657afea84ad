"""The architectures. Each is a function of a `Layers` and a batch."""
