import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import pytest
from builders import write_fault_model
from hypothesis import settings

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # each run would compile the product twice
settings.register_profile("quick", derandomize=True, max_examples=150, deadline=None, database=None)
settings.load_profile("quick")

ROOT = Path(__file__).parents[1]
SAMPLES = ROOT / "sample_models"
COMMAND = [sys.executable, "-m", "stress"]
CPUS = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
RELEASE = tuple(map(int, version("onnxruntime").split(".")[:2]))
two_cpus = pytest.mark.skipif(len(CPUS) < 2, reason="needs two CPUs that threads can be pinned to")


def pytest_itemcollected(item):
    if "cache" in item.fixturenames or item.path.name == "test_cluster.py":
        item.add_marker("extended")


def needs_runtime(*release):
    return pytest.mark.skipif(release > RELEASE, reason=f"needs ONNX Runtime {release} or later")


@dataclass
class Result:
    code: int
    out: str
    err: str
    folder: Path

    @property
    def report(self):
        return json.loads((self.folder / "report.json").read_text())

    @property
    def model(self):
        return self.report["models"][0]

    @property
    def failing(self):
        return [f for f in self.report["findings"] if f["severity"] == "fail"]

    def passed(self):
        assert (self.code, self.report["verdict"]) == (0, "pass"), self.out + self.err
        assert not self.failing
        return self

    def failed(self, kind, cause=None):
        """The one failing finding of this kind."""
        assert (self.code, self.report["verdict"]) == (1, "fail"), self.out + self.err
        (finding,) = [f for f in self.failing if f["kind"] == kind]
        assert cause is None or finding["cause"] == cause, finding
        return finding

    def each_failed(self, kind, cause=None):
        """For each model, its one failing finding of this kind."""
        assert (self.code, self.report["verdict"]) == (1, "fail"), self.out + self.err
        found = {f["model"]: f for f in self.failing if f["kind"] == kind}
        names = [model["name"] for model in self.report["models"]]
        assert sorted(found) == sorted(names), self.out
        assert cause is None or {f["cause"] for f in found.values()} == {cause}, self.out
        return [found[name] for name in names]

    def not_judged(self, *words):
        assert (self.code, self.report["verdict"]) == (2, "error"), self.out + self.err
        for word in words:
            assert word in self.out.splitlines()[-1]
        return self

    def refused(self, *words):
        assert self.code == 2, self.out + self.err
        assert len(self.err.strip().splitlines()) == 1, self.err
        for word in words:
            assert word in self.err
        return self


class Cli:
    """Runs the real command in a scratch folder."""

    def __init__(self, cwd):
        self.cwd, self.runs, self.started = cwd, 0, []

    def start(self, *args, out=True, **popen):
        self.runs += 1
        folder = self.cwd / f"run{self.runs}"
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = [*COMMAND, *map(str, args), *(["--out", str(folder)] if out else [])]
        process = subprocess.Popen(command, cwd=self.cwd, text=True, **pipes | popen)
        process.folder = folder
        self.started.append(process)
        return process

    def finish(self, process, timeout=120):
        out, err = process.communicate(timeout=timeout)
        assert "Traceback" not in (err or "") + (out or ""), err
        return Result(process.returncode, out or "", err or "", process.folder)

    def __call__(self, *args, **options):
        return self.finish(self.start(*args, **options))


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)
    return found


def wait_until_measuring(process):
    def measuring():
        file = process.folder / "intervals.jsonl"
        lines = file.read_text().split("\n")[:-1] if file.exists() else []
        return lines and all(model["inferences"] for model in json.loads(lines[-1])["models"])

    wait_for(measuring)


@pytest.fixture
def cli(tmp_path):
    runner = Cli(tmp_path)
    yield runner
    for process in runner.started:
        process.kill()
        process.wait()


@pytest.fixture(scope="session")
def cache_home(tmp_path_factory):
    own = tmp_path_factory.getbasetemp()
    return (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "cache"


@pytest.fixture
def cache(cache_home, monkeypatch):
    """For --runtime, which fetches from the package index. Downloads are kept between test runs."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache_home))
    monkeypatch.setenv("UV_CACHE_DIR", str(ROOT / ".pytest_cache/uv"))
    return cache_home / "modelstress"


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("faults") / "libfaults.so"
    compiler = ["cc"] if shutil.which("cc") else [sys.executable, "-m", "ziglang", "cc"]
    source = ROOT / "tests/faults.c"
    # Like the runtime itself, it keeps its globals from one session to the next.
    flags = ["-lm", "-lpthread", "-Wl,-z,nodelete"] if sys.platform == "linux" else []
    subprocess.run([*compiler, "-O2", "-shared", "-fPIC", source, "-o", path, *flags], check=True)
    return path


@pytest.fixture
def fault(tmp_path, library):
    """The arguments that run a model with this fault. Its name never tells which."""

    def arguments(kind, name="model", **settings):
        return [
            write_fault_model(tmp_path / f"{name}.onnx", kind, **settings),
            "--custom-ops",
            library,
        ]

    return arguments


@pytest.fixture
def faults(fault):
    """Several faulty models for one command, whose start takes most of a test's time."""

    def arguments(cases):
        each = [
            fault(kind, f"m{number}", **settings) for number, (kind, settings) in enumerate(cases)
        ]
        return [*(model for model, *_ in each), *each[0][1:], "--schedule", "ordered"]

    return arguments
