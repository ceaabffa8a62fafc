"""What the HTML report draws of an audit: the error along the graph, and the nodes at fault."""

import math
from typing import NamedTuple

from stress.schema.audits import Diagnosis, NodeSketch

SMALLEST_POWER = -8
BOX_WIDTH, BOX_HEIGHT, GAP, LABEL_CHARS = 170, 38, 22, 26


class Box(NamedTuple):
    x: float
    y: float
    node: NodeSketch
    label: str


class Drawing(NamedTuple):
    width: float
    height: float
    boxes: list[Box]
    arrows: list[tuple[Box, Box]]


def error_height(error: float) -> float:
    """From 0 to 1 on a logarithmic axis that ends at an error of 1."""
    return max(0.0, 1 - math.log10(error) / SMALLEST_POWER) if error > 0 else 0.0


def drawing(diagnosis: Diagnosis) -> Drawing:
    """Each node stands one row below the last of those that feed it."""
    nodes = diagnosis.nodes
    edges = [(a, b) for a in nodes for b in nodes if not set(a.outputs).isdisjoint(b.inputs)]
    row_of = dict.fromkeys(nodes, 0)
    for _ in nodes:
        for source, target in edges:
            row_of[target] = max(row_of[target], row_of[source] + 1)
    rows = [[n for n in nodes if row_of[n] == row] for row in range(max(row_of.values()) + 1)]
    width = max(map(len, rows)) * (BOX_WIDTH + GAP)
    boxes = {
        node: Box(
            (width - len(row) * (BOX_WIDTH + GAP) + GAP) / 2 + column * (BOX_WIDTH + GAP),
            number * (BOX_HEIGHT + GAP) + 2,
            node,
            shortened(node.name or node.outputs[0]),
        )
        for number, row in enumerate(rows)
        for column, node in enumerate(row)
    }
    height = len(rows) * (BOX_HEIGHT + GAP) - GAP + 4
    return Drawing(width, height, list(boxes.values()), [(boxes[a], boxes[b]) for a, b in edges])


def shortened(name: str) -> str:
    """The end of a name tells most."""
    return name if len(name) <= LABEL_CHARS else f"…{name[1 - LABEL_CHARS :]}"
