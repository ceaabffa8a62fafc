"""Choose a model's samples on a throwaway session, and make its workload of them."""

import numpy as np
from msgspec.structs import replace

from stress.engine.anchors import episode_of, references_for, summarize
from stress.engine.context import Context
from stress.engine.describing import Description, describe
from stress.engine.episode_trial import EpisodeTrial, Misfit
from stress.engine.randomness import left_false, noisy_outputs, open_throwaway
from stress.engine.refusals import cause_beyond_inputs
from stress.engine.throwaway import Tryout, writes_in_place
from stress.graph.hints import number_format
from stress.runtime.devices import describe_device
from stress.runtime.model_file import read_model
from stress.runtime.ort import runtime_versions
from stress.runtime.settings import SessionSettings
from stress.runtime.values import is_plain_tensor
from stress.samples.choose import Chooser, Sample, guesses
from stress.samples.decoding import Decoder
from stress.samples.hard import HardInputs
from stress.samples.new import NewInputs, make_blueprint
from stress.samples.prompts import PromptChooser
from stress.samples.recipes import Guess
from stress.schema.errors import InputError, RuntimeRefusal
from stress.schema.facts import Origin, Phase, platform_name
from stress.schema.messages import Chosen, Described, Trying
from stress.schema.plan import ModelPlan
from stress.system.limits import cpu_budget
from stress.system.status import NO_SAMPLE, WorkerStatus
from stress.tensors.types import Values, shapes_of
from stress.workload.baselines import ThrowawayFaults
from stress.workload.episodes import Step, Workload, distinct, without
from stress.workload.rollout import lay_out
from stress.workload.shapes import ShapeClasses, context_classes, shape_classes, stream_classes


def prepare(
    context: Context, index: int, model: ModelPlan, settings: SessionSettings, status: WorkerStatus
) -> tuple[Workload, ThrowawayFaults]:
    if (replay := context.plan.replay) and replay.reference_needs_platform:
        here = platform_name(runtime_versions(), describe_device(model, settings.provider))
        model = model if here == replay.platform else replace(model, references=())
    preparation = Preparation(context, index, model, settings, status)
    try:
        return preparation.finish(*preparation.choose())
    except Misfit:
        if model.feedback is not True or model.steps:
            raise
    # The pair was our own guess, and a wrong one.
    return prepare(context, index, replace(model, feedback=False), settings, status)


