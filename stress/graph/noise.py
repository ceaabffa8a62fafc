"""Put fixed noise in the place of random operators, so that a model's outputs repeat.

Each operator gets a table of its own, read from an offset that is a new input of the model. The
session derives that offset from the other inputs, so the noise changes when they do.
"""

import itertools
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from stress.graph.noise_offset import OFFSET, TABLE_SIZE
from stress.tensors.types import Array

OLDEST_OPSET, CAST_LIKE_OPSET = 10, 15


def with_fixed_noise(model: onnx.ModelProto) -> bytes | None:
    """The changed model, or None if its opset is too old to say it in."""
    opset = max(
        (each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), default=0
    )
    if opset < OLDEST_OPSET:
        return None
    if model.functions:  # they could not see the offset
        from onnx.inliner import inline_local_functions

        model = inline_local_functions(model)
    Rewriter(opset).rewrite(model.graph, OFFSET)
    model.graph.input.append(helper.make_tensor_value_info(OFFSET, TensorProto.INT64, [1]))
    return model.SerializeToString()


class Rewriter:
    def __init__(self, opset: int) -> None:
        self.opset, self.names = opset, itertools.count()
        self.rng = np.random.default_rng(0)
        self.nodes: list[onnx.NodeProto] = []

    def rewrite(self, graph: onnx.GraphProto, offset: str, counter: str = "") -> None:
        outer, self.nodes = self.nodes, []
        if counter:  # each round of a loop needs other noise, or it might never end
            moved = self.op("Add", offset, self.op("Mul", counter, self.integers(97)))
            offset = self.op("Mod", moved, self.integers(TABLE_SIZE))
        for node in graph.node:
            for body in (each.g for each in node.attribute if each.HasField("g")):
                self.rewrite(body, offset, body.input[0].name if node.op_type == "Loop" else "")
            results = self.replacement(node, offset) if node.domain in ("", "ai.onnx") else []
            for result, name in zip(results, node.output, strict=False):
                self.nodes += [helper.make_node("Identity", [result], [name])] if name else []
            self.nodes += [] if results else [node]
        rewritten = onnx.GraphProto(node=self.nodes)
        del graph.node[:]
        graph.node.extend(rewritten.node)
        self.nodes = outer

    def replacement(self, node: onnx.NodeProto, offset: str) -> list[str]:
        given = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        kind, like = node.op_type.removesuffix("Like"), "".join(node.input[:1])
        uniform = self.rng.random
        if kind in ("RandomNormal", "RandomUniform"):
            if kind == "RandomNormal":
                table = self.rng.normal(given.get("mean", 0), given.get("scale", 1), TABLE_SIZE)
            else:
                table = self.rng.uniform(given.get("low", 0), given.get("high", 1), TABLE_SIZE)
            shape = self.op("Shape", like) if like else self.integers(*given["shape"])
            return [self.cast(self.noise(table, shape, offset), given.get("dtype"), like)]
        if kind == "Bernoulli":
            noise = self.noise(uniform(TABLE_SIZE), self.op("Shape", like), offset)
            return [
                self.cast(self.op("Less", noise, self.as_float(like)), given.get("dtype"), like)
            ]
        if kind == "Multinomial":  # the largest of the logits plus Gumbel noise is a fair draw
            draws = self.integers(given.get("sample_size", 1))
            shape = self.op("Concat", draws, self.op("Shape", like), axis=0)
            noise = self.noise(self.rng.gumbel(size=TABLE_SIZE), shape, offset)
            best = self.op("ArgMax", self.op("Add", noise, self.as_float(like)), axis=2, keepdims=0)
            return [
                self.cast(self.op("Transpose", best), given.get("dtype", TensorProto.INT32), "")
            ]
        if kind == "Dropout" and len(node.input) > 2 and node.input[2]:
            ratio = (
                self.as_float(node.input[1]) if node.input[1] else self.constant(np.float32(0.5))
            )
            ratio = self.op("Mul", ratio, self.as_float(node.input[2]))
            noise = self.noise(uniform(TABLE_SIZE), self.op("Shape", like), offset)
            kept = self.op("Not", self.op("Less", noise, ratio))
            gain = self.op(
                "Div", self.as_float(kept), self.op("Sub", self.constant(np.float32(1)), ratio)
            )
            return [self.op("Mul", like, self.cast(gain, None, like)), kept]
        return []

    def noise(self, table: Array, shape: str, offset: str) -> str:
        end = self.op("Add", offset, self.op("ReduceProd", shape))
        copies = self.op("Add", self.op("Div", end, self.integers(TABLE_SIZE)), self.integers(1))
        tiled = self.op("Tile", self.constant(table.astype(np.float32)), copies)
        allow_zero = {"allowzero": 1} if self.opset >= 14 else {}
        return self.op("Reshape", self.op("Slice", tiled, offset, end), shape, **allow_zero)

    def cast(self, name: str, dtype: int | None, like: str) -> str:
        if not dtype and like and self.opset >= CAST_LIKE_OPSET:
            return self.op("CastLike", name, like)
        return self.op("Cast", name, to=dtype or TensorProto.FLOAT)

    def as_float(self, name: str) -> str:
        return self.op("Cast", name, to=TensorProto.FLOAT)

    def integers(self, *values: int) -> str:
        return self.constant(np.array(values, np.int64))

    def constant(self, value: Any) -> str:
        return self.op("Constant", value=numpy_helper.from_array(np.asarray(value)))

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"modelstress.noise_{next(self.names)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], **attributes))
        return name
