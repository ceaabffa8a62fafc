"""Read an .onnx file's protobuf, without its external weights."""

import importlib.util
import runpy
from functools import cache
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from stress.errors import InputError, accessing

LFS_POINTER = b"version https://git-lfs"
ORT_FORMAT = b"ORTM"
PROTOBUF_LIMIT = 2**31


@cache
def model_proto() -> Any:
    """onnx's ModelProto class. Importing all of onnx would triple the time to start a run."""
    package = importlib.util.find_spec("onnx")
    assert package and package.origin
    return runpy.run_path(str(Path(package.origin).with_name("onnx_ml_pb2.py")))["ModelProto"]


def read_model_file(path: Path) -> bytes:
    with accessing(path):
        if path.stat().st_size >= PROTOBUF_LIMIT:
            raise InputError(
                f"{path}: too large for an ONNX file, which ends at 2 GB. Name the small .onnx "
                "file, not its weights."
            )
        data = path.read_bytes()
    if not data:
        raise InputError(f"{path}: the file is empty. Download or export it again.")
    if data.startswith(LFS_POINTER):
        raise InputError(f"{path}: a Git LFS pointer, not the model. Fetch it: git lfs pull")
    return data


def is_ort_format(data: bytes) -> bool:
    return data[4:8] == ORT_FORMAT


def parse_model(data: bytes, path: Path) -> Any:
    try:
        model = model_proto().FromString(data)
        if model.graph.output and model.opset_import:
            return model
    except DecodeError:
        pass
    if data[0] == 0x08:  # every ONNX file opens with its IR version
        raise InputError(f"{path}: the model is cut off or damaged. Download or export it again.")
    raise InputError(f"{path}: not an ONNX model. Export the model to .onnx or .ort first.")
