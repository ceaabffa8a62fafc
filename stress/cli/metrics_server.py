"""Serve a live run's figures to Prometheus."""

from collections.abc import Callable, Iterator
from typing import Any

from stress.report.metrics import families
from stress.schema.errors import InputError, missing_package
from stress.schema.report import Snapshot


def serve_metrics(host: str, port: int, snapshot: Callable[[], Snapshot | None]) -> None:
    try:
        from prometheus_client import CollectorRegistry, start_http_server
    except ImportError:
        raise missing_package("--metrics", "prometheus-client") from None

    class Collector:
        def collect(self) -> Iterator[Any]:
            if current := snapshot():
                yield from families(current)

    registry = CollectorRegistry()
    registry.register(Collector())
    try:
        start_http_server(port, host, registry)
    except OSError as error:
        raise InputError(
            f"--metrics: cannot listen on {host}:{port}: {error}. Pick another."
        ) from None
