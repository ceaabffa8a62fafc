"""issue.md: an audit's finding as a text for the runtime's bug tracker."""

import re
import shlex

from stress.runtime.installed import OPTIMIZATION_LEVELS
from stress.schema.facts import runtime_name
from stress.schema.report import Environment, Finding, ModelReport
from stress.schema.units import printable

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
    system = [
        f"ONNX Runtime  {runtime_name(model.versions)}",
        f"Provider      {model.session.provider if model.session else 'CPUExecutionProvider'}",
        f"Device        {model.device or environment.cpu}",
        f"System        {environment.system}",
        f"Python        {model.versions.get('python')}, numpy {model.versions.get('numpy')}",
    ]
    workaround = ["## Workaround", quoted(in_python(diagnosis.cure))] if diagnosis.cure else []
    parts = [
        f"# {SYMPTOMS[diagnosis.symptom]} {operators}{cause}",
        "## Describe the issue",
        quoted(f"{finding.message}\n{finding.evidence}"),
        "This is the smallest graph that was found to show it. Large constants appear as inputs.",
        quoted(diagnosis.listing),
        "## To reproduce",
        "Put `repro.py`, `minimal.onnx` and the three `minimal.*.npz` files in one folder, and run "
        "`python repro.py`. It needs only numpy and onnxruntime, and exits 1 on the fault.",
        *workaround,
        "## System",
        quoted("\n".join(system)),
        "Found with modelstress, which holds the runtime's answers to `onnx.reference`, and to "
        "running each node alone in an unoptimized CPU session with one thread.",
    ]
    return "\n\n".join(parts) + "\n"


def in_python(cure: str) -> str:
    """Our flags as the runtime's own API has them."""
    flag, value = shlex.split(cure)
    if flag == "--intra-threads":
        return f"options.intra_op_num_threads = {value}"
    if flag == "--optimization":
        level = f"ORT_{OPTIMIZATION_LEVELS[value]}"
        return f"options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.{level}"
    return f"options.add_session_config_entry{tuple(value.split('=', 1))}"


def quoted(text: str) -> str:
    """Nothing inside can end the block, since the fence is longer than any run of backticks."""
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}text\n{printable(text)}\n{fence}"
