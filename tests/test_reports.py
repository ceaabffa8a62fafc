"""What a run leaves behind, and the commands that read it."""

import json
import re
import shlex
import shutil
import signal
import socket
import urllib.request
from html.parser import HTMLParser
from xml.etree import ElementTree

import jsonschema
import numpy as np
import onnx
import psutil
import pytest
from builders import doubler, write_model
from conftest import ROOT, two_cpus, wait_until_measuring
from prometheus_client.parser import text_string_to_metric_families

from stress.planning.values import requirement
from stress.runtime.model_file import read_model
from stress.schema.plan import ModelPlan
from stress.storage.formats import report_schema
from stress.verdict.weaker_checks import is_implied

SCHEMA = json.loads((ROOT / "docs/report.schema.json").read_text())
STORED = ROOT / "tests/stored"
NASTY = "[red]<i x=\"&'>$(x) 模型"


def test_the_published_schema_is_current():
    assert json.loads(json.dumps(report_schema())) == SCHEMA, "run docs/make_schema.py"


@pytest.mark.oldest
def test_every_report_fits_its_format_and_keeps_users_text_as_text(cli, fault, monkeypatch):
    monkeypatch.setenv("SECRET_TOKEN", "hunter2")
    models = [fault("broken", NASTY)[0], fault("clean", "fine")[0], *fault("flip")]
    result = cli(
        *models,
        "-c",
        1000,
        "--rate",
        "fine:9000",
        "--reload-every",
        "fine:500",
        "--require",
        "p50<1h",
    )
    jsonschema.validate(result.report, SCHEMA)
    assert NASTY in result.out
    assert all("hunter2" not in file.read_text() for file in result.folder.rglob("*.json*"))

    cases = ElementTree.parse(result.folder / "junit.xml").iter("testcase")
    outcomes = {(c.get("classname"), c.get("name")): [child.tag for child in c] for c in cases}
    assert outcomes[NASTY, "error"] == outcomes["model", "mismatch"] == ["failure"]
    assert (outcomes["fine", "mismatch"], outcomes["fine", "leak"]) == ([], ["skipped"])

    tags, texts, page = set(), [], HTMLParser()
    page.handle_starttag, page.handle_data = lambda tag, _: tags.add(tag), texts.append
    page.feed(html := (result.folder / "report.html").read_text())
    assert "svg" in tags
    assert not tags & {"i", "script", "img"}
    assert NASTY in texts
    assert not re.search("https?://|\x1b", html)

    command = next(
        line for line in result.out.splitlines() if "replay " in line and "-error" in line
    )
    assert cli(*shlex.split(command)[2:]).code == 1


