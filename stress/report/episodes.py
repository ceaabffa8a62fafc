"""Wording for a model's files, its episodes and the tokens that it generates."""

from pathlib import Path

from stress.schema.facts import Wiring
from stress.schema.plan import ModelPlan
from stress.schema.report import Generation, ModelReport
from stress.schema.units import counted, figure, show_bytes, show_ms

PAIRS_SHOWN, CHARACTERS_SHOWN = 3, 400


def episode_details(wanted: ModelPlan, model: ModelReport) -> list[tuple[str, str]]:
    lines = [("files", files(wanted))]
    if model.info and model.info.wiring:
        lines.append(("episodes", episodes(model.info.wiring)))
    lines.append(("read as", "\n".join(model.samples.conversions) if model.samples else ""))
    return [(label, text) for label, text in lines if text]


def files(wanted: ModelPlan) -> str:
    if not (wanted.decoders or wanted.precision):
        return ""
    text = ", then ".join((Path(wanted.path).name, *wanted.decoders))
    if others := wanted.other_precisions:
        text += f"; the precision is {wanted.precision}, and --precision takes {', '.join(others)}"
    return text


def episodes(wiring: Wiring) -> str:
    pairs = [f"{output} -> {into}" for output, into in wiring.pairs.items()]
    fed = ", ".join(pairs[:PAIRS_SHOWN])
    fed += f" and {len(pairs) - PAIRS_SHOWN} more" * (len(pairs) > PAIRS_SHOWN)
    if not wiring.decodes:
        return f"{counted(wiring.steps, 'step')}, feeding back {fed}"
    start = "the encoder" if wiring.has_encoder else "a prompt"
    tokens = counted(wiring.steps - wiring.has_encoder, "greedy token")
    return f"{start}, then {tokens}, feeding back {fed}"


def token_speed(done: Generation) -> str:
    parts = [f"{figure(done.tokens_per_s)} tokens/s"] * bool(done.tokens_per_s)
    parts += [f"first token {show_ms(done.ttft_ms.p50)}"] * bool(done.prompts)
    return ", ".join(parts)


def generation_details(model: ModelReport) -> list[tuple[str, str]]:
    if not (done := model.generation):
        return []
    speeds = [f"{figure(done.tokens_per_s)} tokens/s after the first"] * bool(done.tokens_per_s)
    for what, times in (("to the first token", done.ttft_ms), ("between tokens", done.itl_ms)):
        speeds += [f"{what}: p50 {show_ms(times.p50)}, p99 {show_ms(times.p99)}"] * bool(times.max)
    memory = [
        f"{shape.label}: cache {show_bytes(shape.cache_bytes)}"
        + (f", process {show_bytes(shape.memory_bytes)}" if shape.memory_bytes else "")
        for shape in model.shapes
        if shape.cache_bytes
    ]
    written = " ".join(map(str, done.token_ids)) if done.text is None else done.text
    return [
        ("tokens", "\n".join(speeds)),
        ("memory", "\n".join(memory)),
        ("prompt", shortened((done.prompt or "")[::-1])[::-1]),  # its end matters most
        ("wrote", shortened(written)),
    ]


def shortened(text: str) -> str:
    """On one line. The JSON report has all of it."""
    line = " ".join(text.split())
    return line[:CHARACTERS_SHOWN] + "..." * (len(line) > CHARACTERS_SHOWN)
