"""The audit: answers that are wrong every time, the nodes at fault, and the evidence."""

import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import modelstress
import numpy as np
import onnx
import pytest
from builders import doubler, weights, write_model, write_planted_model
from conftest import ROOT, SAMPLES, needs_runtime
from hypothesis import given, settings
from hypothesis import strategies as st
from real_bugs import BUGS

from stress.audit.auditor import Auditor
from stress.audit.findings import Case
from stress.audit.plain import Plain
from stress.audit.pooling import pooled
from stress.audit.rounding import Judge
from stress.audit.subject import Subject
from stress.graph.pieces import Scope
from stress.runtime.providers import CPU
from stress.runtime.settings import SessionSettings
from stress.schema.plan import ModelPlan

MARKUP = "<script>```'\"\n$x [bold]"


@pytest.fixture
def planted(tmp_path, library):
    def arguments(fault, **settings):
        model = write_planted_model(tmp_path / "model.onnx", fault, **settings)
        return [model, "--custom-ops", library]

    return arguments


def bundle_of(result, finding):
    return result.folder / finding["failure"]["bundle"]


def repro(bundle, python=sys.executable):
    return subprocess.run([python, "repro.py"], cwd=bundle, capture_output=True).returncode


@pytest.mark.parametrize(("position", "width"), [(0, 32), (11, 700)])
def test_one_wrong_element_is_traced_to_its_node_and_shrunk(cli, planted, position, width):
    model = planted(
        "wrong_element", position=position, layers=12, width=width, at=7, size=60, name=MARKUP
    )
    result = cli(*model, "-c", 5)
    finding = result.failed("incorrect", "kernel")
    assert (finding["op_types"], finding["cure"]) == (["Fault"], None)
    assert "at [0, 7]" in finding["message"]
    bundle = bundle_of(result, finding)
    assert [node.name for node in onnx.load(bundle / "minimal.onnx").graph.node] == [MARKUP]
    assert repro(bundle) == 1
    assert "<script>" not in (result.folder / "report.html").read_text()
    assert "\n````text\n" in (bundle / "issue.md").read_text()


def test_with_no_audit_the_verdict_says_so_and_a_bundle_replays(cli, planted, library):
    model = planted("wrong_element", size=500)
    assert "not audited" in cli(*model, "-c", 5, "--no-audit").passed().report["reason"]
    result = cli(*model, "-c", 5)
    bundle = bundle_of(result, result.failed("incorrect"))
    cli("replay", bundle, "--custom-ops", library).failed("incorrect")
    mended = planted("clean")[0]
    cli("replay", bundle, "--custom-ops", library, "--model", mended).passed()


def test_a_deep_audit_finds_what_only_hard_inputs_show(cli, planted):
    cli(*planted("wrong_if_negative", position=0), "-c", 5).passed()
    finding = cli("audit", *planted("wrong_if_negative", position=0), "-d", 4).failed("incorrect")
    assert "an input with" in finding["message"]
    result = cli("audit", *planted("crash_if_empty", layers=3), "-d", 15, "--fail-fast")
    finding = result.failed("crash")
    assert (finding["op_types"], "rows = 0" in finding["message"]) == (["Fault"], True)
    assert repro(bundle_of(result, finding)) == 1


def test_the_audit_of_a_bundle_names_the_node_of_a_mismatch(cli, fault, library):
    result = cli(*fault("jitter_inner"), "-c", 20)
    bundle = bundle_of(result, result.failed("mismatch"))
    audited = cli("audit", bundle, "--custom-ops", library, "-d", 5)
    assert [f["op_types"] for f in audited.failing if f["op_types"]] == [["Fault"]]


def test_what_nothing_can_judge_is_not_called_audited(cli, fault):
    assert "not audited" in cli(*fault("clean"), "-c", 5).passed().report["reason"]
    cli("audit", *fault("clean"), "-d", 1).not_judged("no node could be audited")


