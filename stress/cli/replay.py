"""`modelstress replay`: run a saved failure again. A bundle is data, and names no code to load."""

from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec.structs import asdict, replace

from stress.cli.console import show
from stress.cli.execute import Viewer
from stress.cli.parser import Parser
from stress.cli.run import add_output_options, run_plan
from stress.planning import values
from stress.planning.build import Draft, layered, sort_flags
from stress.runtime.installed import installed_version, may_name_a_file
from stress.schema.errors import InputError
from stress.schema.plan import ModelPlan, Plan, Replay, TensorFile
from stress.schema.report import Bundle
from stress.storage.formats import read_stored
from stress.system.sensors import describe_machine
from stress.verdict.failures import when

DESCRIPTION = """\
Run a saved failure's input again, up to well past the call that failed, or for a minute;
-c and -d replace both limits, and the other options the saved settings.
PATH is a folder under a run's failures/. Exits 1 if it fails again."""
OPTIONS = ["count", "duration", "timeout", "load_timeout", "workers", "pin", "intra_threads"]
OPTIONS += ["custom_ops", "provider", "provider_option", "provider_library", "device_id"]
OPTIONS += ["session_config", "atol", "rtol", "ref_atol", "ref_rtol", "verbose"]
CHANGE_BITS = ("provider", "provider_options", "device_id", "session_config", "intra_threads")
LONGEST_S = 60.0
EXTRA_CALLS = 1000
MOST_WORKERS = 64


def main(arguments: Sequence[str], dashboard: Viewer) -> int:
    parser = Parser("replay", "PATH [options]", DESCRIPTION)
    parser.add_argument("path", metavar="PATH", help="a failure bundle, or its failure.json")
    parser.add_argument("--model", metavar="FILE", help="the model, if the bundle has no copy")
    parser.add_options(OPTIONS)
    add_output_options(parser)
    args = parser.read(arguments)
    folder = find_bundle(Path(args.path))
    bundle = read_stored(folder / "failure.json", Bundle)
    saved = model_of(bundle, folder, args.model)
    typed = sort_flags(args.flags, [Draft(saved.name, saved.path)])
    own = layered(
        asdict(saved), {k: typed.pop(k) for k in typed.keys() & set(ModelPlan.__struct_fields__)}
    )
    model = msgspec.convert(own, ModelPlan)
    if bundle.failure.kind != "reference" and any(
        getattr(saved, k) != getattr(model, k) for k in CHANGE_BITS
    ):
        model = replace(model, references=())
    then, failure = bundle.plan, bundle.failure
    length = {
        "count": (2 * failure.inference + EXTRA_CALLS) * model.workers,
        "duration_s": LONGEST_S,
    }
    if typed.keys() & length.keys():
        length = {}
    plan = Plan(
        (model,),
        warmup=then.warmup,
        compare=then.checks_outputs,
        seed=then.seed,
        shmsize=then.shmsize,
        timeout_s=then.timeout_s,
        load_timeout_s=then.load_timeout_s,
        replay=Replay(
            bundle.model_sha256, failure.inference if failure.phase == "inference" else 0
        ),
    )
    show(f"Replaying {failure.kind} in {bundle.model}, seen at {when(failure)} on {failure.time}.")
    try:
        return run_plan(replace(plan, **length, **typed), args, dashboard)
    except InputError as error:
        used = [name for each in then.models if each.name == model.name for name in each.custom_ops]
        if used and not model.custom_ops:
            raise InputError(f"{error} The run that failed used {', '.join(used)}.") from None
        raise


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


def model_of(bundle: Bundle, folder: Path, given: str | None) -> ModelPlan:
    then = next((model for model in bundle.plan.models if model.name == bundle.model), None)
    if then is None:
        raise InputError(f"{folder}: its plan lacks the model {bundle.model!r}. Copy it again.")
    copy = folder / "model" / Path(bundle.model_file or then.path).name
    try:
        path = values.existing(given or str(copy if copy.is_file() else then.path), Path())
    except ValueError:
        raise InputError(
            f"{given or then.path}: the model is not here, and the bundle has no copy. Give "
            f"--model FILE (sha256 {bundle.model_sha256})."
        ) from None
    inputs, expected = folder / "inputs.npz", folder / "expected.npz"
    needed = {inputs: bundle.failure.sample is not None, expected: bool(bundle.failure.differences)}
    if missing := [file for file, is_needed in needed.items() if is_needed and not file.is_file()]:
        raise InputError(f"{missing[0]}: missing from the bundle. Copy the whole folder again.")
    has_reference = expected.is_file() and holds_here(bundle)
    was_reference = bundle.failure.kind == "reference"
    tolerance = then.reference_tolerance
    return ModelPlan(
        then.name,
        path,
        inputs=(TensorFile(str(inputs)),) if inputs.is_file() else (),
        references=(TensorFile(str(expected)),) if has_reference else (),
        dequantize=then.dequantize if was_reference else {},
        atol=then.atol,
        rtol=then.rtol,
        ref_atol=tolerance.atol if was_reference else None,
        ref_rtol=tolerance.rtol if was_reference else None,
        provider=then.provider,
        provider_options=harmless(then.provider_options, "--provider-option"),
        device_id=then.device_id,
        optimization=then.optimization,
        session_config=harmless(then.session_config, "--session-config"),
        deterministic=then.deterministic,
        intra_threads=bundle.intra_threads
        if bundle.intra_threads is not None
        else then.intra_threads,
        workers=min(MOST_WORKERS, max(then.workers, 1 + (bundle.cause == "concurrency"))),
        sessions=then.sessions,
        reload_every=then.reload_every,
    )


def holds_here(bundle: Bundle) -> bool:
    """Whether this machine should give the saved output. Another CPU may round otherwise."""
    if bundle.failure.kind == "reference":
        return True
    same_cpu = describe_machine().cpu == bundle.environment.cpu
    same_runtime = installed_version() == bundle.environment.versions.get("onnxruntime")
    trusted = bundle.cause not in ("core", "nondeterministic")
    return bundle.failure.kind == "mismatch" and trusted and same_cpu and same_runtime


def harmless(settings: dict[str, str], flag: str) -> dict[str, str]:
    kept = {key: value for key, value in settings.items() if not may_name_a_file(key, value)}
    for key in settings.keys() - kept.keys():
        show(f"Left out {key}, which may name a file. If you trust it, give it with {flag}.")
    return kept
