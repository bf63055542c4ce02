"""Brings convpack to applications that make their own ONNX Runtime sessions."""
