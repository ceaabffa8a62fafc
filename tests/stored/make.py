"""Store what the installed release writes, for all later ones to open: python make.py FOLDER.

Add a plan.toml that uses the release's new keys.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))
from builders import doubler
from decoders import stream
from real_bugs import BUGS

target = Path(sys.argv[1]).absolute()


def run(out, *arguments):
    command = [sys.executable, "-m", "stress", *map(str, arguments), "--no-tui", "--out", out]
    subprocess.run(
        command,
        cwd=scratch,
        env=os.environ | {"TMPDIR": str(scratch)},
        check=False,
        stdout=subprocess.DEVNULL,
    )


def keep(source, name):
    """Without the paths of the machine that made it, or the reports that are only for people."""
    unwanted = shutil.ignore_patterns(
        "*.html", "*.xml", "summary.md", "loads", "failures", "*.log", "*.py"
    )
    shutil.copytree(scratch / source, target / name, ignore=unwanted, dirs_exist_ok=True)
    for file in (target / name).glob("*.json"):
        file.write_text(" ".join(file.read_text().replace(str(scratch), "/example").split()) + "\n")


with tempfile.TemporaryDirectory() as folder:
    scratch = Path(folder)
    doubler(scratch, shape="[n,4]")
    stream(scratch / "stream.onnx")
    BUGS["divmul_load_failure"].write(scratch / "divmul.onnx")
    (scratch / "x.json").write_text("[[1, 2, 3, 4]]")
    (scratch / "y.json").write_text("[[2, 4, 6, 8.5]]")
    run("missed", "double.onnx", "--input", "x.json", "--reference", "y.json", "-c", 20)
    keep("missed", ".")
    keep("missed/failures/double-1-reference", "bundle")
    run("run", "double.onnx", "-c", 20, "--samples", 2, "--save-samples", "recording")
    keep("run", "run")
    keep("recording", "recording")
    run(
        "episodes", "stream.onnx", "-c", 20, "--steps", 3, "--samples", 2, "--save-samples", "steps"
    )
    run("audit", "audit", "divmul.onnx", "-d", 2)
    run("capacity", "capacity", "double.onnx", "--rate", 9000, "--samples", 2, "-d", 2)
    run("compare", "compare", "double.onnx", "double.onnx", "--samples", 2, "-c", 10)
    for name in ("episodes", "audit", "capacity", "compare"):
        keep(name, name)
    keep("steps", "recording")
    keep("audit/failures/divmul-1-error", "audit-bundle")
    shutil.copy(scratch / "stream.onnx", target)
