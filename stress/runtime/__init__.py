"""All that knows ONNX Runtime. Only `installed` can be used without importing it."""
