"""Find the execution providers that a model asks for, built in or plugged in."""

import importlib
import re
from functools import cache
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from stress.runtime import releases
from stress.runtime.ort import error_text, ort
from stress.schema.errors import InputError, suggest
from stress.schema.plan import ModelPlan

CPU = "CPUExecutionProvider"
ALIASES = {"directml": "dml", "trt": "tensorrt"}
# These tables hold short names.
ON_CUDA = ("cuda", "tensorrt", "nvtensorrtrtx")
ADVISED_BEHIND = {"tensorrt": "cuda", "migraphx": "rocm"}  # for the nodes that the first leaves
TAKE_DEVICE_ID = (*ON_CUDA, "rocm", "migraphx", "dml", "cann", "qnn")
ONE_RUN_AT_A_TIME = ("dml",)
GRAPH_CAPTURE = re.compile(r"(enable(cudagraph|hipgraph|graphcapture)|cudagraphenable)$")


def short_name(provider: str) -> str:
    name = provider.lower().removesuffix("executionprovider")
    return ALIASES.get(name, name)


def find_providers(model: ModelPlan) -> tuple[str, ...]:
    """In the order in which they take nodes. The CPU, which takes the rest, is not added."""
    wanted = list(map(short_name, model.provider.split(",")))
    if set(wanted) & set(ON_CUDA):
        preload_once()
    plugged = plug_in(model.provider_library) if model.provider_library else ()
    available = {short_name(name): name for name in (*ort.get_available_providers(), *plugged)}
    if model.provider_library and not plugged:
        raise InputError(f"the plug-in {model.provider_library} found no device. Check the driver.")
    if missing := [name for name in wanted if name not in available]:
        raise InputError(
            f"the provider {missing[0]!r} is not in this ONNX Runtime, which has "
            f"{', '.join(available)}. Name a build that has it with --runtime, or its plug-in "
            "with --provider-library."
        )
    if "cpu" in wanted[:-1]:
        raise InputError("the CPU takes every node, so no provider can follow it. Put it last.")
    if wanted == ["cpu"] and (model.device_id or model.provider_options or plugged):
        raise InputError(
            "the CPU provider has no devices, options or plug-in. Add --provider NAME. "
            + suggest("", available)
        )
    if len(wanted) == 1 and ADVISED_BEHIND.get(wanted[0]) in available:
        wanted.append(ADVISED_BEHIND[wanted[0]])
    return tuple(available[name] for name in dict.fromkeys(wanted) if name != "cpu") or (CPU,)


preload_once = cache(releases.preload_cuda_libraries)


def graph_capture_setting(model: ModelPlan) -> str | None:
    """The setting, if any, by which the device records a call once and then replays it."""
    for key, value in (model.provider_options | model.session_config).items():
        if GRAPH_CAPTURE.search(key.lower().replace("_", "")) and value.lower() in ("1", "true"):
            return key
    return None


@cache
def plug_in(library: str) -> tuple[str, ...]:
    """Register a plug-in, given as a file or a Python package. Returns the providers it adds."""
    releases.require(releases.PLUG_INS, "--provider-library")
    before = {device.ep_name for device in releases.listed_devices()}
    try:
        package = None if Path(library).exists() else importlib.import_module(library)
        path = package.get_library_path() if package else library
        # Some plug-ins, as QNN's, give their provider the name that they are registered under.
        name = getattr(package, "get_ep_name", lambda: Path(path).stem)()
        ort.register_execution_provider_library(name, path)
    except Exception as error:
        raise InputError(
            f"cannot load the provider library {library}: {error_text(error)}. Give the path of "
            "the library, or the name of a Python package in the runtime's environment."
        ) from None
    return tuple({device.ep_name for device in releases.listed_devices()} - before)


def device_number(model: ModelPlan) -> int:
    option = model.provider_options.get("device_id", "")
    return model.device_id or (int(option) if option.isdecimal() else 0)


def attach(
    options: Any, model: ModelPlan, providers: tuple[str, ...]
) -> list[tuple[str, dict[str, str]]] | None:
    """Put a plug-in into the session options, or return the list that names built-in providers."""
    first, *behind = providers
    if not model.provider_library or first not in plug_in(model.provider_library):
        own = model.provider_options | device_option(model, first)
        return [(first, own), *((name, device_option(model, name)) for name in behind)]
    for name in providers:
        if (number := model.device_id or 0) >= len(devices := releases.listed_devices(name)):
            raise InputError(f"{name} lists {len(devices)} devices. Lower --device-id.")
        given = dict(model.provider_options) if name == first else {}
        options.add_provider_for_devices([devices[number]], given)
    return None


def device_option(model: ModelPlan, provider: str) -> dict[str, str]:
    name, number = short_name(provider), device_number(model)
    if name in TAKE_DEVICE_ID:
        return {"device_id": str(number)} if number else {}
    if not model.device_id or name == "cpu":
        return {}
    kind = model.provider_options.get("device_type", "")
    if name == "openvino" and kind in ("GPU", "NPU"):
        return {"device_type": f"{kind}.{number}"}
    remedy = "Add --provider-option device_type=GPU." if name == "openvino" else "Drop it."
    raise InputError(f"--device-id {number} names no device of {provider}. {remedy}")


def without_graph_capture(model: ModelPlan) -> ModelPlan:
    key = graph_capture_setting(model)
    options, config = (
        {k: v for k, v in each.items() if k != key}
        for each in (model.provider_options, model.session_config)
    )
    return replace(model, provider_options=options, session_config=config)
