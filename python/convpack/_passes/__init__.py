"""The steps of a rewrite. Each changes an `onnx_ir` model in place."""
