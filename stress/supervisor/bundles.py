"""Complete failure bundles: add what it takes to run the failure again somewhere else."""

import shutil
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from stress.beacons import Phase
from stress.errors import InputError
from stress.facts import Failure, ModelInfo
from stress.results import SCHEMA, Bundle
from stress.supervisor.account import Account
from stress.supervisor.folder import RunFolder
from stress.supervisor.ledger import Ledger
from stress.units import MB
from stress.verdict.causes import explain

COPIED_MODEL_LIMIT = 32 * MB


def write_bundle(folder: RunFolder, ledger: Ledger, account: Account, failure: Failure) -> None:
    if not failure.bundle:
        return
    cause, evidence = explain(account.evidence)[:2] if failure.kind == "mismatch" else (None, "")
    bundle = Bundle(
        SCHEMA,
        account.plan.name,
        failure,
        cause,
        evidence,
        copy_model(Path(account.plan.path), account.info, folder.path / failure.bundle),
        account.info.sha256 if account.info else None,
        account.session.intra_threads if account.session else None,
        ledger.plan.seed,
        ledger.environment,
        ledger.plan,
    )
    folder.write(f"{failure.bundle}/failure.json", msgspec.json.format(msgspec.json.encode(bundle)))


def copy_model(model: Path, info: ModelInfo | None, bundle: Path) -> str | None:
    with suppress(OSError):
        if (info.size if info else model.stat().st_size) > COPIED_MODEL_LIMIT:
            return None
        for name in (model.name, *(info.external_data if info else ())):
            if not (copy := bundle / "model" / name).exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(model.parent / name, copy)
        return f"model/{model.name}"
    return None


def with_inputs(folder: RunFolder, ledger: Ledger, account: Account, failure: Failure) -> Failure:
    """Give a crash or hang a bundle, building again the inputs that the engine held."""
    from stress.samples.source import SampleSource, fresh_origin
    from stress.tensors.formats import write_npz

    failure = replace(failure, bundle=f"failures/{account.plan.folder_name}-{failure.kind}")
    origin = account.trying if failure.phase == Phase.CHOOSING_SAMPLES.label else None
    if failure.sample is not None:
        origin = account.origins[failure.sample]
        if not ledger.plan.compare and failure.phase != Phase.BASELINE.label:
            call = failure.inference * (-1 if failure.phase == Phase.WARM_UP.label else 1)
            origin = fresh_origin(origin, failure.worker, account.plan.workers, call)
    if origin and account.info:
        with suppress(InputError, OSError):  # the user's files may be gone by now
            inputs = SampleSource(account.plan, account.info, ledger.plan.seed).build(origin)
            write_npz(folder.path / f"{failure.bundle}/inputs.npz", inputs)
    write_bundle(folder, ledger, account, failure)
    return failure
