"""The Plan: everything that a run is asked to do, frozen and validated."""

import re
import zlib
from pathlib import Path
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from stress.schema.errors import InputError
from stress.schema.exports import Fit, ModelConfig
from stress.schema.units import MB

Shape = tuple[int, ...]
Action = Literal["choose", "load", "start", "audit", "run", "explain", "stop", "unload", "recheck"]
EVERY_TENSOR = "*"
MAX_WORKERS = 4096
SHARES = ("cosine", "top1", "top5")
AGREEMENTS = (*SHARES, "error")
FEWEST_CALLS_FOR = {"p50": 2, "p90": 10, "p99": 100, "p999": 1000}
MAX_STEPS = 100_000
# Given for all models, these need fit only one.
FLAGS_FOR_SOME = {"steps": "--steps", "prompts": "--prompt"}
FLAGS_FOR_SOME |= {"prompt_tokens": "--prompt-tokens", "new_tokens": "--new-tokens"}


class Tolerance(Struct, frozen=True):
    """An element passes when |actual - expected| <= atol + rtol * |expected|."""

    atol: float = 0.0
    rtol: float = 0.0


TEST_CASE_TOLERANCE = Tolerance(atol=1e-5, rtol=1e-3)
CPU_REFERENCE_TOLERANCE = Tolerance(atol=1e-3, rtol=1e-2)


class Scaling(Struct, frozen=True):
    """real = (quantized - zero_point) * scale. With no scale, the model's own is used."""

    scale: float | None = None
    zero_point: int = 0


class TensorFile(Struct, frozen=True):
    path: str
    tensor: str | None = None  # EVERY_TENSOR: all of them, raw, whatever the file is called


class Requirement(Struct, frozen=True):
    """`limit` is in milliseconds, calls or tokens per second, bytes or a share of 1."""

    text: str
    metric: str
    relation: Literal["<", "<=", ">", ">="]
    limit: float

    @property
    def is_about_agreement(self) -> bool:
        return self.metric in AGREEMENTS

    @property
    def is_about_tokens(self) -> bool:
        return self.metric.startswith(("tokens", "ttft", "itl"))


