"""modelstress: a stress and soak tester for ONNX models."""

from stress import __version__
from stress.api import audit, capacity, compare, run
from stress.schema.errors import InputError
from stress.schema.report import Finding, ModelReport, Report

__all__ = [
    "Finding",
    "InputError",
    "ModelReport",
    "Report",
    "__version__",
    "audit",
    "capacity",
    "compare",
    "run",
]
