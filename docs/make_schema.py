"""Write report.schema.json from the Report's types: python docs/make_schema.py"""

import json
from pathlib import Path

from stress.storage.formats import report_schema

Path(__file__).with_name("report.schema.json").write_text(
    json.dumps(report_schema(), indent=1) + "\n"
)
