"""Charts as lines of text."""

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby, pairwise, zip_longest
from operator import itemgetter

from rich.text import Text

from stress.report import charts
from stress.schema.histogram import Histogram
from stress.schema.units import show_ms

Line = tuple[str, Sequence[tuple[float, float]]]  # a style, and its points
BLOCKS = " ▁▂▃▄▅▆▇█"
BRAILLE = 0x2800
DOTS = ((0x01, 0x02, 0x04, 0x40), (0x08, 0x10, 0x20, 0x80))  # by column and row of a cell


def sparkline(values: Sequence[float], width: int) -> str:
    shown = values[-width:]
    top = max(shown, default=0) or 1
    return "".join(BLOCKS[max(1, round(7 * value / top))] for value in shown).ljust(width)


def line_chart(
    title: Text,
    lines: Sequence[Line],
    failures: Sequence[float],
    span: tuple[float, float],
    show: Callable[[float], str],
    size: tuple[int, int],
) -> list[Text]:
    width, rows = size[0], size[1] - 3
    peak = max((value for _, points in lines for _, value in points), default=0)
    if not peak or rows < 1:
        return [title, Text("no figures yet" if rows > 0 else "", "dim")]
    ticks = charts.round_ticks(peak, max(2, min(5, rows // 2)))
    top = ticks[-1]
    places = {(rows - 1) * (1 - tick / top): tick for tick in ticks}
    # In a few rows, a tick that falls between two would be far from where it belongs.
    labels = {
        round(row): show(tick) if tick else "0"
        for row, tick in places.items()
        if rows > 10 or abs(row - round(row)) < 0.2
    }
    margin = max(map(len, labels.values()))
    columns = max(2, width - margin - 2)

    def column(t: float) -> int:
        return round(min(1, max(0, (t - span[0]) / (span[1] - span[0]))) * (2 * columns - 1))

    cells: list[dict[int, tuple[int, str]]] = [{} for _ in range(rows)]
    for style, points in lines:
        dots = [(column(t), round((4 * rows - 1) * (1 - value / top))) for t, value in points]
        for (x0, y0), (x1, y1) in pairwise([*dots[:1], *dots]):
            steps = max(abs(x1 - x0), abs(y1 - y0), 1)
            for step in range(1, steps + 1):
                x, y = x0 + (x1 - x0) * step // steps, y0 + (y1 - y0) * step // steps
                bits = cells[y // 4].get(x // 2, (0, ""))[0]
                cells[y // 4][x // 2] = bits | DOTS[x % 2][y % 4], style
    drawn = [title]
    for row, dotted in enumerate(cells):
        axis = f"{labels[row]:>{margin}}┤" if row in labels else f"{'':>{margin}}│"
        drawn.append(Text.assemble((axis, "dim"), *runs(dotted, columns)))
    marked = {column(t) // 2 for t in failures}
    floor = (("▲", "bold red") if x in marked else ("─", "dim") for x in range(columns))
    times = charts.time_ticks(*span, most=max(1, columns // 9))
    scale = axis_labels([(column(t) // 2, charts.short_time(t)) for t in times], columns)
    return [
        *drawn,
        Text.assemble((f"{'':>{margin}}└", "dim"), *joined(floor)),
        Text(" " * (margin + 1) + scale, "dim"),
    ]


def runs(dotted: dict[int, tuple[int, str]], columns: int) -> list[tuple[str, str]]:
    cells = (
        (chr(BRAILLE + dotted[x][0]), dotted[x][1]) if x in dotted else (" ", "")
        for x in range(columns)
    )
    return joined(cells)


def joined(cells: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    """Neighbours of one style as one piece: drawing costs by the piece."""
    return [("".join(c for c, _ in run), style) for style, run in groupby(cells, itemgetter(1))]


def axis_labels(labels: Sequence[tuple[int, str]], columns: int) -> str:
    line = ""
    for position, label in labels:
        start = max(0, min(position - len(label) // 2, columns - len(label)))
        if not line or start > len(line):
            line = line.ljust(start) + label
    return line


def distribution(histogram: Histogram | None, size: tuple[int, int]) -> list[Text]:
    title, rows = (
        Text.assemble(("calls by latency", "bold"), (" (both axes logarithmic)", "dim")),
        size[1] - 3,
    )
    if not histogram or not histogram.count or rows < 1:
        return [title]
    margin = len(f"{histogram.count:,}")
    bins = charts.distribution(histogram, max(2, size[0] - margin - 2))
    most = max(count for _, count in bins)
    eighths = [max(count > 0, round(8 * rows * charts.bar_share(count, most))) for _, count in bins]
    drawn = [title]
    for row in reversed(range(rows)):
        axis = f"{most:>{margin},}┤" if row == rows - 1 else f"{'':>{margin}}│"
        bars = "".join(BLOCKS[min(8, max(0, height - 8 * row))] for height in eighths)
        drawn.append(Text.assemble((axis, "dim"), (bars, "blue")))
    scale = axis_labels([(x, show_ms(bins[x][0])) for x in range(0, len(bins), 12)], len(bins))
    return [
        *drawn,
        Text(f"{0:>{margin}}└" + "─" * len(bins), "dim"),
        Text(" " * (margin + 1) + scale, "dim"),
    ]


def side_by_side(blocks: Sequence[list[Text]], width: int) -> list[Text]:
    lines = []
    for parts in zip_longest(*blocks):
        cells = [(part or Text()).copy() for part in parts]
        for cell in cells:
            cell.truncate(width, pad=True)
        lines.append(Text().join(cells))
    return lines
