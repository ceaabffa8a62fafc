"""All that differs between the releases of ONNX Runtime, from 1.17 on."""

import re
from typing import Any

import numpy as np

from stress.runtime.ort import ort
from stress.schema.errors import InputError
from stress.tensors.types import ELEMENT_TYPES, dtype_name

RELEASE = tuple(map(int, re.findall(r"\d+", ort.__version__)[:2]))
OLDEST = (1, 17)
SHARES_OUTPUTS = (1, 19)  # `run` returns the runtime's own memory, and no copy of it
FOREIGN_TYPES = (1, 20)  # in inputs and outputs: bfloat16 and the others that numpy lacks
WEIGHTS_BESIDE_MEMORY = (1, 21)  # a model that is loaded from memory may have external weights
PLUG_INS = (1, 23)
LISTS_NODES = (1, 24)  # a session says which provider took each


def require(release: tuple[int, int], feature: str) -> None:
    if release > RELEASE:
        raise InputError(
            f"{feature} needs ONNX Runtime {release[0]}.{release[1]} or later, and this is "
            f"{ort.__version__}. Name a later one with --runtime."
        )


def new_session(model: str | bytes, options: Any, providers: Any) -> Any:
    """Without the retry on the CPU. Older releases cannot turn that off until they have loaded."""
    session = ort.InferenceSession(model, options, providers, enable_fallback=0)
    session.disable_fallback()
    return session


def binding_type(dtype: np.dtype[Any]) -> object:
    element = ELEMENT_TYPES[dtype_name(dtype)]
    return dtype.type if element.in_numpy else element.code


def preload_cuda_libraries() -> None:
    """Those that pip installed, as for onnxruntime-gpu[cuda,cudnn], are on no loader's path."""
    if hasattr(ort, "preload_dlls"):
        ort.preload_dlls()


def listed_devices(provider: str | None = None) -> list[Any]:
    found = ort.get_ep_devices() if RELEASE >= PLUG_INS else []
    return [device for device in found if provider in (None, device.ep_name)]


def device_value(session: Any, like: Any, kind: str, number: int) -> Any:
    """A tensor in a device's memory: the session's own, where a release can allocate there."""
    make = getattr(session, "create_ortvalue_from_shape_and_type", None)
    return (make or ort.OrtValue.ortvalue_from_shape_and_type)(
        list(like.shape), like.dtype.type, kind, number
    )
