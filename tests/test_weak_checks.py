"""A default tolerance, a NaN or a misread file must not let a wrong output pass."""

import numpy as np
import pytest
from builders import doubler, write_model
from conftest import wait_until_measuring
from onnx import numpy_helper

from stress.schema.errors import InputError
from stress.schema.facts import TensorSpec
from stress.tensors.files import Entry, read_inputs


def write_case(folder, text, x, y):
    (data := folder / "case/test_data_set_0").mkdir(parents=True, exist_ok=True)
    write_model(folder / "case/model.onnx", text)
    for name, array in (("input_0", x), ("output_0", y)):
        (data / f"{name}.pb").write_bytes(numpy_helper.from_array(array).SerializeToString())
    return "case", "-c", 2


def test_integers_are_exact_unless_the_user_says_otherwise(cli, tmp_path):
    text = "(float[30000] x) => (int64[1] y) { y = ArgMax(x) }"
    run = write_case(tmp_path, text, np.float32(np.arange(30_000) == 20_000), np.array([20_015]))
    cli(*run).failed("reference")
    cli(*run, "--ref-atol", 15).passed()


def test_a_tolerance_that_would_accept_zeros_passes_only_what_is_close_anyway(cli, tmp_path):
    text = "(float[200000] x) => (float[200000] y) { y = Softmax(x) }"
    x = np.random.default_rng(0).random(200_000, np.float32)
    cli(*write_case(tmp_path, text, x, np.zeros_like(x))).not_judged("zeros", "--ref-atol")
    cli(*write_case(tmp_path, text, x, np.exp(x) / np.exp(x).sum())).passed()


def test_the_same_holds_between_runs(cli, fault):
    cli(*fault("low"), "-c", 1000, "--atol", 5000).not_judged("zeros", "--atol")


def test_nan_from_a_users_finite_input_fails_unless_the_reference_has_it(cli, tmp_path):
    model = write_model(tmp_path / "m.onnx", "(float[3] x) => (float[3] y) { y = Log(x) }")
    files = {"negative": [1, 1, -1], "nan": [1, 1, np.nan], "zero": [1, 2, 0], "y": [0, 0, np.nan]}
    for name, values in files.items():
        np.save(tmp_path / name, np.float32(values))
    run = [model, "-c", 2, "--input"]
    cli(*run, "negative.npy").failed("nonfinite")
    cli(*run, "negative.npy", "--cpu-reference").failed("nonfinite")
    cli(*run, "negative.npy", "--reference", "y.npy").passed()
    cli(*run, "nan.npy").passed()
    assert cli(*run, "zero.npy").passed().report["findings"] == []


def test_a_baseline_with_no_finite_value_checked_nothing(cli, tmp_path):
    text = "(float[8] x) => (float[8] y) { z = Sub(x, x) y = Div(z, z) }"
    cli(write_model(tmp_path / "m.onnx", text), "-c", 5).not_judged("no finite value")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("x.dat", b"1.0 2.0 3.0 4.0\n"),
        ("x.jsonl", b'{"x":[1,2,3,4]}\n'),
        ("x", b"a,b,c,d\n1,2,3,4\n"),
        ("x.bin", b"0.1,0.2,0.3,0.4\n"),
        ("x.dat", "µs: 1, 2, 3, 4\n".encode()),
        ("x.bin", b"a,b,c,d\n1,2,3,4\n"),
        ("x.out", "1 2 3 4".encode("utf-16")),
    ],
)
def test_text_of_the_right_size_is_not_read_as_raw_values(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match="holds text"):
        read_inputs([Entry(tmp_path / name, None, False)], [TensorSpec("x", "float32", (4,))])


@pytest.mark.parametrize(("dtype", "values"), [("float32", [0.7] * 4), ("int32", [49, 44, 50, 10])])
def test_raw_values_that_happen_to_be_printable_are_read(tmp_path, dtype, values):
    np.array(values, dtype).tofile(tmp_path / "x")
    (sample,) = read_inputs([Entry(tmp_path / "x", None, False)], [TensorSpec("x", dtype, (4,))])
    assert sample["x"].content.tolist() == pytest.approx(values)


def test_models_beside_a_test_case_are_run(cli, tmp_path):
    text = "(float[2] x) => (float[2] y) { y = Neg(x) }"
    run = write_case(tmp_path, text, np.ones(2, np.float32), -np.ones(2, np.float32))
    (tmp_path / "case/more").mkdir()
    doubler(tmp_path / "case", "beside"), doubler(tmp_path / "case/more", "below")
    assert [m["name"] for m in cli(*run).passed().report["models"]] == ["case", "beside", "below"]
    cli(*run, "--cpu-reference").refused("would replace")


@pytest.mark.parametrize("layout", ["{n}.npz", "{n}/{name}.npy"])
def test_a_reference_output_stays_with_the_sample_that_it_came_with(cli, tmp_path, layout):
    text = "(float[1] x) => (float[1] y, float[1] z) { y = Neg(x) z = Add(x, x) }"
    run = [write_model(tmp_path / "m.onnx", text), "-c", 3, "--input", "in", "--reference", "out"]
    (tmp_path / "in").mkdir()
    for last_z, code in ((6.0, 0), (2.0, 1)):
        for n in (1, 2, 3):
            np.save(tmp_path / f"in/{n}.npy", [float(n)])
            outputs = {"y": [-float(n)]} | ({"z": [last_z]} if n == 3 else {})
            for name in outputs:
                file = tmp_path / "out" / layout.format(n=n, name=name)
                file.parent.mkdir(parents=True, exist_ok=True)
                np.savez(file, **outputs) if file.suffix == ".npz" else np.save(file, outputs[name])
        assert cli(*run).code == code


@pytest.mark.parametrize(("replacement", "code"), [("y = Neg(x)", 2), ("y = Add(x, x)", 0)])
def test_a_model_file_that_is_replaced_is_not_called_corrupt(cli, tmp_path, replacement, code):
    process = cli.start(
        doubler(tmp_path), "-c", 12, "--rate", 4, "--reload-every", 3, "--allow", "threshold"
    )
    wait_until_measuring(process)
    text = f"(float[1,4] x) => (float[1,4] y) {{ {replacement} }}"
    write_model(tmp_path / "next.onnx", text).replace(tmp_path / "double.onnx")
    result = cli.finish(process)
    assert (result.code, "was replaced" in result.out) == (code, code == 2), result.out