@pytest.mark.oldest
def test_metrics_are_served_on_loopback(cli, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
        cli(doubler(tmp_path), "--metrics", port).refused("cannot listen")
    process = cli.start(doubler(tmp_path, NASTY), "-d", "forever", "--metrics", port)
    wait_until_measuring(process)
    assert {c.laddr.ip for c in psutil.Process(process.pid).net_connections()} == {"127.0.0.1"}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    text = direct.open(f"http://127.0.0.1:{port}/metrics").read().decode()
    samples = {s.name: s for family in text_string_to_metric_families(text) for s in family.samples}
    assert samples["modelstress_inferences_total"].labels["model"] == NASTY
    assert samples["modelstress_inferences_total"].value > 0 == samples["modelstress_failing"].value
    process.send_signal(signal.SIGINT)
    cli.finish(process).passed()


@pytest.mark.parametrize("kind", ["flip", "jitter", "error", "crash"])
def test_a_bundle_replays_elsewhere_and_passes_once_the_fault_is_mended(cli, fault, tmp_path, kind):
    model, *library = fault(kind)
    first = cli(model, *library, "-c", 1000)
    found = first.failing[0]
    shutil.move(first.folder / found["failure"]["bundle"], tmp_path / "sent")
    model.unlink()
    if kind == "flip":
        cli("replay", "sent").refused("--custom-ops")
    cli("replay", "sent", *library).failed(found["kind"], found["cause"])
    mended = cli("replay", "sent/failure.json", *library, "--model", fault("clean")[0]).passed()
    assert "not the model file that failed" in mended.out


def test_a_bundle_holds_the_evidence_and_only_the_first_few_are_kept(cli, fault):
    result = cli(*fault("sticky"), "-c", 1000, "--seed", 5)
    bundles = sorted((result.folder / "failures").iterdir())
    saved = json.loads((bundles[0] / "failure.json").read_text())
    inputs, expected, actual = (
        np.load(bundles[0] / f"{n}.npz") for n in ("inputs", "expected", "actual")
    )
    assert (len(bundles), saved["cause"], saved["seed"]) == (3, "session-state", 5)
    assert saved["model_sha256"] == result.model["info"]["sha256"]
    assert (inputs["x"] == expected["y"]).all()
    assert np.argwhere(expected["y"] != actual["y"]).tolist() == [[0, 0]]
    cli("replay", result.folder).refused("Name one")


def test_a_crash_with_fresh_inputs_keeps_the_very_inputs_of_that_call(cli, fault):
    saved = []
    for kind in ("crash", "error"):
        result = cli(*fault(kind), "-c", 1000, "-p", 0)
        saved.append(
            np.load(result.folder / result.failing[0]["failure"]["bundle"] / "inputs.npz")["x"]
        )
    assert (saved[0] == saved[1]).all()


def test_a_bundle_cannot_make_the_runtime_write_a_file(cli, fault, tmp_path):
    result = cli(*fault("flip"), "-c", 1000)
    file = result.folder / result.failing[0]["failure"]["bundle"] / "failure.json"
    saved = json.loads(file.read_text())
    saved["plan"]["save_samples"] = str(tmp_path / "planted")
    saved["plan"]["models"][0]["session_config"] = {
        "ep.context_file_path": str(tmp_path / "planted")
    }
    file.write_text(json.dumps(saved))
    replayed = cli("replay", file, *fault("flip")[1:], "--model", fault("clean")[0])
    replayed.not_judged("ep.context_file_path", "--session-config")
    assert "planted" not in json.dumps(replayed.report)


@pytest.mark.parametrize(
    ("before", "after", "is_met"),
    [
        ("p99<50ms", "p99<0.05s", True),
        ("p99<50ms", "p99<20ms", True),
        ("p99<5ms", "p99<6ms", False),
        ("throughput>5/s", "throughput>9/s", True),
        ("p99<5ms", "p50<1ms", False),
    ],
)
def test_a_stricter_requirement_is_no_weaker_check(before, after, is_met):
    ((wanted,),), (required,) = (requirement(text).values() for text in (before, after))
    assert is_implied(wanted, required) == is_met


def test_compare_judges_neither_a_tolerance_for_zeros_nor_other_episodes(cli, fault, monkeypatch):
    def last_line(*args):
        return cli("compare", *args, "--max-slowdown", 1e9, out=False).out.splitlines()[-1]

    model = [*fault("host", size=22), "-c", 20, "--no-audit"]
    before = cli(*model).folder
    monkeypatch.setenv("FAULTY_HOST", "1")
    assert last_line(before, cli(*model).folder, "--atol", 10).startswith("NOT JUDGED: model out")
    decoder = [ROOT / "sample_models/decoder", "-c", 1, "--no-audit", "--new-tokens"]
    assert "other episodes" in last_line(*(cli(*decoder, count).folder for count in (4, 5)))


def test_compare_gates_on_outputs_findings_and_comparability(cli, fault, monkeypatch):
    def compare(*args):
        return cli("compare", *args, "--max-slowdown", 1e9, out=False)

    model = [*fault("host", size=2), "-c", 50]
    before, again = cli(*model).folder, cli(*model).folder
    assert (compare(before, again).code, "bit for bit" in compare(before, again).out) == (0, True)
    failing = compare(before, cli(*model, "--require", "max<1ns").folder)
    assert (failing.code, "NEW" in failing.out) == (1, True)
    reseeded = compare(before, cli(*model, "--seed", 2).folder)
    assert (reseeded.code, "NOT COMPARABLE" in reseeded.out) == (2, True)
    monkeypatch.setenv("FAULTY_HOST", "1")
    changed = cli(*model).folder
    exactly = compare(before, changed)
    assert (exactly.code, compare(before, changed, "--atol", 1e-5).code) == (1, 0)
    assert ("worst element" in exactly.out, exactly.out.splitlines()[-1][:7]) == (True, "CHANGED")
    assert compare(before, cli(*model, "--atol", 1e-5).folder).code == 1
    for weaker in (["--allow", "mismatch"], ["--no-new-inputs"]):
        result = compare(changed, cli(*model, *weaker).folder)
        assert (result.code, f"the same {weaker[0]}" in result.out) == (2, True)
    unchecked = cli(*model, "-p", 0).folder
    assert compare(unchecked, unchecked).out.splitlines()[-1].startswith("NOT JUDGED")
    compare(before, before / "junit.xml").refused("not a modelstress report")


@pytest.mark.parametrize(
    ("factor", "p99_factor", "seconds", "code"),
    [
        (1, 1, 20, 0),
        (0.95, 1.5, 20, 0),
        (2, 0.1, 20, 0),
        (0.7, 1, 20, 1),
        (1, 11, 20, 1),
        (1, 1, 2, 2),
        (0.576, 1, 2, 2),
        (0.3, 1, 2, 1),
    ],
)
def test_compare_judges_speed_and_tail_against_their_noise(
    cli, tmp_path, factor, p99_factor, seconds, code
):
    report = json.loads((STORED / "0.1.0/report.json").read_text()) | {
        "findings": [],
        "verdict": "pass",
    }
    model = report["models"][0]
    for name, speed, p99 in (("a.json", 1000, 2.6), ("b.json", 1000 * factor, 2.6 * p99_factor)):
        model["throughput_per_s"], model["pacing"], model["latency_ms"]["p99"] = speed, None, p99
        point = model["series"][0] | {"p99_ms": p99}
        model["series"] = [point | {"throughput_per_s": speed + n % 3} for n in range(seconds)]
        (tmp_path / name).write_text(json.dumps(report))
    assert cli("compare", "a.json", "b.json", out=False).code == code


def test_every_byte_of_external_weights_is_in_the_models_hash(tmp_path):
    path = write_model(
        tmp_path / "m.onnx",
        "(float[1] x) => (float[n] y) { y = Add(x, w) }",
        w=np.zeros(10 << 20, np.float32),
    )
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="w.data")
    before = read_model(ModelPlan("m", str(path))).sha256
    with (tmp_path / "w.data").open("r+b") as file:
        file.seek(3 << 19)
        file.write(b"\1")
    assert read_model(ModelPlan("m", str(path))).sha256 != before


