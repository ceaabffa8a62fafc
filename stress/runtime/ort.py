"""Import ONNX Runtime with telemetry off, and set up what all its sessions share."""

import os
from pathlib import Path

# The Python call that turns telemetry off can come too late.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime as ort

from stress.runtime.installed import without_source_places
from stress.schema.errors import InputError

__all__ = ["error_text", "ort", "runtime_versions", "share_arena"]

MAX_ERROR_CHARS = 1500


def runtime_versions() -> dict[str, str]:
    return {"onnxruntime": ort.__version__, "build": installed_build()}


def installed_build() -> str:
    """The distribution that provides onnxruntime. Several of them overwrite each other's files."""
    site = Path(ort.__file__).parents[1]
    builds = sorted(
        record.parent.name.split("-")[0].replace("_", "-")
        for record in site.glob("*nnxruntime*.dist-info/RECORD")
        if b"onnxruntime/capi/onnxruntime_pybind11_state" in record.read_bytes()
    )
    if len(builds) > 1:
        raise InputError(
            f"{' and '.join(builds)} are installed over each other in {site}, so neither can be "
            "trusted. Give --runtime an environment that has only the one that you test."
        )
    return builds[0] if builds else "onnxruntime"


def share_arena(max_bytes: int) -> None:
    arena = ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR
    memory = ort.OrtMemoryInfo("Cpu", arena, 0, ort.OrtMemType.DEFAULT)
    ort.create_and_register_allocator(memory, ort.OrtArenaCfg({"max_mem": max_bytes}))


def error_text(error: BaseException) -> str:
    """The runtime's message, the same whichever way the model was called."""
    text = str(error)
    if isinstance(error, UnicodeDecodeError):  # Python could not make a string of the message
        text = error.object.decode(errors="backslashreplace")
    text = " ".join(text[: 4 * MAX_ERROR_CHARS].split()) or type(error).__name__
    return without_source_places(text)[:MAX_ERROR_CHARS]
