"""issue.md: an audit's finding as a text for the runtime's bug tracker."""

import re

from stress.report import words
from stress.schema.facts import runtime_name
from stress.schema.report import Environment, Finding, ModelReport
from stress.schema.units import printable, show_bytes

SYMPTOMS = {
    "wrong": "Wrong result from",
    "error": "A valid model fails in",
    "crash": "Crash in",
    "varies": "The result varies between calls in",
    "unset": "Uninitialized memory in the result of",
}


def bug_report(finding: Finding, model: ModelReport, environment: Environment) -> str:
    diagnosis = finding.failure and finding.failure.diagnosis
    assert diagnosis
    operators = " + ".join(re.sub(r"\W", "", op) for op in diagnosis.op_types[:6])
    cause = f" ({diagnosis.optimizer})" if diagnosis.optimizer else ""
    weights = f"{show_bytes(diagnosis.weight_bytes)} of the original model's weights"
    system = [
        f"ONNX Runtime  {runtime_name(model.versions)}",
        f"Provider      {model.session.provider if model.session else 'CPUExecutionProvider'}",
        f"Device        {model.device or environment.cpu}",
        f"System        {environment.system}",
        f"Python        {model.versions.get('python')}, numpy {model.versions.get('numpy')}",
    ]
    parts = [
        f"# {SYMPTOMS[diagnosis.symptom]} {operators}{cause}",
        "## Describe the issue",
        quoted(f"{finding.message}\n{finding.evidence}"),
        "The smallest graph that was found to show it:",
        quoted(words.node_lines(diagnosis)),
        "## To reproduce",
        "Put `repro.py`, `minimal.onnx` and the three `minimal.*.npz` files in one folder, and run "
        "`python repro.py`. It needs only numpy and onnxruntime, and exits 1 on the fault.",
        f"`minimal.onnx` holds {weights if diagnosis.weight_bytes else 'no weights'}, and its "
        "inputs are tensors from inside that model. Check that you may publish them.",
        *(["## Workaround", quoted(diagnosis.cure)] if diagnosis.cure else []),
        "## System",
        quoted("\n".join(system)),
    ]
    return "\n\n".join(parts) + "\n"


def quoted(text: str) -> str:
    """Nothing inside can end the block, since the fence is longer than any run of backticks."""
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}text\n{printable(text)}\n{fence}"
