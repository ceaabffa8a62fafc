"""How much of a graph has been audited, and against what."""

from collections.abc import Iterable, Iterator

from stress.audit.plain import Plain
from stress.graph.pieces import PlacedNode, Scope
from stress.schema.audits import AuditInfo

CHART_POINTS = 200
NodePlace = tuple[int, ...]


class Coverage:
    def __init__(self, root: Scope, plain: Plain) -> None:
        self.plain = plain
        self.order = {place: n for n, place in enumerate(self.places_in(root, root.nodes, True))}
        self.against_plain: set[NodePlace] = set()
        self.locally: set[NodePlace] = set()
        self.against_reference: set[NodePlace] = set()
        self.compared: set[NodePlace] = set()  # these two are of the input under way
        self.compared_locally: set[NodePlace] = set()
        self.errors = [0.0] * min(CHART_POINTS, len(self.order))
        self.inputs = self.hard_inputs = 0

    def places_in(
        self, scope: Scope, nodes: Iterable[PlacedNode], every_branch: bool = False
    ) -> Iterator[NodePlace]:
        """Of these nodes, and of those inside them that have run."""
        for node in nodes:
            for inner in self.plain.inner_scopes(scope, node).values():
                if every_branch or node.op != "If" or inner in self.plain.entered:
                    yield from self.places_in(inner, inner.nodes, every_branch)
            yield node.place

    def close_input(self, undecided: Iterable[PlacedNode]) -> None:
        """A comparison that settled nothing is no audit, for a node or for those inside it."""
        unsettled = {node.place for node in undecided}

        def settled(places: set[NodePlace]) -> set[NodePlace]:
            return {p for p in places if unsettled.isdisjoint(p[: n + 1] for n in range(len(p)))}

        self.against_plain |= settled(self.compared | self.compared_locally)
        self.locally |= settled(self.compared_locally)
        self.compared, self.compared_locally = set(), set()

    def position(self, node: PlacedNode) -> float:
        return (self.order[node.place] + 0.5) / len(self.order)

    def note_error(self, node: PlacedNode, error: float) -> None:
        point = int(self.position(node) * len(self.errors))
        self.errors[point] = max(self.errors[point], float(f"{error:.2g}"))

    def info(self) -> AuditInfo:
        return AuditInfo(
            len(self.order),
            len(self.against_plain),
            len(self.locally),
            len(self.against_reference),
            self.inputs,
            self.hard_inputs,
            errors=tuple(self.errors),
        )
