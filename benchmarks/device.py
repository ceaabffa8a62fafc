"""Throughput on a device, as a share of an unchecked IOBinding loop that makes the same copies.

python benchmarks/device.py MODEL --provider cuda [other options of modelstress]
Run it in an environment that has both modelstress and the runtime.
"""

import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np

from stress.api import Job
from stress.cli.run import run_parser
from stress.planning.build import build_plan
from stress.runtime.session import Session
from stress.runtime.settings import settings_for

ROUNDS, SECONDS = 5, 2


def plain_loop(plan, inputs):
    (model,) = plan.models
    session = Session(model, settings_for(model, plan))
    buffers = session.device.buffers(None, inputs, session.run(inputs))
    for name in inputs:
        buffers.binding.bind_ortvalue_input(name, buffers.values[name])
    count, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < SECONDS:
        for name, array in inputs.items():
            buffers.values[name].update_inplace(array)
        session.session.run_with_iobinding(buffers.binding)
        buffers.binding.copy_outputs_to_cpu()
        count += 1
    return count / elapsed


def share(arguments):
    with tempfile.TemporaryDirectory() as samples:
        parser = run_parser("", "MODEL [options]", __doc__)
        parser.add_models()
        args = parser.read([*arguments, "-d", str(SECONDS), "--save-samples", samples])
        job = Job(plan := build_plan(args.paths, args.flags, open_ended=False), None)
        job.start()
        (model,) = job.report().models
        inputs = dict(np.load(next(Path(samples).glob("*/inputs/0000.npz"))))
    return model.throughput_per_s / plain_loop(plan, inputs)


if __name__ == "__main__":
    shares = [share(sys.argv[1:]) for _ in range(ROUNDS)]
    print(f"{median(shares):.2f} ({min(shares):.2f} to {max(shares):.2f})")
