"""What an audit covered, and what it learnt about a fault. Kept in reports and bundles."""

from typing import Literal

from msgspec import Struct

Symptom = Literal["wrong", "error", "crash", "varies", "unset"]
AuditCause = Literal[
    "optimization", "kernel", "provider", "threads", "unset-memory", "nondeterministic"
]
# The files that an audit adds to a bundle.
MINIMAL_MODEL, MINIMAL_INPUTS, RIGHT_ANSWER = (
    "minimal.onnx",
    "minimal.inputs.npz",
    "minimal.expected.npz",
)


class LayerError(Struct, frozen=True):
    """What one layer adds, against another model whose tensors it is given."""

    node: str
    op_type: str
    error: float  # relative, in the L2 norm


class AuditInfo(Struct, frozen=True):
    """Node counts leave constants out, and count a function's body once for each call."""

    nodes: int = 0
    against_plain: int = 0  # held to an unoptimized, single-threaded CPU
    locally: int = 0  # of those: with the runtime's own inputs to each, so that no error adds up
    against_reference: int = 0
    inputs: int = 0
    hard_inputs: int = 0  # among those
    seconds: float = 0.0
    errors: tuple[float, ...] = ()  # the worst relative error in each equal stretch of the graph
    skipped: str = ""  # why there was no audit
    cache: str = ""  # for a decoder: what came of holding its steps to one pass over the text
    layers: tuple[LayerError, ...] = ()  # in a comparison of two models: the worst

    @property
    def why_none(self) -> str:
        return self.skipped or "no independent result could judge its operators"


class NodeSketch(Struct, frozen=True):
    name: str
    op_type: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    at_fault: bool  # the others are its neighbours


class Diagnosis(Struct, frozen=True):
    symptom: Symptom
    cause: AuditCause
    case: str  # the input that showed it, in words
    nodes: tuple[NodeSketch, ...]
    op_types: tuple[str, ...]  # of all the nodes at fault, where `nodes` may list only the first
    node_count: int
    position: float  # of the last of them, from 0 to 1 along the graph
    right: tuple[str, ...]  # who gives the expected result
    wrong: tuple[str, ...]  # who gives the runtime's
    cure: str | None = None
    optimizer: str | None = None
    has_minimal_model: bool = False
    weight_bytes: int = 0  # of the user's, in the minimal model
    listing: str = ""  # that model as text, with the shapes of its inputs and its right answer
