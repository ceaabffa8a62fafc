"""The rules that keep the code and the docs in shape."""

import ast
import re
import subprocess
import sys

from builders import doubler
from conftest import ROOT

from stress.planning.options import OPTIONS
from stress.runtime.fetching import ENGINE_NEEDS

# Every package may import `schema` and `system`, and these.
MAY_IMPORT = {
    "schema": set(),
    "system": set(),
    "tensors": set(),
    "graph": {"tensors"},
    "samples": {"tensors", "graph"},
    "runtime": {"tensors", "graph"},
    "storage": {"tensors"},
    "planning": {"tensors", "runtime"},
    "workload": {"tensors", "graph", "samples", "runtime"},
    "audit": {"tensors", "graph", "runtime"},
    "engine": {"tensors", "graph", "samples", "runtime", "workload", "storage", "audit"},
    "verdict": set(),
    "report": {"verdict", "runtime"},
    "supervisor": {"planning", "tensors", "report", "samples", "runtime", "verdict", "storage"},
    "cluster": {"planning", "tensors", "verdict", "supervisor", "storage"},
    "tui": {"report"},
}
OWNERS = {"onnxruntime": {"runtime"}, "distributed": {"cluster"}, "textual": {"tui"}}


def imports():
    for file in (*ROOT.glob("stress/**/*.py"), *ROOT.glob("tui/*.py")):
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for module in (
                    [node.module]
                    if isinstance(node, ast.ImportFrom)
                    else [a.name for a in node.names]
                ):
                    yield file, file.parent.name, module.split(".")


def test_imports_go_one_way():
    for file, package, (top, *rest) in imports():
        assert package in OWNERS.get(top, {package}), file
        assert top != "tui" or package == "tui" or file == ROOT / "stress/cli/main.py", file
        assert top != "pickle", file
        if top == "stress" and rest and package in MAY_IMPORT:
            assert rest[0] in {package, "schema", "system", *MAY_IMPORT[package]}, file


def test_findings_are_made_in_verdict_and_reports_neither_print_nor_serve():
    for file in ROOT.glob("stress/**/*.py"):
        calls = [n.func for n in ast.walk(ast.parse(file.read_bytes())) if isinstance(n, ast.Call)]
        called = {getattr(function, "id", None) for function in calls}
        assert file.parent.name == "verdict" or not called & {"Finding", "Report"}, file
        assert file.parent.name != "report" or not called & {"print", "Console", "open"}, file


def test_a_headless_parent_loads_no_runtime_dashboard_or_dask(tmp_path):
    code = (
        "import sys; from stress.cli.main import main; main(); print(*sys.modules, file=sys.stderr)"
    )
    command = [sys.executable, "-c", code, doubler(tmp_path), "-c", "1"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "PASS" in run.stdout
    assert not {"onnxruntime", "onnx", "numpy", "textual", "distributed"} & set(run.stderr.split())


def test_telemetry_is_off_before_the_runtime_is_imported():
    code = """
import os, sys
os.environ.pop("ORT_DISABLE_TELEMETRY")
def hook(event, args):
    if event == "import" and args[0] == "onnxruntime":
        print(os.environ.get("ORT_DISABLE_TELEMETRY"))
sys.addaudithook(hook)
import stress.engine.server
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split()[0] == "1"


def test_the_docs_name_every_option_and_link_only_to_what_exists():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    text = "".join(page.read_text(encoding="utf-8") for page in pages)
    assert [option.flag for option in OPTIONS if option.flag not in text] == []
    for page in pages:
        for target, heading in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text("utf-8")):
            file = page.parent / target if target else page
            assert file.exists(), (page, target)
            assert not heading or heading in headings(file), (page, heading)


def headings(page):
    titles = re.findall(r"(?m)^#+ (.*)", page.read_text("utf-8").lower())
    return {re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles}


def test_engines_elsewhere_get_the_versions_that_we_declare():
    declared = (ROOT / "pyproject.toml").read_text()
    assert [need for need in ENGINE_NEEDS if f'"{need}"' not in declared] == []


def test_no_message_advises_an_install_that_would_bring_a_runtime():
    for file in ROOT.glob("stress/**/*.py"):
        assert not re.search(r"install\W+(\.|modelstress|onnxruntime)", file.read_text("utf-8")), (
            file
        )
