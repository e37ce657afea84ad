"""ONNX's operators, computed by jprim. Each module has dicts `NODES` and `NOT_OFFERED`."""
