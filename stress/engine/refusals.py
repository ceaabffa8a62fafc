"""When the runtime takes no input at all, find out whether an input could be to blame."""

from contextlib import nullcontext, suppress
from pathlib import Path

import onnx

from stress.audit.plain import Plain, arguments_of
from stress.audit.reference import Reference
from stress.audit.subject import Subject
from stress.audit.survey import bodies_run
from stress.audit.symptoms import error_of
from stress.graph.pieces import Piece, Scope
from stress.graph.proto import read_model_file
from stress.runtime.ort import error_text
from stress.runtime.settings import SessionSettings
from stress.schema.plan import ModelPlan
from stress.tensors.types import Values

REFERENCE_S = 5.0


def cause_beyond_inputs(model: ModelPlan, settings: SessionSettings, inputs: Values) -> str | None:
    """A message for the user, if no other input would mend the error that this one meets."""
    path = Path(model.path)
    with suppress(Exception):
        proto = onnx.ModelProto.FromString(read_model_file(path))
        scope = Scope(proto, proto.graph, path.parent)
        subject = Subject(model, settings, nullcontext, nullcontext).plain()
        as_given = error_of(subject, Piece(scope, scope.nodes, scope.outputs, True), inputs)
        if as_given and not error_of(subject, scope.whole(), inputs):
            return (
                f"the model's own shape annotations are wrong, and no input mends that: {as_given} "
                "It runs without them. Export it again, or clear its value_info and give its "
                "outputs' dimensions names of their own."
            )
        return refusing_node(Plain(subject), scope, inputs)
    return None


def refusing_node(plain: Plain, scope: Scope, inputs: Values) -> str | None:
    values, varying = dict(inputs), set(inputs)
    for node in scope.nodes:
        arguments = arguments_of(scope, node, values)
        try:
            values |= plain.results(scope, node, arguments)
        except Exception as error:
            what = f"its {node.op} node for {node.outputs[0]!r} fails: {error_text(error)}"
            if varying.isdisjoint(node.inputs):
                return (
                    f"{what} No input reaches that node. Mend the model, or try another --runtime."
                )
            for body, given in bodies_run(plain, scope, node, values, arguments):
                if cause := refusing_node(plain, body.scope, given):
                    return cause
            Reference().valid_results(scope, node, arguments, REFERENCE_S)
            return (
                f"{what} The input is valid, since onnx.reference runs it. Try another --runtime."
            )
        if not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)
    return None
