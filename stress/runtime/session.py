"""One ONNX Runtime session, and the two ways to call it."""

import itertools
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import numpy as np

from stress.graph.graph import Graph
from stress.graph.noise_offset import OFFSET, with_noise_offset
from stress.runtime import releases
from stress.runtime.device_memory import DeviceMemory, memory_place
from stress.runtime.ort import ort
from stress.runtime.placement import Placement
from stress.runtime.providers import attach, device_number
from stress.runtime.settings import LOG_NOTHING, SessionSettings, session_options
from stress.runtime.values import (
    array_of,
    is_foreign,
    is_foreign_type,
    is_plain_tensor,
    ort_value,
    spec_of,
)
from stress.schema.errors import InputError, ProviderRefused
from stress.schema.facts import TensorSpec
from stress.schema.plan import ModelPlan
from stress.tensors.differences import size_of
from stress.tensors.poison import filled_like
from stress.tensors.types import Value, Values, copied, shapes_of

T = TypeVar("T")
SHAPES_REMEMBERED = 4096


class Session:
    def __init__(
        self, model: ModelPlan, settings: SessionSettings, content: bytes | None = None
    ) -> None:
        options = session_options(model, settings, from_memory=content is not None)
        is_ort_model = model.path.lower().endswith(".ort")
        self.placement = Placement(options, settings.counts_nodes, is_ort_model)
        providers = attach(options, model, settings.providers)
        self.session = releases.new_session(content or model.path, options, providers)
        self.settings = settings
        # The Python wrapper's checks cost a microsecond a call, a twentieth of a small model.
        self.native = self.session._sess
        self.has_run = False  # set by its callers: a call cannot afford to
        self.gave_baselines = False
        self.run_options = ort.RunOptions()
        if not settings.verbose:  # failures are reported as findings; the log need not repeat them
            self.run_options.log_severity_level = LOG_NOTHING
        self.input_names = {meta.name for meta in self.session.get_inputs()}
        self.has_fixed_noise = OFFSET in self.input_names
        self.output_names = [meta.name for meta in self.session.get_outputs()]
        self.takes_foreign_types = any(map(is_foreign_type, self.session.get_inputs()))
        self.returns_foreign_types = any(map(is_foreign_type, self.session.get_outputs()))
        self.device: DeviceMemory | None = None
        self.compiled: set[object] = set()  # the shapes that a device has run
        self.fills = itertools.cycle((0xFF, 0x5A))
        self.decoders = [Session(model.part(n + 1), settings) for n in range(len(model.decoders))]
        if settings.on_device:
            self.take_device(device_number(model))

    def part(self, number: int) -> "Session":
        """The session on one of a model's files."""
        return self.decoders[number - 1] if number else self

    def take_device(self, number: int) -> None:
        settings = self.settings
        if missing := [p for p in settings.providers if p not in self.session.get_providers()]:
            raise ProviderRefused(
                f"{missing[0]} was asked for, but the runtime went on without it. Check its "
                "driver and libraries."
            )
        if self.placement.is_listed:
            self.require_nodes_on_device()
        if place := memory_place(self.session, settings.provider, number):
            one_set = bool(settings.graph_capture)
            self.device = DeviceMemory(self.session, place, self.run_options, one_set)
        if settings.graph_capture and not (self.device and len(settings.layouts) == 1):
            lacking = "one fixed shape for every tensor" if self.device else "device buffers"
            raise InputError(
                f"{settings.graph_capture} needs {lacking}, which this run cannot have. Turn it "
                "off, or use one shape and a later --runtime."
            )

    def require_nodes_on_device(self) -> None:
        if not self.nodes_by_provider().get(self.settings.provider):
            raise InputError(
                f"{self.settings.provider} took none of the model's nodes, so the run would not "
                "test it. Use a model or a provider that fits."
            )

    def close(self) -> None:
        """Destroy the session now, unless a call made from it is still held."""
        self.session = self.native = self.device = None
        self.decoders = []

    def nodes_by_provider(self) -> dict[str, int]:
        counts = Counter(self.placement.nodes_by_provider(self.session))
        for decoder in self.decoders:
            counts.update(decoder.nodes_by_provider())
        return dict(counts)

    def signature(self, graph: Graph) -> tuple[tuple[TensorSpec, ...], tuple[TensorSpec, ...]]:
        inputs = tuple(
            spec_of(meta, graph) for meta in self.session.get_inputs() if meta.name != OFFSET
        )
        return inputs, tuple(spec_of(meta, graph) for meta in self.session.get_outputs())

    def runner(self, inputs: Values, spoils: bool = False) -> Callable[[], list[Value]]:
        """A call that takes any type and returns new outputs, copied back from any device.

        With `spoils`, it leaves no answer behind where `spoil` could not reach it.
        """
        if self.settings.graph_capture:
            return lambda: list(self.run(inputs).values())
        if self.has_fixed_noise and OFFSET not in inputs:
            inputs = with_noise_offset(inputs)
        returns_copies = self.device or releases.RELEASE < releases.SHARES_OUTPUTS
        call: Callable[[], list[Value]]
        if self.returns_foreign_types:
            feed = {name: ort_value(value) for name, value in inputs.items()}
            call = partial(self.run_for_foreign_types, feed)
        elif spoils and returns_copies and all(map(is_plain_tensor, inputs.values())):
            call = partial(self.run_and_spoil, inputs)
        else:
            feed = inputs
            if self.takes_foreign_types:
                feed = {n: ort_value(v) if is_foreign(v) else v for n, v in inputs.items()}
            call = partial(self.native.run, self.output_names, feed, self.run_options)
        return self.compiling_first(inputs, call)

    def run_for_foreign_types(self, feed: dict[str, Any]) -> list[Value]:
        values = self.session.run_with_ort_values(self.output_names, feed, self.run_options)
        return list(map(array_of, values))

    def run_and_spoil(self, inputs: Values) -> list[Value]:
        binding, place = self.session.io_binding(), self.device.place if self.device else ("cpu", 0)
        for name, array in inputs.items():
            binding.bind_cpu_input(name, array)
        for meta in self.session.get_outputs():
            is_numeric = meta.type.startswith("tensor") and "string" not in meta.type
            binding.bind_output(meta.name, *(place if is_numeric else ("cpu", 0)))
        self.native.run_with_iobinding(binding._iobinding, self.run_options)
        copies = [copied(value) for value in binding.copy_outputs_to_cpu()]
        for name, held, copy in zip(self.output_names, binding.get_outputs(), copies, strict=True):
            if is_plain_tensor(copy) and size_of({name: copy}) and name not in self.input_names:
                held.update_inplace(filled_like({name: copy}, next(self.fills))[name])
        return copies

    def run(self, inputs: Values) -> Values:
        """One call outside the measuring loop."""
        if self.device and (like := self.settings.layouts.get(shapes_of(inputs))):
            outputs = filled_like(like, next(self.fills))
            self.device.output_writer(inputs, outputs)()
            self.bound(inputs, outputs)()
            self.device.read_inputs(inputs, outputs)  # so that an overwrite shows
        else:
            outputs = dict(zip(self.output_names, self.runner(inputs, spoils=True)(), strict=True))
        self.placement.after_call(self.session)
        return outputs

    def compiling_first(self, inputs: Values, call: Callable[[], T]) -> Callable[[], T]:
        """A device may compile the model for each new shape, which can take minutes."""
        if not self.settings.on_device:
            return call
        shapes, compiled, compiling = shapes_of(inputs), self.compiled, self.settings.compiling

        def compile_and_call() -> T:
            with compiling():
                result = call()
            if len(compiled) == SHAPES_REMEMBERED:
                compiled.clear()
            compiled.add(shapes)
            return result

        return lambda: call() if shapes in compiled else compile_and_call()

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
        if self.device:
            return self.compiling_first(inputs, self.device.bound(inputs, outputs))
        binding = self.session.io_binding()
        bind_inputs = [partial(binding.bind_input, *place) for place in places_of(inputs)]
        for place in places_of(outputs):
            binding.bind_output(*place)
        run = partial(self.native.run_with_iobinding, binding._iobinding, self.run_options)
        if self.settings.on_device:  # binding an input may copy it there, as it then is
            return self.compiling_first(inputs, partial(call_each, (*bind_inputs, run)))
        call_each(bind_inputs)
        return run


def places_of(values: Values) -> Iterator[tuple[object, ...]]:
    for name, array in values.items():
        assert isinstance(array, np.ndarray)
        yield name, "cpu", 0, releases.binding_type(array.dtype), array.shape, array.ctypes.data


def call_each(functions: Iterable[Callable[[], object]]) -> None:
    for function in functions:
        function()
