"""A model's calls by shape, and what they say of a language model."""

from stress.schema.facts import Decoded, SampleInfo
from stress.schema.histogram import Histogram, merged
from stress.schema.messages import PROMPT
from stress.schema.report import Generation, ShapeReport


def shape_reports(
    by_shape: dict[int, Histogram], samples: SampleInfo | None, decoded: Decoded | None
) -> tuple[ShapeReport, ...]:
    caches, memory = (decoded.cache_bytes, decoded.memory_bytes) if decoded else ({}, {})
    return tuple(
        ShapeReport(
            samples.shape_labels[n], times.count, times.summary(), caches.get(n), memory.get(n)
        )
        for n, times in sorted(by_shape.items())
        if samples
    )


def later_tokens(by_shape: dict[int, Histogram]) -> Histogram:
    return merged(times for shape, times in by_shape.items() if shape > PROMPT)


def generation(
    decoded: Decoded,
    by_shape: dict[int, Histogram],
    firsts: Histogram,
    seconds: float,
    workers: int,
) -> Generation:
    later = later_tokens(by_shape)
    prompts_ns = sum(times.total_ns for shape, times in by_shape.items() if shape <= PROMPT)
    decoding_s = seconds - prompts_ns / 1e9 / workers
    return Generation(
        tokens=(firsts.count + later.count) * decoded.batch,
        tokens_per_s=later.count * decoded.batch / decoding_s if decoding_s > 0 else 0.0,
        ttft_ms=firsts.summary(),
        itl_ms=later.summary(),
        prompts=firsts.count * decoded.batch,
        prompt_ids=decoded.prompt_ids,
        token_ids=decoded.token_ids,
        prompt=decoded.prompt,
        text=decoded.text,
    )
