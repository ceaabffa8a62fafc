"""modelstress: a stress and soak tester for ONNX models."""

__version__ = "0.1.0"
