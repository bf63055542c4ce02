"""The `rewrite-onnx` and `convpack` commands."""
