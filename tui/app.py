"""The dashboard: it asks the run for snapshots, and passes keys on to it."""

import os
import signal
from collections.abc import Callable, Sequence
from typing import Literal

from rich.text import Text
from textual.app import App, ComposeResult
from textual.binding import Binding
from textual.containers import VerticalScroll
from textual.widgets import Footer, Static

from stress.report.terminal import text
from stress.schema.report import Finding, Run, Snapshot
from stress.schema.units import counted
from tui import graphs, pages, views
from tui.widgets import Lines, Rows

Page = Literal["overview", "model", "finding", "help"]
LOOK_S = 0.25
LOOKS_PER_DRAW = 4  # once the models run, their figures change once a second
SMALLEST_CHART = 8
DISTURBED = " (other programs are slowing them)"


class Dashboard(App[None]):
    ENABLE_COMMAND_PALETTE = False
    CSS = """
    Screen { overflow: hidden; }
    #models, #charts, #findings, #page {
        border: round ansi_bright_black;
        border-title-color: ansi_default;
        border-title-style: bold;
        border-subtitle-color: ansi_default;
    }
    #models:focus, #findings:focus, #page:focus { border: round ansi_blue; }
    #charts, #page { height: 1fr; padding: 0 1; }
    #page { scrollbar-size-vertical: 1; }
    """
    BINDINGS = [  # noqa: RUF012
        Binding("enter", "open", "open", key_display="⏎"),
        Binding("escape", "close", "back", key_display="esc"),
        Binding("tab", "switch", "findings", priority=True),
        Binding("s", "sort", "sort"),
        Binding("w", "window", "whole run"),
        Binding("p,space", "pause", "pause"),
        Binding("a,P", "pause_all", show=False),
        Binding("question_mark", "help", "help"),
        Binding("q", "stop", "quit", priority=True),
        Binding("ctrl+c,ctrl+q", "stop", show=False, priority=True),
    ]

    def __init__(
        self,
        take_snapshot: Callable[[], Snapshot],
        run: Run | None = None,
        is_over: Callable[[], bool] = lambda: False,
    ) -> None:
        """With no `run` to pass keys on to, it only watches."""
        super().__init__(ansi_color=True)
        self.theme = "ansi-dark"  # the terminal's own colours, light or dark
        self.stress, self.is_over = run, is_over
        self.take_snapshot, self.snapshot = take_snapshot, take_snapshot()
        self.page: Page = "overview"
        self.order = list(range(len(self.snapshot.report.models)))
        self.sorts = list(views.SORTS)
        self.paused: set[int] = set()
        self.whole_run, self.stopping = self.snapshot.activity in views.ENDED, False
        self.looks = 0
        self.opened: tuple[Finding, int] | None = None  # with its place among those like it
        self.banner = Lines(
            lambda w, h: views.banner(self.snapshot, w, h > 2, self.stopping), "banner"
        )
        self.charts = Lines(self.draw_charts, "charts")
        self.required = Lines(lambda w, h: views.key_figures(self.snapshot.report), "required")
        self.models, self.findings = Rows("models", self.draw), Rows("findings", self.draw)
        self.details = Static()
        self.scroller = VerticalScroll(self.details, id="page")

    def compose(self) -> ComposeResult:
        yield from (self.banner, self.required)
        yield from (self.models, self.charts, self.findings, self.scroller, Footer())

    def on_mount(self) -> None:
        self.go("overview")
        self.set_interval(LOOK_S, self.look)

    def on_resize(self) -> None:
        self.call_after_refresh(self.draw)

    def look(self) -> None:
        if self.is_over():
            self.exit()
        elif not self.is_headless and not os.isatty(1) and not self.stopping:
            self.stop_run(getattr(signal, "SIGHUP", signal.SIGINT))  # the terminal is gone
        self.looks += 1
        if self.looks % LOOKS_PER_DRAW == 0 or self.snapshot.activity != "running":
            self.snapshot = self.take_snapshot()
            self.draw()

    @property
    def selected(self) -> int:
        return self.order[self.models.cursor]

    def draw(self) -> None:
        report, recent = self.snapshot.report, self.snapshot.recent
        selected, key = self.selected, views.SORTS[self.sorts[0]]
        self.order = sorted(range(len(report.models)), key=lambda row: key(report.models[row]))  # type: ignore[arg-type, return-value]
        self.models.cursor = self.order.index(selected)
        self.arrange()
        self.banner.redraw()
        self.required.redraw()
        model, span = report.models[selected], "whole run" if self.whole_run else "last minute"
        name = views.shortened(model.label, 30).rstrip()
        inputs = counted(model.distinct_inputs, "different input")
        is_alone = self.page == "model" or len(self.charted(self.charts.size.height)) == 1
        self.charts.border_title = text(
            f"{name}, {model.state}, {inputs}: {span}" if is_alone else span
        )
        self.charts.redraw()
        if self.page != "overview":
            self.draw_page()
            return
        table, failing = (
            views.ModelTable(report.models, self.size.width - 2),
            views.failing_rows(report),
        )

        def model_row(position: int) -> Text:
            shown = report.models[row := self.order[position]]
            return table.row(shown, recent[row], (shown.name, shown.host) in failing)

        disturbed = any(model.disturbed for model in report.models)
        self.models.border_title = f"models, by {self.sorts[0]}" + DISTURBED * disturbed
        self.models.show([table.heading()], len(report.models), model_row)
        self.findings.border_title = f"findings: {len(report.findings) or 'none'}"
        self.findings.show(
            [], len(report.findings), lambda n: views.finding_row(report.findings[n])
        )

    def arrange(self) -> None:
        """Share out the rows: the verdict and the findings first, then the models, then charts."""
        report, height = self.snapshot.report, self.size.height
        banner = 4 if height >= 30 else 2
        findings = 2 + min(len(report.findings), max(2, height // 10))
        required = (
            min(len(views.key_figures(report)), height // 8) if self.page == "overview" else 0
        )
        self.required.display, self.required.styles.height = required > 0, required
        room = height - banner - required - findings - 1
        models = min(len(report.models) + 3, room if height < 36 else room - 12)
        has_charts = room - models >= SMALLEST_CHART
        spare = 0 if has_charts else min(room - models, 2 + len(report.findings) - findings)
        self.banner.styles.height = banner
        self.findings.styles.height = findings + spare
        self.models.styles.height = models if has_charts else room - spare
        self.models.display = self.findings.display = self.page == "overview"
        self.charts.display = self.page == "model" or (self.page == "overview" and has_charts)
        self.scroller.display = self.page != "overview"
        self.scroller.styles.height = (
            max(7, min(12, height - 19)) if self.page == "model" else "1fr"
        )

    def draw_charts(self, width: int, height: int) -> list[Text]:
        rows = [self.selected] if self.page == "model" else self.charted(height)
        return graphs.charts(self.snapshot, rows, self.whole_run, (width, height))

    def charted(self, height: int) -> list[int]:
        """As many models as there is room for, among them the selected one."""
        count = max(1, min(len(self.order), height // graphs.MODEL_HEIGHT))
        first = min(self.models.cursor // count * count, len(self.order) - count)
        return self.order[first : first + count]

    def draw_page(self) -> None:
        report = self.snapshot.report
        if self.page == "finding" and (opened := self.opened):
            # Its count, its cause and its time change while it is open.
            finding = next(iter(alike(opened[0], report.findings)[opened[1] :]), opened[0])
            self.scroller.border_title = views.finding_title(finding)
            self.details.update(pages.finding_page(report, finding))
        elif self.page == "model":
            self.scroller.border_title = "how it runs"
            self.details.update(pages.model_page(report, report.models[self.selected]))
        else:
            self.scroller.border_title = "keys"
            self.details.update(pages.help_page())

    def go(self, page: Page) -> None:
        back_to = self.findings if self.page == "finding" else self.models
        self.page = page
        self.draw()
        self.scroller.scroll_home(animate=False)
        (back_to if page == "overview" else self.scroller).focus()
        self.refresh_bindings()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action.startswith("pause"):
            return bool(self.stress)
        if action in ("open", "switch", "sort"):
            return self.page == "overview"
        return action != "close" or self.page != "overview"

    def action_open(self) -> None:
        if self.findings.has_focus and self.findings.count:
            *before, finding = self.snapshot.report.findings[: self.findings.cursor + 1]
            self.opened = finding, len(alike(finding, before))
        self.go("finding" if self.findings.has_focus and self.findings.count else "model")

    def action_close(self) -> None:
        self.go("overview")

    def action_help(self) -> None:
        self.go("overview" if self.page == "help" else "help")

    def action_switch(self) -> None:
        (self.findings if self.models.has_focus and self.findings.count else self.models).focus()

    def action_sort(self) -> None:
        self.sorts.append(self.sorts.pop(0))
        self.draw()
        self.models.action_move(-self.models.count)

    def action_window(self) -> None:
        self.whole_run = not self.whole_run
        self.draw()

    def action_pause(self) -> None:
        self.set_paused({self.selected}, self.selected not in self.paused)

    def action_pause_all(self) -> None:
        self.set_paused(set(self.order), len(self.paused) < len(self.order))

    def set_paused(self, rows: set[int], paused: bool) -> None:
        self.paused = self.paused | rows if paused else self.paused - rows
        for row in rows if self.stress else ():
            assert self.stress
            self.stress.pause(row, paused)
        self.looks = -1
        self.set_timer(0.05, self.look)  # by then the workers have answered

    def action_stop(self) -> None:
        self.stop_run(signal.SIGINT)
        self.banner.redraw()

    def stop_run(self, signal_number: int) -> None:
        self.stopping = True
        if self.stress:
            self.stress.stop(signal_number)
        else:
            self.exit()


def alike(finding: Finding, findings: Sequence[Finding]) -> list[Finding]:
    key = finding.kind, finding.severity, finding.model, finding.host
    return [f for f in findings if (f.kind, f.severity, f.model, f.host) == key]
