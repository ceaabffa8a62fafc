"""Fill our cache with uv: environments for requirements, and the packages that an engine needs."""

import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from stress.schema.errors import InputError
from stress.schema.units import command_line

# pyproject.toml has the same bounds.
TOKENIZERS = "tokenizers>=0.20"
ENGINE_NEEDS = (
    "ml_dtypes>=0.5.1",
    "msgspec>=0.20",
    "nvidia-ml-py>=12.535.77",
    "onnx>=1.19.1",
    "pillow>=10.1",
    "protobuf>=4.25.1",
    "psutil>=7",
    "soundfile>=0.12.1",
    TOKENIZERS,
)
# For a runtime that has no wheel for our Python.
OTHER_PYTHONS = ("3.14", "3.13", "3.12", "3.11", "3.10")
NO_SOLUTION = "No solution found"
BUILT_FOR_NUMPY_1 = r"(?m)^onnxruntime\S*?(==| @ .*-)1\.1[0-8]\."  # though not all say so


def cache_folder() -> Path:
    from platformdirs import user_cache_path

    return user_cache_path("modelstress", appauthor=False).absolute()


class NoSuchRelease(InputError):
    pass


class Fetcher:
    def __init__(self, runtime: str, announce: Callable[[str], None]) -> None:
        self.runtime, self.announce, self.has_announced = runtime, announce, False

    def cached(self, name: str, fill: Callable[[Path], None]) -> Path:
        """A folder appears whole or not at all, so that two runs may fill it at once."""
        if (folder := cache_folder() / name).is_dir():
            return folder
        if not self.has_announced:
            self.has_announced = True
            self.announce(f"Fetching packages for --runtime {self.runtime} into {folder.parent}")
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".filling-", dir=folder.parent) as scratch:
            fill(draft := Path(scratch, name))
            try:
                draft.rename(folder)
            except OSError:
                if not folder.is_dir():
                    raise
        return folder

    def make_environment(self, folder: Path) -> None:
        version, pins = self.pick_python()
        if re.search(BUILT_FOR_NUMPY_1, pins):
            pins = self.resolve([self.runtime, "numpy<2"], "--python-version", version)
        python = sys.executable if version == own_python() else version
        self.uv("venv", "--relocatable", "--no-project", "--python", python, str(folder))
        self.install(pins, "--python", str(folder))

    def pick_python(self) -> tuple[str, str]:
        """The first version that the runtime has a wheel for, and the packages to install there."""
        for version in self.pythons():
            with suppress(NoSuchRelease):
                return version, self.resolve([self.runtime], "--python-version", version)
        raise InputError(
            "the package index has no such release for this machine. Check the name and version."
        )

    def pythons(self) -> Iterator[str]:
        """Ours, then those that are installed, and last those that uv would have to download."""
        yield own_python()
        listed = self.uv("python", "list", "--only-installed")
        installed = re.findall(r"(?m)^cpython-(3\.\d+)", listed)
        yield from sorted(OTHER_PYTHONS, key=lambda version: version not in installed)

    def install_engine_needs(self, python: str, numpy: str, folder: Path) -> None:
        """They must work with the environment's numpy, and not bring their own."""
        wanted = [*(need for need in ENGINE_NEEDS if need != TOKENIZERS), f"numpy=={numpy}.*"]
        pins = self.resolve(wanted, "--python", python, "--no-emit-package", "numpy")
        # What tokenizers depends on is only for downloading, which an engine never does.
        self.install(f"{pins}\n{TOKENIZERS}", "--python", python, "--target", str(folder))

    def resolve(self, requirements: list[str], *options: str) -> str:
        """Left alone, uv would download a whole Python for each version that it is asked about."""
        plain = ("--no-header", "--no-annotate", "--only-binary", ":all:", "--no-python-downloads")
        return self.uv("pip", "compile", "-", *plain, *options, given="\n".join(requirements))

    def install(self, pins: str, *options: str) -> None:
        self.uv("pip", "install", "-r", "-", "--no-deps", *options, given=pins)

    def uv(self, *arguments: str, given: str = "") -> str:
        from uv import find_uv_bin

        run = subprocess.run(
            [find_uv_bin(), "--color", "never", *arguments],
            input=given,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            cwd=cache_folder(),  # away from the settings of the user's own project
        )
        if not run.returncode:
            return run.stdout
        error = re.split(r"(?m)^error: ", run.stderr, maxsplit=1)[-1]  # warnings come before it
        cause = " ".join(error.split())[:400].rstrip(".")
        if NO_SOLUTION in run.stderr and "network was disabled" not in run.stderr:
            raise NoSuchRelease(f"{cause}. Use an environment with numpy 1.26 or later.")
        fill = ["modelstress", "demo", "-c", "1", "--no-tui", "--runtime", self.runtime]
        raise InputError(
            f"what it needs is not in the cache, and could not be fetched ({cause}). With a "
            f"network, fill the cache once: {command_line(fill)}"
        )


def own_python() -> str:
    return f"{sys.version_info.major}.{sys.version_info.minor}"
