"""Language models: their tokens, their figures, and faults in their caches."""

import json

import modelstress
import numpy as np
import onnx
import pytest
from builders import doubler
from conftest import SAMPLES, needs_runtime
from decoders import (
    CONSTANTS,
    encoder_decoder,
    greedy_without_cache,
    grouped_query,
    plant,
    sample_decoder,
    write_config,
)

from stress.schema.report import Report
from stress.storage.formats import read_stored
from stress.verdict.drift import calls_per_window

DECODER = SAMPLES / "decoder"
SHORT = ["--prompt-tokens", 4, "--new-tokens", 8]
# With these the cache passes from step to step, and with the last a step checks only what it added.
LONG = ["--prompt-tokens", 300, "--new-tokens", 20]
HUGE = ["--prompt-tokens", 300, "--new-tokens", 20, "--batch", 4]


@pytest.fixture
def faulty(tmp_path, library):
    def arguments(fault, name="chat", **settings):
        folder = sample_decoder(tmp_path, name)
        plant(folder / "model.onnx", "present.1.value", fault, **settings)
        return [folder, "--custom-ops", library, "--intra-threads", 1]

    return arguments


@pytest.mark.oldest
def test_a_decoder_decodes_with_no_flags_beside_another_model(cli, tmp_path):
    required = ["--require", "ttft<1h", "--require", "tokens>0.001/s", "--require", "itl_p90<1h"]
    result = cli(DECODER, doubler(tmp_path), "-c", 500, *required).passed()
    model, done = result.model, result.model["generation"]
    assert (model["name"], model["checked"], len(done["prompt_ids"])) == ("decoder", 500, 32)
    assert done["token_ids"] == greedy_without_cache(DECODER / "model.onnx", done["prompt_ids"], 32)
    assert (done["tokens"], done["prompts"], len(done["text"].split())) == (500, 17, 32)
    assert [row["cache_bytes"] // 1024 for row in model["shapes"]] == [32, 39, 47, 55, 63]
    assert [r["model"] for r in result.report["requirements"]] == ["decoder"] * 3
    assert model["audit"]["cache"].startswith("it agrees")
    for words in ("present.0.key -> past_key_values.0.key", "tokens/s", "context 56 to 63"):
        assert words in result.out
    assert "between tokens" in (result.folder / "report.html").read_text()


def test_a_prompt_sets_the_work_and_a_missed_limit_fails(cli):
    work = ["--prompt", "She saw a boat", "--new-tokens", 5, "-c", 20, "--no-audit"]
    result = cli(f"story={DECODER}", *work, "--require", "story:ttft<1ns")
    assert "p50" in result.failed("threshold")["message"]
    done = result.model["generation"]
    assert (done["prompt"], len(done["token_ids"])) == ("she saw a boat", 5)
    cli(DECODER, *work, "--require", "ttft_p99<1h").not_judged("only 4 of 100 prompts")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"prompt_tokens": 1000, "new_tokens": 26}, "context of 1,024"),
        ({"prompt": "the " * 2000}, "2,000 tokens"),
        ({"prompt_tokens": 8, "dim": "sequence_length=9"}, "Drop --prompt-tokens"),
        ({"feedback": False, "new_tokens": 3}, "Drop --new-tokens"),
        ({"feedback": False, "require": "ttft<1s"}, "Drop ttft<1s"),
        ({"require": "tokens<5/s"}, "Did you mean"),
    ],
)
def test_work_that_cannot_be_done_is_refused(tmp_path, options, words):
    with pytest.raises(modelstress.InputError, match=words):
        modelstress.run(DECODER, count=1, out=tmp_path / "run", **options)


def test_a_cache_that_the_user_sizes_is_not_fed_back(tmp_path):
    report = modelstress.run(
        DECODER, count=2, dim="past_sequence_length=9", audit=False, out=tmp_path / "run"
    )
    assert (report.verdict, report.models[0].generation) == ("pass", None)


@pytest.mark.parametrize(
    ("work", "cases"),
    [
        (SHORT, {3: "flip", 250: "stale", 701: "flip_first"}),  # the first is in a baseline
        (LONG, {245: "flip", 297: "flip_first"}),
        (HUGE, {137: "flip", 171: "flip_first", 214: "low"}),
    ],
)
def test_one_fault_in_the_cache_counts_once_and_names_a_token(cli, faulty, work, cases):
    each = [faulty(fault, f"m{at}", at=at) for at, fault in cases.items()]
    result = cli(*(own[0] for own in each), *each[0][1:], *work, "-c", max(cases), "--no-audit")
    for finding in result.each_failed("mismatch"):
        assert (finding["count"], ", token " in finding["message"]) == (1, True)
    assert len(result.failing) == len(cases)


