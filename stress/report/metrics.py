"""A live run's figures as Prometheus metrics."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from stress.schema.report import Report, Snapshot


def families(snapshot: Snapshot) -> Iterator[Any]:
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

    report, who = snapshot.report, ["model", "host"]
    for name, meaning in (
        ("inferences", "Measured inferences."),
        ("checked", "Measured inferences whose outputs were compared."),
        ("mismatches", "Inferences that differed from their baseline."),
        ("errors", "Inferences that returned an error."),
    ):
        counter = CounterMetricFamily(f"modelstress_{name}", meaning, labels=who)
        for model in report.models:
            counter.add_metric([model.name, model.host or ""], getattr(model, name))
        yield counter
    labels = [*who, "quantile"]
    latency = GaugeMetricFamily("modelstress_latency_seconds", "In the last second.", labels=labels)
    for model, recent in zip(report.models, snapshot.recent, strict=True):
        for point in recent[-1:]:
            for quantile, ms in (
                ("0.5", point.p50_ms),
                ("0.99", point.p99_ms),
                ("1", point.max_ms),
            ):
                latency.add_metric([model.name, model.host or "", quantile], ms / 1000)
    yield latency
    yield from token_families(report)
    findings = GaugeMetricFamily("modelstress_findings", "So far.", labels=["kind", "severity"])
    for key, count in Counter((f.kind, f.severity) for f in report.findings).items():
        findings.add_metric(key, count)
    yield findings
    yield GaugeMetricFamily(
        "modelstress_failing", "1 once the verdict is fail.", report.verdict == "fail"
    )
    if usage := snapshot.usage:
        for name in usage.__struct_fields__[1:]:
            if (value := getattr(usage, name)) is not None:
                yield GaugeMetricFamily(f"modelstress_{name}", "Of the engines or machine.", value)


def token_families(report: Report) -> Iterator[Any]:
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

    rows = [([m.name, m.host or ""], m.generation) for m in report.models if m.generation]
    tokens = CounterMetricFamily("modelstress_tokens", "Generated.", labels=["model", "host"])
    for who, done in rows:
        tokens.add_metric(who, done.tokens)
    yield tokens
    for name, meaning in (("ttft", "Time to a first token."), ("itl", "Time between tokens.")):
        labels = ["model", "host", "quantile"]
        times = GaugeMetricFamily(f"modelstress_{name}_seconds", meaning, labels=labels)
        for who, done in rows:
            latency = getattr(done, f"{name}_ms")
            times.add_metric([*who, "0.5"], latency.p50 / 1000)
            times.add_metric([*who, "0.99"], latency.p99 / 1000)
        yield times
