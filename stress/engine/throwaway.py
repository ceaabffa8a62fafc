"""The session on which samples are tried, so that the one under test starts fresh."""

import threading

import numpy as np
from msgspec.structs import replace

from stress.errors import InputError
from stress.graph.graph import Graph
from stress.machine import cpu_budget
from stress.plan import ModelPlan
from stress.runtime.ort import error_text
from stress.runtime.providers import CPU
from stress.runtime.session import Session, Settings, can_bind, open_or_refuse
from stress.samples.choose import Rejected, Sample
from stress.tensors.compare import same_bits
from stress.tensors.poison import poison_for
from stress.tensors.types import Values, copied, shapes_of
from stress.units import GB


def throwaway_session(
    model: ModelPlan, provider: str, graph: Graph, size: int
) -> tuple[Session, bool]:
    """A CPU session, since devices hide bad indices; the provider's if only it takes the model."""
    plain = replace(model, provider_options={}, session_config={})
    if size > GB and not model.cpu_reference:  # then the weights are mapped and not copied
        plain = replace(
            plain, optimization="none", session_config={"session.disable_prepacking": "1"}
        )
    settings = Settings(CPU, cpu_budget(), spin=False, throwaway=True)
    try:
        return open_or_refuse(plain, settings, graph.ir_version), True
    except InputError:
        if provider == CPU or model.cpu_reference:
            raise
    return open_or_refuse(model, settings._replace(provider=provider), graph.ir_version), False


def trial(session: Session, inputs: Values, limit_s: float) -> Values:
    """Run a candidate. It is invalid only if it fails twice, or runs far too long."""
    options = session.run_options
    timer = threading.Timer(limit_s, setattr, (options, "terminate", True))
    timer.daemon = True
    timer.start()
    try:
        for _ in range(2):
            try:
                return session.run(inputs)
            except Exception as error:
                reason = error_text(error).rstrip(".") + "."
        if options.terminate:
            reason = f"one inference took over {limit_s:g} s, half of --timeout."
        raise Rejected(reason)
    finally:
        timer.cancel()
        timer.join()
        options.terminate = False


def writes_in_place(session: Session, samples: list[Sample]) -> bool:
    """Whether outputs can go to preallocated buffers: their shapes follow from the inputs'."""
    layouts: dict[object, object] = {}
    for _, inputs, outputs in samples:
        if not all(map(can_bind, (*inputs.values(), *outputs.values()))):
            return False
        given, got = (shapes_of(values) for values in (inputs, outputs))
        if layouts.setdefault(given, got) != got:
            return False
    poison = {name: poison_for(np.asarray(value)) for name, value in samples[-1].outputs.items()}
    buffers = {name: copied(value) for name, value in poison.items()}
    try:
        session.bound(samples[-1].inputs, buffers)()
    except Exception:
        return False
    # The runtime leaves a bound output untouched when it is also an input.
    return not any(array.size and same_bits(array, buffers[name]) for name, array in poison.items())
