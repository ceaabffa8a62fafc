"""Small models for the tests, written in ONNX's text form."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


def write_model(path, text, opset=20, **weights):
    """By default, in a form that the oldest runtime loads."""
    header = (
        f'<ir_version: {9 + (opset > 20)}, opset_import: ["" : {opset}, "ai.onnx.ml" : 3]> model '
    )
    model = onnx.parser.parse_model(header + text)
    model.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in weights.items())
    onnx.save(model, path)
    return path


def write_fault_model(
    path, fault, at=700, size=0, work_us=20, width=64, dynamic=False, noisy=False
):
    """y = x (-x for an inner fault), where a one-off fault strikes on a session's call `at`."""
    inner = fault.endswith("_inner")
    settings = {"fault": fault.removesuffix("_inner"), "at": at, "size": size, "work_us": work_us}
    nodes = [
        helper.make_node("Fault", ["x"], ["t" if inner else "y"], domain="kit.faults", **settings)
    ]
    nodes += [helper.make_node("Neg", ["t"], ["y"])] * inner
    if noisy:
        nodes[-1].output[0] = "quiet"
        nodes.append(helper.make_node("RandomNormalLike", ["x"], ["noise"]))
        nodes.append(helper.make_node("Add", ["quiet", "noise"], ["y"]))
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, width]) for name in "xy")
    outputs = [y]
    if dynamic:  # a sequence cannot be preallocated
        nodes.append(helper.make_node("SequenceConstruct", ["x"], ["extra"]))
        outputs.append(helper.make_tensor_sequence_value_info("extra", TensorProto.FLOAT, None))
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("kit.faults", 1)]
    graph = helper.make_graph(nodes, "copy", [x], outputs)
    graph.value_info.extend(
        [helper.make_tensor_value_info("t", TensorProto.FLOAT, [1, width])] * inner
    )
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), path)
    return path


def weights(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype(np.float32)


def doubler(folder, name="double", shape="[1,4]", dtype="float"):
    return write_model(
        folder / f"{name}.onnx", f"({dtype}{shape} x) => ({dtype}{shape} y) {{ y = Add(x, x) }}"
    )


def adder(folder):
    return write_model(
        folder / "add.onnx", "(double[n,3] a, double[n,3] b) => (double[n,3] y) { y = Sub(a, b) }"
    )


def quantized(folder):
    """int8 in at scale 0.5, and the same real values out as uint8 at scale 0.25 around 100."""
    text = """(int8[1,6] x) => (uint8[1,6] y) {
        real = DequantizeLinear(x, half)
        y = QuantizeLinear(real, quarter, hundred) }"""
    scales = {"half": np.float32(0.5), "quarter": np.float32(0.25), "hundred": np.uint8(100)}
    return write_model(
        folder / "quantized.onnx", text, **{k: np.asarray(v) for k, v in scales.items()}
    )


def write_planted_model(path, fault, position=2, layers=4, width=32, name="planted", **settings):
    """Dense layers around a function that means y = x, which the fault library implements."""
    attributes = {"fault": fault, "at": 0, "size": 0, "work_us": 0} | settings
    nodes, x = [], "x"
    for layer in range(layers):
        if layer == position:
            nodes.append(
                helper.make_node(
                    "Fault", [x], [x := "copy"], name, domain="kit.faults", **attributes
                )
            )
        nodes.append(helper.make_node("MatMul", [x, "w"], [f"product{layer}"]))
        nodes.append(helper.make_node("Softsign", [f"product{layer}"], [x := f"layer{layer}"]))
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("kit.faults", 1)]
    body = [helper.make_node("Identity", ["in"], ["out"])]
    meaning = helper.make_function(
        "kit.faults", "Fault", ["in"], ["out"], body, opsets[:1], list(attributes)
    )
    ends = [
        [helper.make_tensor_value_info(n, TensorProto.FLOAT, ["rows", width])] for n in ("x", x)
    ]
    graph = helper.make_graph(
        nodes, "layers", *ends, [numpy_helper.from_array(weights(width, width) / 4, "w")]
    )
    onnx.save(
        helper.make_model(graph, opset_imports=opsets, functions=[meaning], ir_version=9), path
    )
    return path
