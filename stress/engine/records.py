"""What is kept of a model's samples and baselines: in files, and for the report."""

from itertools import takewhile
from pathlib import Path
from statistics import median

from msgspec.structs import replace

from stress.engine.sessions import Sessions
from stress.runtime.devices import describe_device
from stress.samples.decoding import Decoder
from stress.schema.facts import Decoded, SessionInfo
from stress.schema.plan import Plan
from stress.storage.baselines import save_baselines
from stress.storage.recordings import save_samples
from stress.tensors.differences import digest, size_of
from stress.tensors.text import load_tokenizer
from stress.tensors.types import Values
from stress.workload.baselines import BaselineTaker
from stress.workload.checker import Checker
from stress.workload.episode_baselines import EpisodeBaselineTaker
from stress.workload.episodes import Workload, without
from stress.workload.weaknesses import weaknesses


def record_for_hosts(plan: Plan, workload: Workload) -> None:
    if plan.save_samples:
        save_samples(
            Path(plan.save_samples, workload.source.model.folder_name),
            [episode.sample for episode in workload.episodes],
            [episode.reference for episode in workload.episodes],
        )


def record_baselines(
    plan: Plan, run_folder: Path | None, checker: Checker, records: list[Values]
) -> None:
    name, baselines = checker.model.folder_name, list(map(checker.checked_part, records))
    if plan.save_samples:
        inputs = [episode.sample for episode in checker.workload.episodes]
        steady = [without(baseline, checker.workload.noisy_outputs) for baseline in baselines]
        save_samples(Path(plan.save_samples, name), inputs, steady)
    if run_folder:
        save_baselines(run_folder / "baselines" / name, baselines)


def session_info(
    sessions: Sessions, checker: Checker, taker: BaselineTaker, records: list[Values]
) -> SessionInfo:
    """There are no `records` where outputs are not checked."""
    solo_ms, workload = taker.solo_times_ms(), checker.workload
    info = SessionInfo(
        provider=sessions.settings.provider,
        nodes_by_provider=sessions.of(0).nodes_by_provider(),
        intra_threads=sessions.settings.intra_threads,
        sessions=len(sessions),
        deterministic=checker.model.deterministic,
        load_ms=sessions.load_ms,
        solo_ms=median(solo_ms),
        slowest_ms=max(solo_ms),
        fixed_noise=workload.content is not None,
        uneven=max(solo_ms) > 1.5 * min(solo_ms) + 0.02,
        device=describe_device(checker.model, sessions.settings.provider),
        device_buffers=bool(sessions.of(0).device and workload.bindable),
        preallocated=workload.bindable and not checker.excused,
        excused=tuple(sorted(checker.excused)),
        weaknesses=tuple(weaknesses(checker, records)) if records else (),
        baseline_sha256=digest(map(checker.checked_part, records)) if records else "",
    )
    if not isinstance(taker, EpisodeBaselineTaker):
        return info
    decoder = workload.stepper
    return replace(
        info,
        episode_ms=sum(solo_ms) / len(workload.episodes),
        episode_bytes=taker.kept_bytes,
        decoded=decoded(decoder, workload, taker.memory) if isinstance(decoder, Decoder) else None,
    )


def decoded(decoder: Decoder, workload: Workload, memory: dict[int, int]) -> Decoded:
    model, first = workload.source.model, workload.episodes[0]
    prompts = decoder.prompt(first.sample)
    prompt_ids, token_ids = (
        prompts[0].tolist(),
        decoder.tokens([s.baseline for s in first.steps])[0].tolist(),
    )
    prompt = text = None
    if model.tokenizer:
        decode = load_tokenizer(model.tokenizer).decode
        prompt = decode(prompt_ids)
        whole = decode(
            [*prompt_ids, *takewhile(lambda n: n not in model.config.end_ids, token_ids)]
        )
        text = whole.removeprefix(prompt)
    caches: dict[int, int] = {}
    for step in workload.steps:
        state = {into: step.inputs.get(into) for into in decoder.roles.empty}
        made = {into: step.baseline.get(output) for output, into in decoder.wiring.pairs.items()}
        size = sum(max(size_of({n: v}), size_of({n: made.get(n)})) for n, v in state.items())
        caches[step.shape_class] = max(size, caches.get(step.shape_class, 0))
    return Decoded(tuple(prompt_ids), tuple(token_ids), prompt, text, len(prompts), caches, memory)
