"""Find nodes that show a symptom by themselves, and then the fewest that still do."""

import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from stress.audit.symptoms import Observed
from stress.graph.pieces import Piece, PlacedNode, Scope
from stress.schema.units import GB
from stress.tensors.types import Values

# Of neighbours. A fusion may need nodes on both sides of those that it breaks.
RINGS = (1, 3, 8, 24)
LARGEST_WEIGHTS = GB  # a model in memory ends at 2 GB
Test = Callable[[Piece], Observed | None]


class Shown(NamedTuple):
    piece: Piece
    observed: Observed


def runnable(scope: Scope, nodes: set[PlacedNode], values: Values) -> Piece | None:
    piece = scope.cut(nodes)
    fits = scope.constant_bytes(piece.taken) <= LARGEST_WEIGHTS
    return piece if fits and piece.can_run_on(values) else None


def widenings(
    piece: Piece, values: Values, left_out: Callable[[PlacedNode], bool]
) -> Iterator[Piece]:
    scope, nodes = piece.scope, set(piece.nodes)

    def can_join(node: PlacedNode) -> bool:
        has_inputs = all(name in values or name in scope.constants for name in node.inputs)
        return has_inputs and not left_out(node)

    yield piece
    for ring in range(1, RINGS[-1] + 1):
        around = {n for node in nodes for n in (*scope.sources_of(node), *scope.users_of(node))}
        nodes |= set(filter(can_join, around - nodes))
        if ring in RINGS and len(nodes) > len(piece.nodes):
            if not (wider := runnable(scope, nodes, values)):
                return
            yield (piece := wider)


def shrink(shown: Shown, values: Values, test: Test, seconds: float) -> Shown:
    """Drop halves, then quarters and so on, until no single node can go."""
    deadline, scope = time.monotonic() + seconds, shown.piece.scope
    size = len(shown.piece.nodes)
    while len(shown.piece.nodes) > 1 and time.monotonic() < deadline:
        size, start, before = (size + 1) // 2, 0, shown.piece
        while start < len(nodes := shown.piece.nodes) and time.monotonic() < deadline:
            rest = {*nodes[:start], *nodes[start + size :]}
            if rest and (piece := runnable(scope, rest, values)) and (observed := test(piece)):
                shown = Shown(piece, observed)
            else:
                start += size
        if size == 1 and shown.piece is before:
            break
    return shown
