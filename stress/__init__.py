"""modelstress: a stress and soak tester for ONNX models."""

__version__ = "0.2.0"
