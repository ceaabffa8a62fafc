"""From a failure bundle to the plan that runs it again. A bundle names no code to load."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import get_args

import msgspec
from msgspec.structs import asdict, replace

from stress.planning import values
from stress.planning.build import REFERENCE_TOLERANCES, Draft, layered, sort_flags
from stress.planning.options import Flag
from stress.runtime.installed import may_name_a_file
from stress.schema.errors import InputError
from stress.schema.facts import Phase, platform_name
from stress.schema.plan import CPU_REFERENCE_TOLERANCE, ModelPlan, Plan, Replay, TensorFile
from stress.schema.report import Bundle, Kind
from stress.system.limits import CAN_PIN, allowed_cpus
from stress.system.sensors import describe_machine

CHANGE_BITS = ("provider", "provider_options", "device_id", "session_config", "intra_threads")
PACING = ("rate", "arrivals", "burst", "queue_size")
LONGEST_S = 60.0
EXTRA_CALLS = 1000
MOST_WORKERS = 64


def replay_plan(
    bundle: Bundle, folder: Path, model_file: str | None, flags: Sequence[Flag]
) -> Plan:
    then, failure = bundle.plan, bundle.failure
    failed = next((model for model in then.models if model.name == bundle.model), None)
    if failed is None:
        raise InputError(f"{folder}: its plan lacks the model {bundle.model!r}. Copy it again.")
    saved = failed_model(bundle, failed, folder, model_file)
    draft = Draft(saved.name, saved.path)
    typed = sort_flags(flags, [draft]) | draft.flags
    own = {key: typed.pop(key) for key in typed.keys() & set(ModelPlan.__struct_fields__)}
    model = msgspec.convert(layered(asdict(saved), own), ModelPlan)
    other_bits = any(getattr(saved, key) != getattr(model, key) for key in CHANGE_BITS)
    if other_bits and failure.kind != "reference":
        model = replace(model, references=())
    if model.has_reference_tolerance and not model.references:
        raise InputError(f"{model.name}: the bundle has no reference here. Use --atol and --rtol.")
    lacking = [*left_out_settings(failed, model)]
    company = []
    for other in bundle.company:
        if path := find_copy(folder / "company" / other.folder_name, other.path):
            company.append(companion(other, path, model, other.runtime == failed.runtime))
        else:
            lacking.append(f"the model {other.name}, which ran beside it. Put it at {other.path}.")
    if not company and bundle.cause == "concurrency" and "workers" not in own:
        model = replace(model, workers=max(2, model.workers))
    lacking += unfit_machine(bundle, model, bool(company))
    if failed.workers > model.workers and "workers" not in own and not bundle.is_its_own:
        lacking.append(f"{failed.workers} workers. Give --workers {failed.workers}.")
    if failed.pin and not model.pin and not bundle.is_its_own:
        lacking.append("the CPUs that it was pinned to. Name others with --pin.")
    if failure.phase == Phase.RECHECK.label:
        lacking.append("the many inputs that came before it. Repeat the whole run instead.")
    to_reach = failure.inference if failure.phase.endswith("inference") else 0
    if failure.phase in ("clean-up", "between calls", "loading"):
        to_reach = bundle.inferences // failed.workers
    length = {
        "count": (2 * to_reach + EXTRA_CALLS) * model.workers,
        "duration_s": LONGEST_S,
    }
    interleaved = then.schedule == "interleave" and not own.keys() & {"workers", "pin"}
    versions, is_users = bundle.environment.versions, failure.kind == "reference"
    platform = platform_name(versions, bundle.device) if "onnxruntime" in versions else ""
    plan = Plan(
        (model, *company),
        warmup=then.warmup,
        compare=then.checks_outputs,
        seed=then.seed,
        schedule="interleave" if interleaved and model.workers == failed.workers else "concurrent",
        isolate=then.isolate and bool(company),
        shmsize=then.shmsize,
        timeout_s=then.timeout_s,
        load_timeout_s=then.load_timeout_s,
        replay=Replay(
            None if failed.decoders and failure.step else bundle.model_sha256,
            to_reach,
            tuple(lacking),
            platform,
            not is_users,
        ),
    )
    return replace(plan, **({} if typed.keys() & length.keys() else length), **typed)


def failed_model(bundle: Bundle, then: ModelPlan, folder: Path, given: str | None) -> ModelPlan:
    path = find_copy(folder / "model", then.path)
    if given:
        path = (
            values.locate(given, Path()) if given.isprintable() and os.path.exists(given) else None
        )
    if not path:
        raise InputError(
            f"{given or then.path}: the model is not here, and the bundle has no copy. Give "
            f"--model FILE (sha256 {bundle.model_sha256})."
        )
    failure, inputs, expected = bundle.failure, folder / "inputs.npz", folder / "expected.npz"
    needed = {
        inputs: failure.sample is not None,
        expected: bool(failure.differences) and failure.phase != Phase.AUDIT.label,
    }
    if missing := [file for file, is_needed in needed.items() if is_needed and not file.is_file()]:
        raise InputError(f"{missing[0]}: missing from the bundle. Copy the whole folder again.")
    # In rotation, the calls that came before it then come before it again.
    samples = [inputs, *sorted(folder.glob("before/*.npz"))] if inputs.is_file() else []
    model = replace(
        harmless(then, path),
        inputs=tuple(TensorFile(str(file)) for file in samples),
        references=(TensorFile(str(expected)),)
        if expected.is_file() and bundle.plan.checks_outputs and holds_here(bundle)
        else (),
        saved_inputs=failure.kind != "nonfinite",
        twin=not failure.diagnosis,
    )
    if failure.step:  # one step of an episode, whose inputs hold all its state
        model = replace(
            model if not given else replace(model, decoders=()), steps=None, new_tokens=None
        )
        model = replace(model.part(failure.part), feedback=False)
    if not bundle.is_its_own:
        pin = then.pin if CAN_PIN and set(then.pin) <= set(allowed_cpus()) else ()
        pacing = {key: getattr(then, key) for key in PACING}
        model = replace(model, pin=pin, allow=("threshold",) if then.rate else (), **pacing)
    if bundle.intra_threads is not None:
        model = replace(model, intra_threads=bundle.intra_threads)
    if failure.kind != "reference":  # on a device, another session may round otherwise
        return replace(model, saved_tolerance=CPU_REFERENCE_TOLERANCE if then.on_device else None)
    kept = {key: getattr(then, key) for key in ("dequantize", *REFERENCE_TOLERANCES)}
    return replace(model, saved_tolerance=then.default_tolerance, **kept)


def companion(then: ModelPlan, path: str, failed: ModelPlan, shared_runtime: bool) -> ModelPlan:
    """A model that only has to work as it did. Its own findings are not what is asked."""
    has_files = all(os.path.exists(file.path) for file in then.inputs)
    keys = ["shapes", "dims", "dim_ranges", "ranges", "constants", "batch"]
    keys += ["quantize", "new_inputs", "prompt_tokens", "sample_rate", *PACING]
    return replace(
        harmless(then, path),
        inputs=then.inputs if has_files else (),
        runtime=failed.runtime if shared_runtime else None,
        custom_ops=failed.custom_ops,
        provider_library=failed.provider_library if then.provider_library else None,
        allow=tuple(kind for kind in get_args(Kind) if kind not in ("crash", "hang")),
        **{key: getattr(then, key) for key in keys},
    )


def harmless(then: ModelPlan, path: str) -> ModelPlan:
    """How the model was run, without any setting that could load or write a file."""

    def kept(settings: dict[str, str]) -> dict[str, str]:
        return {key: value for key, value in settings.items() if not may_name_a_file(key, value)}

    same = ["atol", "rtol", "provider", "device_id", "optimization", "deterministic"]
    same += ["intra_threads", "sessions", "reload_every", "reload_from"]
    same += ["arena", "memory_patterns", "spinning"]
    same += ["decoders", "config", "feedback", "steps", "new_tokens"]
    return ModelPlan(
        then.name,
        path,
        audit=False,
        provider_options=kept(then.provider_options),
        session_config=kept(then.session_config),
        workers=min(MOST_WORKERS, then.workers),
        shared_names=then.shared_names,
        **{key: getattr(then, key) for key in same},
    )


def find_copy(folder: Path, original: str) -> str | None:
    files = (folder / Path(original.replace("\\", "/")).name, Path(original))
    return next((str(file.absolute()) for file in files if os.path.isfile(file)), None)


def left_out_settings(then: ModelPlan, model: ModelPlan) -> Iterator[str]:
    for field, flag in (
        ("provider_options", "--provider-option"),
        ("session_config", "--session-config"),
    ):
        for key in sorted(getattr(then, field).keys() - getattr(model, field).keys()):
            yield f"the setting {key}, which may name a file. If you trust it, give it with {flag}."


def unfit_machine(bundle: Bundle, model: ModelPlan, has_company: bool) -> Iterator[str]:
    cpus, cpu = model.pin or allowed_cpus(), bundle.failure.cpu
    if bundle.cause == "core" and (len(cpus) < 2 or cpu not in (None, *cpus)):
        yield f"CPU {cpu} and another to compare it with. Let it use both."
    if bundle.cause == "concurrency" and model.workers < 2 and not has_company:
        yield "a second call at the same time. Give --workers 2."
    elif bundle.cause == "concurrency" and len(cpus) < 2 <= bundle.environment.cpus:
        yield "a second CPU for calls at the same time. Let it use two."


def holds_here(bundle: Bundle) -> bool:
    """Whether this CPU should give the saved output. The engine asks the same of its runtime."""
    if bundle.failure.kind == "reference":
        return True
    same_cpu = describe_machine().cpu == bundle.environment.cpu
    # With these, the side that was taken for right may be the wrong one.
    trusted = bundle.cause not in (
        "core",
        "nondeterministic",
        "first-run",
        "threads",
        "unset-memory",
    )
    return bundle.failure.kind == "mismatch" and trusted and same_cpu


def find_bundle(path: Path) -> Path:
    folder = path.parent if path.is_file() else path
    if (folder / "failure.json").is_file():
        return folder.absolute()
    inside = sorted([*folder.glob("failures/*/failure.json"), *folder.glob("*/failure.json")])
    if len(inside) == 1:
        return inside[0].parent.absolute()
    remedy = (
        f"Name one, such as {inside[0].parent}." if inside else "Name a folder under failures/."
    )
    raise InputError(f"{path}: not a failure bundle. {remedy}")
