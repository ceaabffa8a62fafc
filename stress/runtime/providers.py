"""Find the execution provider that a model asks for, built in or plugged in."""

import importlib
from functools import cache
from pathlib import Path
from typing import Any

from stress.runtime.ort import error_text, ort
from stress.schema.errors import InputError, suggest
from stress.schema.plan import ModelPlan

CPU = "CPUExecutionProvider"
ALIASES = {"directml": "dml", "trt": "tensorrt"}
ONE_RUN_AT_A_TIME = {"DmlExecutionProvider"}
GRAPH_CAPTURE = ("enable_cuda_graph", "trt_cuda_graph_enable", "enablegraphcapture", "hip_graph")


def short_name(provider: str) -> str:
    name = provider.lower().removesuffix("executionprovider")
    return ALIASES.get(name, name)


def find_provider(model: ModelPlan) -> str:
    plugged = plug_in(model.provider_library) if model.provider_library else ()
    available = {short_name(name): name for name in (*ort.get_available_providers(), *plugged)}
    if model.provider_library and not plugged:
        raise InputError(f"the plug-in {model.provider_library} found no device. Check the driver.")
    provider: str | None = available.get(short_name(model.provider))
    if provider is None:
        raise InputError(
            f"the provider {model.provider!r} is not in this ONNX Runtime, which has "
            f"{', '.join(available)}. Install a build that has it, or name its plug-in with "
            "--provider-library."
        )
    if provider == CPU and (model.device_id or model.provider_options or plugged):
        raise InputError(
            "the CPU provider has no devices, options or plug-in. Add --provider NAME. "
            + suggest("", available)
        )
    for key, value in (model.provider_options | model.session_config).items():
        if key.lower().endswith(GRAPH_CAPTURE) and value.lower() in ("1", "true"):
            raise InputError(
                f"{key} replays fixed device buffers, so samples could not rotate. Turn it off."
            )
    if provider in ONE_RUN_AT_A_TIME and model.workers > 1 and model.sessions == "shared":
        raise InputError(f"{provider} forbids concurrent runs of a session. Use --sessions own.")
    return provider


@cache
def plug_in(library: str) -> tuple[str, ...]:
    """Register a plug-in, given as a file or a Python package. Returns the providers it adds."""
    before = {device.ep_name for device in ort.get_ep_devices()}
    try:
        path = (
            library
            if Path(library).exists()
            else importlib.import_module(library).get_library_path()
        )
        ort.register_execution_provider_library(Path(path).stem, path)
    except Exception as error:
        raise InputError(
            f"cannot load the provider library {library}: {error_text(error)}. Give the path of "
            "the library, or the name of the Python package that holds it."
        ) from None
    return tuple({device.ep_name for device in ort.get_ep_devices()} - before)


def attach(
    options: Any, model: ModelPlan, provider: str
) -> list[tuple[str, dict[str, str]]] | None:
    """Put a plug-in into the session options, or return the list that names a built-in one."""
    settings = dict(model.provider_options)
    if not model.provider_library or provider not in plug_in(model.provider_library):
        if model.device_id is not None and provider != CPU:
            settings["device_id"] = str(model.device_id)
        return [(provider, settings)]
    devices = [device for device in ort.get_ep_devices() if device.ep_name == provider]
    if (model.device_id or 0) >= len(devices):
        raise InputError(f"{provider} has {len(devices)} devices. Lower --device-id.")
    options.add_provider_for_devices([devices[model.device_id or 0]], settings)
    return None
