"""Input files, references, test cases and plans, as people really have them."""

import json
import shutil

import numpy as np
import pytest
from builders import adder, doubler, quantized
from conftest import SAMPLES
from onnx import numpy_helper

A, B = np.arange(6.0).reshape(2, 3), np.ones((2, 3))


def pb(array, name=""):
    return numpy_helper.from_array(array, name).SerializeToString()


@pytest.fixture
def files(tmp_path):
    adder(tmp_path)
    contents = {
        "both.bin": A.tobytes() + B.tobytes(),
        "first.BIN": A.tobytes(),
        "second.bin": B.tobytes(),
        "named/a.pb": pb(A),
        "named/b.pb": pb(B),
        "named/.DS_Store": b"clutter",
        "plain.json": json.dumps({"b": B.tolist(), "a": A.astype(int).tolist()}).encode(),
        "notepad.json": json.dumps({"a": A.tolist(), "b": B.tolist()}, indent=1)
        .replace("\n", "\r\n")
        .encode("utf-8-sig"),
        "powershell.JSON": json.dumps({"a": A.tolist(), "b": B.tolist()}).encode("utf-16"),
        "y.bin": (A - B).tobytes(),
    }
    for name, content in contents.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    np.savez(tmp_path / "both.npz", a=A, b=B.astype(np.float32))
    np.savez(tmp_path / "unnamed.npz", A, B)
    np.save(tmp_path / "big_endian.npy", A.astype(">f8"))
    np.save(tmp_path / "fortran.npy", np.asfortranarray(A))
    return tmp_path


def test_every_form_of_the_same_sample_meets_the_same_reference(cli, files):
    forms = [["both.bin"], ["first.BIN", "second.bin"], ["b=second.bin", "a=big_endian.npy"]]
    forms += [["fortran.npy", "second.bin"], ["named"], ["both.npz"], ["unnamed.npz"]]
    forms += [["plain.json"], ["notepad.json"], ["powershell.JSON"]]
    models = [f"m{number}=add.onnx" for number in range(len(forms))]
    flags = [f"--input=m{number}:{path}" for number, form in enumerate(forms) for path in form]
    for model in cli(*models, "-c", 4, *flags, "--reference", "y.bin").passed().report["models"]:
        assert [model["samples"][key] for key in ("from_files", "twins", "references")] == [1, 1, 1]


def test_inputs_that_no_file_gives_are_generated_to_fit(cli, files):
    a, b = (
        cli("add.onnx", "-c", 4, "--input", "a=first.BIN").passed().model["samples"]["recipes"][0]
    )
    assert (a["kind"], b["kind"], b["shape"]) == ("file", "normal", [2, 3])


def test_a_folder_of_samples_pairs_with_its_references_in_number_order(cli, tmp_path):
    for folder, prefix, factor in (("in", "x", 1), ("out", "y0", 2)):
        (tmp_path / folder).mkdir()
        for n in (1, 2, 10):
            np.save(tmp_path / folder / f"{prefix}{n}.npy", np.full((1, 4), n * factor, np.float32))
    run = [doubler(tmp_path), "-c", 6, "--input", "in", "--reference", "out"]
    assert cli(*run).passed().model["samples"]["count"] == 3
    (tmp_path / "out/y02.npy").unlink()
    cli(*run).refused("expected 3 references", "found 2")


