"""The files that a run leaves for people and for CI, beside report.json."""

from stress.report.html import to_html
from stress.report.junit import to_junit
from stress.report.markdown import to_markdown

EXPORTERS = {"junit.xml": to_junit, "summary.md": to_markdown, "report.html": to_html}
