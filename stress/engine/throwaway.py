"""Try samples on a throwaway session, so that the one under test starts fresh."""

import numpy as np

from stress.runtime.ort import error_text
from stress.runtime.session import Session
from stress.runtime.values import can_bind
from stress.samples.choose import Rejected, Sample
from stress.tensors.differences import same_bits
from stress.tensors.poison import poison_for
from stress.tensors.types import Values, copied, shapes_of


def try_sample(session: Session, inputs: Values, limit_s: float) -> Values:
    """Run a candidate. It is invalid only if it fails twice, or runs far too long."""
    with session.limited_to(limit_s) as expired:
        for _ in range(2):
            try:
                return session.run(inputs)
            except Exception as error:
                reason = error_text(error).rstrip(".") + "."
    if expired.is_set():
        reason = f"one inference took over {limit_s:g} s, half of --timeout."
    raise Rejected(reason)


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
