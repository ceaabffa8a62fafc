"""One ONNX Runtime session, and the two ways to call it."""

import ctypes
import re
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stress.errors import InputError
from stress.facts import TensorSpec
from stress.graph.graph import Graph, as_dim
from stress.plan import ModelPlan
from stress.runtime.ort import error_text, ort
from stress.runtime.providers import CPU, attach
from stress.tensors.types import (
    DTYPE_BY_CODE,
    ELEMENT_TYPES,
    Array,
    Value,
    Values,
    dtype_name,
    from_raw,
    to_raw,
)

LEVELS = {"none": "DISABLE_ALL", "basic": "ENABLE_BASIC", "extended": "ENABLE_EXTENDED"}
LEVELS |= {"all": "ENABLE_ALL"}
CONTAINERS = {"optional": "optional", "seq": "sequence", "map": "map"}
DTYPES = {element.runtime_name: name for name, element in ELEMENT_TYPES.items()}
LOG_WARNINGS, LOG_NOTHING = 2, 4


class Settings(NamedTuple):
    provider: str
    intra_threads: int
    spin: bool = True
    shared_arena: bool = False
    verbose: int = 0
    throwaway: bool = False


class Session:
    def __init__(self, model: ModelPlan, settings: Settings, content: bytes | None = None) -> None:
        options = session_options(model, settings, from_memory=content is not None)
        providers = attach(options, model, settings.provider)
        self.session = ort.InferenceSession(
            content or model.path, options, providers, enable_fallback=0
        )
        # The Python wrapper's checks cost a microsecond a call, a twentieth of a small model.
        self.native = self.session._sess
        self.run_options = ort.RunOptions()
        if not settings.verbose:  # failures are reported as findings; the log need not repeat them
            self.run_options.log_severity_level = LOG_NOTHING
        self.input_names = {meta.name for meta in self.session.get_inputs()}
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
        inputs = tuple(spec_of(meta, graph) for meta in self.session.get_inputs())
        return inputs, tuple(spec_of(meta, graph) for meta in self.session.get_outputs())

    def runner(self, inputs: Values) -> Callable[[], list[Value]]:
        """A call that takes any type and returns new outputs, copied back from any device."""
        if not self.returns_foreign_types:
            feed = {n: ort_value(v) if is_foreign(v) else v for n, v in inputs.items()}
            return partial(self.native.run, self.output_names, feed, self.run_options)
        feed = {name: ort_value(value) for name, value in inputs.items()}
        run = partial(self.session.run_with_ort_values, self.output_names, feed, self.run_options)
        return lambda: [array_of(value) for value in run()]

    def run(self, inputs: Values) -> Values:
        return dict(zip(self.output_names, self.runner(inputs)(), strict=True))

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


def open_or_refuse(model: ModelPlan, settings: Settings, ir_version: int = 0) -> Session:
    try:
        return Session(model, settings)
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


def session_options(model: ModelPlan, settings: Settings, from_memory: bool) -> Any:
    options = ort.SessionOptions()
    options.intra_op_num_threads = settings.intra_threads
    options.use_deterministic_compute = model.deterministic
    level = f"ORT_{LEVELS[model.optimization]}"
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, level)
    options.log_severity_level = max(0, LOG_WARNINGS - max(0, settings.verbose - 1))
    if settings.throwaway:
        options.log_severity_level = LOG_NOTHING
    config = {"session.record_ep_graph_assignment_info": "1"}
    if not settings.spin:
        config["session.intra_op.allow_spinning"] = "0"
    if settings.shared_arena:
        config["session.use_env_allocators"] = "1"
    if from_memory:
        folder = str(Path(model.path).parent)
        config["session.model_external_initializers_file_folder_path"] = folder
    if settings.provider == "DmlExecutionProvider":
        options.enable_mem_pattern = False
    for key, value in (config | model.session_config).items():
        options.add_session_config_entry(key, value)
    for library in model.custom_ops:
        try:
            options.register_custom_ops_library(library)
        except Exception as error:
            raise InputError(
                f"cannot load the custom operators in {library}: {error_text(error)}. Name a "
                "shared library built for this machine."
            ) from None
    return options


def element_of(declared: str) -> str:
    return str(re.findall(r"\w+", declared)[-1]).lower()


def spec_of(meta: Any, graph: Graph) -> TensorSpec:
    dtype = DTYPES.get(element_of(meta.type))
    if dtype is None or "sparse" in meta.type:
        raise InputError(
            f"{meta.name!r} has the type {meta.type}, which the runtime cannot exchange with "
            "Python. Add a Cast to the model."
        )
    words = re.findall(r"\w+", meta.type)
    containers = tuple(CONTAINERS[word] for word in words if word in CONTAINERS)
    key = words[words.index("map") + 1] if "map" in words else None
    # The runtime reports [] for a scalar, an unknown rank and a sequence alike.
    shape = tuple(map(as_dim, meta.shape)) or graph.shapes.get(meta.name)
    return TensorSpec(meta.name, dtype, shape, containers, key)


def is_foreign(value: Value) -> bool:
    """Whether this is a tensor of a type that numpy itself lacks."""
    return isinstance(value, np.ndarray) and not ELEMENT_TYPES[dtype_name(value.dtype)].in_numpy


def can_bind(value: Value) -> bool:
    if not isinstance(value, np.ndarray) or value.dtype.hasobject:
        return False
    return ELEMENT_TYPES[dtype_name(value.dtype)].bits >= 8


def ort_value(array: Any) -> Any:
    if not is_foreign(array):
        return ort.OrtValue.ortvalue_from_numpy(array)
    code, raw = ELEMENT_TYPES[dtype_name(array.dtype)].code, to_raw(array)
    value = ort.OrtValue.ortvalue_from_shape_and_type(array.shape, code)
    if raw:
        ctypes.memmove(value.data_ptr(), raw, len(raw))
    return value


def array_of(value: Any) -> Array:
    dtype = DTYPE_BY_CODE[value.element_type()]
    if ELEMENT_TYPES[dtype].in_numpy:
        return np.asarray(value.numpy())
    raw = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return from_raw(raw, dtype, tuple(value.shape())).copy()