class Preparation:
    described: Description
    first_guess: Guess | None

    def __init__(
        self,
        context: Context,
        index: int,
        model: ModelPlan,
        settings: SessionSettings,
        status: WorkerStatus,
    ) -> None:
        self.send, self.plan, self.index = context.send, context.plan, index
        self.model, self.settings, self.status = model, settings, status
        with status.showing(Phase.LOADING):
            file = self.file = read_model(model)
            switches = () if model.inputs else left_false(model, file.graph)
            self.random_nodes = file.graph.random_nodes(switches)
            fix_noise = bool(self.random_nodes) and self.plan.checks_outputs
            self.content, self.throwaway = open_throwaway(model, settings, file, fix_noise)
        limit_s = self.plan.timeout_s if self.throwaway.on_cpu else self.plan.load_timeout_s
        self.tryout = Tryout(self.throwaway.session, status, limit_s / 2)
        self.trial: EpisodeTrial | None = None

    def choose(self) -> tuple[list[Sample], list[Values]]:
        """The samples, and their references."""
        model, settings = self.model, self.settings
        try:
            self.described = describe(model, self.file, self.throwaway.session, self.plan.seed)
            source, signature, hints, _, stepper, _ = self.described
            self.send(Described(self.index, source.info))
            self.trial = EpisodeTrial(stepper, signature, self.tryout) if stepper else None
            cpu_share = min(1.0, (settings.intra_threads or cpu_budget()) / cpu_budget())
            kind = PromptChooser if isinstance(stepper, Decoder) else Chooser
            chooser = kind(source, hints, self.run, settings.on_device, cpu_share)
            samples, self.first_guess = chooser.choose(), chooser.first_guess
            return samples, references_for(source, samples)
        except InputError as error:
            if isinstance(error, RuntimeRefusal) and self.tryout.first_rejected is not None:
                with self.status.showing(Phase.LOADING):
                    cause = cause_beyond_inputs(model.part(0), settings, self.tryout.first_rejected)
                error = type(error)(cause) if cause else error
            raise type(error)(f"{model.name}: {error}") from None

    def run(self, origin: Origin, sample: Values) -> Values:
        self.send(Trying(self.index, origin))
        if self.trial:
            return self.trial.run(origin, sample)
        return self.tryout.run(origin, Step(NO_SAMPLE, sample))

    def finish(
        self, samples: list[Sample], references: list[Values]
    ) -> tuple[Workload, ThrowawayFaults]:
        source, _, hints, unused, _, _ = self.described
        origins = tuple(sample.origin for sample in samples)
        blueprint = make_blueprint(source, origins, hints, self.first_guess)
        workload = self.workload(samples, references, blueprint)
        for episode in workload.episodes if workload.stepper else ():
            lay_out(workload, episode.sample, episode.steps)
        info = summarize(workload, samples[0].outputs)
        self.send(Chosen(self.index, info, origins, unused, blueprint))
        faults = ThrowawayFaults(self.tryout.errors, [])
        if self.plan.checks_outputs and self.plan.takes_baselines and not workload.random_outputs:
            pairs = () if self.trial else zip(samples, workload.steps, strict=True)
            anchors = {sample.origin: (step, sample.outputs) for sample, step in pairs}
            faults = self.tryout.faults(anchors, self.throwaway.gives_the_same_bits)
        with self.status.showing(Phase.CLEAN_UP):
            self.throwaway.session.close()
        return workload, faults

    def workload(
        self, samples: list[Sample], references: list[Values], blueprint: bytes
    ) -> Workload:
        model, (source, _, hints, _, stepper, context) = self.model, self.described
        is_users = model.references and not (model.saved_inputs or model.saved_tolerance)
        calls = self.trial.as_samples(samples[0].origin) if self.trial else samples
        noisy = frozenset[str]()
        if self.content and (is_users or (self.plan.save_samples and self.plan.takes_baselines)):
            noisy = noisy_outputs(model.part(0), self.settings, self.file, calls, self.status)
        kept = [without(reference, noisy) for reference in references] if is_users else references
        lengths = [stepper.length(sample.inputs) if stepper else 0 for sample in samples]
        episodes = [
            episode_of(model, number, sample, kept[number], self.throwaway.on_cpu, lengths[number])
            for number, sample in enumerate(samples)
        ]
        inputs = [sample.inputs for sample in samples]
        new_inputs = NewInputs(blueprint, source, inputs.__getitem__) if blueprint else None
        random_outputs, carries = self.random_outputs(), bool(self.trial and self.trial.carries)
        bindable = not (self.content or random_outputs or carries) and self.can_bind(calls)
        return Workload(
            source.info,
            source,
            episodes,
            distinct(episodes),
            random_outputs,
            bindable,
            new_inputs,
            self.shape_classes(inputs, new_inputs),
            self.content,
            noisy,
            dropped_references=sum(map(len, kept)) < sum(map(len, references)),
            layouts={shapes_of(c.inputs): layout_of(c.outputs) for c in calls if bindable},
            hard_inputs=HardInputs(source, hints, self.first_guess or next(guesses())),
            first_rejected=self.tryout.first_rejected,
            stepper=stepper,
            carries=carries,
            context=context,
            number_format=number_format((self.file.graph, *self.file.decoders)[-1]),
            trial_steps=[
                Step(0, s.inputs, part=s.part, title=s.title)
                for s in (self.trial.steps if self.trial else ())
            ],
        )

    def random_outputs(self) -> set[str]:
        """With fixed noise, only what had no replacement is still random."""
        nodes = [node for node in self.random_nodes if not self.content or node.op == "Sampling"]
        return self.file.graph.made_from(nodes) & set(self.throwaway.session.output_names)

    def can_bind(self, calls: list[Sample]) -> bool:
        tensors = (*calls[0].inputs.values(), *calls[0].outputs.values())
        fits = not self.settings.on_device or all(map(is_plain_tensor, tensors))
        with self.status.showing(Phase.CHOOSING_SAMPLES):
            return (
                fits and not self.model.decoders and writes_in_place(self.throwaway.session, calls)
            )

    def shape_classes(self, anchors: list[Values], new: NewInputs | None) -> ShapeClasses | None:
        ranges = new.blueprint.model.dim_ranges if new and new.blueprint.model else {}
        if (capture := self.settings.graph_capture) and ranges:
            raise InputError(f"{self.model.name}: {capture} needs one shape. Drop the range.")
        if isinstance(stepper := self.described.stepper, Decoder):
            return context_classes(stepper, anchors)
        if stepper:
            return stream_classes(stepper, anchors, ranges)
        return shape_classes(anchors, self.described.source.specs, ranges)


def layout_of(tensors: Values) -> Values:
    """Their types and shapes, in no memory."""
    arrays = {name: np.asarray(value) for name, value in tensors.items()}
    return {name: np.broadcast_to(np.zeros((), a.dtype), a.shape) for name, a in arrays.items()}
