"""Models of many kinds run with no flags, on inputs that are valid and realistic."""

import numpy as np
import onnx
import onnxruntime
import pytest
from builders import doubler, weights, write_model
from conftest import SAMPLES, needs_runtime
from onnx import TensorProto, helper


def recipe(result, number=0):
    return {fill["name"]: fill for fill in result.model["samples"]["recipes"][number]}


def ints(*values):
    return np.array(values, np.int64)


def test_indices_stay_inside_their_table_and_masks_are_open(cli):
    fills = recipe(cli(SAMPLES / "encoder.onnx", "-c", 5).passed())
    assert (fills["input_ids"]["shape"], fills["input_ids"]["high"]) == ([1, 128], 999)
    assert fills["attention_mask"]["values"] == [1]
    cli(SAMPLES / "encoder.onnx", SAMPLES / "tabular.onnx", "-c", 300, "-p", 0).passed()


def test_a_table_is_found_through_a_subgraph_and_an_offset(cli, tmp_path):
    text = """(int64[b,s] ids, bool go) => (float[b,s,4] y) {
        shifted = Add(ids, two)
        y = If(go) <then_branch = t () => (float[b,s,4] a) { a = Gather(table, shifted) },
                    else_branch = e () => (float[b,s,4] c) { c = Gather(table, ids) }> }"""
    model = write_model(tmp_path / "m.onnx", text, table=weights(7, 4), two=ints(2))
    assert recipe(cli(model, "-c", 20).passed())["ids"]["high"] == 4


def test_a_hidden_index_limit_is_found_by_trial(cli, tmp_path):
    text = "(int64[b,s] ids) => (float[b,s,4] y) { squared = Mul(ids, ids) y = Gather(table, squared) }"
    model = write_model(tmp_path / "m.onnx", text, table=weights(5, 4))
    fill = recipe(cli(model, "-c", 200, "-p", 0).passed())["ids"]
    assert (fill["shape"], fill["high"]) == ([1, 128], 1)


def test_lengths_controls_and_state_agree_with_the_data(cli, tmp_path):
    text = """(float[t,?,3] x, int32[?] n, float[1,?,2] h, float speed, int64 hz) => (float[t,1,?,2] y) {
        out = RNN<hidden_size=2>(x, w, r, , n, h)
        fast = Equal(hz, rate)
        gain = Where(fast, speed, zero)
        y = Mul(out, gain) }"""
    constants = {"rate": np.array(22050), "zero": np.zeros((), np.float32)}
    model = write_model(
        tmp_path / "m.onnx", text, w=weights(1, 2, 3), r=weights(1, 2, 2), **constants
    )
    fills = recipe(cli(model, "-c", 5).passed())
    assert (fills["x"]["shape"], fills["h"]["shape"]) == ([128, 1, 3], [1, 1, 2])
    assert [fills[name]["values"] for name in ("n", "speed", "hz")] == [[128], [1], [22050]]


def test_a_cache_and_its_mask_add_up(cli, tmp_path):
    text = """(float[batch,seq,8] x, float[batch,2,past_len,4] past_key, int64[batch,total_len] mask)
        => (float[batch,2,total_len,4] y) {
        heads = Reshape(x, split)
        keys = Transpose<perm=[0,2,1,3]>(heads)
        all = Concat<axis=2>(past_key, keys)
        weight = Cast<to=1>(mask)
        column = Unsqueeze(weight, axes)
        y = Mul(all, column) }"""
    model = write_model(tmp_path / "m.onnx", text, split=ints(0, 0, 2, 4), axes=ints(1, 3))
    fills = recipe(cli(model, "-c", 5).passed())
    assert [fills[name]["shape"] for name in ("x", "past_key", "mask")] == [
        [1, 128, 8],
        [1, 2, 32, 4],
        [1, 160],
    ]


def test_an_image_gets_its_channels_and_a_size_that_divides(cli, tmp_path):
    text = "(float[n,c,h,w] x) => (float[n,k,i,j] y) { f = Conv(x, kernel) y = SpaceToDepth<blocksize=64>(f) }"
    model = write_model(tmp_path / "m.onnx", text, kernel=weights(1, 5, 1, 1))
    assert recipe(cli(model, "-c", 2).passed())["x"]["shape"] == [1, 5, 256, 256]


