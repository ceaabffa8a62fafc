"""Episodes beside a plain unchecked Python loop, in turns. Prints the median ratios.

python benchmarks/episodes.py decoder FOLDER [CONTEXT...]   an optimum export with past; 32 and 1024
python benchmarks/episodes.py stream SILERO.onnx            in chunks of 512 samples
python benchmarks/episodes.py start FOLDER                  all before the run, in times the load
"""

import itertools
import os
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import median

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import modelstress
import numpy as np
import onnxruntime

from stress.api import Job
from stress.planning.build import build_plan
from stress.storage.folder import RunFolder

ROUNDS, NEW_TOKENS, THREADS = 5, 32, int(os.environ.get("THREADS", 1))
scratch = tempfile.TemporaryDirectory(prefix="episode-benchmark-")
folders = (Path(scratch.name, str(number)) for number in itertools.count())


def load(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    return onnxruntime.InferenceSession(path, options)


def ours(path, **options):
    report = modelstress.run(path, out=next(folders), intra_threads=THREADS, audit=False, **options)
    assert report.verdict == "pass", report.findings
    return report.models[0]


def greedy(session, prompt):
    """The tokens; and for all but the first, their seconds, and those inside the runtime."""
    inputs, outputs = session.get_inputs(), [each.name for each in session.get_outputs()]
    pasts = [each for each in inputs if each.name.startswith("past")]
    names = [each.name for each in pasts]
    cache = [np.zeros((1, each.shape[1], 0, each.shape[3]), np.float32) for each in pasts]
    has_positions = any(each.name == "position_ids" for each in inputs)
    ids, tokens, times, calls = np.array([prompt]), [], [], []
    for total in range(len(prompt), len(prompt) + NEW_TOKENS):
        feed = dict(zip(names, cache, strict=True), input_ids=ids)
        feed["attention_mask"] = np.ones((1, total), np.int64)
        if has_positions:
            feed["position_ids"] = np.arange(total - ids.shape[1], total)[None]
        started = time.perf_counter()
        results = session.run(outputs, feed)
        calls.append(time.perf_counter() - started)
        logits, *cache = results
        ids = logits[:, -1:].argmax(-1)
        tokens.append(int(ids[0, 0]))
        times.append(time.perf_counter())
    return tuple(tokens), times[-1] - times[0], sum(calls[1:])


def decoder(folder, *contexts):
    session = load(Path(folder, "model.onnx"))
    for context in map(int, contexts or (32, 1024)):
        rates, shares = [], []
        for _ in range(ROUNDS):
            count = 5 * NEW_TOKENS  # a whole round: a new episode twice, and three anchors
            done = ours(
                folder, prompt_tokens=context, count=count * (1 + (context < 100))
            ).generation
            runs = [greedy(session, done.prompt_ids) for _ in range(5)]
            assert runs[0][0] == done.token_ids
            seconds, inside = (sum(run[column] for run in runs) for column in (1, 2))
            rates.append(done.tokens_per_s * seconds / len(runs) / (NEW_TOKENS - 1))
            shares.append(done.tokens_per_s * done.itl_ms.mean / 1000 / (inside / seconds))
        show(f"context {context}, tokens per second", rates)
        show(f"context {context}, share of the time inside the runtime", shares)


def stream(path):
    session, ratios = load(path), []
    chunks, rate = np.random.default_rng(0).random((32, 1, 512), np.float32), np.array(16000)
    for _ in range(ROUNDS):
        checked, started, calls = ours(path, duration=2).throughput_per_s, time.perf_counter(), 0
        while time.perf_counter() < started + 2:
            state, calls = np.zeros((2, 1, 128), np.float32), calls + len(chunks)
            for chunk in chunks:
                _, state = session.run(None, {"input": chunk, "state": state, "sr": rate})
        ratios.append(checked * (time.perf_counter() - started) / calls)
    show("chunks per second", ratios)


def start(folder):
    ratios = []
    for _ in range(ROUNDS):
        job = Job(build_plan([folder], [], open_ended=False), RunFolder(str(next(folders))))
        job.start()
        seconds, last = Counter(), time.perf_counter()
        while (activity := job.run.snapshot().activity) != "running" and not job.is_over(0.02):
            seconds[activity.split()[0]] -= last - (last := time.perf_counter())
        job.run.stop(2)
        load_s = job.report().models[0].session.load_ms / 1000
        print(", ".join(f"{stage} {each:.1f} s" for stage, each in seconds.items()))
        ratios.append(sum(seconds[stage] for stage in ("choosing", "taking", "auditing")) / load_s)
    show("samples, baselines and audit, in times the load", ratios)


def show(what, ratios):
    print(f"{what}: {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})", flush=True)


if __name__ == "__main__":
    {"decoder": decoder, "stream": stream, "start": start}[sys.argv[1]](*sys.argv[2:])
