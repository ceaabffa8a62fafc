"""Word what an audit found."""

from stress.schema.audits import Diagnosis
from stress.schema.facts import Failure, furthest
from stress.schema.report import Finding
from stress.schema.units import counted, show_bytes

NAMED_NODES = 6
LOOK_AT = {
    "optimization": "A graph optimizer changes what the model means.",
    "kernel": "The fault is in the runtime's own code for these nodes.",
    "provider": "The fault is in the provider, its driver or the device.",
    "threads": "Threads inside an operator race, or split its work wrongly.",
    "unset-memory": "A kernel reads memory before it writes it, or leaves output unwritten.",
    "nondeterministic": "One thread does not mend it.",
}


def audit_finding(model: str, failure: Failure, time_s: float) -> Finding:
    diagnosis = failure.diagnosis
    assert diagnosis
    return Finding(
        failure.kind,
        "fail",
        model,
        f"{nodes_at_fault(diagnosis)} {what_happens(failure, diagnosis)}",
        diagnosis.cause,
        who_agrees(failure, diagnosis),
        next_step(diagnosis),
        time_s=time_s,
        failure=failure,
        cure=diagnosis.cure,
        op_types=diagnosis.op_types,
    )


def nodes_at_fault(diagnosis: Diagnosis) -> str:
    """A node with no name goes by the tensor that it makes."""
    own = [node for node in diagnosis.nodes if node.at_fault][:NAMED_NODES]
    named = ", ".join(f"{node.op_type} {(node.name or node.outputs[0])!r}" for node in own)
    more = diagnosis.node_count - len(own)
    return named + (f" and {counted(more, 'more node')}" if more else "")


def what_happens(failure: Failure, diagnosis: Diagnosis) -> str:
    s = "s" * (diagnosis.node_count == 1)
    if diagnosis.symptom == "error":
        return f"fail{s} on {diagnosis.case}, which is valid: {failure.text}"
    if diagnosis.symptom == "crash":
        return f"end{s} the process with {failure.text}, on {diagnosis.case}"
    found = furthest(failure.differences)
    worst = found.summary
    if element := found.worst:
        index, expected, actual = list(element.index), element.expected, element.actual
        worst = f"the worst, at {index}, should be {expected} and is {actual}"
    extent = f"{found.differing:,} of {found.size:,} elements of " if found.differing else ""
    what = "a wrong answer" if diagnosis.right else "two results"
    return f"give{s} {what} on {diagnosis.case}, in {extent}{found.output!r}: {worst}"


def who_agrees(failure: Failure, diagnosis: Diagnosis) -> str:
    sentences = {
        "varies": ["The result varies from call to call."],
        "unset": ["The result follows what lay in memory before the call."],
        "wrong": [failure.text],
    }.get(diagnosis.symptom, [])
    if len(diagnosis.right) == 1:
        sentences.append(f"The right answer is that of {diagnosis.right[0]}.")
    elif diagnosis.right:
        sentences.append(f"These agree on the right answer: {'; '.join(diagnosis.right)}.")
    if diagnosis.wrong:
        sentences.append(f"The runtime's answer is also that of {' and '.join(diagnosis.wrong)}.")
    if diagnosis.optimizer:
        sentences.append(f"With the optimizer {diagnosis.optimizer} off, the runtime is right too.")
    elif diagnosis.cure:
        sentences.append(f"With {diagnosis.cure}, the runtime is right too.")
    return " ".join(filter(None, sentences))


def next_step(diagnosis: Diagnosis) -> str:
    remedy = (
        f"Give {diagnosis.cure}" if diagnosis.cure else "No setting mends it. Try another --runtime"
    )
    text = f"{LOOK_AT[diagnosis.cause]} {remedy}."
    if diagnosis.has_minimal_model:
        text += " To report it, the bundle has issue.md, repro.py and minimal.onnx"
        weights = f", which holds {show_bytes(diagnosis.weight_bytes)} of your model's constants"
        text += f"{weights if diagnosis.weight_bytes else ''}."
    return text


def cache_finding(model: str, failure: Failure, time_s: float) -> Finding:
    (found,), (cause, cure) = failure.differences, failure.cure or ("kernel", None)
    worst = found.summary
    if element := found.worst:
        worst = f"the one pass gives {element.expected}, and the steps {element.actual}"
    advice = "No setting mends it. Try another --runtime; if that does the same, export it again."
    return Finding(
        "incorrect",
        "fail",
        model,
        f"decoding step by step parts from one pass over the whole text at {failure.text} of "
        f"sample {failure.sample}, in {found.output!r}: {worst}",
        cause,
        "Both read the same tokens, so the cache, the positions or a kernel for one of the two "
        "lengths is wrong.",
        f"{LOOK_AT[cause]} Give {cure}." if cure else advice,
        time_s=time_s,
        failure=failure,
        cure=cure,
    )
