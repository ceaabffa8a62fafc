"""Models that keep state from call to call."""

import modelstress
import numpy as np
import pytest
import soundfile
from builders import write_model
from decoders import plant, stream

from stress.samples.wiring import clear_pairs
from stress.schema.facts import TensorSpec


def levels(chunks):
    state, found = np.zeros((1, 4), np.float32), []
    for chunk in chunks:
        total = state + chunk.mean()
        state = np.tanh(total)
        found.append(total.sum(1, keepdims=True))
    return np.array(found)


@pytest.mark.parametrize(
    ("into", "output", "pairs"),
    [
        ("state", "stateN", True),
        ("h", "hn", True),
        ("c0", "cn", True),
        ("h_0", "h_n", True),
        ("r1i", "r1o", True),
        ("in_cache0", "out_cache0", True),
        ("hidden", "hidden_out", True),
        ("past_key_values.3.key", "present.3.key", True),
        ("past_0", "present_0", True),
        ("past_key_values.3.key", "present.2.key", False),
        ("input", "output", False),
        ("input_image", "output_image", False),
        ("hidden_state", "last_hidden_state", False),
    ],
)
def test_only_clear_names_are_paired(into, output, pairs):
    specs = ([TensorSpec(name, "float32", (1, 4))] for name in (into, output))
    assert clear_pairs(*specs) == ({output: into} if pairs else {})


@pytest.mark.oldest
def test_files_are_the_chunks_of_one_stream_whose_state_is_fed_back(cli, tmp_path):
    chunks = np.random.default_rng(0).random((6, 1, 8), np.float32)
    for side, values in (("in", chunks), ("out", [*levels(chunks[:3]), *levels(chunks[3:])])):
        (tmp_path / side).mkdir()
        for number, value in enumerate(values):
            np.save(tmp_path / side / f"{number}.npy", value)
    model = stream(tmp_path / "m.onnx")
    flags = ["--input", "chunk=in", "--reference", "level=out", "--ref-atol", 1e-5, "-c", 20]
    assert "3 steps, feeding back stateN -> state" in cli(model, *flags, "--steps", 3).passed().out
    assert "step 4 of 6" in cli(model, *flags).failed("reference")["message"]


def test_a_pair_is_asked_for_declined_or_refused(tmp_path):
    def wiring(model, **options):
        out = tmp_path / str(len(list(tmp_path.iterdir())))
        report = modelstress.run(model, count=3, audit=False, out=out, **options)
        return report.models[0].info.wiring

    clear, odd = stream(tmp_path / "a.onnx"), stream(tmp_path / "b.onnx", "z", "w")
    assert (wiring(odd), wiring(clear, feedback=False), wiring(clear, constant="state=1")) == (
        None,
    ) * 3
    assert wiring(odd, feedback="w=z", steps=5).steps == 5
    for options, words in (
        (
            {"feedback": "level=z"},
            "float32 1x1, and cannot be fed back to 'z', which is float32 1x4",
        ),
        ({"feedback": "v=z"}, "no output named 'v'"),
        ({"steps": 4}, "Add --feedback"),
    ):
        with pytest.raises(modelstress.InputError, match=words):
            wiring(odd, **options)


def test_a_pair_that_only_seems_to_fit_is_refused_if_asked_for_and_else_dropped(cli, tmp_path):
    text = """(float[1,8] x, float[1,n] state) => (float[1,8] y, float[1,m] state_out) {
        y = Add(x, state) state_out = Concat<axis=1>(y, y) }"""
    model = write_model(tmp_path / "m.onnx", text)
    assert cli(model, "-c", 3, "--dim", "n=8").passed().model["info"]["wiring"] is None
    cli(model, "--dim", "n=8", "--feedback", "state_out=state").refused("1x16", "1x8")


def test_one_fault_in_the_state_counts_once(cli, tmp_path, library):
    cases = {"flip": 7, "low": 1000, "stale": 4321, "error": 999}
    models = [
        plant(stream(tmp_path / f"m{at}.onnx"), "stateN", f, at=at) for f, at in cases.items()
    ]
    found = cli(*models, "--custom-ops", library, "-c", 4400, "--no-audit").failing
    assert {f["model"]: (f["kind"], f["count"], " of 32" in f["message"]) for f in found} == {
        f"m{at}": ("error" if fault == "error" else "mismatch", 1, True)
        for fault, at in cases.items()
    }
    assert len(found) == len(cases)


def test_a_state_that_overflows_on_any_cpu_is_no_failure(cli, tmp_path):
    model = stream(tmp_path / "m.onnx", update="Exp(sum)")
    assert cli(model, "-c", 500).passed().model["checked"] == 500


def test_a_state_follows_the_batch_of_a_file_and_chunks_may_overlap(cli, tmp_path):
    text = """(float[?,?] x, float[2,?,4] state) => (float[?,?] y, float[2,?,4] stateN) {
        y = Neg(x) stateN = Cos(state) }"""
    soundfile.write(tmp_path / "a.wav", np.arange(1000) / 1024, 16000, "FLOAT")
    flags = ["--input", "a.wav", "--overlap", 64, "--save-samples", "saved", "-c", 1]
    cli(write_model(tmp_path / "m.onnx", text), *flags).passed()
    saved = np.load(tmp_path / "saved/m/inputs/0000.npz")
    assert (saved["state"].shape, saved["x"].shape) == ((2, 1, 4), (2, 1, 576))
    assert saved["x"][1, 0, 0] == 448 / 1024


@pytest.mark.parametrize(
    ("options", "chunk"), [({}, 576), ({"sample_rate": 8000}, 288), ({"overlap": 0}, 512)]
)
def test_sileros_interface_gets_its_overlap_unasked(tmp_path, options, chunk):
    text = """(float[?,?] input, float[2,?,4] state, int64 sr)
        => (float[?,?] y, float[2,?,4] stateN) { y = Neg(input) stateN = Cos(state) }"""
    soundfile.write(sound := tmp_path / "a.wav", np.arange(1000) / 1024, 16000, "FLOAT")
    model, saved = write_model(tmp_path / "m.onnx", text), tmp_path / "saved"
    modelstress.run(
        model, input=sound, save_samples=saved, count=1, out=tmp_path / "run", **options
    )
    assert np.load(saved / "m/inputs/0000.npz")["input"].shape[-1] == chunk


def test_inputs_of_one_axis_are_no_recurrent_state(tmp_path):
    text = """(float[n,3] chunk, float[3] state) => (float[n,3] level, float[3] stateN)
        { level = Add(chunk, state) stateN = Cos(state) }"""
    model = write_model(tmp_path / "m.onnx", text)
    assert modelstress.run(model, batch=2, count=9, out=tmp_path / "run").verdict == "pass"


def test_a_stream_is_not_cut_under_its_reference_and_an_overflow_is_named(tmp_path):
    model, kept = stream(tmp_path / "m.onnx", update="Exp(sum)"), tmp_path / "kept"
    report = modelstress.run(model, count=1, save_samples=kept, audit=False, out=tmp_path / "a")
    assert any("no finite value at step" in finding.message for finding in report.findings)
    with pytest.raises(modelstress.InputError, match="Drop --steps"):
        modelstress.run(model, count=1, input=kept, reference=kept, steps=4, out=tmp_path / "b")
