"""Keep what leaks and slowdowns are judged on, through one run stage. `RunState` owns it."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from stress.schema.messages import Interval
from stress.schema.plan import ModelPlan, Plan
from stress.schema.report import Environment, Finding, ModelReport, Usage
from stress.schema.series import LowPoints
from stress.schema.units import GB
from stress.supervisor.drifts import calls_for_drifts, drifts_for
from stress.verdict.drift import FEWEST_WINDOWS
from stress.verdict.leaks import (
    FEWEST_CALLS,
    LEAK_S,
    RESOURCES,
    History,
    Leak,
    held_by_episodes,
    leaks,
)
from stress.verdict.slowdowns import slowdown
from stress.verdict.standing import provisional

SHORTEST_RUN_ON_S, CONFIRMING_RUN_ON_S, LONGEST_RUN_ON_S = 1.0, 4.0, 10.0
JUDGE_EVERY_S = 1.0


class EngineHistory:
    def __init__(self, models: Sequence[ModelPlan], episode_bytes: int) -> None:
        self.episode_bytes = episode_bytes
        self.models = tuple(model.name for model in models)
        self.workers = sum(model.workers for model in models)
        self.amounts: dict[str, LowPoints] = defaultdict(LowPoints)
        self.inferences, self.reloads = LowPoints(), LowPoints()
        self.inference_count = self.reload_count = 0
        self.busy_s = self.t = 0.0
        self.was_busy = self.runaway = False
        self.allocated = 0.0
        self.memory_cap = math.inf
        self.current: dict[str, Leak] = {}
        self.is_judged = True
        # A leak stops when its model does, so it is kept as it stood then.
        self.kept: dict[str, Leak] = {}

    def add(self, usage: Usage, t: float) -> None:
        self.busy_s += t - self.t if self.was_busy else 0.001
        self.t, self.was_busy, self.is_judged = t, True, False
        for name in RESOURCES:
            if (amount := getattr(usage, name)) is not None:
                self.amounts[name].add(self.busy_s, amount)
        self.inferences.add(self.busy_s, self.inference_count)
        self.reloads.add(self.busy_s, self.reload_count)
        self.allocated = usage.allocated_bytes or 0
        self.runaway |= self.allocated > self.memory_cap

    def judge(self, plan: Plan) -> None:
        if not self.is_judged:
            amounts = {name: series.points for name, series in self.amounts.items()}
            counts = self.inferences.points, self.reloads.points
            history = History(
                self.models,
                self.workers,
                amounts,
                *counts,
                self.t,
                self.runaway,
                self.episode_bytes,
            )
            self.current, self.is_judged = leaks(history, plan), True

    def keep(self, plan: Plan) -> None:
        self.judge(plan)
        for name, leak in self.current.items():
            known = self.kept.get(name)
            if not known or (leak.is_lasting, leak.is_growth) >= (
                known.is_lasting,
                known.is_growth,
            ):
                self.kept[name] = leak


class Trends:
    def __init__(self, plan: Plan, machine: Environment, models: dict[int, ModelReport]) -> None:
        self.plan, self.machine = plan, machine
        self.drifts = {n: drifts_for(plan, plan.models[n], model) for n, model in models.items()}
        held: dict[int, list[ModelPlan]] = defaultdict(list)
        episodes = Counter[int]()
        for index, model in models.items():
            held[plan.engine_of(index)].append(plan.models[index])
            episodes[plan.engine_of(index)] += held_by_episodes(model)
        self.engines = {n: EngineHistory(own, episodes[n]) for n, own in held.items()}
        self.running: set[tuple[int, int]] = set()
        self.crowded = self.has_stray_threads = False
        self.pool_sizes = {
            n: (model.session.intra_threads if model.session else 0) or machine.cpus
            for n, model in models.items()
        }
        self.cpus_explained: dict[tuple[int, int], float] = {}  # by each worker and its pool
        self.next_judgement = 0.0
        self.running_on_since: float | None = None
        self.extra_calls: Counter[int] = Counter()

    def add(self, interval: Interval, t: float) -> None:
        history = self.engines[self.plan.engine_of(interval.model)]
        worker = interval.model, interval.worker
        history.inference_count += interval.inferences
        history.reload_count += interval.reloads.count if interval.reloads else 0
        self.extra_calls[interval.model] += interval.inferences * interval.extra
        # Nothing says how many threads a device's provider may use.
        if interval.seconds and not self.plan.models[interval.model].on_device:
            own, pool = interval.cpu_ns / 1e9 / interval.seconds, self.pool_sizes[interval.model]
            # Other programs may starve a worker, and leave the rest of its pool running.
            self.cpus_explained[worker] = own + (pool - 1) * (1 if self.crowded else own)
        if self.has_stray_threads and interval.waited_ns:  # the runtime made itself wait
            interval = replace(interval, waited_ns=0)
        running = len(self.running) + (worker not in self.running)
        for drift, calls in zip(
            self.drifts[interval.model], calls_for_drifts(interval), strict=True
        ):
            drift.add(calls, t, running, self.crowded)
        if interval.state == "running":
            self.running.add(worker)
        elif worker in self.running:
            self.running.remove(worker)
            history.keep(self.plan)

    def observe(self, usage: dict[int, Usage], t: float, crowded: bool, all_waiting: bool) -> None:
        """With `all_waiting`, every worker stands at its start or its end."""
        used = sum(each.cpu_percent for each in usage.values()) / 100
        stray = used - sum(self.cpus_explained.get(worker, used) for worker in self.running)
        self.crowded, self.has_stray_threads = crowded, stray > self.machine.cpus / 2
        busy = {self.plan.engine_of(model) for model, _ in self.running}
        is_due = t >= self.next_judgement or self.running_on_since is not None
        self.next_judgement = t + JUDGE_EVERY_S if is_due else self.next_judgement
        for engine, history in self.engines.items():
            if engine in usage and (all_waiting or engine in busy):
                history.add(usage[engine], t)
            else:
                history.was_busy = False
            if all_waiting:
                history.keep(self.plan)
            elif is_due:
                history.judge(self.plan)

    def lose(self, engine: int) -> None:
        self.running = {w for w in self.running if self.plan.engine_of(w[0]) != engine}
        if engine in self.engines:
            self.engines[engine].keep(self.plan)

    def run_on(self, t: float) -> None:
        """What was in doubt is judged anew when the extra calls end."""
        self.running_on_since = t
        for history in self.engines.values():
            history.kept = {name: leak for name, leak in history.kept.items() if leak.is_lasting}
            history.memory_cap = history.allocated + min(2 * GB, self.machine.memory_bytes / 16)

    def wants_more_calls(self, t: float) -> bool:
        histories = self.engines.values()
        undecided = any(d.severe.is_undecided for drifts in self.drifts.values() for d in drifts)
        if self.running_on_since is None:
            return undecided or any(
                not leak.is_lasting for h in histories for leak in h.kept.values()
            )
        elapsed = t - self.running_on_since
        if elapsed >= LONGEST_RUN_ON_S or any(history.runaway for history in histories):
            return False
        just_begun = elapsed < SHORTEST_RUN_ON_S or min(self.extra_calls.values(), default=0) < 2
        climbing = any(
            not leak.is_growth or elapsed < CONFIRMING_RUN_ON_S
            for history in histories
            for leak in history.current.values()
        )
        return just_begun or undecided or climbing

    def findings(self, ended: bool) -> list[Finding]:
        found = []
        for history in self.engines.values():
            live = (
                {} if ended else {n: leak for n, leak in history.current.items() if leak.is_growth}
            )
            for leak in (live | history.kept).values():
                if ended or leak.is_lasting:
                    found.append(leak.finding)
                elif leak.is_growth:
                    found.append(provisional(leak.finding))
        drifts = self.drifts.items()
        slowdowns = (slowdown(self.plan.models[n].name, each, ended) for n, each in drifts)
        return [*found, *filter(None, slowdowns)]

    def judged(self, model: int) -> set[str]:
        """The kinds of trend for which there was enough to see."""
        if model not in self.drifts:
            return set()
        history, body = self.engines[self.plan.engine_of(model)], self.drifts[model][0]
        enough = {
            "leak": history.busy_s >= LEAK_S - 0.1 and history.inference_count >= FEWEST_CALLS,
            "slowdown": body.windows >= FEWEST_WINDOWS,
        }
        return {kind for kind, is_enough in enough.items() if is_enough}
