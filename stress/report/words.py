"""Wording that the summary, the dashboard and the exported reports share."""

import os
from pathlib import Path

from stress.report.episodes import episode_details, generation_details
from stress.runtime.installed import provider_title
from stress.schema.audits import AuditInfo, Diagnosis
from stress.schema.facts import Fill, TensorSpec
from stress.schema.histogram import Latency
from stress.schema.plan import ModelPlan, Plan, Tolerance
from stress.schema.report import (
    Environment,
    Finding,
    Memory,
    ModelReport,
    Report,
    RequirementResult,
    Snapshot,
    label_of,
)
from stress.schema.units import command_line, counted, figure, show_bytes, show_ms, show_shape

COLUMNS = ("inferences", "per second", "p50", "p99", "max", "errors", "mismatches")


def latencies(latency: Latency, disturbed: bool) -> list[str]:
    """A star points to the note about other programs."""
    times = (latency.p50, latency.p99, latency.max)
    return [show_ms(ms) + "*" * disturbed if ms else "-" for ms in times]


def shape_figures(model: ModelReport) -> list[list[str]]:
    """A row for each shape, in the columns of `figures`."""
    return [
        [
            shape.label,
            f"{shape.inferences:,}",
            "",
            *latencies(shape.latency_ms, model.disturbed),
            "",
            "",
        ]
        for shape in model.shapes
    ]


def requirement(result: RequirementResult) -> str:
    model = label_of(result.model, result.host)
    return f"{model} {result.requirement} {result.state} ({result.shown})"


def figures(model: ModelReport) -> list[str]:
    times = latencies(model.latency_ms, model.disturbed)
    rate = figure(model.throughput_per_s) if model.seconds else "-"
    return [f"{model.inferences:,}", rate, *times, f"{model.errors:,}", f"{model.mismatches:,}"]


def plan_of(report: Report, name: str) -> ModelPlan:
    return next(model for model in report.plan.models if model.name == name)


def verdict_so_far(snapshot: Snapshot) -> str:
    report = snapshot.report
    if report.complete or report.verdict in ("fail", "error"):
        return report.verdict.upper()
    if not any(model.inferences for model in report.models):
        return "STARTING"
    if any(f.unjudged or f.provisional for f in report.findings):
        return "AT RISK"
    return "PASSING" if report.plan.checks_outputs else "NO ERRORS (UNCHECKED)"


def heading(finding: Finding) -> str:
    where = label_of(finding.model, finding.host)
    cause = f" ({finding.cause})" if finding.cause else ""
    return f"{finding.kind}{cause}{f' in {where}' if where else ''}"


def explanation(report: Report, finding: Finding) -> list[tuple[str, str]]:
    lines = [("evidence", finding.evidence), ("next", finding.next_step)]
    if failure := finding.failure:
        lines += [("nodes", node_lines(failure.diagnosis) if failure.diagnosis else "")]
        lines += [("log", "\n".join(failure.log)), ("stack", failure.stack)]
    return [(label, text) for label, text in (*lines, ("replay", replay(report, finding))) if text]


def node_lines(diagnosis: Diagnosis) -> str:
    return "\n".join(
        f"{', '.join(node.outputs)} = {node.op_type}({', '.join(node.inputs)})"
        for node in diagnosis.nodes
        if node.at_fault
    )


def replay(report: Report, finding: Finding) -> str:
    if not (report.folder and finding.model and finding.failure and finding.failure.bundle):
        return ""
    model, bundle = plan_of(report, finding.model), str(Path(report.folder, finding.failure.bundle))
    words = ["modelstress", "replay", os.path.join(".", bundle) if bundle[0] == "-" else bundle]
    for library in dict.fromkeys(name for each in report.plan.models for name in each.custom_ops):
        words += ["--custom-ops", library]
    if model.runtime:
        words += ["--runtime", model.runtime]
    if model.provider_library:
        words += ["--provider-library", model.provider_library]
    return command_line(words)


def versions(environment: Environment | ModelReport) -> str:
    known = dict(environment.versions)
    build = known.pop("build", "onnxruntime")
    return ", ".join(f"{build if k == 'onnxruntime' else k} {v}" for k, v in known.items())


def machine(environment: Environment) -> str:
    cpus, memory = counted(environment.cpus, "CPU"), show_bytes(environment.memory_bytes)
    return f"{environment.cpu}, {cpus}, {memory}, {environment.system}"


def memory(used: Memory) -> str:
    moments = {
        "before loading": used.before_loading,
        "after loading": used.after_loading,
        "after running": used.after_running,
        "after clean-up": used.after_cleanup,
    }
    return ", ".join(f"{show_bytes(n) if n else 'N/A'} {moment}" for moment, n in moments.items())


def tensor_type(spec: TensorSpec) -> str:
    text = spec.dtype if "map" in spec.containers else f"{spec.dtype} {show_shape(spec.shape)}"
    for container in reversed(spec.containers):
        text = f"{container} {f'from {spec.key_dtype} to' if container == 'map' else 'of'} {text}"
    if (scaling := spec.scaling or spec.own_scaling) and scaling.scale:
        text += f", scale {scaling.scale:g}, zero point {scaling.zero_point}"
    return text