def test_values_that_give_finite_outputs_are_preferred(cli, tmp_path):
    model = write_model(tmp_path / "m.onnx", "(float[500] x) => (float[500] y) { y = Acosh(x) }")
    assert cli(model, "-c", 5).passed().report["findings"] == []


def test_sizes_given_as_inputs_do_not_explode(cli, tmp_path):
    text = "(float[1,3,4,5] x, int64[8] pads) => (float[a,b,c,d] y) { y = Pad(x, pads) }"
    assert recipe(cli(write_model(tmp_path / "m.onnx", text), "-c", 2).passed())["pads"][
        "values"
    ] == [1]


def test_no_valid_input_names_the_input_and_the_flag(cli, tmp_path):
    model = write_model(
        tmp_path / "m.onnx", "(float[n] x) => (float[7,19] y) { y = Reshape(x, s) }", s=ints(7, 19)
    )
    cli(model).refused("no valid input", "--shape x=")
    cli(model, "-c", 2, "--shape", "x=133").passed()


def test_overrides_apply_per_model_and_several_shapes_rotate(cli, tmp_path):
    overrides = ["--dim", "tokens=8,16", "--batch", "encoder:2", "--range", "input_ids=5:9"]
    overrides += ["--constant", "numbers=0.5", "--shape", "tabular:categories=4x3"]
    result = cli(SAMPLES / "encoder.onnx", SAMPLES / "tabular.onnx", "-c", 40, *overrides).passed()
    assert [recipe(result, n)["attention_mask"]["shape"] for n in (0, 1)] == [[2, 8], [2, 16]]
    assert (recipe(result)["input_ids"]["low"], recipe(result)["input_ids"]["high"]) == (5, 9)
    numbers = result.report["models"][1]["samples"]["recipes"][0][0]
    assert (numbers["shape"], numbers["values"]) == ([4, 12], [0.5])


def test_samples_that_would_not_fit_are_refused_before_allocating(cli):
    cli(SAMPLES / "cnn.onnx", "--batch", 10**9).refused("free memory")


@needs_runtime(1, 24)
def test_every_type_runs_and_survives_recording(cli, tmp_path):
    names = (
        "FLOAT DOUBLE FLOAT16 BFLOAT16 FLOAT8E4M3FN FLOAT8E5M2 BOOL STRING INT4 UINT4 INT8 UINT8 "
    )
    names += "INT16 UINT16 INT32 UINT32 INT64 UINT64"
    folder = tmp_path / "models"
    folder.mkdir()
    for name in names.split():
        kind = name.lower()
        body = (
            f"f = Cast<to=1>(x) y = Cast<to={getattr(TensorProto, name)}>(f)"
            if "4" in name[-1]
            else "y = Identity(x)"
        )
        text = f"({kind}[3,5] x) => ({kind}[3,5] y) {{ {body} }}"
        write_model(folder / f"{kind}.onnx", text, opset=21)
    others = {
        "scalar": "(float x) => (float y) { y = Neg(x) }",
        "empty": "(float[0,3] x) => (float[0,3] y) { y = Neg(x) }",
        "any_rank": "(float[] x) => (float[] y) { y = Neg(x) }",
        "no_input": "() => (float[2] y) { y = Constant<value=float[2]{1,2}>() }",
        "passthrough": "(float[4] x) => (float[4] x, float[4] y) { y = Neg(x) }",
        "data_dependent": "(bool[64] x) => (int64[1,n] y) { y = NonZero(x) }",
        "sequence": "(seq(float[2]) x) => (seq(float[2]) y) { y = Identity(x) }",
        "optional": "(optional(float[2]) x) => (float[2] y) { y = OptionalGetElement(x) }",
        "map_in": '(map(string,float) x) => (float[1,2] y) { y = ai.onnx.ml.DictVectorizer<string_vocabulary=["a","b"]>(x) }',
        "map_out": "(float[2,2] x) => (seq(map(int64,float)) y) { y = ai.onnx.ml.ZipMap<classlabels_int64s=[4,5]>(x) }",
    }
    for name, text in others.items():
        write_model(folder / f"{name}.onnx", text)
    recorded = cli(folder, "-c", 12, "--save-samples", "good").passed().report["models"]
    assert {model["checked"] for model in recorded} == {12}
    verified = cli(folder, "-c", 12, "--input", "good", "--reference", "good", "--no-twin").passed()
    for before, after in zip(recorded, verified.report["models"], strict=True):
        assert after["samples"]["references"] == before["samples"]["count"]
        assert after["samples"]["sha256"] == before["samples"]["sha256"]
    cli(folder, "-c", 12, "-p", 0).passed()


