"""Small models for publicly reported ONNX Runtime bugs. The tests and the benchmark share them."""

from typing import NamedTuple

import numpy as np
from builders import write_model


class Bug(NamedTuple):
    report: int  # its number in the runtime's tracker
    faulty: str
    fixed: str | None
    needs_deep_audit: bool
    kind: str
    cause: str
    op_types: list[str]
    text: str
    opset: int = 13
    weights: dict = {}  # noqa: RUF012

    def write(self, path):
        return write_model(path, self.text, self.opset, **self.weights)


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype(np.float32)


BYTES = np.random.default_rng(0).integers(-127, 128, (64, 16)).astype(np.int8)
# fmt: off
BUGS = {
    "pad_maxpool": Bug(
        24737, "1.30.0", "1.32.0", False, "incorrect", "optimization", ["Pad", "MaxPool"],
        """(float[1,3,16,16] x) => (float[1,8,8,8] y) {
            c = Conv<pads=[1,1,1,1]>(x, w) p = Pad(c, pads)
            y = MaxPool<kernel_shape=[3,3], strides=[2,2]>(p) }""",
        weights={"w": normal(8, 3, 3, 3), "pads": np.array([0, 0, 1, 1, 0, 0, 1, 1])}),
    "cast_int_bool": Bug(
        28089, "1.24.4", "1.26.0", False, "incorrect", "kernel", ["Cast"],
        "(float[32] x) => (bool[32] y) { s = Mul(x, k) i = Cast<to=6>(s) y = Cast<to=9>(i) }",
        weights={"k": np.array(3, np.float32)}),
    "divmul_load_failure": Bug(
        32416, "1.32.0", None, False, "error", "optimization", ["Cast", "Div", "Mul"],
        """(float[8] x, float[8] d) => (float[8] y) {
            same = Cast<to=1>(x) e = Exp(d) r = Div(one, e) y = Mul(r, same) }""",
        weights={"one": np.array(1, np.float32)}),
    "pad_wrap_long": Bug(
        32725, "1.30.0", "1.32.0", False, "incorrect", "unset-memory", ["Pad"],
        '(float[4,3] x) => (float[4,13] y) { y = Pad<mode="wrap">(x, pads) }',
        19, {"pads": np.array([0, 5, 0, 5])}),
    "scatternd_add_race": Bug(
        23396, "1.32.0", None, True, "incorrect", "threads", ["ScatterND"],
        """(float[32,64] data, int64[8192,1] index, float[8192,64] update) => (float[32,64] y) {
            y = ScatterND<reduction="add">(data, index, update) }""", 16),
    "layernorm_nan": Bug(
        28463, "1.26.0", "1.30.0", True, "incorrect", "kernel", ["LayerNormalization"],
        "(float[4,256] x) => (float[4,256] y) { y = LayerNormalization(x, gain, bias) }",
        17, {"gain": np.ones(256, np.float32), "bias": np.zeros(256, np.float32)}),
    "einsum_empty": Bug(
        23379, "1.24.4", "1.25.1", True, "crash", "kernel", ["Einsum"],
        '(float[rows,8] x) => (float[rows,4] y) { y = Einsum<equation="ij,jk->ik">(x, w) }',
        weights={"w": normal(8, 4)}),
}
# These show only on a CPU that has AVX2 and no VNNI.
SATURATIONS = {
    "matmul_integer_saturation": Bug(
        7524, "1.32.0", None, False, "incorrect", "kernel", ["MatMulInteger"],
        "(uint8[4,64] x) => (int32[4,16] y) { y = MatMulInteger(x, w) }", weights={"w": BYTES}),
    "qdq_matmul_saturation": Bug(
        19109, "1.32.0", None, False, "incorrect", "kernel", ["DequantizeLinear", "MatMul"],
        """(float[4,64] x) => (float[4,16] y) {
            xq = QuantizeLinear(x, step, middle) xd = DequantizeLinear(xq, step, middle)
            wd = DequantizeLinear(w, step, zero) m = MatMul(xd, wd)
            yq = QuantizeLinear(m, coarse, middle) y = DequantizeLinear(yq, coarse, middle) }""",
        weights={"w": BYTES, "step": np.array(1 / 128, np.float32), "zero": np.array(0, np.int8),
                 "coarse": np.array(1 / 16, np.float32), "middle": np.array(128, np.uint8)}),
}
# fmt: on
