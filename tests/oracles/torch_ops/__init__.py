"""jprim's ops, computed by PyTorch. Each module has a dict `ORACLES`."""