def test_a_replay_that_does_not_reach_the_call_is_not_judged(cli, fault):
    model, *library = fault("flip")
    cli(
        "replay", cli(model, *library, "-c", 1000, "--fail-fast").folder, *library, "-c", 50
    ).not_judged("--count")


def test_a_replay_brings_back_the_calls_before_the_failure(cli, fault, tmp_path):
    (tmp_path / "in").mkdir()
    for n, value in enumerate((1, 2, 500, 3)):
        np.save(tmp_path / f"in/{n}.npy", np.full((1, 64), value, np.float32))
    model, *library = fault("after_large", at=100)
    first = cli(model, *library, "-c", 200, "--input", "in")
    shutil.rmtree(tmp_path / "in")
    cli("replay", first.folder / first.failing[0]["failure"]["bundle"], *library).failed("mismatch")


@two_cpus
def test_a_replay_brings_back_the_other_models_or_says_what_it_lacks(cli, fault):
    other, (model, *library) = fault("clean", "other", work_us=300)[0], fault("race", work_us=300)
    first = cli(other, model, *library, "-c", 1500)
    bundle = first.folder / first.failed("mismatch")["failure"]["bundle"]
    other.unlink()
    again = cli("replay", bundle, *library)
    assert (again.failed("mismatch")["model"], again.report["models"][1]["name"]) == (
        "model",
        "other",
    )
    shutil.rmtree(bundle / "company")
    cli("replay", bundle, *library, "--workers", 1).not_judged("the model other")
