"""Policies outside their training: from Python, as ONNX files, and under other conditions."""