class ModelPlan(Struct, frozen=True, omit_defaults=True):
    name: str
    path: str
    test_case: bool = False
    decoders: tuple[str, ...] = ()  # files beside `path`, which take the later steps of an episode
    precision: str | None = None  # these two are set where its folder holds several
    other_precisions: tuple[str, ...] = ()
    config: ModelConfig = ModelConfig()
    tokenizer: str | None = None

    inputs: tuple[TensorFile, ...] = ()
    references: tuple[TensorFile, ...] = ()
    shapes: dict[str, tuple[Shape, ...]] = {}
    dims: dict[str, tuple[int, ...]] = {}
    dim_ranges: dict[str, tuple[int, int]] = {}  # `dims` then holds the two ends
    ranges: dict[str, tuple[float, float]] = {}
    constants: dict[str, str] = {}
    # Tensors, dimensions and flags that were named for all models: this one need not have them.
    shared_names: tuple[str, ...] = ()
    batch: int | None = None
    samples: int | None = None
    twin: bool = True
    new_inputs: bool = True
    quantize: dict[str, Scaling] = {}
    dequantize: dict[str, Scaling] = {}
    time_quantization: bool = False

    feedback: dict[str, str] | bool = True  # from outputs to inputs; True pairs them unaided
    steps: int | None = None
    prompts: tuple[str, ...] = ()
    prompt_tokens: int | None = None
    new_tokens: int | None = None
    image_fit: Fit | None = None
    image_scale: float | None = None
    image_mean: tuple[float, ...] | None = None
    image_std: tuple[float, ...] | None = None
    image_channels: Literal["rgb", "bgr"] | None = None
    sample_rate: int | None = None
    overlap: int | None = None

    atol: float | None = None
    rtol: float | None = None
    ref_atol: float | None = None
    ref_rtol: float | None = None
    tolerance_percent: float | None = None
    cpu_reference: bool = False
    audit: bool = True
    requirements: tuple[Requirement, ...] = ()
    allow: tuple[str, ...] = ()  # kinds of finding that only warn
    # For a replay or a cluster's host, whose files an earlier run saved: the tolerance that its
    # references had by default, and whether the inputs were generated and may lack references.
    saved_tolerance: Tolerance | None = None
    saved_inputs: bool = False
    # For a comparison: the first model chooses many samples, and the second is held to its layers.
    many_samples: bool = False
    has_own_workers: bool = False  # the user gave their number, so `capacity` keeps it
    compared_with: str | None = None
    saved_blueprint: bytes = b""  # for a host, which has no recipes to make new inputs from

    runtime: str | None = None  # an absolute path or a requirement; None is our own environment
    provider: str = "cpu"  # several have commas between them
    provider_options: dict[str, str] = {}
    provider_library: str | None = None
    device_id: int | None = None
    optimization: Literal["none", "basic", "extended", "all"] = "all"
    session_config: dict[str, str] = {}
    custom_ops: tuple[str, ...] = ()
    deterministic: bool = True
    arena: bool = True
    memory_patterns: bool = True
    spinning: bool | None = None  # None: where every thread has a CPU to itself
    intra_threads: int | None = None  # None: a share of the CPUs; 0: the runtime's default

    workers: int = 1
    sessions: Literal["shared", "own"] | None = None
    pin: tuple[int, ...] = ()
    rate: float | None = None
    arrivals: Literal["constant", "poisson"] = "constant"
    burst: int | None = None
    queue_size: int | None = None
    reload_every: int | None = None
    reload_from: Literal["file", "memory"] = "file"

    def __post_init__(self) -> None:
        refusals = {
            "--samples counts random samples, and --input brings its own; keep one": (
                self.samples and self.inputs
            ),
            "a --dim range is drawn by new inputs, which --no-new-inputs turns off; list sizes": (
                self.dim_ranges and not self.new_inputs
            ),
            "--prompt and --input both give its inputs; keep one": self.prompts and self.inputs,
            "--samples counts random samples, and --prompt brings its own; keep one": (
                self.samples and self.prompts
            ),
            "its files are an encoder and decoders, which --no-feedback would leave unconnected; "
            "name the .onnx files one by one": self.decoders and not self.feedback,
            "--arrivals poisson needs a --rate": self.arrivals == "poisson" and not self.rate,
            "--reload-from needs --reload-every": (
                self.reload_from == "memory" and not self.reload_every
            ),
            "--reload-every would destroy a session under other workers; use --sessions own": (
                self.reload_every and self.workers > 1 and self.sessions == "shared"
            ),
            "--cpu-reference would replace the references that a flag, a plan or a test case "
            "gives; keep one of the two": (self.cpu_reference and self.references),
            "--time-quantization needs --quantize or --dequantize": (
                self.time_quantization and not (self.quantize or self.dequantize)
            ),
            "--tolerance and --ref-rtol set the same thing; keep one": (
                self.tolerance_percent is not None and self.ref_rtol is not None
            ),
            "with --rate, a --burst larger than --queue-size always drops requests; raise the "
            "queue size": self.rate and self.queue_size and (self.burst or 1) > self.queue_size,
        }
        for message, applies in refusals.items():
            if applies:
                raise InputError(f"{self.name}: {message}.")

    def part(self, number: int) -> "ModelPlan":
        """One of its files, as a model of its own."""
        path = Path(self.path)
        file = path.with_name(Path(self.decoders[number - 1]).name) if number else path
        return replace(self, path=str(file), decoders=()) if self.decoders else self

    def flat_out(self) -> "ModelPlan":
        """Without the pacing and the limits, which describe a soak."""
        return replace(
            self, rate=None, arrivals="constant", burst=None, queue_size=None, requirements=()
        )

    @property
    def folder_name(self) -> str:
        """The name, made safe as a file name and still unique."""
        return safe_file_name(self.name)

    @property
    def on_device(self) -> bool:
        first = self.provider.lower().partition(",")[0]
        return first.removesuffix("executionprovider") != "cpu"

    @property
    def run_tolerance(self) -> Tolerance | None:
        """None means bit for bit."""
        if self.atol is None and self.rtol is None:
            return None
        return Tolerance(self.atol or 0.0, self.rtol or 0.0)

    @property
    def default_tolerance(self) -> Tolerance:
        """Against references, for floats."""
        if self.cpu_reference:
            return CPU_REFERENCE_TOLERANCE
        return self.saved_tolerance or (TEST_CASE_TOLERANCE if self.test_case else Tolerance())

    def reference_tolerance(self, integers: bool = False) -> Tolerance:
        """Integers are often classes or positions, so only the user can loosen their check."""
        default = Tolerance() if integers else self.default_tolerance
        atol = default.atol if self.ref_atol is None else self.ref_atol
        rtol = default.rtol if self.ref_rtol is None else self.ref_rtol
        if self.tolerance_percent is not None:
            atol, rtol = self.ref_atol or 0.0, self.tolerance_percent / 100
        return Tolerance(max(atol, self.atol or 0.0), max(rtol, self.rtol or 0.0))

    @property
    def has_reference_tolerance(self) -> bool:
        return (self.ref_atol, self.ref_rtol, self.tolerance_percent) != (None, None, None)


