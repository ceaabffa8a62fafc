"""Open a session for a run or a throwaway one, or say why the runtime cannot."""

from typing import NamedTuple

from msgspec.structs import replace

from stress.runtime.ort import error_text, ort
from stress.runtime.providers import CPU, without_graph_capture
from stress.runtime.session import Session
from stress.runtime.settings import SessionSettings
from stress.schema.errors import InputError, ProviderRefused, RuntimeRefusal
from stress.schema.plan import ModelPlan
from stress.schema.units import GB


def open_or_refuse(
    model: ModelPlan, settings: SessionSettings, content: bytes | None = None, ir_version: int = 0
) -> Session:
    try:
        return Session(model, settings, content)
    except InputError as error:
        raise type(error)(f"{model.path}: {error}") from None
    except Exception as error:
        cause, remedy = (
            error_text(error),
            "Check the model and its options, or try another --runtime.",
        )
    if "IR version" in cause:
        remedy = f"Use a later --runtime, or save the model with an IR version below {ir_version}."
    elif "official support for domain" in cause:
        remedy = "Use a later --runtime, or export the model with an older opset."
    elif "not a registered function/op" in cause:
        remedy = "If it is a custom operator, name its library with --custom-ops."
    elif "escapes model directory" in cause:
        remedy = "Use a later --runtime, or copy the model and its weights into one folder."
    elif settings.shared_arena and "alloc" in cause.lower():
        remedy = "Raise --shmsize."
    raise (ProviderRefused if settings.on_device else RuntimeRefusal)(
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
    own = SessionSettings((CPU,), settings.intra_threads, spin=False, throwaway=True)
    try:
        session = open_or_refuse(plain, own, content, ir_version)
        return Throwaway(session, True, plain == model and not settings.on_device)
    except InputError:
        if not settings.on_device or model.cpu_reference:
            raise
    own = own._replace(providers=settings.providers, compiling=settings.compiling)
    session = open_or_refuse(without_graph_capture(model), own, content, ir_version)
    return Throwaway(session, False, False)
