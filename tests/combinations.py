"""Seeded combinations of features. COMBINATIONS=200 in the environment tries more of them."""

import json
import os
import random
from typing import NamedTuple

from builders import write_fault_model, write_planted_model
from decoders import plant, sample_decoder, stream

CALLS = 640  # enough for a recheck
# Each is refused whatever else is given, with these words.
NONSENSE = [
    (["--dim", "rows=9..1"], "LOW no larger"),
    (["--dim", "nowhere=9"], "nowhere"),
    (["--feedback", "nothing=x"], "nothing"),
    (["--require", "cosine>0.9"], "modelstress compare"),
    (["--require", "other:tokens>1/s"], "tokens>1/s"),
    (["--prompt", "other:Hello"], "--prompt"),
    (["--steps", "other:4"], "--steps"),
    (["--precision", "q4"], "precision"),
    (["--rate", "other:10", "--require", "other:throughput>20/s"], "--rate 10"),
    (["--runtime", "/no/such/environment"], "--runtime"),
]


class Combination(NamedTuple):
    form: str
    flags: list
    fault: str
    as_plan: bool
    nonsense: tuple


def seeds(usual, first=0):
    return range(first, first + int(os.environ.get("COMBINATIONS", usual)))


def combination(seed):
    pick = random.Random(seed).choice
    form = ("plain", "layers", "stream", "decoder")[seed % 4]
    schedule = pick(["concurrent", "ordered", "interleave"])
    flags = ["-c", CALLS, "--schedule", schedule, "--workers", pick([1, 2, 3])]
    flags += pick([[], ["--isolate"]]) if schedule != "interleave" else []
    flags += pick([[], ["--sessions", "own"], ["--reload-every", 200]])
    flags += pick([[], ["--rate", 1600], ["--rate", 1600, "--arrivals", "poisson"], ["--burst", 4]])
    flags += pick([[], ["--atol", 1e-4], ["--rtol", 1e-3]])
    flags += pick([[], ["--no-audit"], ["--no-arena", "--no-audit"], ["--intra-threads", 1]])
    flags += pick(INPUTS[form])
    faults = ["low", "nan", "error", "crash", *["stale"] * (form == "plain")]
    return Combination(form, flags, pick(faults), pick([False, True]), pick(NONSENSE))


INPUTS = {
    "plain": [
        [],
        ["--input", "x.json"],
        ["--input", "x.json", "--reference", "x.json"],
        ["--cpu-reference"],
    ],
    "layers": [
        ["--dim", "rows=1..40"],
        ["--dim", "rows=1,5"],
        ["--no-new-inputs", "--batch", "model:3"],
    ],
    "stream": [["--steps", 5], ["--no-feedback"], ["--dim", "n=8..64"], ["--cpu-reference"]],
    "decoder": [
        ["--new-tokens", 6],
        ["--prompt", "the cat", "--new-tokens", 3, "--require", "ttft<1h"],
        ["--dim", "sequence_length=2..20", "--new-tokens", 4],
        ["--batch", "model:2", "--new-tokens", 5, "--no-new-inputs"],
    ],
}


def write_models(folder, chosen, fault):
    """A healthy model, and one whose 60th call has the fault. Returns them as arguments."""
    folder.mkdir()
    (folder.parent / "x.json").write_text(json.dumps([[n / 64 for n in range(64)]]))
    model = folder / "model.onnx"
    if chosen.form == "plain":
        write_fault_model(model, fault, at=60)
    elif chosen.form == "layers":
        write_planted_model(model, fault, at=60)
    elif chosen.form == "stream":
        plant(stream(model), "stateN", fault, at=60)
    else:
        model = sample_decoder(folder, "model")
        plant(model / "model.onnx", "logits", fault, at=60)
    models = [write_fault_model(folder / "other.onnx", "clean"), model]
    (folder / "plan.toml").write_text("".join(f"[[model]]\npath = '{m.name}'\n" for m in models))
    return [folder / "plan.toml"] if chosen.as_plan else models


def check(cli, library, seed, *more):
    """Health passes, a one-off fault fails, and nonsense is refused by name."""
    chosen = combination(seed)
    flags = ["--custom-ops", library, *chosen.flags, *more]
    models = write_models(cli.cwd / "healthy", chosen, "clean")
    healthy = cli(*models, *flags)
    # A busy test machine may fail to hold the rate, which is no false alarm about the model.
    assert healthy.code != 2, healthy.out + healthy.err
    assert [f for f in healthy.failing if f["kind"] != "threshold"] == []
    assert {model["checked"] for model in healthy.report["models"]} == {CALLS}
    faulty = cli(*write_models(cli.cwd / "faulty", chosen, chosen.fault), *flags)
    assert faulty.code == 1
    assert {f["model"] for f in faulty.failing if f["kind"] != "threshold"} == {"model"}
    nonsense, words = chosen.nonsense
    cli(*models, *flags, *nonsense).refused(words)
