"""What `capacity` and `compare` of two models add to a report."""

from msgspec import Struct


class Load(Struct, frozen=True):
    """One run at some number of streams."""

    streams: int
    seconds: float
    held: bool
    p50_ms: dict[str, float]  # these two by model
    p99_ms: dict[str, float]
    failure: str = ""
    disturbed: bool = False


class Capacity(Struct, frozen=True):
    streams: int
    loads: tuple[Load, ...]  # in the order in which they ran
    command: str = ""  # that soaks at that load

    @property
    def too_many(self) -> Load | None:
        """The lightest load above the answer that failed."""
        failed = (
            load for load in reversed(self.loads) if load.failure and load.streams > self.streams
        )
        return min(failed, key=lambda load: load.streams, default=None)


class Agreement(Struct, frozen=True):
    """One output of two models. A figure is null where it would mean nothing."""

    output: str
    samples: int
    cosine: float | None = None  # the mean over the samples
    worst_cosine: float | None = None
    top1: float | None = None
    top5: float | None = None  # how often the first model's choice is among the second's five
    choices: int = 0  # that those two are shares of
    error_p50: float | None = None  # of the elements' absolute differences
    error_p99: float | None = None
    error_max: float | None = None
    other_shapes: int = 0  # samples, each of which counts as no agreement at all
    has_one_answer: bool = False  # the first model chose one class for every input
    scale: float | None = None  # the second's size over the first's, which cosine cannot see
    parted: int = 0  # texts in which two decoders chose another token

    @property
    def error(self) -> float | None:
        return self.error_max