def test_an_output_that_is_a_weight_is_not_spoiled(cli, tmp_path):
    text = "(string[1] s) => (string[1] t, float[3] w) { t = Identity(s) }"
    cli(write_model(tmp_path / "m.onnx", text, w=weights(3)), "-c", 20).passed()


@pytest.mark.oldest
def test_an_ort_file_gets_the_same_inputs_as_its_onnx(cli, tmp_path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "encoder.ort")
    onnxruntime.InferenceSession(SAMPLES / "encoder.onnx", options)
    assert recipe(cli("encoder.ort", "-c", 3).passed())["input_ids"]["high"] == 999


@needs_runtime(1, 21)
def test_external_weights_work_beside_the_model_and_through_links(cli, tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots/main"
    snapshot.mkdir(parents=True)
    blobs.mkdir()
    onnx.save(
        onnx.load(SAMPLES / "cnn.onnx"),
        blobs / "m.onnx",
        save_as_external_data=True,
        location="m.data",
    )
    cli(blobs / "m.onnx", "-c", 4, "--reload-every", 2, "--reload-from", "memory").passed()
    for name, blob in (("m.onnx", "a1"), ("m.data", "b2")):
        (snapshot / name).symlink_to((blobs / name).rename(blobs / blob))
    if onnxruntime.__version__ == "1.24.1":
        pytest.skip("this release refuses linked weights")
    assert cli(snapshot / "m.onnx", "-c", 2).passed().model["info"]["external_data"] == ["m.data"]
    (snapshot / "m.data").unlink()
    cli(snapshot / "m.onnx").refused("m.data")


@needs_runtime(1, 18)
def test_a_table_inside_a_function_is_found(cli, tmp_path):
    body = [helper.make_node("Gather", ["t", "i"], ["o"])]
    lookup = helper.make_function(
        "local", "Lookup", ["t", "i"], ["o"], body, [helper.make_opsetid("", 21)]
    )
    text = "(int64[9] ids) => (float[9,4] y) { y = local.Lookup(table, ids) }"
    model = onnx.load(path := write_model(tmp_path / "m.onnx", text, table=weights(3, 4)))
    model.functions.append(lookup)
    model.opset_import.append(helper.make_opsetid("local", 1))
    onnx.save(model, path)
    assert recipe(cli(path, "-c", 2).passed())["ids"]["high"] == 2


@pytest.mark.parametrize("dtype", ["float", "uint8"])
@needs_runtime(1, 23)
def test_random_values_follow_the_documented_distributions(cli, tmp_path, dtype):
    cli(doubler(tmp_path, shape="[100000]", dtype=dtype), "-c", 1, "--save-samples", "s").passed()
    values = np.load(tmp_path / "s/double/inputs/0000.npz")["x"]
    middle, top, upper = (0.3, 1, 0.5) if dtype == "float" else (50, 127, 100)
    assert (values.min(), values.max()) == (0, top)
    assert np.quantile(values, [0.5, 0.8413]) == pytest.approx([middle, upper], rel=0.02)


def test_inspect_describes_a_model_and_leaves_no_folder(cli, tmp_path):
    result = cli("inspect", SAMPLES / "encoder.onnx", SAMPLES / "int8.onnx", out=False)
    assert result.code == 0
    for expected in (
        "ai.onnx 17",
        "int64 batch x tokens",
        "1x128 in [0, 999]",
        "zero point 0",
        "no random",
    ):
        assert expected in result.out
    assert list(tmp_path.iterdir()) == []


def test_a_tolerance_does_not_change_the_samples(cli, tmp_path):
    plain, loose = (
        cli(doubler(tmp_path), "-c", 1, *flags).passed() for flags in ([], ["--atol", 5])
    )
    assert plain.model["samples"] == loose.model["samples"]
    assert "Lower --atol" in loose.out
