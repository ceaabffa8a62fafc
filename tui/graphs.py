"""Lay out the charts of one model or several, and of the memory."""

from collections.abc import Sequence

from rich.text import Text

from stress.report.terminal import text
from stress.schema.report import Snapshot
from stress.schema.units import MB, figure, show_ms
from tui import plots, views

MODEL_HEIGHT = 9  # the least for each of several models
WIDE = 150
CHARTED_LIMITS = ("p50", "p90", "p99", "p999", "mean", "max")
Size = tuple[int, int]


class Charts:
    def __init__(self, snapshot: Snapshot, whole_run: bool) -> None:
        self.snapshot, self.report, self.whole_run = snapshot, snapshot.report, whole_run
        now = self.report.seconds
        self.span = 0.0 if whole_run else max(0.0, now - views.MINUTE_S), max(now, 10.0)

    def over_time(self, row: int, size: Size, name: str = "") -> list[list[Text]]:
        """Throughput and latency."""
        model = self.report.models[row]
        points = model.series if self.whole_run else self.snapshot.recent[row]
        points = tuple(point for point in points if point.t >= self.span[0])
        failures = [point.t for point in points if point.failures]
        wanted = (m for m in self.report.plan.models if m.name == model.name)
        limits = [r for m in wanted for r in m.requirements if r.metric in CHARTED_LIMITS]
        rate = [("blue", [(point.t, point.throughput_per_s) for point in points])]
        latency = [("yellow", [(t, each.limit) for t in self.span]) for each in limits if points]
        latency.append(("magenta", [(point.t, point.p99_ms) for point in points]))
        latency.append(("blue", [(point.t, point.p50_ms) for point in points]))
        marks = ("  ▲ failures", "red") if failures else ""
        legend = text("".join(f"  {each.text}" for each in limits), "yellow")
        titles = (
            Text.assemble(
                text(f"{name}: per second" if name else "inferences per second", "bold"), marks
            ),
            Text.assemble(("latency", "bold"), ("  p50", "blue"), ("  p99", "magenta"), legend),
        )
        return [
            plots.line_chart(titles[0], rate, failures, self.span, figure, size),
            plots.line_chart(titles[1], latency, failures, self.span, show_ms, size),
        ]

    def memory(self, size: Size) -> list[Text]:
        usage = [*self.report.usage, *filter(None, [self.snapshot.usage])]
        line = [(each.t, each.memory_bytes / MB) for each in usage if each.t >= self.span[0]]
        return plots.line_chart(
            Text("memory, MB", "bold"), [("green", line)], (), self.span, figure, size
        )

    def spread(self, row: int, size: Size) -> list[Text]:
        histogram = self.report.models[row].histogram  # a checkpoint has none
        return plots.distribution(histogram, size) if histogram else []


def charts(snapshot: Snapshot, rows: Sequence[int], whole_run: bool, size: Size) -> list[Text]:
    drawn, (width, height) = Charts(snapshot, whole_run), size
    if len(rows) > 1:
        return several(drawn, rows, size)
    columns = 4 if width >= WIDE and height < 2 * MODEL_HEIGHT else 2 if height >= 12 else 3
    box = width // columns - 1, height // 2 if columns == 2 else height
    blocks = [*drawn.over_time(rows[0], box), drawn.memory(box), drawn.spread(rows[0], box)]
    first = plots.side_by_side(blocks[:columns], box[0] + 1)
    if columns > 2:
        return first
    return first + [Text()] * (box[1] - len(first)) + plots.side_by_side(blocks[2:], box[0] + 1)


def several(drawn: Charts, rows: Sequence[int], size: Size) -> list[Text]:
    """A band for each model. The last column of the first holds the memory, which they share."""
    box, lines = (size[0] // 3 - 1, size[1] // len(rows)), []
    for row in rows:
        name = views.shortened(drawn.report.models[row].label, box[0] - 14).rstrip()
        last = drawn.memory(box) if row == rows[0] else drawn.spread(row, box)
        band = plots.side_by_side([*drawn.over_time(row, box, name), last], box[0] + 1)
        lines += band + [Text()] * (box[1] - len(band))
    return lines