@pytest.mark.parametrize("work", [SHORT, HUGE])
def test_a_mismatch_names_the_token_at_which_it_began_and_replays(cli, faulty, library, work):
    length, width = work[1], 64 * (4 if "--batch" in work else 1)
    model = faulty("flaky_if_long", size=(length + 6) * width)
    result = cli(*model, *work, "--new-tokens", 8, "-c", 240, "--no-audit", "--no-new-inputs")
    finding = result.failed("mismatch")
    assert f"token 8 (context {length + 7})" in finding["message"]
    bundle = result.folder / finding["failure"]["bundle"]
    assert np.load(bundle / "inputs.npz")["past_key_values.0.key"].shape[2] == length + 6
    cli("replay", bundle, "--custom-ops", library, "-c", 150).failed("mismatch")


@pytest.mark.parametrize("count", [4, 20])
def test_damage_to_the_old_part_of_a_large_cache_is_found_however_the_run_ends(cli, faulty, count):
    model = faulty("flip_first_in_worker", size=303 * 256, only_the_output=True)
    flags = ["--no-audit", "--no-new-inputs", "--warmup", 0, "-c", count]
    assert cli(*model, *HUGE, *flags).failed("mismatch")["count"] == 1


def test_the_audit_finds_a_cache_that_is_steadily_wrong_past_a_length(cli, faulty, library):
    model = faulty("wrong_if_long", size=100 * 64)
    cli(*model, "-c", 40).passed()
    result = cli(*model, "-c", 40, "--prompt-tokens", 90)
    finding = result.failed("incorrect")
    assert "at token 12 (context 101)" in finding["message"]
    bundle = result.folder / finding["failure"]["bundle"]
    cli("replay", bundle, "--custom-ops", library, "-d", 1).failed("incorrect")


def test_a_crash_in_an_episode_replays_from_its_prompt(cli, faulty, library):
    result = cli(*faulty("crash", at=700), *SHORT, "-c", 900, "--no-audit")
    bundle = result.folder / result.failed("crash")["failure"]["bundle"]
    again = cli("replay", bundle, "--custom-ops", library)
    assert again.failed("crash") and len(again.model["generation"]["token_ids"]) == 8


@pytest.mark.parametrize(
    "options",
    [
        {"workers": 3, "rate": 2000},
        {"prompt_tokens": 300, "batch": 4, "new_tokens": 9, "reload_every": 23, "workers": 2},
        {"prompt_tokens": 300, "batch": 4, "new_tokens": 9, "atol": 1e-6, "cpu_reference": True},
        {"dim": "sequence_length=1..40", "new_tokens": 3},
        {"compare": False, "prompt_tokens": 300, "batch": 4, "new_tokens": 6},
    ],
)
def test_a_healthy_decoder_passes_under_every_kind_of_load(tmp_path, options):
    report = modelstress.run(
        DECODER, count=101, audit=False, intra_threads=1, out=tmp_path / "run", **options
    )
    (model,) = report.models
    assert (report.verdict, model.inferences) == ("pass", 101), report.findings
    assert model.checked == 101 * options.get("compare", True)


def test_a_growing_cache_is_no_leak_and_its_speed_is_judged_by_whole_episodes(cli):
    lengths = ["--prompt-tokens", 2, "--new-tokens", 1000, "--no-arena", "-d", 5.5]
    any_speed = ["--slowdown-fail", 1000]  # the machine may be busy
    result = cli(DECODER, *lengths, *any_speed, "--intra-threads", 1, "--no-audit")
    report = read_stored(result.folder / "report.json", Report)
    assert calls_per_window(report.plan, report.models[0]) == 2000
    assert [f for f in result.passed().report["findings"] if f["kind"] == "leak"] == []


def test_a_recording_holds_a_later_run_to_every_step(cli, tmp_path):
    cli(DECODER, *SHORT, "-c", 1, "--save-samples", "golden", "--no-audit").passed()
    flags = ["--input", "golden", "--reference", "golden", "--new-tokens", 8, "-c", 9, "--no-audit"]
    assert cli(DECODER, *flags).passed().model["samples"]["references"] == 3
    saved = dict(np.load(file := tmp_path / "golden/decoder/outputs/0001.npz"))
    saved["logits"][0, 9, 3] += 1
    np.savez(file, **saved)
    assert "token 7 " in cli(DECODER, *flags).failed("reference")["message"]


