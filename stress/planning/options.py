"""Every option that shapes a Plan. Flags, plan files and --help all come from this table."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from stress.planning import values
from stress.schema.errors import InputError
from stress.schema.plan import MAX_STEPS, MAX_WORKERS, ModelPlan
from stress.schema.units import parse_bytes, parse_cpus, parse_number, parse_seconds, parse_whole

Settings = dict[str, Any]
TAKE_PATHS = (
    values.tensor_files,
    values.libraries,
    values.library_or_package,
    values.empty_folder,
    values.runtime,
)


class Option(NamedTuple):
    flags: str
    metavar: str  # empty for a switch
    field: str
    parse: Callable[..., Any]
    help: str

    @property
    def flag(self) -> str:
        return self.flags.split()[-1]

    @property
    def key(self) -> str:
        """Its name in a plan file."""
        return self.flag.removeprefix("--").removeprefix("no-").replace("-", "_")

    @property
    def per_model(self) -> bool:
        return self.field in ModelPlan.__struct_fields__

    def apply(self, settings: Settings, text: str, base: Path, source: str) -> None:
        try:
            value = self.parse(text, base) if self.parse in TAKE_PATHS else self.parse(text)
        except (ValueError, OSError) as error:
            raise InputError(f"{source}: {error}{'.' * (str(error)[-1] != '?')}") from None
        settings[self.field] = added(settings.get(self.field), value)


Flag = tuple[Option, str]  # an option, and its value as typed


def added(before: Any, value: Any) -> Any:
    if isinstance(before, dict) and isinstance(value, dict):
        return before | {key: added(before.get(key), item) for key, item in value.items()}
    return before + value if isinstance(before, list) and isinstance(value, list) else value


def whole(least: int, most: int = 10**15) -> Callable[[str], int]:
    return partial(parse_whole, least=least, most=most)


ratio = partial(parse_number, least=1, exclusive=True)
positive = partial(parse_number, exclusive=True)
signed = partial(parse_number, least=-1e6)
switch = values.switch

# fmt: off
GROUPS = {
    "how long": [
        Option("-c --count", "N", "count", whole(1),
               "measured inferences per model"),
        Option("-d --duration", "TIME", "duration_s", values.duration,
               "30s, 1h30m or forever (default: until q, or 10s headless)"),
        Option("--warmup", "N", "warmup", whole(0),
               "checked but unmeasured inferences per worker (default 5)"),
        Option("--fail-fast", "", "fail_fast", switch,
               "stop at the first failure that cannot recover"),
        Option("--timeout", "TIME", "timeout_s", parse_seconds,
               "an inference this long is a hang (default 60s)"),
        Option("--load-timeout", "TIME", "load_timeout_s", parse_seconds,
               "the same for loading (default 10m)"),
    ],
    "inputs": [
        Option("--input", "[TENSOR=]PATH", "inputs", values.tensor_files,
               "tensors, a picture, sound or text, or a folder of them"),
        Option("--shape", "NAME=1x3x64x64", "shapes", values.shapes,
               "an input's shape; repeat it to rotate several"),
        Option("--dim", "NAME=N[,N]|LOW..HIGH", "dims", values.dims,
               "a named dimension's size, sizes or range"),
        Option("--batch", "N", "batch", whole(1),
               "the size of the batch dimension (default 1)"),
        Option("--range", "NAME=LOW:HIGH", "ranges", values.value_range,
               "draw an input evenly from this range"),
        Option("--constant", "NAME=VALUE", "constants", values.setting,
               "hold an input at a value, or a list of values"),
        Option("--samples", "N", "samples", whole(2, 100_000),
               "generated samples that stay all through (default 5)"),
        Option("--seed", "N", "seed", whole(0),
               "for the random samples (default 1)"),
        Option("--no-new-inputs", "", "new_inputs", switch,
               "run only those samples, again and again"),
        Option("--no-twin", "", "twin", switch,
               "do not add an altered twin to a lone input file"),
        Option("--quantize", "auto|SCALE[:ZERO]", "quantize", values.scaling,
               "input files hold float32, to be quantized"),
        Option("--dequantize", "auto|SCALE[:ZERO]", "dequantize", values.scaling,
               "reference files hold float32"),
        Option("--time-quantization", "", "time_quantization", switch,
               "count both conversions in the latency"),
        Option("--save-samples", "DIR", "save_samples", values.empty_folder,
               "record inputs and outputs for --input and --reference"),
    ],
    "episodes": [
        Option("--prompt", "TEXT", "prompts", values.prompt,
               "what a language model starts from; repeat it for several"),
        Option("--prompt-tokens", "N", "prompt_tokens", whole(1, MAX_STEPS),
               "the length of a prompt (default 32)"),
        Option("--new-tokens", "N", "new_tokens", whole(1, MAX_STEPS),
               "tokens to generate from each prompt (default 32)"),
        Option("--feedback", "OUTPUT=INPUT", "feedback", values.feedback,
               "feed an output to the next call (default: clear pairs)"),
        Option("--no-feedback", "", "feedback", values.feedback,
               "every call stands alone"),
        Option("--steps", "N", "steps", whole(1, MAX_STEPS),
               "calls before the state starts again (default 32)"),
        Option("--precision", "NAME", "precision", str.strip,
               "which files of a Hugging Face folder, as in fp16 or q4"),
    ],
    "pictures and sound": [
        Option("--image-fit", "KIND", "image_fit", values.one_of("stretch", "crop", "pad"),
               "stretch (default), crop or pad to the input's size"),
        Option("--image-scale", "X", "image_scale", positive,
               "a float input is (pixel * scale - mean) / std (default 1/255)"),
        Option("--image-mean", "R,G,B", "image_mean", partial(values.colours, parse=signed),
               "one value, or one for each channel (default 0)"),
        Option("--image-std", "R,G,B", "image_std", partial(values.colours, parse=positive),
               "the same (default 1)"),
        Option("--image-channels", "rgb|bgr", "image_channels", values.one_of("rgb", "bgr"),
               "their order (default rgb)"),
        Option("--sample-rate", "HZ", "sample_rate", whole(1000, 768_000),
               "what sound is converted to (default 16000)"),
        Option("--overlap", "N", "overlap", whole(0, 10**6),
               "samples that each chunk repeats from the one before"),
    ],
    "checks": [
        Option("-p --compare", "0|1", "compare", switch,
               "0: a new input each time, checked only for NaN"),
        Option("--atol", "X", "atol", parse_number,
               "absolute tolerance between runs (default: bit for bit)"),
        Option("--rtol", "X", "rtol", parse_number,
               "relative tolerance between runs"),
        Option("--reference", "[TENSOR=]PATH", "references", values.tensor_files,
               "expected outputs, in any format that --input takes"),
        Option("--cpu-reference", "", "cpu_reference", switch,
               "expect what the CPU gives (atol 1e-3, rtol 1e-2)"),
        Option("--no-audit", "", "audit", switch,
               "do not hold the first answers to independent results"),
        Option("--ref-atol", "X", "ref_atol", parse_number,
               "absolute tolerance against references (default: exact)"),
        Option("--ref-rtol", "X", "ref_rtol", parse_number,
               "relative tolerance against references"),
        Option("--tolerance", "PERCENT", "tolerance_percent", values.percent,
               "--ref-rtol as a percentage"),
        Option("--require", "RULE", "requirements", values.requirement,
               "'p99<50ms', 'throughput>100/s', 'memory<2GB', 'ttft<1s', ..."),
        Option("--allow", "KIND", "allow", values.kinds,
               "findings of this kind only warn, as in --allow leak"),
        Option("--strict", "", "strict", switch,
               "warnings fail"),
        Option("--slowdown-fail", "RATIO", "slowdown_fail", ratio,
               "latency drift that fails (default 3)"),
        Option("--slowdown-warn", "RATIO", "slowdown_warn", ratio,
               "latency drift that warns (default 1.5)"),
        Option("--leak-limit", "SIZE", "leak_limit", parse_bytes,
               "steady growth that is a leak (default 2MB)"),
    ],
    "workers and pacing": [
        Option("--workers", "N", "workers", whole(1, MAX_WORKERS),
               "threads per model (default 1)"),
        Option("--sessions", "shared|own", "sessions", values.one_of("shared", "own"),
               "one session for a model's workers, or one each"),
        Option("--pin", "CPUS", "pin", parse_cpus,
               "keep each worker on one of these CPUs, as in 0,2-5"),
        Option("--schedule", "KIND", "schedule",
               values.one_of("concurrent", "ordered", "interleave"),
               "concurrent (default), ordered or interleave"),
        Option("--rate", "PER_SECOND", "rate", values.rate,
               "requests per second and model (default: flat out)"),
        Option("--arrivals", "KIND", "arrivals", values.one_of("constant", "poisson"),
               "constant (default) or poisson"),
        Option("--burst", "N", "burst", whole(1, 1_000_000),
               "requests that fall due at once"),
        Option("--queue-size", "N", "queue_size", whole(1, 1_000_000),
               "requests that may wait per worker (default 10000)"),
        Option("--reload-every", "N", "reload_every", whole(1),
               "destroy and re-create the session every N inferences"),
        Option("--reload-from", "file|memory", "reload_from", values.one_of("file", "memory"),
               "where a reload reads the model (default file)"),
        Option("--isolate", "", "isolate", switch,
               "a process per model, so that the rest survive a crash"),
    ],
    "runtime": [
        Option("--runtime", "ENVIRONMENT", "runtime", values.runtime,
               "a folder, a Python, or a release such as onnxruntime==1.20.1"),
        Option("--provider", "NAME[,NAME]", "provider", values.providers,
               "cpu (default), cuda, tensorrt, openvino, ..."),
        Option("--provider-option", "KEY=VALUE", "provider_options", values.runtime_setting,
               "passed to the provider"),
        Option("--provider-library", "LIB", "provider_library", values.library_or_package,
               "a plug-in provider's library or Python package"),
        Option("--device-id", "N", "device_id", whole(0, 1024),
               "which of the provider's devices"),
        Option("--custom-ops", "LIB", "custom_ops", values.libraries,
               "a library of custom operators"),
        Option("--intra-threads", "N", "intra_threads", whole(0, 1024),
               "per session; 0 is the runtime's default (default: a share)"),
        Option("--optimization", "LEVEL", "optimization",
               values.one_of("none", "basic", "extended", "all"),
               "none, basic, extended or all (default)"),
        Option("--session-config", "KEY=VALUE", "session_config", values.runtime_setting,
               "a session configuration entry"),
        Option("--no-deterministic", "", "deterministic", switch,
               "turn the runtime's deterministic mode off"),
        Option("--no-arena", "", "arena", switch,
               "turn the CPU memory arena off"),
        Option("--no-memory-patterns", "", "memory_patterns", switch,
               "do not plan memory from the last call's pattern"),
        Option("--no-spinning", "", "spinning", switch,
               "a session's idle threads sleep at once"),
        Option("-s --shmsize", "SIZE", "shmsize", parse_bytes,
               "all models share one memory arena of at most this size"),
    ],
    "output": [
        Option("-v --verbose", "[LEVEL]", "verbose", whole(0, 3),
               "1 shows the runtime's warnings; 2 and 3 show more"),
    ],
}
# fmt: on
OPTIONS = [option for group in GROUPS.values() for option in group]
INPUT_KEYS = [
    o.key for group in ("inputs", "episodes", "pictures and sound") for o in GROUPS[group]
]