def test_a_crash_in_the_audit_is_reported(cli, planted):
    assert cli(*planted("audit_crash"), "-c", 5).failed("crash")["failure"]["phase"] == "audit"


@pytest.mark.oldest
def test_the_samples_pass_and_the_summary_says_what_was_audited(cli):
    result = cli(SAMPLES, "-c", 2).passed()
    for audit in (model["audit"] for model in result.report["models"]):
        assert audit["against_plain"] == audit["nodes"]
        assert audit["against_reference"] > 0
    assert "against onnx.reference" in result.out


@needs_runtime(1, 30)
def test_a_deep_audit_passes_rounding_however_it_is_amplified(tmp_path):
    text = """(float[n,64] x, bool flag) => (int64[n,1] best, float[n,64] y, float total) {
        a = MatMul(x, w) scaled = Div(a, three) b = MatMul(scaled, w)
        q, step, zero = DynamicQuantizeLinear(b) back = DequantizeLinear(q, step, zero)
        best = ArgMax<axis=1>(back) big = Mul(b, many) total = ReduceSum<keepdims=0>(big)
        y = If(flag) <then_branch = t () => (float[n,64] s) { s = Sin(big) },
                      else_branch = e () => (float[n,64] f) { f = Floor(big) }> }"""
    numbers = {"three": np.array(3, np.float32), "many": np.array(1e4, np.float32)}
    model = write_model(tmp_path / "m.onnx", text, w=weights(64, 64), **numbers)
    report = modelstress.audit(model, duration=4, out=tmp_path / "audit")
    assert report.verdict == "pass", report.findings
    assert report.models[0].audit.against_plain >= 10


@pytest.mark.usefixtures("cache")
@pytest.mark.skipif(sys.platform != "linux", reason="the cache is moved with XDG_CACHE_HOME")
def test_a_real_optimizer_bug_gets_a_cure_that_works(cli, cache):
    model, old = ROOT / "docs/pad_maxpool.onnx", ["--runtime", "onnxruntime==1.20.1"]
    result = cli(model, "-c", 5, *old)
    finding = result.failed("incorrect", "optimization")
    assert finding["op_types"] == ["Pad", "MaxPool"]
    assert finding["cure"].endswith("=Pad_Fusion")
    cli(model, "-c", 5, *old, *finding["cure"].split()).passed()
    bundle, (faulty,) = bundle_of(result, finding), cache.glob("onnxruntime-1.20.1*/bin/python")
    assert repro(bundle, faulty) == 1
    issue = (bundle / "issue.md").read_text()
    assert "kernel_shape" in issue
    assert "entry('optimization.disable_specified_optimizers', 'Pad_Fusion')" in issue
    cli(model, "-c", 5, "--runtime", "onnxruntime==1.17.3").passed()
    assert repro(bundle, *cache.glob("onnxruntime-1.17.3*/bin/python")) == 0


def test_a_model_that_loads_only_unoptimized_is_the_runtimes_fault(cli, tmp_path):
    model = BUGS["divmul_load_failure"].write(tmp_path / "m.onnx")
    finding = cli(model, "-c", 5).failed("error", "optimization")
    assert finding["cure"].endswith("=DivMulFusion")
    cli(model, "-c", 5, *finding["cure"].split()).passed()


def test_no_input_is_blamed_for_what_no_input_mends(cli, tmp_path):
    text = """(float[n,4] past, float[1,4] new) => (float[n,4] y) <float[n,4] c> {
        a = Neg(past) b = Abs(a) c = Concat<axis=0>(b, new) y = Tanh(c) }"""
    assert "--range" not in cli(write_model(tmp_path / "m.onnx", text)).refused("annotations").err
    text = "(float[2] x) => (float[2] y) { g = Gather(w, i) y = Add(x, g) }"
    model = write_model(tmp_path / "m.onnx", text, w=weights(2), i=np.array([0, 5]))
    assert "--range" not in cli(model).refused("No input reaches").err


