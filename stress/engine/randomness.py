"""Open a model so that its outputs repeat, even if it has random operators."""

from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path

from stress.graph.graph import Graph
from stress.runtime.model_file import ModelFile, without_randomness
from stress.runtime.opening import Throwaway, throwaway_session
from stress.runtime.releases import RELEASE, WEIGHTS_BESIDE_MEMORY
from stress.runtime.settings import SessionSettings
from stress.samples.choose import Sample
from stress.schema.errors import InputError
from stress.schema.facts import Phase
from stress.schema.plan import ModelPlan
from stress.system.status import WorkerStatus
from stress.tensors.differences import same_bits
from stress.tensors.types import copy_of


def left_false(model: ModelPlan, graph: Graph) -> set[str]:
    """The inputs that would turn a Dropout on, and that are generated as false."""
    switches = {node.input(2) for node in graph.nodes if node.op == "Dropout"}
    return (
        switches
        - graph.producers.keys()
        - graph.constants.keys()
        - {*model.constants, *model.ranges}
    )


def open_throwaway(
    model: ModelPlan, settings: SessionSettings, file: ModelFile, fix_noise: bool
) -> tuple[bytes | None, Throwaway]:
    """Also returns the model with fixed noise, unless it needs none or cannot take it."""
    loads_from_memory = RELEASE >= WEIGHTS_BESIDE_MEMORY or not file.other_files
    if fix_noise and loads_from_memory and (content := without_randomness(Path(model.path))):
        with suppress(InputError):
            return content, throwaway_session(model, settings, content, file.size)
    return None, throwaway_session(model, settings, None, file.size, file.graph.ir_version)


def noisy_outputs(
    model: ModelPlan,
    settings: SessionSettings,
    file: ModelFile,
    samples: list[Sample],
    status: WorkerStatus,
) -> frozenset[str]:
    """The outputs that vary in the model as it was given. No reference can hold for them."""
    with status.showing(Phase.LOADING):
        session = throwaway_session(model, settings, None, file.size).session
    noisy = set()
    for sample in islice(cycle(samples), 4):
        with status.showing(Phase.CHOOSING_SAMPLES), suppress(Exception):
            one, other = (session.run(copy_of(sample.inputs)) for _ in range(2))
            noisy |= {name for name in one if not same_bits(one[name], other[name])}
    return frozenset(noisy & file.graph.made_from(file.graph.random_nodes()))
