"""The runtime under audit: sessions on pieces of a model, set up as the user's own are."""

import tempfile
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import onnx
from msgspec.structs import replace

from stress.graph.pieces import Piece
from stress.runtime.apart import Request, run_apart, write_job
from stress.runtime.providers import CPU
from stress.runtime.session import Session
from stress.runtime.settings import SessionSettings
from stress.schema.plan import ModelPlan
from stress.tensors.types import Values, copy_of

Watch = Callable[[], AbstractContextManager[object]]
Runner = Callable[[Values], Values]


class ApartRun(NamedTuple):
    returned: int  # from this many of the inputs
    crash: str | None  # how the process ended on the next one


class Subject(NamedTuple):
    model: ModelPlan
    settings: SessionSettings
    calling: Watch  # these two let the watchdog time what the runtime does
    loading: Watch

    def with_plan(self, **changes: Any) -> "Subject":
        return self._replace(model=replace(self.model, **changes))

    def with_settings(self, **changes: Any) -> "Subject":
        return self._replace(settings=self.settings._replace(**changes))

    def plain(self) -> "Subject":
        """Unoptimized, on one thread of the CPU."""
        on_cpu = self.with_plan(
            optimization="none",
            provider="cpu",
            provider_library=None,
            provider_options={},
            session_config={},
            device_id=None,
        )
        return on_cpu._replace(settings=SessionSettings((CPU,), 1, False, throwaway=True))

    def load(self, content: bytes | None) -> Session:
        """With no content, the user's file."""
        with self.loading():
            return Session(self.model, self.settings, content)

    def runner(self, content: bytes | None) -> Runner:
        session = self.load(content)

        def run(values: Values) -> Values:
            inputs = copy_of({name: values[name] for name in session.input_names & values.keys()})
            with self.calling():
                return session.run(inputs)

        return run

    def apart(self, content: bytes | None, inputs: Sequence[Values], limit_s: float) -> ApartRun:
        with self.loading(), tempfile.TemporaryDirectory(prefix="modelstress-") as folder:
            requests = list(map(Request, inputs))
            job = write_job(
                Path(folder), self.model, self.settings.intra_threads, content, requests
            )
            crash = run_apart([job], limit_s)
            return ApartRun(job.returned, crash)

    def open(self, piece: Piece, values: Values) -> Runner:
        return self.runner(content_of(piece, values))

    def tracer(self, piece: Piece, values: Values) -> Runner:
        """It returns every tensor of the piece that the runtime really makes."""
        names = {name for node in piece.nodes for name in node.outputs}
        if not self.settings.on_device:
            with suppress(Exception):
                return self.optimized_tracer(content_of(piece, values), names)
        # A provider that compiles cannot save its graph. Outputs undo its fusions, but not more.
        used = names & piece.scope.consumers.keys()
        return self.runner(exposing(piece.to_model(values), used))

    def optimized_tracer(self, content: bytes | None, names: Collection[str]) -> Runner:
        """Save the graph that the runtime really runs, and run that with nothing more fused."""
        with tempfile.TemporaryDirectory(
            prefix="modelstress-", ignore_cleanup_errors=True
        ) as folder:
            file = Path(folder, "optimized.onnx")
            self.with_settings(saves_to=str(file)).load(content)
            file.write_bytes(exposing(onnx.ModelProto.FromString(file.read_bytes()), names))
            return self.with_plan(path=str(file), optimization="none").runner(None)


def content_of(piece: Piece, values: Values) -> bytes | None:
    if piece.is_the_model:
        return piece.scope.content
    return piece.to_model(values).SerializeToString()


def exposing(model: onnx.ModelProto, names: Collection[str]) -> bytes:
    already = {info.name for info in model.graph.output}
    made = (name for node in model.graph.node for name in node.output)
    more = [onnx.ValueInfoProto(name=n) for n in made if n in names and n not in already]
    model.graph.output.extend(more)
    return model.SerializeToString()
