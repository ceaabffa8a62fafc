"""What modelstress is measured against: baselines.py KIND SECONDS MODEL=SAMPLE.npz...

Prints each model's inferences per second as JSON. Each model has a thread. Linux only.
"""

import ctypes
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_double, c_uint32, c_void_p
from functools import cache
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime as ort

from stress.tensors.types import ELEMENT_TYPES, copied

# Indices into the runtime's C API table.
ENV, SESSION, RUN, OPTIONS, INTRA_THREADS, TENSOR, CPU_MEMORY = 3, 7, 9, 10, 24, 49, 69


@cache
def native():
    runtime = ctypes.CDLL(str(next(Path(ort.__file__).parent.glob("capi/libonnxruntime.so*"))))
    runtime.OrtGetApiBase.restype = POINTER(c_void_p)
    api = CFUNCTYPE(POINTER(c_void_p), c_uint32)(runtime.OrtGetApiBase()[0])(17)
    with tempfile.TemporaryDirectory() as folder:
        source = Path(__file__).with_name("limit.c")
        subprocess.run(
            ["cc", "-O2", "-shared", "-fPIC", source, "-o", f"{folder}/l.so"], check=True
        )
        drive = ctypes.CDLL(f"{folder}/l.so").drive
    drive.argtypes, drive.restype = [c_void_p] * 8 + [c_double], c_double
    return api, drive


def call(index, *args):
    if CFUNCTYPE(c_void_p, *[c_void_p] * len(args))(native()[0][index])(*args):
        raise RuntimeError(f"call {index} of the C API failed")


def create(index, *args):
    handle = c_void_p()
    call(index, *args, ctypes.byref(handle))
    return handle.value


def c_loop(model, inputs):
    """The limit: the C API's Run in a loop, on one intra-op thread, with nothing checked."""
    session = ort.InferenceSession(model)
    names = [output.name for output in session.get_outputs()]
    outputs = dict(zip(names, map(copied, session.run(names, inputs)), strict=True))
    options, memory = create(OPTIONS), create(CPU_MEMORY, 0, 0)
    call(INTRA_THREADS, options, 1)
    handle = create(SESSION, create(ENV, 4, b"limit"), model.encode(), options)

    def table(arrays):
        tensors = (
            create(
                TENSOR,
                memory,
                a.ctypes.data,
                a.nbytes,
                a.ctypes.shape,
                a.ndim,
                ELEMENT_TYPES[a.dtype.name].code,
            )
            for a in arrays.values()
        )
        return (c_char_p * len(arrays))(*map(str.encode, arrays)), (c_void_p * len(arrays))(
            *tensors
        )

    (api, drive), given, got = native(), table(inputs), table(outputs)
    return lambda seconds: drive(
        api[RUN], handle, *given, len(inputs), got[0], len(outputs), got[1], seconds
    )


def timed(step):
    def loop(seconds):
        count, start = 0, time.perf_counter()
        while time.perf_counter() - start < seconds:
            step()
            count += 1
        return count / (time.perf_counter() - start)

    return loop


def python_loop(model, inputs):
    """The script that people write for themselves."""
    session = ort.InferenceSession(model)
    first = session.run(None, inputs)

    def step():
        assert all(map(np.array_equal, first, session.run(None, inputs)))

    return timed(step)


def polygraphy_loop(model, inputs):
    from polygraphy.backend.onnxrt import OnnxrtRunner, SessionFromOnnx
    from polygraphy.comparator import IterationResult, SimpleCompareFunc
    from polygraphy.logger import G_LOGGER

    G_LOGGER.module_severity = G_LOGGER.ERROR
    runner, compare = OnnxrtRunner(SessionFromOnnx(model)), SimpleCompareFunc(atol=0, rtol=0)
    runner.activate()
    first = IterationResult(runner.infer(inputs))

    def step():
        assert all(compare(first, IterationResult(runner.infer(inputs))).values())

    return timed(step)


if __name__ == "__main__":
    make = {"c": c_loop, "python": python_loop, "polygraphy": polygraphy_loop}[sys.argv[1]]
    jobs = [argument.split("=") for argument in sys.argv[3:]]
    loops = [
        make(model, {n: copied(a) for n, a in np.load(sample).items()}) for model, sample in jobs
    ]
    with ThreadPoolExecutor(len(loops)) as pool:
        list(pool.map(lambda loop: loop(0.1), loops))
        seconds, start = float(sys.argv[2]), time.perf_counter()

        def until_the_end(loop):
            # A thread that is slow to get a CPU must not have the others' time to itself later.
            left = max(0.001, start + seconds - time.perf_counter())
            return loop(left) * left / seconds

        print(json.dumps(list(pool.map(until_the_end, loops))))
