"""jprim's ops, computed by Paddle. Each module has a dict `ORACLES`."""
