"""One ONNX Runtime session, and the two ways to call it."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from stress.graph.graph import Graph
from stress.graph.noise import OFFSET, TABLE_SIZE
from stress.runtime.ort import error_text, ort
from stress.runtime.providers import CPU, attach
from stress.runtime.settings import LOG_NOTHING, SessionSettings, session_options
from stress.runtime.values import DTYPES, array_of, element_of, is_foreign, ort_value, spec_of
from stress.schema.errors import InputError
from stress.schema.facts import TensorSpec
from stress.schema.plan import ModelPlan
from stress.schema.units import GB
from stress.tensors.differences import digest
from stress.tensors.types import ELEMENT_TYPES, Value, Values, dtype_name


class Session:
    def __init__(
        self, model: ModelPlan, settings: SessionSettings, content: bytes | None = None
    ) -> None:
        options = session_options(model, settings, from_memory=content is not None)
        providers = attach(options, model, settings.provider)
        self.session = ort.InferenceSession(
            content or model.path, options, providers, enable_fallback=0
        )
        # The Python wrapper's checks cost a microsecond a call, a twentieth of a small model.
        self.native = self.session._sess
        self.has_run = False  # set by its callers: a call cannot afford to
        self.run_options = ort.RunOptions()
        if not settings.verbose:  # failures are reported as findings; the log need not repeat them
            self.run_options.log_severity_level = LOG_NOTHING
        self.input_names = {meta.name for meta in self.session.get_inputs()}
        self.has_fixed_noise = OFFSET in self.input_names
        self.output_names = [meta.name for meta in self.session.get_outputs()]
        self.returns_foreign_types = any(
            not ELEMENT_TYPES[DTYPES.get(element_of(meta.type), "bool")].in_numpy
            for meta in self.session.get_outputs()
        )
        if settings.provider != CPU:
            self._require(settings.provider)

    def _require(self, provider: str) -> None:
        if provider not in self.session.get_providers():
            raise InputError(
                f"{provider} was asked for, but the runtime fell back to the CPU. Check its "
                "driver and libraries; -v shows the runtime's log."
            )
        if not self.nodes_by_provider().get(provider):
            raise InputError(
                f"{provider} took none of the model's nodes, so the run would test only the CPU. "
                "Use a model or a provider that fits."
            )

    def close(self) -> None:
        """Destroy the session now, unless a call made from it is still held."""
        self.session = self.native = None

    def nodes_by_provider(self) -> dict[str, int]:
        nodes: Counter[str] = Counter()
        for part in self.session.get_provider_graph_assignment_info():
            nodes[part.ep_name] += len(part.get_nodes())
        return dict(nodes)

    def signature(self, graph: Graph) -> tuple[tuple[TensorSpec, ...], tuple[TensorSpec, ...]]:
        inputs = tuple(
            spec_of(meta, graph) for meta in self.session.get_inputs() if meta.name != OFFSET
        )
        return inputs, tuple(spec_of(meta, graph) for meta in self.session.get_outputs())

    def runner(self, inputs: Values) -> Callable[[], list[Value]]:
        """A call that takes any type and returns new outputs, copied back from any device."""
        if self.has_fixed_noise:
            inputs = inputs | {OFFSET: np.array([int(digest([inputs]), 16) % TABLE_SIZE], np.int64)}
        if not self.returns_foreign_types:
            feed = {n: ort_value(v) if is_foreign(v) else v for n, v in inputs.items()}
            return partial(self.native.run, self.output_names, feed, self.run_options)
        feed = {name: ort_value(value) for name, value in inputs.items()}
        run = partial(self.session.run_with_ort_values, self.output_names, feed, self.run_options)
        return lambda: [array_of(value) for value in run()]

    def run(self, inputs: Values) -> Values:
        return dict(zip(self.output_names, self.runner(inputs)(), strict=True))

    @contextmanager
    def limited_to(self, seconds: float) -> Iterator[threading.Event]:
        """Calls end with an error once the time is up, between two kernels. The event says so."""
        expired = threading.Event()

        def expire() -> None:
            expired.set()
            self.run_options.terminate = True

        timer = threading.Timer(seconds, expire)
        timer.daemon = True
        timer.start()
        try:
            yield expired
        finally:
            timer.cancel()
            timer.join()
            self.run_options.terminate = False

    def spoil(self, outputs: Iterable[Value]) -> None:
        """Invert returned outputs, whose memory may be handed out again for the same answer."""
        for name, value in zip(self.output_names, outputs, strict=False):
            # Older releases return the caller's own array for an output that is also an input.
            if (
                isinstance(value, np.ndarray)
                and not value.dtype.hasobject
                and name not in self.input_names
            ):
                np.invert(raw := value.reshape(-1).view(np.uint8), raw)

    def bound(self, inputs: Values, outputs: Values) -> Callable[[], None]:
        """A call that reads and writes these arrays in place. The caller keeps them alive."""
        binding = self.session.io_binding()
        for bind, values in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
            for name, array in values.items():
                assert isinstance(array, np.ndarray)
                code = ELEMENT_TYPES[dtype_name(array.dtype)].code
                bind(name, "cpu", 0, code, array.shape, array.ctypes.data)
        return partial(self.native.run_with_iobinding, binding._iobinding, self.run_options)


def open_or_refuse(
    model: ModelPlan, settings: SessionSettings, content: bytes | None = None, ir_version: int = 0
) -> Session:
    try:
        return Session(model, settings, content)
    except InputError as error:
        raise InputError(f"{model.path}: {error}") from None
    except Exception as error:
        cause, remedy = error_text(error), "Check the model and the provider's options."
    if "IR version" in cause:
        remedy = f"Upgrade onnxruntime, or save the model with an IR version below {ir_version}."
    elif "not a registered function/op" in cause:
        remedy = "If it is a custom operator, name its library with --custom-ops."
    elif "escapes model directory" in cause:
        remedy = "Upgrade onnxruntime, or copy the model and its weights into one folder."
    elif settings.shared_arena and "alloc" in cause.lower():
        remedy = "Raise --shmsize."
    raise InputError(
        f"{model.path}: ONNX Runtime {ort.__version__} cannot load it: "
        f"{cause.rstrip('.')}. {remedy}"
    )


class Throwaway(NamedTuple):
    session: Session
    on_cpu: bool
    gives_the_same_bits: bool  # as the session under test


def throwaway_session(
    model: ModelPlan,
    settings: SessionSettings,
    content: bytes | None,
    size: int,
    ir_version: int = 0,
) -> Throwaway:
    """A plain CPU session, since devices hide bad indices.

    The provider is used only if the CPU cannot load the model.
    """
    plain = model
    if settings.on_device or model.cpu_reference:
        plain = replace(model, provider_options={}, session_config={})
    if size > GB and not model.cpu_reference:  # then the weights are mapped and not copied
        plain = replace(
            plain, optimization="none", session_config={"session.disable_prepacking": "1"}
        )
    own = SessionSettings(CPU, settings.intra_threads, spin=False, throwaway=True)
    try:
        session = open_or_refuse(plain, own, content, ir_version)
        return Throwaway(session, True, plain == model and not settings.on_device)
    except InputError:
        if not settings.on_device or model.cpu_reference:
            raise
    session = open_or_refuse(model, own._replace(provider=settings.provider), content, ir_version)
    return Throwaway(session, False, False)