class Stage(Struct, frozen=True):
    """One action on some models, which are given by their index in the plan."""

    action: Action
    models: tuple[int, ...]


class Replay(Struct, frozen=True):
    """The failure that a plan's first model runs again. Any other models keep it company."""

    model_sha256: str | None
    inference: int
    lacking: tuple[str, ...] = ()  # conditions that could not be set up, each with its remedy
    platform: str = ""  # the runtime and device that it failed on
    reference_needs_platform: bool = False


class Plan(Struct, frozen=True):
    models: tuple[ModelPlan, ...]
    count: int | None = None
    duration_s: float | None = None
    warmup: int = 5
    compare: bool = True  # the name of its flag; code reads it as `checks_outputs`
    seed: int = 1
    schedule: Literal["concurrent", "ordered", "interleave"] = "concurrent"
    isolate: bool = False
    fail_fast: bool = False
    strict: bool = False
    shmsize: int | None = None
    timeout_s: float = 60.0
    load_timeout_s: float = 600.0
    slowdown_fail: float = 3.0
    slowdown_warn: float = 1.5
    leak_limit: int = 2 * MB
    verbose: int = 0
    save_samples: str | None = None
    remainder_on_first: bool = False  # as dpdk-test-mldev splits a count
    replay: Replay | None = None
    audit_s: float | None = None  # the budget of a deep audit, which has no soak
    script: tuple[Stage, ...] | None = None  # replaces the stages that the schedule implies

    def __post_init__(self) -> None:
        interleaved = self.schedule == "interleave"
        wants_values = any(
            model.references or model.cpu_reference or model.run_tolerance for model in self.models
        )
        refusals = {
            "--schedule interleave runs all models on each worker, so --isolate cannot give each "
            "its own process; drop one of them": interleaved and self.isolate,
            "--schedule interleave shares its workers, so --workers and --pin must be the same "
            "for all models": interleaved and len({(m.workers, m.pin) for m in self.models}) > 1,
            "--shmsize is one arena in one process, which --isolate splits; drop one of them": (
                self.shmsize and self.isolate
            ),
            "--schedule interleave and --shmsize need all models in one process, and each "
            "--runtime has its own; use one runtime": (
                len(self.runtimes) > 1 and (interleaved or self.shmsize)
            ),
            "--shmsize sets the size of the arena that --no-arena turns off; drop one of them": (
                self.shmsize and not all(model.arena for model in self.models)
            ),
            "--schedule ordered would never reach the second model; give --count or --duration": (
                self.schedule == "ordered" and len(self.models) > 1 and not self.bounded
            ),
            "--compare 0 checks no values, so references, test cases and tolerances would be "
            "ignored; drop one or the other": not self.compare and wants_values,
            f"more than {MAX_WORKERS} workers in all; lower --workers or name fewer models": (
                self.first_worker(len(self.models)) > MAX_WORKERS
            ),
        }
        for message, applies in refusals.items():
            if applies:
                raise InputError(f"{message}.")

    @property
    def checks_outputs(self) -> bool:
        return self.compare

    @property
    def bounded(self) -> bool:
        return self.count is not None or self.duration_s is not None

    @property
    def threads_at_once(self) -> int:
        workers = [model.workers for model in self.models]
        return sum(workers) if self.schedule == "concurrent" else max(workers)

    def share(self, workers: int, worker: int) -> int:
        """A worker's part of the count."""
        each, rest = divmod(self.count or 0, workers)
        if self.remainder_on_first:
            return each + (rest if worker == 0 else 0)
        return each + (worker < rest)

    def engine_of(self, model: int) -> int:
        """An engine has the number of its first model."""
        if self.isolate:
            return model
        runtime = self.models[model].runtime
        return next(n for n, other in enumerate(self.models) if other.runtime == runtime)

    @property
    def engines(self) -> list[int]:
        return sorted(set(map(self.engine_of, range(len(self.models)))))

    @property
    def runtimes(self) -> list[str | None]:
        return list(dict.fromkeys(model.runtime for model in self.models))

    def models_in(self, engine: int) -> list[int]:
        if self.isolate:
            return [engine]
        runtime = self.models[engine].runtime
        return [n for n, model in enumerate(self.models) if model.runtime == runtime]

    def threads_beside(self, model: int) -> int:
        """The workers that run at once in this model's process, its own included."""
        together = (
            self.models_in(self.engine_of(model)) if self.schedule == "concurrent" else [model]
        )
        return sum(self.models[each].workers for each in together)

    def first_worker(self, model: int) -> int:
        """Workers are numbered through the whole plan, model by model."""
        return sum(earlier.workers for earlier in self.models[:model])

    def choosing_only(self) -> "Plan":
        return replace(
            self, audit_s=None, script=one_by_one(("choose",), tuple(range(len(self.models))))
        )

    @property
    def measures(self) -> bool:
        return any(stage.action == "run" for stage in self.stages())

    @property
    def takes_baselines(self) -> bool:
        return bool(self.audit_s) or self.measures

    def stages(self) -> tuple[Stage, ...]:
        if self.script is not None:
            return self.script
        everyone = tuple(range(len(self.models)))
        # Every model's files are checked before any stress begins.
        stages = one_by_one(("choose",), everyone)
        in_turn = self.schedule == "ordered" or self.audit_s
        for group in [(m,) for m in everyone] if in_turn else [everyone]:
            stages += one_by_one(("load", "start"), group)
            audited = tuple(m for m in group if self.models[m].audit and self.checks_outputs)
            stages += one_by_one(("audit",), audited)
            stages += () if self.audit_s else (Stage("run", group),)
            stages += one_by_one(("explain",), group) + one_by_one(("stop", "unload"), group)
            stages += () if self.audit_s else (Stage("recheck", group),)
        return stages


def one_by_one(actions: tuple[Action, ...], models: tuple[int, ...]) -> tuple[Stage, ...]:
    return tuple(Stage(action, (model,)) for model in models for action in actions)


def safe_file_name(name: str, longest: int = 48) -> str:
    safe = re.sub(r"[^\w.-]|^\.|\.$", "_", name, flags=re.ASCII)[:longest]
    return safe if safe == name else f"{safe}-{zlib.crc32(name.encode()):08x}"
