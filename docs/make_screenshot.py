"""Take the README's picture of a real run of the demo: python docs/make_screenshot.py"""

import asyncio
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from io import StringIO
from pathlib import Path

from msgspec.structs import replace
from rich.console import Console
from rich.terminal_theme import TerminalTheme

from stress.planning.build import build_plan
from stress.supervisor.run import Supervisor
from tui.app import Dashboard

DOCS = Path(__file__).parent
COLOURS = [(20, 24, 31), (242, 104, 110), (63, 181, 104), (224, 176, 64), (106, 165, 255)]
COLOURS += [(200, 140, 240), (80, 200, 210), (228, 232, 239), (96, 106, 124)]
THEME = TerminalTheme(COLOURS[0], COLOURS[7], COLOURS[:8], COLOURS[8:] + COLOURS[1:8])


async def photograph(app):
    async with app.run_test(size=(124, 32)):
        await asyncio.sleep(45)
        console = Console(record=True, width=124, file=StringIO(), color_system="truecolor")
        console.print(app.screen._compositor.render_update(full=True, simplify=True))
        return console.export_svg(title="modelstress demo", theme=THEME)


plan = build_plan([str(DOCS.parent / "sample_models/plan.toml")], [], open_ended=True)
run = Supervisor(replace(plan, duration_s=120), None)
with ThreadPoolExecutor(1) as pool:
    pool.submit(run.run)
    try:
        picture = asyncio.run(photograph(Dashboard(run.snapshot, run)))
    finally:
        run.stop(signal.SIGINT)
# Without the web fonts, viewing the picture fetches nothing.
picture = re.sub(r"@font-face \{.*?\}", "", picture, flags=re.DOTALL)
(DOCS / "dashboard.svg").write_text(picture, encoding="utf-8")
