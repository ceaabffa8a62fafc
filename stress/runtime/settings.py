"""How a session is set up: its provider, its threads and its options."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from stress.runtime.installed import OPTIMIZATION_LEVELS
from stress.runtime.ort import error_text, ort
from stress.runtime.providers import (
    CPU,
    ONE_RUN_AT_A_TIME,
    find_providers,
    graph_capture_setting,
    short_name,
)
from stress.schema.errors import InputError
from stress.schema.plan import ModelPlan, Plan
from stress.system.limits import cpu_budget
from stress.tensors.types import Values

LOG_WARNINGS, LOG_NOTHING = 2, 4


class SessionSettings(NamedTuple):
    providers: tuple[str, ...]
    intra_threads: int
    spin: bool = True
    shared_arena: bool = False
    verbose: int = 0
    throwaway: bool = False
    reuses_memory: bool = True
    graph_capture: str | None = None  # the setting that turns it on
    saves_to: str = ""  # a file for the graph that the runtime really runs
    # These are for devices.
    counts_nodes: bool = False
    compiling: Callable[[], AbstractContextManager[object]] = nullcontext  # a shape's first call
    layouts: Mapping[object, Values] = {}  # outputs' types and shapes, by the inputs' shapes

    @property
    def provider(self) -> str:
        return self.providers[0]

    @property
    def on_device(self) -> bool:
        return self.provider != CPU

    @property
    def allows_concurrent_runs(self) -> bool:
        return not self.graph_capture and short_name(self.provider) not in ONE_RUN_AT_A_TIME


def settings_for(model: ModelPlan, plan: Plan) -> SessionSettings:
    cpus, threads = cpu_budget(), model.intra_threads
    if threads is None:  # a pinned worker is meant to keep its work on its CPU
        threads = 1 if model.pin else max(1, cpus // plan.threads_at_once)
    has_room = threads * plan.threads_at_once <= cpus  # true for 0, the runtime's own defaults
    settings = SessionSettings(
        find_providers(model),
        threads,
        has_room if model.spinning is None else model.spinning,
        bool(plan.shmsize),
        plan.verbose,
        graph_capture=graph_capture_setting(model),
    )
    if model.workers > 1 and model.sessions == "shared" and not settings.allows_concurrent_runs:
        cause = settings.graph_capture or settings.provider
        raise InputError(f"{cause} forbids concurrent runs of a session. Use --sessions own.")
    return settings


def session_options(model: ModelPlan, settings: SessionSettings, from_memory: bool) -> Any:
    options = ort.SessionOptions()
    options.intra_op_num_threads = settings.intra_threads
    options.use_deterministic_compute = model.deterministic
    level = f"ORT_{OPTIMIZATION_LEVELS[model.optimization]}"
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, level)
    options.log_severity_level = max(0, LOG_WARNINGS - max(0, settings.verbose - 1))
    if settings.throwaway:
        options.log_severity_level = LOG_NOTHING
    options.optimized_model_filepath = settings.saves_to
    config = {}
    if settings.saves_to:
        config["session.optimized_model_external_initializers_file_name"] = "weights"
    if not settings.spin:
        config["session.intra_op.allow_spinning"] = "0"
    if settings.shared_arena:
        config["session.use_env_allocators"] = "1"
    if from_memory:
        folder = str(Path(model.path).parent)
        config["session.model_external_initializers_file_folder_path"] = folder
    options.enable_cpu_mem_arena = model.arena and settings.reuses_memory
    name = short_name(settings.provider)
    forbids_patterns = name == "dml" or (name == "webgpu" and settings.graph_capture)
    options.enable_mem_pattern = (
        model.memory_patterns and settings.reuses_memory and not forbids_patterns
    )
    for key, value in (config | model.session_config).items():
        options.add_session_config_entry(key, value)
    for library in model.custom_ops:
        try:
            options.register_custom_ops_library(library)
        except Exception as error:
            raise InputError(
                f"cannot load the custom operators in {library}: {error_text(error)}. Name a "
                "shared library built for this machine."
            ) from None
    return options
