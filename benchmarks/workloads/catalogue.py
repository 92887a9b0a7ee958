"""The workloads by name, and what rmm_ext aims for on each."""

from dataclasses import dataclass
from pathlib import Path

WARM_UP_STEPS = 6  # two rounds of the three streams
SETTLING_STEPS = 10  # after these, a step that repeats must cost nothing


@dataclass(frozen=True)
class Kind:
    """A way of using a model.

    `held_target` bounds peak held over peak live bytes; without one, the leanest peer does.
    `calls_target` bounds a run's driver memory calls over those of `expandable_segments`; without
    one, the shapes are fixed and there must be none after warm-up.
    """

    name: str
    title: str
    models: tuple[str, ...]
    steps: int
    held_target: float | None
    calls_target: float | None
    period: int | None = None  # the steps repeat exactly, this many at a time
    card_gib: int | None = None  # of a GPU that is smaller than the machine's

    @property
    def warm_up(self) -> int:
        return SETTLING_STEPS if self.period else WARM_UP_STEPS


_BOTH, _GPT2, _7B = ("gpt2", "llama"), ("gpt2",), ("7b",)
KINDS = (
    Kind("fixed", "Training, fixed shapes", _BOTH, 13, 1.01, None, period=1),
    Kind("changing", "Training, changing shapes", _BOTH, 30, 1.02, 1.5),
    Kind("checkpointing", "Checkpointing, changing shapes", _BOTH, 30, 1.03, 1.5),
    Kind("bfloat16", "Changing shapes, all in bfloat16", ("llama",), 30, 1.02, 1.5),
    Kind("decoding", "Decoding with a growing key-value cache", _BOTH, 300, 1.06, 3),
    Kind("serving", "Decoding large batches", ("llama",), 300, 1.06, 3),
    Kind("streams", "Training steps rotating over three streams", _BOTH, 13, 1.02, None, period=3),
    Kind("vision", "Image training, changing resolution", ("resnet50",), 20, 1.02, 1.5),
    Kind("experts", "Mixture of experts, uneven routing", ("moe",), 20, 1.02, 1.5),
    Kind("small", "A small model, changing shapes", ("tiny",), 30, None, 1.5),
    Kind("frames", "Data frames alternating with training", _GPT2, 16, 1.02, 1.5),
    Kind("columns", "Equal buffers, then large tensors", ("table",), 13, 1.02, None, period=1),
    Kind("fsdp", "An FSDP2 rank", _7B, 13, None, None, period=1),
    Kind("tensor", "A tensor-parallel rank", _7B, 13, None, None, period=1),
    Kind("pipeline", "A pipeline-parallel rank", _7B, 13, None, None, period=1),
    Kind("graphs", "Serving with CUDA graphs", ("llama",), 20, None, 1.5),
    Kind("cramped", "Changing shapes on a card of 8 GiB", _GPT2, 20, None, 1.5, card_gib=8),
    Kind("emptying", "empty_cache after each step", _GPT2, 13, None, 1, period=1, card_gib=8),
)
RECORDED = Kind("recorded", "Another program's recording, repeated", (), 12, None, None, period=1)


@dataclass(frozen=True)
class Workload:
    kind: Kind
    model: str
    seed: int
    steps: int
    file: Path | None = None  # of a recording that was made elsewhere

    @property
    def name(self) -> str:
        return f"{self.kind.name}-{self.model}"


def workloads(seed: int = 0, *, quick: bool = False) -> list[Workload]:
    """Every workload; when quick, each kind's first model for a third of the steps."""
    if quick:
        return [
            Workload(kind, kind.models[0], seed, max(kind.steps // 3, kind.warm_up + 3))
            for kind in KINDS
        ]
    return [Workload(kind, model, seed, kind.steps) for kind in KINDS for model in kind.models]
