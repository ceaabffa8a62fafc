"""Read an .ort file's graph into an ONNX protobuf, leaving out large weights."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx

from stress.runtime.ort import ort  # noqa: F401  (first, to turn telemetry off)
from stress.schema.errors import InputError

SMALL_TENSOR_BYTES = 512
TENSOR_TYPE = 1


def is_ort_format(data: bytes) -> bool:
    return data[4:8] == b"ORTM"


def parse_ort_model(data: bytes, path: Path) -> onnx.ModelProto:
    from onnxruntime.tools.ort_format_model.ort_flatbuffers_py.fbs import InferenceSession

    model = onnx.ModelProto()
    try:
        source = InferenceSession.InferenceSession.GetRootAsInferenceSession(data, 0).Model()
        for opset in each(source, "OpsetImport"):
            model.opset_import.add(domain=opset.Domain(), version=opset.Version())
        copy_graph(source.Graph(), model.graph)
    except (struct.error, TypeError, ValueError, AttributeError, IndexError):
        raise InputError(f"{path}: the model is cut off or damaged. Convert it again.") from None
    return model


def each(table: Any, field: str) -> Iterator[Any]:
    return map(getattr(table, field), range(getattr(table, f"{field}Length")()))


def copy_graph(source: Any, graph: Any) -> None:
    for name in each(source, "Inputs"):
        graph.input.add(name=name)
    for name in each(source, "Outputs"):
        graph.output.add(name=name)
    for argument in each(source, "NodeArgs"):
        if is_scalar(argument.Type()):  # the session reports every other shape itself
            graph.value_info.add(name=argument.Name()).type.tensor_type.shape.SetInParent()
    for tensor in each(source, "Initializers"):
        copy = graph.initializer.add(
            name=tensor.Name(), dims=each(tensor, "Dims"), data_type=tensor.DataType()
        )
        if tensor.RawDataLength() <= SMALL_TENSOR_BYTES:
            copy.raw_data = bytes(each(tensor, "RawData"))
    for node in each(source, "Nodes"):
        copy = graph.node.add(
            op_type=node.OpType(), input=each(node, "Inputs"), output=each(node, "Outputs")
        )
        for given in each(node, "Attributes"):
            attribute = copy.attribute.add(
                name=given.Name(),
                i=given.I(),
                ints=each(given, "Ints"),
                strings=each(given, "Strings"),
            )
            if given.G():
                copy_graph(given.G(), attribute.g)


def is_scalar(kind: Any) -> bool:
    from onnxruntime.tools.ort_format_model.ort_flatbuffers_py.fbs import TensorTypeAndShape

    if not kind or kind.ValueType() != TENSOR_TYPE:
        return False
    tensor = TensorTypeAndShape.TensorTypeAndShape()
    tensor.Init(kind.Value().Bytes, kind.Value().Pos)
    return bool(tensor.Shape()) and not tensor.Shape().DimLength()
