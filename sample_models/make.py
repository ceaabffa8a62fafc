"""Make the sample models and their input and reference files: python sample_models/make.py

The weights are seeded random numbers. The models do the work of their kind and predict nothing.
"""

import json
import os
import re
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from stress.samples.prompts import OPENING

MORE_WORDS = """once upon time there is are were will be it he they we you i not no yes or but if
so because when where how why who this these those my your his our their all some many few more
old new good long little great red blue green house tree river road town king child dog bird fish
day year world way hello came went found made said knew took gave looked ran slept sang ? !"""
HERE = Path(__file__).parent
FLOAT, INT8, INT64 = TensorProto.FLOAT, TensorProto.INT8, TensorProto.INT64
rng = np.random.default_rng(2027)


class Builder:
    def __init__(self):
        self.nodes, self.constants = [], []

    def constant(self, value, dtype=np.float32):
        name = f"c{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def weights(self, *shape, fan_in):
        return self.constant(rng.standard_normal(shape) / np.sqrt(fan_in))

    def op(self, kind, *inputs, out=None, **attributes):
        outputs = out or [f"t{len(self.nodes)}"]
        self.nodes.append(helper.make_node(kind, inputs, outputs, **attributes))
        return outputs[0]

    def dense(self, x, size_in, size_out, out=None):
        product = self.op("MatMul", x, self.weights(size_in, size_out, fan_in=size_in))
        return self.op("Add", product, self.weights(size_out, fan_in=100), out=out)

    def write(self, path, inputs, outputs):
        infos = [
            [helper.make_tensor_value_info(*spec) for spec in side] for side in (inputs, outputs)
        ]
        graph = helper.make_graph(self.nodes, path.stem, *infos, self.constants)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        onnx.checker.check_model(model)
        onnx.save(model, path)

    def save(self, name, inputs, outputs, sample):
        self.write(HERE / f"{name}.onnx", inputs, outputs)
        results = onnxruntime.InferenceSession(HERE / f"{name}.onnx").run(None, sample)
        np.savez(HERE / f"{name}.input.npz", **sample)
        names = [spec[0] for spec in outputs]
        np.savez(HERE / f"{name}.reference.npz", **dict(zip(names, results, strict=True)))