def test_a_missed_reference_states_the_tolerance_that_would_pass(cli, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "out").mkdir()
    for n in range(6):  # the worst miss comes after those that are kept as bundles
        (tmp_path / f"in/{n}.json").write_text(json.dumps([[1, 2, 3, n]]))
        (tmp_path / f"out/{n}.json").write_text(json.dumps([[2, 4 + (n + 1) / 4096, 6, 2 * n]]))
    run = [doubler(tmp_path), "-c", 6, "--input", "in", "--reference", "out"]
    assert "--ref-atol 0.0015 or --ref-rtol 0.00037" in cli(*run).failed("reference")["message"]
    for enough in ("--ref-atol=0.0015", "--ref-rtol=0.00037", "--tolerance=0.037", "--atol=0.0015"):
        cli(*run, enough).passed()
    cli(*run, "--tolerance", 0.036).failed("reference")
    (tmp_path / "out/5.json").write_text("[[2, 400, 6, 10]]")
    assert "--ref-atol" not in cli(*run).failed("reference")["message"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("x.bin", bytes(15), "expected 16 bytes (x int32 1x4), found 15"),
        ("x.json", b"[[1, 2, 3]]", "expected shape 1x4, found 1x3"),
        ("x.json", b"[[1, 2, 3, 4.5]]", "4.5"),
        ("x.json", b"[[1, 2, 3, 2147483648]]", "2147483648"),
        ("x.json", b'[[1, 2, 3, "4"]]', "found string"),
        ("x.json", b"[[1, 2, 3, null]]", "null"),
        ("x.json", b"[[1, 2], [3]]", "differ in length"),
        ("x.json", b'{"X": [[1, 2, 3, 4]]}', "Did you mean 'x'"),
        ("x.json", b'{"x": [[1, 2, 3, 4]], "x": []}', "twice"),
        ("x.json", b"[[1, 2, 3, 4],]", "line 1"),
        ("x.json", b"[" * 100_000, "not a readable"),
        ("x.npy", b"not numpy", "not a readable"),
        ("x.npz", b"PK\x03\x04", "not a readable"),
        ("x.pb", b"\xff\xff\xff", "not a readable"),
        ("x.npy.bak", b"\x93NUMPY" + bytes(10), "End its name in .npy"),
        ("x.csv", b"1,2,3,4,5,6,7,8\n", "not a format that can be read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_file_gives_expected_against_found(cli, tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    cli(doubler(tmp_path, dtype="int32"), "--input", name).refused(name, cause)


@pytest.mark.parametrize("name", ["x.npy", "x.npz"])
def test_a_pickle_is_never_loaded(cli, tmp_path, name):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    (np.save if name == "x.npy" else np.savez)(tmp_path / name, np.array([Trap()], object))
    cli(doubler(tmp_path), "--input", name).refused(name)
    assert not (tmp_path / "sprung").exists()


def test_a_reference_needs_a_known_input(cli, files):
    cli("add.onnx", "--reference", "y.bin").refused("--input")


@pytest.mark.parametrize(("error", "code"), [(5e-4, 0), (5e-3, 1)])
def test_a_test_case_folder_is_a_model_with_its_own_tolerance(cli, tmp_path, error, code):
    for n in range(2):
        data = tmp_path / f"cases/subtract/test_data_set_{n}"
        data.mkdir(parents=True)
        tensors = {
            "input_0": pb(A + n),
            "input_1": pb(B, "b"),
            "output_0": pb((A + n - B) * (1 + error)),
        }
        for name, content in tensors.items():
            (data / f"{name}.pb").write_bytes(content)
    shutil.move(adder(tmp_path), tmp_path / "cases/subtract/model.onnx")
    result = cli("cases", "-c", 4)
    assert (result.code, result.model["name"], result.model["samples"]["references"]) == (
        code,
        "subtract",
        2,
    )
    assert "bit for bit; 2 references" in result.out


def test_a_recording_catches_a_machine_that_is_always_wrong(cli, fault, monkeypatch):
    run = [*fault("host", size=3), "-c", 5]
    cli(*run, "--save-samples", "good").passed()
    cli(*run, "--save-samples", "good").refused("nothing is overwritten")
    monkeypatch.setenv("FAULTY_HOST", "1")
    cli(*run).passed()
    cli(*run, "--input", "good", "--reference", "good").failed("reference")


def test_float_files_use_the_models_own_scales_or_those_given(cli, tmp_path):
    np.array([0.25, 0.75, -0.25, 1.25, 30, -1000], np.float32).tofile(tmp_path / "x.bin")
    np.array([0, 1, 0, 1, 30, -25], np.float32).tofile(tmp_path / "y.bin")
    run = [quantized(tmp_path), "-c", 3, "--input", "x.bin", "--reference", "y.bin"]
    cli(*run, "--quantize", "auto", "--dequantize", "auto", "--time-quantization").passed()
    cli(*run, "--quantize", "x=0.5", "--dequantize", "0.25:100").passed()
    cli(*run, "--quantize", "0.5", "--dequantize", "0.25").failed("reference")
    cli(*run).refused("expected 6 bytes")


@pytest.mark.oldest
def test_a_plan_from_windows_works_from_anywhere_and_flags_override_it(cli, tmp_path):
    (tmp_path / "job/data").mkdir(parents=True)
    doubler(tmp_path / "job/data", shape="[n,4]")
    np.save(tmp_path / "job/data/x.npy", np.ones((3, 4)))
    plan = """duration = "1ns"
    atol = 1e-6
    [[model]]
    path = 'data\\double.onnx'
    name = "filed"
    input = "data/x.npy"
    intra-threads = 1
    [[model]]
    path = "data/double.onnx"
    shape = { x = [[2, 4], [5, 4]] }
    rate = 100
    require = ["max<1h"]
    """
    (tmp_path / "job/plan.TOML").write_bytes(plan.replace("\n", "\r\n").encode("utf-8-sig"))
    report = cli("job/plan.TOML", "-c", 9, "--atol", "filed:0.5").passed().report
    filed, shaped = report["plan"]["models"]
    assert [model["inferences"] for model in report["models"]] == [9, 9]
    assert (filed["atol"], shaped["atol"], shaped["shapes"]) == (0.5, 1e-6, {"x": [[2, 4], [5, 4]]})
    assert report["models"][0]["samples"]["from_files"] == len(report["requirements"]) == 1


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[[model]]\npath = "cnn.onnx"\nworker = 2', "Did you mean 'workers'"),
        ('[[models]]\npath = "cnn.onnx"', "Did you mean 'model'"),
        ('[[model]]\npath = "cnn.onnx"\ncount = 2', "above the first [[model]]"),
        ('[[model]]\npath = "cnn.onnx"\nworkers = 1.5', "whole number"),
        ('[[model]]\npath = "C:\\models\\cnn.onnx"', "single quotes"),
        ('[[model]]\npath = "folder\\new.onnx"', "single quotes"),
        ('[[model]]\npath = "gone.onnx"', "no such file"),
        ("count = 3", "no models"),
        pytest.param("shape" + ".a" * 900 + " = 1", "dots", id="dots"),
    ],
)
def test_a_wrong_plan_names_its_cause(cli, tmp_path, text, cause):
    shutil.copy(SAMPLES / "cnn.onnx", tmp_path)
    (tmp_path / "plan.toml").write_text(text)
    cli("plan.toml").refused("plan.toml", cause)
