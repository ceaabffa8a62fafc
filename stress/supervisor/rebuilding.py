"""Build inputs again for a bundle: those that a crash or hang took along, and the anchors."""

from contextlib import suppress
from pathlib import Path

from stress.samples.new import NewInputs
from stress.samples.source import SampleSource
from stress.schema.errors import InputError
from stress.schema.facts import FIRST_NEW, ModelInfo
from stress.schema.plan import Plan
from stress.schema.units import MB
from stress.supervisor.totals import SavedFailure
from stress.tensors.differences import size_of
from stress.tensors.formats import write_npz
from stress.tensors.types import Values

MOST_ANCHORS, ANCHORS_LIMIT = 16, 32 * MB


def rebuild_inputs(bundle: Path, plan: Plan, info: ModelInfo, saved: SavedFailure) -> None:
    sample, anchors = saved.failure.sample, saved.anchors
    others = [origin for number, origin in enumerate(anchors) if number != sample][:MOST_ANCHORS]
    if (
        sample is None
        or saved.failure.kind == "reference"
        or saved.failure.invalid
        or saved.failure.diagnosis
        or saved.failure.step  # its inputs are one step's, and the anchors whole episodes
    ):
        others = []
    lacks_own = not (bundle / "inputs.npz").exists()
    if not lacks_own and (not others or (bundle / "before/0000.npz").exists()):
        return
    with suppress(InputError, OSError):  # the user's files may be gone by now
        source, room = SampleSource(plan.models[saved.model], info, plan.seed), ANCHORS_LIMIT
        if lacks_own and (inputs := own_inputs(source, saved)) is not None:
            write_npz(bundle / "inputs.npz", inputs)
        for number, origin in enumerate(others):
            write_npz(bundle / f"before/{number:04}.npz", inputs := source.build(origin))
            if (room := room - size_of(inputs)) < 0:
                return


def own_inputs(source: SampleSource, saved: SavedFailure) -> Values | None:
    def anchor(number: int) -> Values:
        return source.build(saved.anchors[number])

    if (sample := saved.failure.sample) is None:
        return source.build(saved.guess) if saved.guess else None
    if sample >= FIRST_NEW:
        return NewInputs(saved.blueprint, source, anchor).build(sample)
    return anchor(sample)
