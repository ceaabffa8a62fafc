"""Rank the layers at which one model departs most from another that has the same tensors."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from statistics import fmean

import numpy as np

from stress.audit.noise import has_floats
from stress.audit.plain import Plain, arguments_of
from stress.audit.rounding import relative_error
from stress.graph.pieces import Scope
from stress.schema.audits import LayerError
from stress.tensors.types import Values

SHOWN, ROUNDING = 10, 1e-5


def rank_layers(
    first: tuple[Plain, Scope], second: tuple[Plain, Scope], samples: Iterable[Values]
) -> tuple[LayerError, ...]:
    (plain, scope), errors = first, defaultdict[str, list[float]](list)
    for inputs in samples:
        made = plain.all_tensors(scope.whole(), inputs)
        shared: Values = {n: v for n, v in made.items() if n in scope.producers and has_floats(v)}
        for name, error in local_errors(*second, inputs, shared):
            errors[name].append(error)
    ranked = sorted(((fmean(each), name) for name, each in errors.items()), reverse=True)
    nodes = ((scope.producers[name], name, error) for error, name in ranked[:SHOWN])
    return tuple(
        LayerError(node.proto.name or name, node.op, error)
        for node, name, error in nodes
        if error > ROUNDING
    )


def local_errors(
    plain: Plain, scope: Scope, inputs: Values, shared: Values
) -> Iterator[tuple[str, float]]:
    """Each of the first model's tensors then replaces the second's, so that no error adds up."""
    values, stands_for = dict(inputs), counterparts(scope, shared)
    for node in scope.nodes:
        with suppress(Exception):
            values |= plain.results(scope, node, arguments_of(scope, node, values))
        for name in stands_for.keys() & node.outputs & values.keys():
            own, theirs = np.asarray(values[name]), np.asarray(shared[stands_for[name]])
            if own.shape == theirs.shape and has_floats(own):
                yield stands_for[name], relative_error(theirs, own.astype(theirs.dtype))
                values[name] = theirs.astype(own.dtype)


def counterparts(scope: Scope, shared: Values) -> dict[str, str]:
    """A tensor that is only quantized counts after that, since quantizers drop a Relu before it."""
    found: dict[str, str] = {}
    for name in shared.keys() & scope.producers.keys():
        users = scope.consumers.get(name, [])
        restored = [
            later.outputs[0]
            for user in users
            for later in scope.users_of(user)
            if (user.op, later.op) == ("QuantizeLinear", "DequantizeLinear")
        ]
        found |= dict.fromkeys(restored if len(restored) >= max(1, len(users)) else [name], name)
    return found
