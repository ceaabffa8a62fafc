"""What an engine learns about a model and its failures. Plain data, kept in reports and bundles."""

import math
from collections.abc import Iterable
from enum import IntEnum
from typing import Literal

from msgspec import Struct

from stress.schema.audits import AuditCause, Diagnosis
from stress.schema.plan import Scaling, Shape

Dim = int | str | None  # fixed, dynamic with a name, or dynamic without one
# New inputs are drawn in batches. The one at `place` in `batch` has the sample number
# FIRST_NEW + batch * BATCH_PLACES + place, and anchors count from 0.
FIRST_NEW, BATCH_PLACES = 10**9, 1000
# A session that changes its answer within this many calls is taken to be right afterwards.
EARLY_CALLS = 48
ROUNDINGS_BETWEEN_BUILDS = 3  # of one model for one device, which may use reduced precision
FailureKind = Literal["mismatch", "reference", "incorrect", "nonfinite", "error", "crash", "hang"]


class Phase(IntEnum):
    IDLE = 0
    LOADING = 1
    CHOOSING_SAMPLES = 2
    BASELINE = 4
    WARM_UP = 5
    INFERENCE = 6
    TRIAGE = 7
    CLEAN_UP = 8
    EXTRA_INFERENCE = 9  # unmeasured, to see whether a trend goes on
    AUDIT = 10
    RECHECK = 11

    @property
    def label(self) -> str:
        return self.name.lower().replace("_up", "-up").replace("_", " ")


class TensorSpec(Struct, frozen=True, omit_defaults=True):
    """An input or output. `dtype` and `shape` are those of the tensors inside any containers."""

    name: str
    dtype: str
    shape: tuple[Dim, ...] | None  # None: unknown rank
    containers: tuple[str, ...] = ()  # "optional", "sequence" or "map", outermost first
    key_dtype: str | None = None
    own_scaling: Scaling | None = None  # from the model's quantize and dequantize nodes
    scaling: Scaling | None = None  # set when this tensor's files hold float32


class Fill(Struct, frozen=True, omit_defaults=True):
    """How one input of a sample is made."""

    name: str
    shape: Shape
    kind: Literal["normal", "uniform", "constant", "positions", "choice", "file"]
    low: int | float = 0
    high: int | float = 0
    values: tuple[int | float | str, ...] = ()
    reason: str = ""


def varies(fill: Fill) -> bool:
    return fill.kind in ("normal", "uniform", "choice")


Recipe = tuple[Fill, ...]


class Origin(Struct, frozen=True):
    """Enough to build a sample again, so that a crash does not take its inputs with it."""

    recipe: Recipe
    draw: int
    file_sample: int | None = None
    twin: int = 0  # above 0: which alteration was applied to the file's values


class Wiring(Struct, frozen=True):
    """How the calls of an episode feed each other."""

    pairs: dict[str, str]  # from an output to an input of the next step
    sample_inputs: tuple[TensorSpec, ...]  # what an episode starts from
    steps: int  # the most in one episode
    decodes: bool = False  # each step picks a token; otherwise it takes the next chunk of a stream
    has_encoder: bool = False  # as its first step

    @property
    def streamed(self) -> dict[str, int]:
        """The inputs that a sample may hold one value of for each step, with their own ranks."""
        return {
            spec.name: len(spec.shape)
            for spec in self.sample_inputs
            if spec.shape is not None
            and not (self.decodes or spec.containers or spec.name in self.pairs.values())
        }


class ModelInfo(Struct, frozen=True):
    sha256: str
    size: int
    external_data: tuple[str, ...]  # the other files that it needs: weights and decoders
    opsets: dict[str, int]
    nodes: int
    random_operators: tuple[str, ...]
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    wiring: Wiring | None = None

    @property
    def sample_inputs(self) -> tuple[TensorSpec, ...]:
        return self.wiring.sample_inputs if self.wiring else self.inputs


class SampleInfo(Struct, frozen=True):
    count: int
    from_files: int
    twins: int
    references: int
    unreferenced: tuple[str, ...]  # outputs that the references leave out
    recipes: tuple[Recipe, ...]
    output_shapes: tuple[Shape | None, ...]  # for the first sample; null for a container
    sha256: str
    distinct: int = 0  # of these anchors
    has_new_inputs: bool = False
    shape_labels: tuple[str, ...] = ()  # where latency is also given by shape or size
    conversions: tuple[str, ...] = ()  # what was done to pictures, sound and text


class Device(Struct, frozen=True):
    name: str
    driver: str
    bus_id: str = ""  # its PCI address, where that is known

    def __str__(self) -> str:
        return f"{self.name}, driver {self.driver}" if self.driver else self.name


class Decoded(Struct, frozen=True):
    """The first anchor of a language model, and what its contexts take."""

    prompt_ids: tuple[int, ...]
    token_ids: tuple[int, ...]
    prompt: str | None  # these two need a tokenizer
    text: str | None
    batch: int
    # For each of the shape labels, at its longest context: the cache, and the whole process.
    cache_bytes: dict[int, int]
    memory_bytes: dict[int, int]