@needs_runtime(1, 28)
def test_group_query_attention_gets_valid_lengths(cli, tmp_path):
    text = """<ir_version: 8, opset_import: ["" : 13, "com.microsoft" : 1]> m
        (float[2,n,64] q, float[2,n,32] k, float[2,n,32] v, int32[2] last, int32 total)
        => (float[2,n,64] y) { y, pk, pv = com.microsoft.GroupQueryAttention
            <num_heads=4, kv_num_heads=2>(q, k, v, "", "", last, total) }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    recipe = cli("m.onnx", "-c", 5, "--dim", "n=6").passed().model["samples"]["recipes"][0]
    assert [fill["values"] for fill in recipe[3:]] == [[5], [6]]


def auditor_of(path, failures):
    model = onnx.load(path)
    plan, settings = ModelPlan("m", str(path)), SessionSettings((CPU,), 1)
    subject, root = Subject(plan, settings, nullcontext, nullcontext), Scope(model, model.graph, "")
    return Auditor(subject, root, lambda kind, inputs: None, failures.append)


def answering(auditor, **answers):
    auditor.run_model = lambda inputs: answers
    return auditor


@pytest.mark.parametrize("last", ["y = Identity(at)", "y = Reshape(at, size)"])
def test_nodes_whose_shapes_rounding_decides_are_not_called_audited(tmp_path, last):
    text = f"""(float[64] x) => (int64[1,n] y) {{ a = Sin(x) b = Sin(x) more = Greater(a, b)
        all = Or(more, sure) at = NonZero(all) {last} }}"""
    constants = {"sure": np.arange(64) < 8, "size": np.array([1, 8])}
    path, failures = write_model(tmp_path / "m.onnx", text, **constants), []
    for answer, audited in ((np.arange(8), 6), (np.arange(8) + 40, 0)):
        auditor = answering(auditor_of(path, failures), y=answer[None])
        auditor.audit(Case("sample", {"x": weights(64)}))
        assert (auditor.coverage.info().against_plain, failures) == (audited, [])


def test_a_wrong_answer_that_does_not_come_again_is_reported(tmp_path):
    auditor = auditor_of(doubler(tmp_path), failures := [])
    answering(auditor, y=weights(1, 4)).audit(Case("a new input", {"x": weights(1, 4)}))
    assert [failure.kind for failure in failures] == ["incorrect"]


def test_a_fault_that_cannot_be_shrunk_is_reported_whole(tmp_path, library, monkeypatch):
    monkeypatch.setattr("stress.audit.findings.shrink", lambda *_: 1 / 0)
    path = write_planted_model(tmp_path / "m.onnx", "wrong_element", size=500)
    auditor = auditor_of(path, failures := [])
    auditor.subject = auditor.subject.with_plan(custom_ops=(str(library),))
    auditor.audit(Case("sample", {"x": weights(1, 32)}))
    assert [(f.kind, f.diagnosis.op_types) for f in failures] == [("incorrect", ("Fault",))]


def one_node(op, **attributes):
    node = onnx.helper.make_node(op, ["x"], ["y"], **attributes)
    graph = onnx.helper.make_graph([node], "g", [], [onnx.ValueInfoProto(name="y")])
    opsets = [onnx.helper.make_opsetid("", 19)]
    scope = Scope(
        model := onnx.helper.make_model(graph, opset_imports=opsets, ir_version=9),
        model.graph,
        Path(),
    )
    subject = Subject(ModelPlan("m", "m"), SessionSettings((CPU,), 1), nullcontext, nullcontext)
    return scope, Plain(subject)


@settings(max_examples=40)
@given(st.integers(0, 999), st.sampled_from([1e-2, 1, 1e4]), st.integers(1, 5000))
def test_rounding_passes_and_one_wrong_element_does_not(seed, scale, size):
    scope, plain = one_node("Softsign")
    rng = np.random.default_rng(seed)
    inputs = {"x": (scale * rng.standard_normal(size)).astype(np.float32)}
    right, judge = plain.evaluate(scope.whole(), inputs), Judge(plain, False)
    rounded = right["y"] * (1 + 2e-6 * rng.standard_normal(size)).astype(np.float32)
    assert not judge.dispute(scope.whole(), inputs, right, {"y": rounded})
    rounded[place := rng.integers(size)] += 0.03 * np.abs(right["y"]).max() + 1e-5
    (found,) = judge.dispute(scope.whole(), inputs, right, {"y": rounded}).differences
    assert (found.differing, found.worst.index) == (1, (place,))


@settings(max_examples=40)
@given(
    st.sampled_from(["MaxPool", "AveragePool", "LpPool"]),
    st.lists(
        st.tuples(st.integers(2, 4), st.integers(1, 3), st.integers(0, 1)), min_size=1, max_size=3
    ),
)
def test_our_pooling_is_the_runtimes(op, axes):
    kernel, strides, pads = map(list, zip(*axes, strict=True))
    scope, plain = one_node(op, kernel_shape=kernel, strides=strides, pads=pads + pads[::-1])
    x = weights(2, 3, *(7, 8, 9)[: len(axes)])
    theirs = plain.evaluate(scope.whole(), {"x": x})["y"]
    np.testing.assert_allclose(pooled(scope.nodes[0], x), theirs, atol=1e-5)


def test_what_the_reference_gets_wrong_or_the_specification_leaves_open_passes(cli, tmp_path):
    text = """(float[1,4,5,5] x, uint8[1,1,56,56] picture)
        => (float[1,4,7,7] y, uint8[1,1,2,2] small, float[1,4,5,3] top, float[1,4,5,1] cut) {
        y = ConvTranspose<group=2>(x, w, bias) small = Resize<mode="linear">(picture, "", "", sizes)
        top, where = TopK<sorted=0>(x, k) cut = Slice(x, start, end, k, back) }"""
    numbers = {"sizes": [1, 1, 2, 2], "k": [3], "start": [-100], "end": [-200], "back": [-1]}
    given = {name: np.array(value) for name, value in numbers.items()}
    model = write_model(tmp_path / "m.onnx", text, w=weights(4, 2, 3, 3), bias=weights(4), **given)
    cli(model, "-c", 2).passed()


def test_a_coarse_quantization_that_the_runtime_drops_is_no_rounding(cli, tmp_path):
    text = """(float[64] x) => (float[64] y) {
        a = QuantizeLinear(x, coarse, zero) b = DequantizeLinear(a, coarse, zero)
        c = QuantizeLinear(b, fine, zero) y = DequantizeLinear(c, fine, zero) }"""
    for coarse, code in ((0.5, 1), (0.015, 0)):
        scales = {"coarse": np.array(coarse, np.float32), "fine": np.array(0.01, np.float32)}
        model = write_model(tmp_path / "m.onnx", text, zero=np.array(0, np.uint8), **scales)
        assert cli(model, "-c", 2).code == code


@pytest.mark.skipif(sys.platform != "linux", reason="the cache is moved with XDG_CACHE_HOME")
def test_a_kernel_that_is_wrong_only_in_a_later_round_of_a_loop_is_found(cli, tmp_path, cache):
    text = """(int64[8] x) => (int64[8] y, int64[3,8] rests) {
        y, rests = Loop(three, "", x) <body = b (int64 n, bool on, int64[8] v)
            => (bool still, int64[8] next, int64[8] rest) {
            still = Identity(on) rest = Mod<fmod=1>(v, seven) next = Add(v, large) }> }"""
    numbers = {"three": np.array(3), "seven": np.array(7), "large": np.array(2**60 + 1)}
    model = write_model(tmp_path / "m.onnx", text, **numbers)
    finding = cli(model, "-c", 2, "--runtime", "onnxruntime==1.17.3").failed("incorrect")
    assert finding["op_types"] == ["Mod"]
