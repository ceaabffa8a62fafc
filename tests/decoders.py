"""Small language models and streams, in the forms that exporters give them."""

import json
import shutil

import numpy as np
import onnx
import onnxruntime
from builders import weights, write_model
from conftest import SAMPLES
from onnx import helper

VOCABULARY, WIDTH = 50, 16
CACHE = f"float[batch,1,past_sequence_length,{WIDTH}]"
GROWN = f"float[batch,1,total_sequence_length,{WIDTH}]"
CROSS = f"float[batch,1,encoder_sequence_length,{WIDTH}]"
IDS, LOGITS = "int64[batch,sequence_length] input_ids", f"float[batch,n,{VOCABULARY}] logits"
ENCODED = f"float[batch,encoder_sequence_length,{WIDTH}] encoder_hidden_states"
CONSTANTS = {
    "table": weights(VOCABULARY, WIDTH),
    "scores": weights(WIDTH, VOCABULARY)[::-1].copy(),
    **{name: np.array([n]) for name, n in (("one", 1), ("two", 2), ("end", 10**6))},
    "along": np.array(2),
}


def plant(path, tensor, fault, at=0, size=0, only_the_output=False):
    """Put the faulty operator where this tensor is made."""
    model = onnx.load(path)
    place, node = next((i, n) for i, n in enumerate(model.graph.node) if tensor in n.output)
    node.output[list(node.output).index(tensor)] = "sound"
    for user in model.graph.node if only_the_output else ():
        user.input[:] = ["sound" if name == tensor else name for name in user.input]
    settings = {"fault": fault, "at": at, "size": size, "work_us": 0}
    faulty = helper.make_node("Fault", ["sound"], [tensor], domain="kit.faults", **settings)
    model.graph.node.insert(place + 1, faulty)
    model.opset_import.append(helper.make_opsetid("kit.faults", 1))
    onnx.save(model, path)
    return path


def with_meaning(path):
    """The faulty operator is then also a function that copies, which the audit can hold it to."""
    model = onnx.load(path)
    standard = [each for each in model.opset_import if not each.domain]
    body, settings = (
        [helper.make_node("Identity", ["in"], ["out"])],
        ["fault", "at", "size", "work_us"],
    )
    model.functions.append(
        helper.make_function("kit.faults", "Fault", ["in"], ["out"], body, standard, settings)
    )
    onnx.save(model, path)
    return path


def sample_decoder(folder, name="chat"):
    return shutil.copytree(SAMPLES / "decoder", folder / name)


def body(past, cross, suffix=""):
    """Each position sums all before it, and adds the mean of the encoder's keys."""
    text = f"""x# = Gather(table, input_ids) new# = Unsqueeze(x#, one)
        all# = {"Concat<axis=2>(past, new#)" if past else "Identity(new#)"}
        sums# = CumSum(all#, along) count# = Shape<start=1>(input_ids) back# = Neg(count#)
        own# = Slice(sums#, back#, end, two)
        mean# = ReduceMean({cross}, two) mixed# = Add(own#, mean#)
        flat# = Squeeze(mixed#, one) bent# = Sin(flat#) out# = MatMul(bent#, scores)"""
    return text.replace("#", suffix)


def named(path, **names):
    """The text form has no dots in its names."""
    model = onnx.load(path)

    def rename(graph):
        for info in (*graph.input, *graph.output):
            info.name = names.get(info.name, info.name)
        for node in graph.node:
            for side in (node.input, node.output):
                side[:] = [names.get(name, name) for name in side]
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    rename(attribute.g)

    rename(model.graph)
    onnx.save(model, path)


def write_part(path, text):
    names = {"past": "past_key_values.0.decoder.key", "all": "present.0.decoder.key"}
    names |= {"cross": "past_key_values.0.encoder.key", "keys": "present.0.encoder.key"}
    named(write_model(path, text, **CONSTANTS), out="logits", **names)


def write_config(folder, **config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"model_type": "test"} | config))
    return folder


def encoder_decoder(folder, merged):
    write_config(folder, decoder_start_token_id=3, forced_decoder_ids=[[1, 7]])
    text = f"""(float[batch,5,{WIDTH}] features) => (float[batch,5,{WIDTH}] last_hidden_state)
        {{ last_hidden_state = Exp(features) }}"""
    write_model(folder / "encoder_model.onnx", text)
    logits, keys = LOGITS.replace("logits", "out"), "Unsqueeze(encoder_hidden_states, one)"
    made = f"{logits}, {GROWN} all, {CROSS} keys"
    if not merged:
        first = f"({IDS}, {ENCODED}) => ({made}) {{ keys = {keys} {body(False, 'keys')} }}"
        write_part(folder / "decoder_model.onnx", first)
        later = f"({IDS}, {CACHE} past, {CROSS} cross) => ({logits}, {GROWN} all)"
        write_part(folder / "decoder_with_past_model.onnx", f"{later} {{ {body(True, 'cross')} }}")
        return folder
    text = f"""({IDS}, {ENCODED}, {CACHE} past, {CROSS} cross, bool[1] use_cache_branch) => ({made})
        {{ out, all, keys = If(use_cache_branch) <
            then_branch = later () => (out1, all1, dummy)
                {{ {body(True, "cross", "1")} dummy = Slice(cross, end, end, two) }},
            else_branch = first () => (out0, all0, keys0)
                {{ keys0 = {keys} {body(False, "keys0", "0")} }}> }}"""
    write_part(folder / "decoder_model_merged.onnx", text)
    return folder


def grouped_query(path):
    """Its cache has a head size that only the config gives, and its lengths are inputs."""
    cache = "float[batch,1,past_sequence_length,kv_cache_dim]"
    text = f"""<ir_version: 8, opset_import: ["" : 17, "com.microsoft" : 1]> m
        ({IDS}, {cache} past_key, {cache} past_value, int32[batch] last, int32 total)
        => ({LOGITS}, {GROWN} present_key, {GROWN} present_value) {{
        x = Gather(table, input_ids)
        y, present_key, present_value = com.microsoft.GroupQueryAttention
            <num_heads=1, kv_num_heads=1>(x, x, x, past_key, past_value, last, total)
        logits = MatMul(y, scores) }}"""
    model = onnx.parser.parse_model(text)
    tables = (onnx.numpy_helper.from_array(CONSTANTS[name], name) for name in ("table", "scores"))
    model.graph.initializer.extend(tables)
    onnx.save(model, path)
    return path


def stream(path, state="state", output="stateN", update="Tanh(sum)"):
    text = f"""(float[1,n] chunk, float[1,4] {state}) => (float[1,1] level, float[1,4] {output}) {{
        mean = ReduceMean(chunk, one) sum = Add({state}, mean) {output} = {update}
        level = ReduceSum(sum, one) }}"""
    return write_model(path, text, one=np.array([1]))


def greedy_without_cache(path, prompt, count):
    """The sample decoder's tokens, by reading the whole text again for each."""
    session, ids = onnxruntime.InferenceSession(path), list(prompt)
    empty = {e.name: np.zeros((1, 4, 0, 16), np.float32) for e in session.get_inputs()[3:]}
    for _ in range(count):
        text = {"input_ids": [ids], "attention_mask": [[1] * len(ids)]}
        feed = empty | text | {"position_ids": [list(range(len(ids)))]}
        ids.append(int(session.run(["logits"], feed)[0][0, -1].argmax()))
    return ids[len(prompt) :]
