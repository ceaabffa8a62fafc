"""What is kept of a model's samples and baselines: in files, and for the report."""

from pathlib import Path
from statistics import median

from stress.engine.sessions import Sessions
from stress.runtime.devices import describe_device
from stress.schema.facts import SessionInfo
from stress.schema.plan import Plan
from stress.storage.baselines import save_baselines
from stress.storage.recordings import save_samples
from stress.tensors.differences import digest
from stress.tensors.types import Values
from stress.workload.checker import Checker, without
from stress.workload.episodes import Workload
from stress.workload.weaknesses import weaknesses


def record_for_hosts(plan: Plan, workload: Workload) -> None:
    if plan.save_samples:
        inputs = [step.inputs for step in workload.steps]
        save_samples(
            Path(plan.save_samples, workload.source.model.folder_name),
            inputs,
            [step.reference for step in workload.steps],
        )


def record_baselines(plan: Plan, run_folder: Path | None, checker: Checker) -> None:
    name, baselines = checker.model.folder_name, checked_baselines(plan, checker)
    if plan.save_samples:
        inputs = [step.inputs for step in checker.workload.steps]
        steady = [without(baseline, checker.workload.noisy_outputs) for baseline in baselines]
        save_samples(Path(plan.save_samples, name), inputs, steady)
    if run_folder:
        save_baselines(run_folder / "baselines" / name, baselines)


def session_info(
    plan: Plan, sessions: Sessions, checker: Checker, solo_ms: list[float]
) -> SessionInfo:
    checks = plan.checks_outputs
    return SessionInfo(
        provider=sessions.settings.provider,
        nodes_by_provider=sessions.of(0).nodes_by_provider(),
        intra_threads=sessions.settings.intra_threads,
        sessions=len(sessions),
        deterministic=checker.model.deterministic,
        load_ms=sessions.load_ms,
        solo_ms=median(solo_ms),
        fixed_noise=checker.workload.content is not None,
        uneven=max(solo_ms) > 1.5 * min(solo_ms) + 0.02,
        device=describe_device(checker.model, sessions.settings.provider),
        device_buffers=bool(sessions.of(0).device and checker.workload.bindable),
        preallocated=checker.workload.bindable and not checker.excused,
        excused=tuple(sorted(checker.excused)),
        weaknesses=tuple(weaknesses(checker)) if checks else (),
        baseline_sha256=digest(checked_baselines(plan, checker)) if checks else "",
    )


def checked_baselines(plan: Plan, checker: Checker) -> list[Values]:
    steps = checker.workload.steps if plan.checks_outputs else []
    return [checker.checked_part(step.baseline) for step in steps]
