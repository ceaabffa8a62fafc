"""Recognise a language model by what each of its inputs is for."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from stress.graph.hints import Hints
from stress.samples.media import takes_tokens
from stress.samples.wiring import Signature
from stress.schema.errors import InputError
from stress.schema.facts import TensorSpec
from stress.schema.plan import ModelPlan
from stress.tensors.types import is_float

Role = Literal[
    "ids",
    "mask",
    "positions",
    "types",
    "cache",
    "uses cache",  # the switch of a merged export
    "last index",  # these two are GroupQueryAttention's
    "total",
    "cached",  # how many tokens the cache holds
    "encoded",
    "encoder mask",
    "given",  # by the sample, and the same at every step
]


class Roles(NamedTuple):
    inputs: list[list[tuple[TensorSpec, Role]]]  # for each of the model's files
    ids: str
    mask: str
    logits: str
    empty: dict[str, list[int | None]]  # each cache's first shape, with None for the batch
    start_ids: tuple[int, ...]

    @property
    def has_cache(self) -> bool:
        return bool(self.empty)


def encoder_pairs(parts: Sequence[Signature]) -> dict[str, str]:
    """Empty unless the first of several files is an encoder."""
    outputs = [spec.name for spec in parts[0].outputs]
    if len(parts) < 2 or "logits" in outputs:
        return {}
    taken = [spec.name for spec in parts[1].inputs if is_float(spec.dtype)]
    pairs = {name: name for name in taken if name in outputs}
    hidden = (name for name in taken if name.startswith("encoder") and "mask" not in name)
    return pairs or dict(zip(outputs[:1], hidden, strict=False))


def roles_of(
    model: ModelPlan, parts: Sequence[Signature], pairs: dict[str, str], hints: dict[str, Hints]
) -> Roles | None:
    """None if this is no language model, or one whose cache has a fixed length."""
    encoded = set(encoder_pairs(parts).values())
    caches = set(pairs.values()) - encoded
    inputs = [
        [(s, role_of(s, caches, encoded, hints.get(s.name))) for s in p.inputs] for p in parts
    ]
    by_role = {role: spec for spec, role in reversed(inputs[-1])}
    scores = [s for s in parts[-1].outputs if s.name not in pairs and is_float(s.dtype)]
    logits = next((s for s in scores if "logits" in s.name), next(iter(scores), None))
    others = [spec for spec, role in inputs[-1] if role == "given"]
    if not (logits and "ids" in by_role and len(logits.shape or (0, 0)) in (2, 3)):
        return None
    if any(word in spec.name for spec in others for word in ("past", "mask", "position")):
        return None
    specs = [spec for spec, role in inputs[-1] if role == "cache"]
    if not (encoded or any(growing_axis(spec) is not None for spec in specs)):
        return None
    width, table = (logits.shape or [None])[-1], hints[by_role["ids"].name].table_size
    if "logits" not in logits.name and width != table:  # its output is no choice among tokens
        return None
    if encoded and others:
        raise InputError(
            f"nothing feeds its decoder's {others[0].name!r}. Name the files one by one."
        )
    mask = by_role["mask"].name if "mask" in by_role else ""
    empty = {spec.name: empty_shape(spec, model) for spec in specs}
    return Roles(
        inputs, by_role["ids"].name, mask, logits.name, empty, model.config.start_ids or (0,)
    )


def role_of(spec: TensorSpec, caches: set[str], encoded: set[str], hints: Hints | None) -> Role:
    name, rank = spec.name.lower(), len(spec.shape or ())
    if spec.name in caches or spec.name in encoded:
        return "cache" if spec.name in caches else "encoded"
    if "mask" in name and rank == 2:
        return "encoder mask" if "encoder" in name else "mask"
    if "use_cache" in name:
        return "uses cache"
    if "int" not in spec.dtype:
        return "given"
    if hints and hints.tokens_less is not None and rank < 2:
        return "last index" if hints.tokens_less else "total"
    if "position" in name and rank in (1, 2):
        return "positions"
    if "past" in name and "len" in name and rank <= 1:
        return "cached"
    return "types" if "type" in name and rank == 2 else "ids" if takes_tokens(spec) else "given"


def batch_axis_of(spec: TensorSpec) -> int | None:
    dims = spec.shape or ()
    named = (axis for axis, dim in enumerate(dims) if "batch" in str(dim).lower())
    return next(named, None if not dims or isinstance(dims[0], int) else 0)


def growing_axis(spec: TensorSpec) -> int | None:
    dims = dict(enumerate(spec.shape or ()))
    axes = [a for a, dim in dims.items() if not isinstance(dim, int) and a != batch_axis_of(spec)]
    named = [a for a in axes if any(word in str(dims[a]) for word in ("seq", "past", "len"))]
    return next(iter(named or [a for a in axes if a == len(dims) - 2] or axes), None)


def empty_shape(spec: TensorSpec, model: ModelPlan) -> list[int | None]:
    sizes: list[int | None] = []
    for axis, dim in enumerate(dims := spec.shape or ()):
        from_config = model.config.head_size if axis >= len(dims) - 2 else model.config.cache_heads
        if isinstance(dim, int) or axis in (batch_axis_of(spec), growing_axis(spec)):
            sizes.append(dim if isinstance(dim, int) else 0 if axis == growing_axis(spec) else None)
        elif size := model.dims[dim][0] if dim in model.dims else from_config:
            sizes.append(size)
        else:
            raise InputError(
                f"nothing gives the size of axis {axis} of {spec.name!r}. Put its config.json "
                f"beside it, or give {f'--dim {dim}=N' if dim else '--no-feedback'}."
            )
    return sizes
