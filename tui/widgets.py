"""Widgets that draw the lines that they are given, and only those in view."""

from collections.abc import Callable

from rich.text import Text
from textual import events
from textual.binding import Binding
from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget


class Lines(Widget):
    """Repaints only the lines that changed, which keeps a large dashboard cheap."""

    def __init__(self, draw: Callable[[int, int], list[Text]], id: str) -> None:
        super().__init__(id=id)
        self.draw = draw
        self.lines: list[Text] = []
        self.strips: dict[int, Strip] = {}

    def redraw(self) -> None:
        width, height = self.size
        old, self.lines = self.lines, self.draw(width, height)[:height] if width and height else []
        for y in range(max(len(old), len(self.lines))):
            was, now = old[y : y + 1], self.lines[y : y + 1]
            if was != now or was[0].style != now[0].style:
                self.strips.pop(y, None)
                self.refresh(Region(0, y, width, 1))

    def on_resize(self) -> None:
        self.lines, self.strips = [], {}
        self.redraw()

    def render_line(self, y: int) -> Strip:
        if y not in self.strips:
            line = Text().append_text(self.lines[y]) if y < len(self.lines) else Text()
            line.truncate(self.size.width, overflow="ellipsis", pad=True)
            self.strips[y] = Strip(line.render(self.app.console)).apply_style(self.rich_style)
        return self.strips[y]


class Rows(Lines, can_focus=True):
    """A list with a cursor, under an optional heading."""

    BINDINGS = [  # noqa: RUF012
        Binding("up,k", "move(-1)", "select", key_display="↑↓"),
        Binding("down,j", "move(1)", show=False),
        Binding("pageup", "move(-10)", show=False),
        Binding("pagedown", "move(10)", show=False),
        Binding("home", "move(-1000000)", show=False),
        Binding("end", "move(1000000)", show=False),
    ]

    def __init__(self, id: str, on_move: Callable[[], None]) -> None:
        super().__init__(self.visible_rows, id)
        self.on_move = on_move
        self.heading: list[Text] = []
        self.row: Callable[[int], Text] = lambda _: Text()
        self.count = self.cursor = self.top = 0

    def show(self, heading: list[Text], count: int, row: Callable[[int], Text]) -> None:
        self.heading, self.count, self.row = heading, count, row
        self.redraw()

    def visible_rows(self, width: int, height: int) -> list[Text]:
        room = max(1, height - len(self.heading))
        self.cursor = max(0, min(self.cursor, self.count - 1))
        self.top = max(0, min(self.top, self.cursor, self.count - room), self.cursor - room + 1)
        rows = [self.row(index) for index in range(self.top, min(self.count, self.top + room))]
        if rows:
            chosen = rows[self.cursor - self.top]
            rows[self.cursor - self.top] = Text.assemble(
                ("▶", "bold" if self.has_focus else "dim"), chosen[1:]
            )
            if self.has_focus:
                rows[self.cursor - self.top].stylize("bold")
        self.border_subtitle = f"{self.cursor + 1} of {self.count}" if self.count > room else ""
        return self.heading + rows

    def action_move(self, by: int) -> None:
        self.cursor = max(0, min(self.cursor + by, self.count - 1))
        self.on_move()

    def on_click(self, event: events.Click) -> None:
        if offset := event.get_content_offset(self):
            self.action_move(self.top + offset.y - len(self.heading) - self.cursor)

    def on_mouse_scroll_down(self) -> None:
        self.action_move(1)

    def on_mouse_scroll_up(self) -> None:
        self.action_move(-1)

    def watch_has_focus(self, value: bool) -> None:
        super().watch_has_focus(value)
        self.redraw()