class SessionInfo(Struct, frozen=True):
    provider: str
    nodes_by_provider: dict[str, int]
    intra_threads: int  # 0: the runtime's default
    sessions: int
    deterministic: bool
    load_ms: float
    solo_ms: float
    preallocated: bool
    excused: tuple[str, ...]  # random outputs, checked for type, rank and finite values only
    weaknesses: tuple[tuple[str, str], ...]  # each with its remedy
    baseline_sha256: str
    fixed_noise: bool = False  # its random operators were replaced, so that outputs repeat
    uneven: bool = False  # its samples differ much in how long they take
    device: Device | None = None
    device_buffers: bool = False  # inputs, outputs and poison were copied to the device's memory
    slowest_ms: float = 0.0  # of its samples' calls
    episode_ms: float = 0.0  # these two are 0 for a model with no episodes
    episode_bytes: int = 0  # what a worker holds by the end of one
    decoded: Decoded | None = None


class Element(Struct, frozen=True):
    index: Shape
    expected: str
    actual: str
    differing_bits: str


class Difference(Struct, frozen=True):
    """How one output departs from what was expected."""

    output: str
    summary: str
    differing: int = 0
    size: int = 0
    elements: tuple[Element, ...] = ()  # the first few
    # The least of each that passes by itself; None when no value would.
    atol_needed: float | None = None
    rtol_needed: float | None = None
    worst: Element | None = None
    # The largest gap, where 1 is about the most that rounding in another order makes it.
    roundings: float | None = None
    is_input: bool = False  # `output` names an input that a call overwrote


class Failure(Struct, frozen=True, omit_defaults=True):
    """One call that went wrong."""

    kind: FailureKind
    phase: str
    inference: int  # counted from 1 within its phase and worker
    worker: int
    sample: int | None
    time: str
    cpu: int | None = None
    text: str = ""  # the runtime's error message
    differences: tuple[Difference, ...] = ()
    signal: str | None = None
    stack: str = ""
    log: tuple[str, ...] = ()
    bundle: str | None = None  # relative to the run folder
    invalid: bool = False  # a plain CPU session does the same with this new input
    diagnosis: Diagnosis | None = None  # from an audit
    step: str = ""  # where in its episode, in words. The bundle's inputs are then that step's
    part: int = 0  # which of the model's files took the step
    cure: tuple[AuditCause, str | None] | None = None  # of a cache's audit: its cause and flags


class Repeats(Struct, frozen=True):
    """What came of running one sample again and again under one condition."""

    runs: int = 0
    wrong: int = 0
    distinct: int = 0
    first_wrong: bool = False
    last: int = 0  # the last result's number: 0 is the baseline, and equal results have one
    settled_after: int = 0  # runs, from which on every result was the last


class Evidence(Struct, frozen=True):
    """What triage saw. What it did not get to keeps its default."""

    mismatches: int = 0
    calls: int = 0
    on_first_call: int = 0  # mismatches on a session's very first call
    in_throwaway: bool = False  # the first mismatch was among the process's first calls
    found_after_reload: bool = False  # of the session that gave the wrong answer
    differs_from_fresh: bool = False  # in the recheck after the run
    overwrote: bool = False
    unwritten: bool = False
    holds_sample: int | None = None  # the wrong values are this other sample's baseline
    retry_right: bool | None = None
    reloaded: bool = False  # the failing session was gone before the workers ended
    had_company: bool = False
    random_operator: bool = False  # the wrong output depends on one
    sessions: int = 1
    alone: Repeats = Repeats()
    fresh: Repeats = Repeats()
    on_its_thread: Repeats = Repeats()  # alone, on the worker's own thread
    one_thread: Repeats = Repeats()  # in a fresh session with one thread, if it had more
    follows_unset_memory: bool = False
    history: tuple[int, int] | None = None  # two samples after which it gives two results
    cpu_answers: dict[int, tuple[int, ...]] = {}  # per CPU, its results; equal numbers are equal
    atol_needed: float | None = 0.0
    rtol_needed: float | None = 0.0
    roundings: float | None = 0.0
    on_device: bool = False


def settles_early(seen: Evidence) -> bool:
    """Whether a fresh session's first calls differ from what it and the old one settle on."""
    alone, fresh = seen.alone, seen.fresh
    is_steady = alone.distinct == 1 and fresh.last == alone.last and fresh.distinct == 2
    return is_steady and 0 < fresh.settled_after <= min(EARLY_CALLS, fresh.runs - 1)


def largest(needs: Iterable[float | None]) -> float | None:
    """The tolerance that covers all these needs; None if one cannot be covered."""
    most = 0.0
    for need in needs:
        if need is None:
            return None
        most = max(most, need)
    return most


def furthest(found: Iterable[Difference]) -> Difference:
    return max(found, key=lambda one: math.inf if one.atol_needed is None else one.atol_needed)


def sample_name(sample: int | None) -> str:
    is_new = sample is not None and sample >= FIRST_NEW
    return f"new input {(sample or 0) - FIRST_NEW}" if is_new else f"sample {sample}"


def runtime_name(versions: dict[str, str]) -> str:
    return f"{versions.get('build', 'onnxruntime')} {versions.get('onnxruntime')}"


def platform_name(versions: dict[str, str], device: Device | None) -> str:
    """All that a model runs on, but the CPU. Where this is equal, so should its answers be."""
    return runtime_name(versions) + (f" on {device}" if device else "")


def is_rounding_of_a_build(found: Iterable[Difference]) -> bool:
    roundings = largest(each.roundings for each in found)
    return roundings is not None and roundings <= ROUNDINGS_BETWEEN_BUILDS
