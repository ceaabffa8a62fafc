"""Write a minimal model, its inputs, the right answer and a script that shows the fault."""

import math
from collections.abc import Mapping
from pathlib import Path
from string import Template

import numpy as np
import onnx

from stress.audit.plain import KNOWN_DOMAINS
from stress.audit.rounding import allowance, precision_of
from stress.audit.shrinking import Shown
from stress.audit.subject import Subject
from stress.graph.pieces import Piece, PlacedNode
from stress.runtime.installed import OPTIMIZATION_LEVELS
from stress.runtime.values import is_plain_tensor
from stress.schema.audits import MINIMAL_INPUTS, MINIMAL_MODEL, RIGHT_ANSWER, NodeSketch
from stress.tensors.differences import describe
from stress.tensors.formats import write_npz
from stress.tensors.types import Value, Values

RUNS = {"varies": 5000, "unset": 4}
SHOWN_VALUES, LISTING_CHARS = 16, 6000
MOST_SKETCHED, MOST_NEIGHBOURS = 16, 4


def write_evidence(folder: Path, subject: Subject, shown: Shown, inputs: Values) -> str:
    """Returns the minimal model as text."""
    piece, observed = shown
    expected, allowed = observed.dispute.expected, observed.dispute.allowed
    model = piece.to_model(inputs, {n: v for n, v in expected.items() if isinstance(v, np.ndarray)})
    folder.mkdir(parents=True, exist_ok=True)
    (folder / MINIMAL_MODEL).write_bytes(model.SerializeToString())
    write_npz(folder / MINIMAL_INPUTS, inputs)
    # With no independent answer, the script holds the runtime to its own first one.
    known = {n: v for n, v in expected.items() if observed.right and isinstance(v, np.ndarray)}
    precision = precision_of(piece.scope, piece.nodes, known.values(), subject.settings.on_device)
    gaps = {
        n: allowed[n]
        if n in allowed
        else allowance(v, precision, 1 * (v.itemsize == 1 and v.dtype != bool))
        for n, v in known.items()
    }
    write_npz(folder / RIGHT_ANSWER, dict(known))
    write_npz(folder / "minimal.allowed.npz", dict(gaps))
    template = Template(Path(__file__).with_name("repro.py.txt").read_text(encoding="utf-8"))
    script = template.substitute(settings=settings_of(subject, shown))
    (folder / "repro.py").write_text(script, encoding="utf-8")
    return listing(model, inputs, known)


def listing(model: onnx.ModelProto, inputs: Values, expected: Mapping[str, Value]) -> str:
    """Large constants show as inputs, without their values. This changes the model."""
    for tensor in [t for t in model.graph.initializer if math.prod(t.dims) > SHOWN_VALUES]:
        model.graph.initializer.remove(tensor)
        if all(info.name != tensor.name for info in model.graph.input):
            info = onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            model.graph.input.append(info)
    lines = [onnx.printer.to_text(model)[:LISTING_CHARS]]
    for side, values in (("given", inputs), ("expected", expected)):
        lines += [
            f"# {side} {n}: {describe(np.asarray(v))}"
            for n, v in values.items()
            if is_plain_tensor(v)
        ]
    return "\n".join(lines)


def settings_of(subject: Subject, shown: Shown) -> str:
    """As Python literals, so that no name can become code."""
    model, (first, *behind) = subject.model, subject.settings.providers
    is_custom = any(
        node.proto.domain not in KNOWN_DOMAINS or node.bodies for node in shown.piece.nodes
    )
    settings = {
        "SYMPTOM": shown.observed.symptom,
        "RUNS": RUNS.get(shown.observed.symptom, 1),
        "LEVEL": f"ORT_{OPTIMIZATION_LEVELS[model.optimization]}",
        "THREADS": subject.settings.intra_threads,
        "CONFIG": model.session_config,
        "PROVIDERS": [(first, model.provider_options), *((name, {}) for name in behind)],
        "PLUG_IN": model.provider_library,
        "CUSTOM_OPS": list(model.custom_ops) if is_custom else [],
    }
    return "\n".join(f"{name} = {value!a}" for name, value in settings.items())


def sketches(piece: Piece) -> tuple[NodeSketch, ...]:
    scope, own = piece.scope, piece.nodes[:MOST_SKETCHED]

    def beside(nodes: list[PlacedNode]) -> list[PlacedNode]:
        return [node for node in dict.fromkeys(nodes) if node not in piece.members][
            :MOST_NEIGHBOURS
        ]

    before = beside([source for node in own for source in scope.sources_of(node)])
    after = beside([user for node in own for user in scope.users_of(node)])
    return tuple(
        NodeSketch(
            node.proto.name, node.op, node.inputs[:8], node.outputs[:8], node in piece.members
        )
        for node in dict.fromkeys((*before, *own, *after))
    )
