"""Read a large .onnx file without its weights, which are then external data in that same file.

Protobuf would copy them twice, which takes longer than the runtime needs to load the model.
"""

import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import onnx
from google.protobuf.message import DecodeError

from stress.graph.proto import PROTOBUF_LIMIT
from stress.schema.errors import accessing
from stress.schema.units import KB, MB

LARGE_FILE, LARGE_TENSOR = 400 * MB, 64 * KB
GRAPH, INITIALIZER, RAW_DATA = 7, 5, 9  # the fields' numbers in onnx.proto
VARINT, LENGTH = 0, 2
FIXED_SIZES = {1: 8, 5: 4}


class Field(NamedTuple):
    content: int  # where it begins, after its tag and its length
    end: int


def read_if_large(path: Path) -> onnx.ModelProto | None:
    """None also for a file that is no sound model, which the usual way of reading explains."""
    with accessing(path):
        if not LARGE_FILE < path.stat().st_size < PROTOBUF_LIMIT:
            return None
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            try:
                model = without_weights(data, path.name)
            except (IndexError, KeyError, DecodeError):
                return None
    return model if model.graph.output and model.opset_import else None


def without_weights(data: mmap.mmap, name: str) -> onnx.ModelProto:
    model = onnx.ModelProto()
    for graph in merge_others(model, data, Field(0, len(data)), GRAPH):
        for initializer in merge_others(model.graph, data, graph, INITIALIZER):
            tensor = model.graph.initializer.add()
            for raw in merge_others(tensor, data, initializer, RAW_DATA):
                if raw.end - raw.content < LARGE_TENSOR:
                    tensor.raw_data = data[raw.content : raw.end]
                else:
                    tensor.external_data.add(key="location", value=name)
                    tensor.external_data.add(key="offset", value=str(raw.content))
    return model


def merge_others(message: Any, data: mmap.mmap, whole: Field, number: int) -> Iterator[Field]:
    """Yields the fields with this number, and merges all others into the message."""
    start = whole.content
    while start < whole.end:
        tag, content = varint(data, start)
        if tag & 7 in (VARINT, LENGTH):
            value, end = varint(data, content)
            content, end = (end, end + value) if tag & 7 == LENGTH else (content, end)
        else:
            end = content + FIXED_SIZES[tag & 7]
        if end > whole.end:
            raise DecodeError
        if tag >> 3 == number:
            yield Field(content, end)
        else:
            message.MergeFromString(data[start:end])
        start = end


def varint(data: mmap.mmap, start: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = 0
    for count in range(10):
        value |= (data[start + count] & 0x7F) << 7 * count
        if data[start + count] < 0x80:
            return value, start + count + 1
    raise DecodeError