def cnn():
    b, x, channels = Builder(), "image", 3
    for width in (16, 32, 64):
        kernel = b.weights(width, channels, 3, 3, fan_in=channels * 4.5)
        x = b.op("Relu", b.op("Conv", x, kernel, pads=[1] * 4))
        x, channels = b.op("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2]), width
    pooled = b.op("Flatten", b.op("GlobalAveragePool", x))
    b.op("Softmax", b.dense(pooled, channels, 10), out=["probabilities"])
    sample = {"image": rng.random((1, 3, 64, 64), np.float32)}
    b.save(
        "cnn",
        [("image", FLOAT, ["batch", 3, 64, 64])],
        [("probabilities", FLOAT, ["batch", 10])],
        sample,
    )


def encoder():
    b, width, heads, vocabulary, longest = Builder(), 64, 4, 1000, 128
    length = b.op("Shape", "input_ids", start=1)
    zero = b.constant([0], np.int64)
    positions = b.op("Slice", b.weights(longest, width, fan_in=1), zero, length)
    x = b.op("Add", b.op("Gather", b.weights(vocabulary, width, fan_in=1), "input_ids"), positions)
    hidden = b.op("Sub", b.constant(1), b.op("Cast", "attention_mask", to=FLOAT))
    bias = b.op("Unsqueeze", b.op("Mul", hidden, b.constant(-1e4)), b.constant([1, 2], np.int64))
    split, joined = b.constant([0, 0, heads, -1], np.int64), b.constant([0, 0, width], np.int64)
    # The bias is optional, but ONNX Runtime 1.17 aborts without it.
    norm = b.constant(np.ones(width)), b.constant(np.zeros(width))
    for _ in range(2):
        q, k, v = (
            b.op("Transpose", b.op("Reshape", b.dense(x, width, width), split), perm=order)
            for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        )
        scores = b.op("Mul", b.op("MatMul", q, k), b.constant((width / heads) ** -0.5))
        mixed = b.op("MatMul", b.op("Softmax", b.op("Add", scores, bias)), v)
        mixed = b.op("Reshape", b.op("Transpose", mixed, perm=[0, 2, 1, 3]), joined)
        x = b.op("LayerNormalization", b.op("Add", x, b.dense(mixed, width, width)), *norm)
        wide = b.op("Relu", b.dense(x, width, 4 * width))
        x = b.op("LayerNormalization", b.op("Add", x, b.dense(wide, 4 * width, width)), *norm)
    b.op("Identity", x, out=["embeddings"])
    mask = (np.arange(48) < 40).astype(np.int64)[None]
    sample = {"input_ids": rng.integers(vocabulary, size=(1, 48)) * mask, "attention_mask": mask}
    inputs = [(name, INT64, ["batch", "tokens"]) for name in sample]
    b.save("encoder", inputs, [("embeddings", FLOAT, ["batch", "tokens", width])], sample)


def int8():
    b, x, channels, scale = Builder(), "pixels", 3, 1 / 127
    zero = b.constant(0, np.int8)
    for width, out in ((16, None), (32, None), (8, ["features"])):
        # Small weights keep x86 CPUs without VNNI from saturating their 16-bit sums.
        kernel = b.constant(rng.integers(-31, 32, (width, channels, 3, 3)), np.int8)
        step = b.constant(1 / (18 * np.sqrt(9 * channels)))
        real = b.op("DequantizeLinear", x, b.constant(scale), zero)
        real = b.op(
            "Conv", real, b.op("DequantizeLinear", kernel, step, zero), strides=[2, 2], pads=[1] * 4
        )
        channels, scale = width, 1 / 48
        x = b.op("QuantizeLinear", real, b.constant(scale), zero, out=out)
    sample = {"pixels": rng.integers(-127, 128, (1, 3, 96, 96), np.int8)}
    b.save("int8", [("pixels", INT8, [1, 3, 96, 96])], [("features", INT8, [1, 8, 12, 12])], sample)


def recurrent():
    b, features, width = Builder(), 40, 96
    gates = [b.weights(1, 4 * width, size, fan_in=size) for size in (features, width)]
    outputs = ["steps", "hidden_out", "cell_out"]
    b.op("LSTM", "frames", *gates, "", "", "hidden", "cell", out=outputs, hidden_size=width)
    b.op(
        "Sigmoid",
        b.dense(b.op("Squeeze", "steps", b.constant([1], np.int64)), width, 1),
        out=["speech"],
    )
    state = [1, "batch", width]
    inputs = [
        ("frames", FLOAT, ["time", "batch", features]),
        ("hidden", FLOAT, state),
        ("cell", FLOAT, state),
    ]
    results = [
        ("speech", FLOAT, ["time", "batch", 1]),
        ("hidden_out", FLOAT, state),
        ("cell_out", FLOAT, state),
    ]
    sample = {"frames": rng.random((50, 1, features), np.float32)}
    sample |= {name: rng.random((1, 1, width), np.float32) / 10 for name in ("hidden", "cell")}
    b.save("recurrent", inputs, results, sample)


def tabular():
    b = Builder()
    category = b.op("Flatten", b.op("Gather", b.weights(20, 8, fan_in=1), "categories"))
    x = b.op("Concat", "numbers", category, axis=1)
    x = b.op("Relu", b.dense(b.op("Relu", b.dense(x, 36, 128)), 128, 64))
    b.op("Softmax", b.dense(x, 64, 4), out=["probabilities"])
    inputs = [("numbers", FLOAT, ["rows", 12]), ("categories", INT64, ["rows", 3])]
    sample = {
        "numbers": rng.random((256, 12), np.float32),
        "categories": rng.integers(20, size=(256, 3)),
    }
    b.save("tabular", inputs, [("probabilities", FLOAT, ["rows", 4])], sample)


def decoder():
    """In the form of optimum's exports: a folder, with a config and a tokenizer."""
    b, width, heads, layers, longest = Builder(), 64, 4, 2, 1024
    words = ["[unknown]", *sorted(set(re.findall(r"\w+|\S", f"{OPENING} {MORE_WORDS}".lower())))]
    table = b.weights(len(words), width, fan_in=1)
    places = b.op("Gather", b.weights(longest, width, fan_in=1), "position_ids")
    x = b.op("Add", b.op("Gather", table, "input_ids"), places)
    zero, one = b.constant(0, np.int64), b.constant(1, np.int64)
    total = b.op("Squeeze", b.op("Shape", "attention_mask", start=1))
    first = b.op("Sub", total, b.op("Squeeze", b.op("Shape", "input_ids", start=1)))
    queries = b.op("Unsqueeze", b.op("Range", first, total, one), b.constant([1], np.int64))
    is_past = b.op("LessOrEqual", b.op("Range", zero, total, one), queries)
    is_real = b.op("Cast", "attention_mask", to=TensorProto.BOOL)
    is_seen = b.op("And", is_past, b.op("Unsqueeze", is_real, b.constant([1, 2], np.int64)))
    bias = b.op("Where", is_seen, b.constant(0), b.constant(-1e9))
    split, joined = b.constant([0, 0, heads, -1], np.int64), b.constant([0, 0, width], np.int64)
    norm = b.constant(np.ones(width)), b.constant(np.zeros(width))
    caches = [f"{layer}.{side}" for layer in range(layers) for side in ("key", "value")]
    for layer in range(layers):
        q, *new = (
            b.op("Transpose", b.op("Reshape", b.dense(x, width, width), split), perm=[0, 2, 1, 3])
            for _ in range(3)
        )
        k, v = (
            b.op("Concat", f"past_key_values.{name}", own, axis=2, out=[f"present.{name}"])
            for name, own in zip(caches[2 * layer :], new, strict=False)
        )
        scores = b.op("MatMul", q, b.op("Transpose", k, perm=[0, 1, 3, 2]))
        scores = b.op("Add", b.op("Mul", scores, b.constant((width / heads) ** -0.5)), bias)
        mixed = b.op("Transpose", b.op("MatMul", b.op("Softmax", scores), v), perm=[0, 2, 1, 3])
        mixed = b.dense(b.op("Reshape", mixed, joined), width, width)
        x = b.op("LayerNormalization", b.op("Add", x, mixed), *norm)
        wide = b.op("Relu", b.dense(x, width, 4 * width))
        x = b.op("LayerNormalization", b.op("Add", x, b.dense(wide, 4 * width, width)), *norm)
    b.dense(x, width, len(words), out=["logits"])
    tokens, past = ["batch_size", "sequence_length"], "past_sequence_length"
    both = f"{past} + sequence_length"
    inputs = [("input_ids", INT64, tokens), ("attention_mask", INT64, ["batch_size", both])]
    inputs.append(("position_ids", INT64, tokens))
    outputs = [("logits", FLOAT, [*tokens, len(words)])]
    for name in caches:
        inputs.append(
            (f"past_key_values.{name}", FLOAT, ["batch_size", heads, past, width // heads])
        )
        outputs.append((f"present.{name}", FLOAT, ["batch_size", heads, both, width // heads]))
    (folder := HERE / "decoder").mkdir(exist_ok=True)
    b.write(folder / "model.onnx", inputs, outputs)
    config = {"model_type": "sample", "max_position_embeddings": longest, "vocab_size": len(words)}
    vocabulary = {word: number for number, word in enumerate(words)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {"type": "Lowercase"},
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": words[0]},
    }
    for name, content in (("config", config), ("tokenizer", tokenizer)):
        (folder / f"{name}.json").write_text(json.dumps(content) + "\n")


if __name__ == "__main__":
    for make in (cnn, encoder, int8, recurrent, tabular, decoder):
        make()
