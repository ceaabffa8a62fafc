"""Read an .onnx file's protobuf, without its external weights."""

from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from stress.schema.errors import InputError, accessing

LFS_POINTER = b"version https://git-lfs"
PROTOBUF_LIMIT = 2**31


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


def parse_model(data: bytes, path: Path) -> onnx.ModelProto:
    try:
        model = onnx.ModelProto.FromString(data)
        if model.graph.output and model.opset_import:
            return model
    except DecodeError:
        pass
    if data[0] == 0x08:  # every ONNX file opens with its IR version
        raise InputError(f"{path}: the model is cut off or damaged. Download or export it again.")
    raise InputError(f"{path}: not an ONNX model. Export the model to .onnx or .ort first.")
