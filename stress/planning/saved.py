"""The plan for a model whose samples an earlier step has chosen and saved."""

from msgspec.structs import replace

from stress.schema.facts import SampleInfo, Wiring, varies
from stress.schema.plan import ModelPlan, TensorFile


def with_saved_samples(
    model: ModelPlan, samples: SampleInfo, wiring: Wiring | None, folder: str
) -> ModelPlan:
    return replace(
        model,
        inputs=(TensorFile(folder),),
        twin=False,
        shapes={},
        dims={},
        dim_ranges={},
        ranges={},
        constants={},
        batch=None,
        samples=None,
        prompts=(),
        prompt_tokens=None,
        steps=None,  # a saved stream has its own length
        new_tokens=wiring.steps - wiring.has_encoder if wiring and wiring.decodes else None,
        feedback=wiring.pairs if wiring and not model.decoders else bool(wiring),
        saved_tolerance=model.default_tolerance,
        saved_inputs=any(map(varies, (fill for recipe in samples.recipes for fill in recipe))),
    )