@pytest.mark.parametrize("merged", [False, True])
def test_an_encoders_real_output_reaches_its_decoders(cli, tmp_path, merged):
    folder = encoder_decoder(tmp_path / "listen", merged)
    np.save(tmp_path / "x.npy", features := np.random.default_rng(0).random((1, 5, 16), np.float32))
    result = cli(folder, "--input", "x.npy", "--new-tokens", 6, "-c", 30).passed()
    ids = [3, 7]
    for _ in range(6):
        mixed = CONSTANTS["table"][ids].sum(0) + np.exp(features[0]).mean(0)
        ids.append(int((np.sin(mixed) @ CONSTANTS["scores"]).argmax()))
    (model,) = result.report["models"]
    assert model["generation"]["prompt_ids"] + model["generation"]["token_ids"] == ids
    assert (model["name"], model["shapes"][0]["label"]) == ("listen", "encoder")
    assert model["audit"]["against_plain"] == model["audit"]["nodes"]


def test_a_fault_in_the_last_of_three_files_replays_there(cli, tmp_path, library):
    folder = encoder_decoder(tmp_path / "listen", merged=False)
    plant(folder / "decoder_with_past_model.onnx", "present.0.decoder.key", "flip", at=500)
    result = cli(folder, "--custom-ops", library, "-c", 900)
    finding = result.failed("mismatch", "transient")
    bundle = result.folder / finding["failure"]["bundle"]
    folder.rename(tmp_path / "gone")
    again = cli("replay", bundle, "--custom-ops", library)
    assert again.failed("mismatch") and "with_past" in again.report["plan"]["models"][0]["path"]


@needs_runtime(1, 28)
def test_group_query_attention_decodes_with_sizes_from_its_config(cli, tmp_path):
    model = grouped_query(write_config(tmp_path / "gqa") / "model.onnx")
    cli(model, "-c", 5).refused("--dim kv_cache_dim=N")
    write_config(tmp_path / "gqa", head_dim=16)
    assert cli(model, "-c", 80).passed().model["audit"]["cache"].startswith("it agrees")


def test_a_folder_with_several_precisions_says_which_it_took(cli, tmp_path):
    folder = sample_decoder(tmp_path)
    (folder / "onnx").mkdir()
    for name in ("model_q4.onnx", "model_fp16.onnx"):
        (folder / "onnx" / name).write_bytes((folder / "model.onnx").read_bytes())
    assert "--precision takes fp16, q4" in cli("inspect", folder, out=False).out
    (wanted,) = (
        cli(folder, "--precision", "q4", "-c", 1, "--no-audit").passed().report["plan"]["models"]
    )
    assert (wanted["name"], wanted["path"]) == ("chat", str(folder / "onnx/model_q4.onnx"))
    cli(folder, "--precision", "q5").refused("q5", "q4")
    (folder / "config.json").write_text(json.dumps({"model_type": "x", "vocab_size": "many"}))
    cli(folder).refused("chat", "config")


@pytest.mark.parametrize("factor", [1, 0.5, 0])
def test_a_damaged_cache_is_not_taken_for_the_noise_of_quantization(tmp_path, factor):
    from onnxruntime.quantization import quantize_dynamic

    path = sample_decoder(tmp_path) / "model.onnx"
    # With all eight bits, a CPU without VNNI saturates, which the audit would rightly report.
    quantize_dynamic(path, path, op_types_to_quantize=["MatMul"], reduce_range=True)
    model = onnx.load(path)
    past = model.graph.input[-1].name
    for node in model.graph.node:
        node.input[:] = ["damaged" if name == past else name for name in node.input]
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(factor), "factor"))
    model.graph.node.insert(0, onnx.helper.make_node("Mul", [past, "factor"], ["damaged"]))
    onnx.save(model, path)
    report = modelstress.run(path.parent, count=8, new_tokens=8, out=tmp_path / "run")
    wrong = [finding.message for finding in report.findings if finding.severity == "fail"]
    assert ["token 2 " in message for message in wrong] == [True] * (factor != 1)


def test_a_longer_recording_is_refused_and_unchecked_episodes_may_end_anywhere(cli, tmp_path):
    model = [SAMPLES / "decoder", "--intra-threads", 1, "--no-audit"]
    cli(*model, "-c", 1000, "-p", 0).passed()
    cli(*model, "-c", 1, "--save-samples", "kept").passed()
    verify = ["--input", "kept", "--reference", "kept", "--new-tokens", 5]
    cli(*model, "-c", 5, *verify).refused("--new-tokens 32")
