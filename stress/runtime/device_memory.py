"""Buffers in a device's own memory, which every call copies its inputs to and its outputs from."""

import threading
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from stress.runtime.providers import ON_CUDA, short_name
from stress.runtime.releases import device_value
from stress.tensors.types import Array, Values, shapes_of

# The runtime's name for each provider's memory. The others work on the host's.
MEMORY_KINDS = dict.fromkeys((*ON_CUDA, "rocm", "migraphx"), "cuda")
MEMORY_KINDS |= {"dml": "dml", "cann": "cann", "webgpu": "webgpu"}
MemoryPlace = tuple[str, int]  # a kind of memory, and the device's number


class DeviceBuffers:
    """For one set of shapes."""

    def __init__(self, session: Any, place: MemoryPlace, inputs: Values, outputs: Values) -> None:
        self.binding = session.io_binding()
        self.values = {
            name: device_value(session, like, *place) for name, like in (inputs | outputs).items()
        }
        self.inputs = {name: self.values[name]._ortvalue for name in inputs}
        for name in outputs:
            self.binding.bind_ortvalue_output(name, self.values[name])

    def write(self, arrays: dict[str, Array]) -> None:
        for name, array in arrays.items():
            if array.size:
                self.values[name].update_inplace(array)

    def bind_inputs(self) -> Any:
        """Before each call, since binding copies an input that a node takes in other memory."""
        native = self.binding._iobinding
        for name, value in self.inputs.items():
            native.bind_ortvalue_input(name, value)
        return native

    def read(self, arrays: dict[str, Array]) -> None:
        for name, array in arrays.items():
            if array.size:
                array[...] = self.values[name].numpy()


class DeviceMemory:
    """Each thread has buffers of its own, unless a captured graph ties the session to one set."""

    def __init__(self, session: Any, place: MemoryPlace, run_options: Any, one_set: bool) -> None:
        self.session, self.place, self.run_options = session, place, run_options
        self.owner = SimpleNamespace() if one_set else threading.local()

    def buffers(self, shapes: object, inputs: Values, outputs: Values) -> DeviceBuffers:
        held: dict[Any, DeviceBuffers] = vars(self.owner)
        if shapes not in held:
            held[shapes] = DeviceBuffers(self.session, self.place, inputs, outputs)
        return held[shapes]

    def bound(self, inputs: Any, outputs: Any) -> Callable[[], None]:
        find = partial(self.buffers, shapes_of(inputs | outputs), inputs, outputs)
        run, options = self.session._sess.run_with_iobinding, self.run_options

        def call() -> None:
            buffers = find()
            buffers.write(inputs)
            run(buffers.bind_inputs(), options)
            buffers.read(outputs)

        return call

    def output_writer(self, inputs: Values, outputs: Any) -> Callable[[], None]:
        """Copies what the host's outputs hold, such as poison, over those on the device."""
        find = partial(self.buffers, shapes_of(inputs | outputs), inputs, outputs)
        return lambda: find().write(outputs)

    def read_inputs(self, inputs: Any, outputs: Values) -> None:
        self.buffers(shapes_of(inputs | outputs), inputs, outputs).read(inputs)


def memory_place(session: Any, provider: str, number: int) -> MemoryPlace | None:
    """None if this provider has no memory of its own, or this build cannot copy to it and back."""
    if not (kind := MEMORY_KINDS.get(short_name(provider))):
        return None
    probe = np.ones(4, np.float32)
    try:
        (value := device_value(session, probe, kind, number)).update_inplace(probe)
        return (kind, number) if (value.numpy() == probe).all() else None
    except Exception:
        return None
