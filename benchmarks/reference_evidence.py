"""The evidence for which operators the audit lets `onnx.reference` judge.

python benchmarks/reference_evidence.py [--all] [OPERATOR...]

Every one-node test case of the onnx package runs in both, as it is and with other opsets, values,
sizes and attributes. It prints where they disagree: on what is trusted, or with --all anywhere.
"""

import os
import sys
import warnings
from collections import Counter, defaultdict
from contextlib import nullcontext, suppress
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.backend.test.loader import load_model_tests

from stress.audit import reference
from stress.audit.plain import Plain, arguments_of
from stress.audit.rounding import Judge
from stress.audit.subject import Subject
from stress.graph.pieces import Scope
from stress.runtime.providers import CPU
from stress.runtime.settings import SessionSettings
from stress.schema.plan import ModelPlan

VARIANTS = 24
ABORTING = ("TfIdfVectorizer",)  # the runtime aborts on some of its variants
OPSETS = (7, 9, 10, 11, 12, 13, 14, 16, 17, 18, 19, 21)
rng = np.random.default_rng(0)


def as_value(given):
    return (
        numpy_helper.to_array(given) if isinstance(given, onnx.TensorProto) else np.asarray(given)
    )


def one_node_cases():
    by_operator = defaultdict(list)
    for case in load_model_tests(kind="node"):
        graph, (inputs, _) = case.model.graph, case.data_sets[0]
        if len(graph.node) == 1 and not any(isinstance(v, list | None) for v in inputs):
            values = {i.name: as_value(v) for i, v in zip(graph.input, inputs, strict=True)}
            by_operator[graph.node[0].op_type].append((case.model, values))
    return by_operator


def variant(model, values, attributes):
    """Another opset, some attributes from the operator's other cases, and other values."""
    model, values = onnx.ModelProto.FromString(model.SerializeToString()), dict(values)
    node = model.graph.node[0]
    if not node.domain and rng.random() < 0.5:
        model.opset_import[0].version = rng.choice(OPSETS)
    own = {each.name: each for each in node.attribute}
    for name, choices in attributes.items():
        if rng.random() < 0.3:
            own[name] = choices[rng.integers(len(choices))]
    for name, each in own.items():
        if each.type == onnx.AttributeProto.INT and name != "to" and rng.random() < 0.15:
            own[name] = helper.make_attribute(name, each.i ^ 1)
    model.graph.node[0].CopyFrom(
        onnx.NodeProto(
            op_type=node.op_type,
            domain=node.domain,
            input=node.input,
            output=node.output,
            attribute=own.values(),
        )
    )
    mean, spread = [(0, 1), (0, 1), (0.5, 0.2), (0, 100), (1000, 1)][rng.integers(5)]
    for position, (name, value) in enumerate(values.items()):
        if value.dtype.kind == "f" and (position == 0 or value.size > 8):
            shape = np.array(value.shape, int)
            if position == 0 and rng.random() < 0.5:
                shape[2:] += rng.integers(0, 4, len(shape[2:]))
            values[name] = np.asarray(rng.normal(mean, spread, shape)).astype(value.dtype)
        elif value.dtype == np.int64 and position and value.size <= 8 and rng.random() < 0.3:
            values[name] = np.asarray(value + rng.choice([-9, -2, -1, 0, 0, 1, 2, 9], value.shape))
    if rng.random() < 0.2:
        kind = rng.choice(["int32", "int64", "uint8", "int8", "float16", "float64"])
        values = {n: v.astype(kind) if v.dtype == np.float32 else v for n, v in values.items()}
    return model, values


def disagreement(model, values):
    """None if either side does not run it."""
    model.ir_version = min(model.ir_version, 10)
    scope = Scope(model, model.graph, Path())
    plain = Plain(
        Subject(ModelPlan("m", "m"), SessionSettings((CPU,), 1), nullcontext, nullcontext)
    )
    with suppress(Exception):
        (node,) = scope.nodes
        arguments = arguments_of(scope, node, values)
        if node.bodies or node.op in ABORTING:
            return None
        theirs = plain.alone(scope, node, arguments)
        if ours := reference.Reference().opinion(scope, node, arguments, theirs, 0.5):
            dispute = Judge(plain, False).dispute(scope.whole(), values, ours, theirs)
            return dispute.differences[0].summary if dispute else ""
    return None


def main():
    warnings.simplefilter("ignore")
    if "--all" in sys.argv:
        reference.is_trusted = lambda *_: True
    wanted, totals = {word for word in sys.argv[1:] if word != "--all"}, Counter()
    for operator, cases in one_node_cases().items():
        if wanted and operator not in wanted:
            continue
        attributes = defaultdict(list)
        for model, _ in cases:
            for each in model.graph.node[0].attribute:
                attributes[each.name].append(each)
        trials = [
            variant(*case, attributes)
            for case in cases
            for _ in range(VARIANTS * (5 if wanted else 1))
        ]
        found = [
            (disagreement(*t), *t) for t in (*cases, *trials) if operator in (wanted or {operator})
        ]
        ran, disputed = [f for f in found if f[0] is not None], [f for f in found if f[0]]
        totals.update(operators=bool(ran), trials=len(ran), disagreements=len(disputed))
        if ran:
            print(f"{operator}: {len(disputed)} of {len(ran)}")
        for summary, model, values in disputed[:: max(1, len(disputed) // (12 if wanted else 2))]:
            node, shapes = model.graph.node[0], [value.shape for value in values.values()]
            given = {each.name: helper.get_attribute_value(each) for each in node.attribute}
            print(f"    opset {model.opset_import[0].version} {shapes} {given}: {summary}"[:300])
    print(dict(totals))


if __name__ == "__main__":
    main()
