"""One reader for each tensor file format, and the writer for the files that a run saves.

A reader returns what a file holds by tensor name. A tensor with no name comes under UNNAMED.
"""

import json
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from stress.schema.errors import InputError
from stress.schema.facts import TensorSpec
from stress.schema.units import MB, show_bytes
from stress.tensors.types import Value, Values, require_memory, widened

UNNAMED = ""
MAX_JSON_BYTES = 256 * MB
SMALLER = "Use fewer or smaller samples."


def read_npy(path: Path, _: TensorSpec | None) -> dict[str, Any]:
    # Mapping checks the header against the file's size before anything is allocated.
    return {UNNAMED: np.array(np.lib.format.open_memmap(path, "r"))}


def read_npz(path: Path, _: TensorSpec | None) -> dict[str, Any]:
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        require_memory(sum(member.file_size for member in members), "its arrays", SMALLER)
        return {
            member.filename.removesuffix(".npy"): np.lib.format.read_array(archive.open(member))
            for member in members
        }


def read_json(path: Path, spec: TensorSpec | None) -> dict[str, Any]:
    if path.stat().st_size > MAX_JSON_BYTES:
        raise InputError(f"JSON files are limited to {show_bytes(MAX_JSON_BYTES)}. Use .npz.")
    found = json.loads(path.read_bytes(), object_pairs_hook=without_repeats)
    bare_map = spec and spec.containers[:1] == ("map",) and spec.name not in found
    return found if isinstance(found, dict) and not bare_map else {UNNAMED: found}


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise InputError(f"{key!r} appears twice. Keep one.")
        found[key] = value
    return found


def read_pb(path: Path, spec: TensorSpec | None) -> dict[str, Any]:
    import onnx
    from onnx import numpy_helper

    kinds: dict[str, tuple[Any, Callable[[Any], Any]]] = {
        "tensor": (onnx.TensorProto, numpy_helper.to_array),
        "sequence": (onnx.SequenceProto, numpy_helper.to_list),
        "map": (onnx.MapProto, numpy_helper.to_dict),
        "optional": (onnx.OptionalProto, numpy_helper.to_optional),
    }
    message, convert = kinds[spec.containers[0] if spec and spec.containers else "tensor"]
    proto = message.FromString(path.read_bytes())
    if getattr(proto, "external_data", None):
        raise InputError("its data lies in another file. Save the tensor with its data inside.")
    return {proto.name: convert(proto)}


READERS = {".npy": read_npy, ".npz": read_npz, ".json": read_json, ".pb": read_pb}
PICTURES, SOUNDS = (".jpg", ".jpeg", ".png", ".webp", ".bmp"), (".wav", ".flac")
MEDIA = (*PICTURES, *SOUNDS, ".txt")
# Any other file is raw. These would be misread if their size happened to fit.
NOT_TENSORS = (".csv", ".tsv", ".pkl", ".pt", ".onnx", ".gif", ".tif", ".tiff", ".mp3", *MEDIA)


def write_npz(path: Path, values: Values) -> None:
    """Save values so that numpy.load opens them without pickle, and so does --input."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        for name, value in values.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                if isinstance(value, np.ndarray):
                    array = value.astype(str) if value.dtype.hasobject else widened(value)
                    np.lib.format.write_array(member, array, allow_pickle=False)
                else:
                    write_as_text(member, value)


def write_as_text(member: IO[bytes], value: Value) -> None:
    """An array of one string of JSON. Made whole, it would take 40 times the value's memory."""
    pieces = list(json_pieces(value))
    header = {"descr": f"<U{sum(map(len, pieces))}", "fortran_order": False, "shape": ()}
    np.lib.format.write_array_header_1_0(member, header)
    member.writelines(piece.encode("utf-32-le") for piece in pieces)


def json_pieces(value: Any) -> Iterator[str]:
    if isinstance(value, list) or getattr(value, "ndim", 0) > 1:
        yield "["
        for number, item in enumerate(value):
            yield ", " * bool(number)
            yield from json_pieces(item)
        yield "]"
    else:
        yield json.dumps(value, default=lambda item: widened(item).tolist())
