"""Find the Python environment that --runtime names, and what an engine needs beside it.

The user's environment is only read. What is fetched, and all bytecode, goes to our cache.
"""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from stress.runtime.fetching import ENGINE_NEEDS, Fetcher, cache_folder
from stress.schema.errors import InputError

OLDEST_PYTHON = (3, 10)
PYTHON_PLACES = ("bin/python", "bin/python3", "Scripts/python.exe", "python.exe")
PROBE_S = 60
# Any Python can run the first line, so that one that is too old is named as such.
PROBE = """
import json, sys; print(json.dumps(list(sys.version_info[:2]))); del sys.path[0]
import importlib.metadata, importlib.util, sysconfig
has = [bool(importlib.util.find_spec(name)) for name in ("onnxruntime", "numpy")]
numpy = all(has) and importlib.metadata.version("numpy")
abi = sysconfig.get_config_var("EXT_SUFFIX") + sysconfig.get_platform()
print(json.dumps([sys.prefix, abi, numpy]))
"""


class Interpreter(NamedTuple):
    """How to start an engine's Python."""

    command: tuple[str, ...]
    import_paths: tuple[str, ...]  # they come before its own


def interpreter_for(runtime: str | None, announce: Callable[[str], None]) -> Interpreter:
    """`announce` is given one line if anything has to be fetched."""
    paths = tuple(str(path) for path in sys.path if path not in ("", os.getcwd()))
    own = Interpreter((sys.executable,), paths)  # it finds what we find, but not the user's folder
    if runtime is None:
        return own
    try:
        fetcher = Fetcher(runtime, announce)
        python = python_of(runtime, fetcher)
        prefix, abi, numpy = probe(python)
        if prefix == sys.prefix:
            return own
        name = cache_name(f"engine-numpy-{numpy}", abi, *ENGINE_NEEDS)
        needs = fetcher.cached(name, partial(fetcher.install_engine_needs, python, numpy))
    except (InputError, OSError) as error:
        raise InputError(f"--runtime {runtime}: {error}") from None
    # With -E, no PYTHONPATH can put another runtime in front of the one that was asked for.
    bytecode = f"pycache_prefix={cache_folder() / 'bytecode'}"
    return Interpreter((python, "-E", "-X", bytecode), (str(needs),))


def python_of(runtime: str, fetcher: Fetcher) -> str:
    """Links are not followed, since a virtual environment's Python is one."""
    path = Path(runtime)
    if runtime.endswith(".whl") and path.is_file():
        name = cache_name(path.stem, hashlib.sha256(path.read_bytes()).hexdigest())
        path = fetcher.cached(name, fetcher.make_environment)
    elif not path.is_absolute():
        path = fetcher.cached(cache_name(runtime), fetcher.make_environment)
    places = [path / place for place in PYTHON_PLACES] if path.is_dir() else [path]
    if python := next(filter(None, (shutil.which(str(place)) for place in places)), None):
        return python
    if path.is_relative_to(cache_folder()):
        raise InputError(f"the Python that {path} was made with is gone. Delete that folder.")
    raise InputError(
        "there is no Python there. Name an environment's folder, its Python, or a requirement "
        "such as onnxruntime==1.20.1."
    )


def probe(python: str) -> tuple[str, str, str]:
    """Its prefix, the kind of extension modules that it loads, and its numpy's release."""
    try:
        run = subprocess.run(
            [python, "-E", "-B", "-c", PROBE],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=PROBE_S,
        )
        version, *rest = (json.loads(line) for line in re.findall(rb"(?m)^\[.*", run.stdout))
    except (OSError, ValueError, subprocess.TimeoutExpired):
        raise InputError(f"{python} does not run as a Python. Name one that does.") from None
    if tuple(version) < OLDEST_PYTHON:
        raise InputError(f"it has Python {version[0]}.{version[1]}. Use 3.10 or later.")
    if not (rest and rest[0][2]):
        raise InputError(
            f"{python} has no onnxruntime, or no numpy. Name an environment that has both."
        )
    prefix, abi, numpy = rest[0]
    return prefix, abi, ".".join(numpy.split(".")[:2])


def cache_name(title: str, *details: str) -> str:
    key = hashlib.sha256(os.fsencode("\n".join((title, *details)))).hexdigest()[:12]
    return f"{re.sub(r'[^A-Za-z0-9.]+', '-', title)[:60]}-{key}"
