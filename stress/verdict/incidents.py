"""Word crashes, hangs and other incidents as findings."""

from msgspec.structs import replace

from stress.schema.facts import Failure, Phase
from stress.schema.incidents import (
    Crash,
    GpuMemoryErrors,
    GpuThrottled,
    Hang,
    HangAtExit,
    HostLost,
    Incident,
    LateReturn,
    RejectedAgain,
    SharedMachine,
    Silence,
    UncomparedHosts,
    UnprovenHosts,
)
from stress.schema.report import Finding
from stress.verdict.failures import when
from stress.verdict.standing import not_judged

GUESSED = "The bundle has the input. If the model was never meant to take it, give --input."
TRACES = {
    "thread": "The signal came from this model's thread.",
    "only caller": "No other model was running in the process.",
    "only model": "It was between calls, in a process of its own.",
    None: "Nothing shows which model it was.",
}


def finding_for(incident: Incident, time_s: float) -> Finding:
    return replace(untimed(incident), time_s=time_s)


def untimed(incident: Incident) -> Finding:
    match incident:
        case Crash():
            return crash(incident)
        case Hang(model, failure, seconds, limit_flag):
            message = f"{when(failure)} had not returned after {seconds:.1f} s"
            advice = GUESSED if on_a_guess(failure) else f"If it is only slow, raise {limit_flag}."
            return Finding("hang", "fail", model, message, next_step=advice, failure=failure)
        case LateReturn(model, seconds):
            message = f"an inference returned only after {seconds:.3g} s"
            advice = "If it is only slow, raise --timeout."
            return Finding("hang", "fail", model, message, next_step=advice)
        case Silence(model, seconds, limit_flag):
            message = f"the models' process made no progress for {seconds:.1f} s, between calls"
            advice = f"Look for what stopped or blocked it. If it is only slow, raise {limit_flag}."
            return Finding("hang", "fail", model, message, next_step=advice)
        case HangAtExit():
            message = "the models' process did not exit after they were unloaded"
            return Finding("hang", "fail", None, message)
        case RejectedAgain(model, reason):
            return Finding("error", "fail", model, reason)
        case GpuThrottled(gpu, reason):
            message = f"GPU {gpu} was throttled by {reason}"
            advice = "Check its cooling and power supply."
            return Finding("slowdown", "warn", None, message, next_step=advice)
        case GpuMemoryErrors():
            return gpu_memory_errors(incident)
        case HostLost(host, reason):
            message = f"host {host} dropped out: {reason}"
            advice = "Its figures end here, and its work was not run elsewhere. Check its logs."
            return Finding("crash", "fail", None, message, next_step=advice, host=host)
        case SharedMachine(hosts):
            message = f"{len(hosts)} hosts share one machine, and compete for it: "
            message += ", ".join(hosts[:8])
            advice = "Start one Dask worker on each machine."
            return Finding("weak-check", "warn", None, message, next_step=advice)
        case UncomparedHosts(models):
            message = f"the hosts' baselines for {', '.join(models)} differ and did not come back"
            return not_judged(None, message, "Free some disk space on each host, and run again.")
        case UnprovenHosts(models):
            message = (
                f"the hosts' baselines for {', '.join(models)} are far apart, and agree only by a "
                "tolerance that would accept zeros too"
            )
            return not_judged(None, message, "Lower --atol and --rtol.")


def crash(incident: Crash) -> Finding:
    failure = incident.failure
    how = f"was killed by {failure.signal}" if failure.signal else f"exited with {incident.ending}"
    if incident.out_of_memory:
        how += " for lack of memory"
    advice = ""
    if incident.trace is None:
        how += f" while running {', '.join(incident.suspects)}"
        advice = "Run with --isolate."
    elif incident.trace != "only model":
        how += f" during {when(failure)}"
        advice = GUESSED if on_a_guess(failure) else "Replay it under a native debugger."
    if incident.out_of_memory:
        advice = "Use smaller shapes or fewer models, or look for a leak."
    message, evidence = f"the models' process {how}", TRACES[incident.trace]
    return Finding(
        "crash", "fail", incident.model, message, None, evidence, advice, failure=failure
    )


def gpu_memory_errors(errors: GpuMemoryErrors) -> Finding:
    word = "corrected" if errors.corrected else "uncorrected"
    return Finding(
        "error",
        "fail" if errors.in_use and not errors.corrected else "warn",
        None,
        f"GPU {errors.gpu} had {errors.count} {word} ECC errors during the run",
        next_step="Test the card's memory, or replace it.",
        count=errors.count,
    )


def on_a_guess(failure: Failure) -> bool:
    return failure.phase == Phase.CHOOSING_SAMPLES.label