def fill_text(fill: Fill, spec: TensorSpec) -> str:
    shown = ", ".join(map(str, fill.values[:4])) + (", ..." if fill.values[4:] else "")
    values = {
        "normal": "normal in [0, 1]" if "float" in spec.dtype else "normal in [0, 127]",
        "uniform": f"in [{fill.low}, {fill.high}]",
        "constant": f"= {shown}",
        "positions": f"counting from {fill.low}",
        "choice": f"from {shown}",
        "file": "from file",
    }[fill.kind]
    reason = f" ({fill.reason})" if fill.reason and fill.kind != "positions" else ""
    return f"{fill.name} {spec.dtype} {show_shape(fill.shape)} {values}{reason}"


def inputs(model: ModelReport, most: int = 6) -> list[str]:
    if not model.info or not model.samples:
        return []
    lines = dict.fromkeys(
        fill_text(fill, spec)
        for recipe in model.samples.recipes
        for fill, spec in zip(recipe, model.info.sample_inputs, strict=True)
    )
    more = [f"and {len(lines) - most} more"] if len(lines) > most else []
    return [*list(lines)[:most], *more] or ["none"]


def within(tolerance: Tolerance) -> str:
    return f"within atol {tolerance.atol:g} and rtol {tolerance.rtol:g}"


def checking(plan: Plan, wanted: ModelPlan, model: ModelReport) -> str:
    if not plan.checks_outputs:
        return "values not checked; only errors and NaN are looked for"
    if not model.samples:
        return ""
    has_episodes = model.info and model.info.wiring
    text = counted(model.samples.count, "episode" if has_episodes else "sample")
    if model.samples.twins:
        text += f" (with {counted(model.samples.twins, 'altered twin')})"
    elif model.samples.count == 1 and not model.samples.has_new_inputs:
        text += " (too few to show a stale inner buffer)"
    if model.samples.has_new_inputs:
        new = max(0, model.distinct_inputs - model.samples.distinct)
        text += (
            f" and {counted(new, 'new step' if has_episodes else 'new input')}"
            if model.distinct_inputs
            else " and new inputs"
        )
    text += f", {within(wanted.run_tolerance)}" if wanted.run_tolerance else ", bit for bit"
    if model.samples.references:
        source = "CPU reference" if wanted.cpu_reference else "reference"
        exact = wanted.reference_tolerance() == Tolerance()
        text += f"; {counted(model.samples.references, source)}"
        if left_out := model.samples.unreferenced:
            text += f" (none for {', '.join(left_out)})"
        text += ", exactly" if exact else f", {within(wanted.reference_tolerance())}"
    if model.session and model.session.fixed_noise:
        text += "; fixed noise in the place of its random operators"
    if model.session and model.session.excused:
        text += f"; random, so only type, rank and finiteness: {', '.join(model.session.excused)}"
    return text


def audit(info: AuditInfo) -> str:
    if not info.against_plain:
        return f"none: {info.why_none}"
    hard = f" ({info.hard_inputs} hard)" if info.hard_inputs else ""
    locally = {0: "end to end", info.against_plain: "step by step"}.get(
        info.locally, f"{info.locally:,} step by step"
    )
    return (
        f"{info.against_plain:,} of {counted(info.nodes, 'node')} against an unoptimized CPU "
        f"({locally}) and {info.against_reference:,} against onnx.reference, on "
        f"{counted(info.inputs, 'input')}{hard}"
    )


def provider(model: ModelReport) -> str:
    if not (session := model.session):
        return ""
    nodes = ", ".join(
        f"{provider_title(name)} {count}" for name, count in session.nodes_by_provider.items()
    )
    threads = (
        counted(session.intra_threads, "thread") if session.intra_threads else "default threads"
    )
    text = session.provider + (f" (nodes: {nodes})" if nodes else "") + f", {threads}"
    if len(model.workers) > 1:
        text += f", {len(model.workers)} workers on {counted(session.sessions, 'session')}"
    return text + (", deterministic" if session.deterministic else ", deterministic mode off")


def details(report: Report, model: ModelReport) -> list[tuple[str, str]]:
    """How a model was run, as labelled lines."""
    wanted = plan_of(report, model.name)
    lines = [
        (
            "runtime",
            f"{versions(model)}, from {wanted.runtime or 'our own environment'}"
            if any(report.plan.runtimes) and model.versions
            else "",
        ),
        ("provider", provider(model)),
        ("device", str(model.device or "")),
        *episode_details(wanted, model),
        ("inputs", "\n".join(inputs(model))),
        ("checks", checking(report.plan, wanted, model) * (not report.plan.audit_s)),
        ("audit", audit(model.audit) if model.audit else ""),
        ("cache", model.audit.cache if model.audit else ""),
    ]
    lines += generation_details(model)
    if pacing := model.pacing:
        text = f"service p50 {show_ms(pacing.service_ms.p50)}, p99 {show_ms(pacing.service_ms.p99)}"
        if pacing.rate_per_s:
            achieved = f"{figure(model.throughput_per_s)}/s of {figure(pacing.rate_per_s)}/s"
            text = f"{achieved} achieved, {pacing.late:,} late, {pacing.dropped:,} dropped; {text}"
        lines.append(("queue", f"{text}; latency counts from when a request was due"))
    if reloads := model.reloads:
        load, unload = show_ms(reloads.load_ms.p50), show_ms(reloads.unload_ms.p50)
        text = f"{reloads.count:,}; load p50 {load}, unload p50 {unload}"
        lines.append(("reloads", text if reloads.count else "none: the run ended before the first"))
    return [(label, text) for label, text in lines if text]
