"""The workloads by name."""

from dataclasses import dataclass
from pathlib import Path

WARM_UP_STEPS = 6  # two rounds of the three streams
SETTLING_STEPS = 10  # after these, a step that repeats must cost nothing

# The pool's policy was chosen without looking at these. Keep it so.
HELD_OUT = frozenset(
    {
        "changing-gpt2",
        "checkpointing-llama",
        "decoding-gpt2",
        "vision-resnet50",
        "frames-gpt2",
        "tensor-7b",
        "graphs-llama",
        "recorded-packing-a",
        "recorded-transformer-large",
    }
)


@dataclass(frozen=True)
class Kind:
    """A way of using a model."""

    name: str
    models: tuple[str, ...]
    first_steps: int  # what is measured many times over uses only these
    steps: int = 200
    period: int | None = None  # the steps repeat exactly, this many at a time
    card_gib: int | None = None  # of a GPU that is smaller than the machine's


_BOTH, _GPT2, _7B = ("gpt2", "llama"), ("gpt2",), ("7b",)
CHURN = Kind("churn", ("generated",), 13, period=1)
KINDS = (
    Kind("fixed", _BOTH, 13, period=1),
    Kind("changing", _BOTH, 30),
    Kind("checkpointing", _BOTH, 30),
    Kind("bfloat16", ("llama",), 30),
    Kind("decoding", _BOTH, 300, steps=300),
    Kind("serving", ("llama",), 300, steps=300),
    Kind("streams", _BOTH, 13, period=3),
    Kind("vision", ("resnet50",), 20),
    Kind("experts", ("moe",), 20),
    Kind("small", ("tiny",), 30),
    Kind("frames", _GPT2, 16),
    Kind("columns", ("table",), 13, period=1),
    Kind("fsdp", _7B, 13, period=1),
    Kind("tensor", _7B, 13, period=1),
    Kind("pipeline", _7B, 13, period=1),
    Kind("graphs", ("llama",), 20),
    Kind("cramped", _GPT2, 20, card_gib=8),
    Kind("emptying", _GPT2, 13, period=1, card_gib=8),
    CHURN,
)
RECORDED = Kind("recorded", (), 13, period=1)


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

    @property
    def first_steps(self) -> int:
        return min(self.steps, self.kind.first_steps)

    @property
    def card(self) -> int | None:
        return self.kind.card_gib and self.kind.card_gib << 30

    @property
    def is_artificial(self) -> bool:
        """Whether it was made to be hard for an allocator, and is no real program."""
        return self.kind == CHURN or self.model.startswith("packing")

    @property
    def is_model(self) -> bool:
        return self.kind not in (CHURN, RECORDED)


def workloads(seed: int = 0, *, quick: bool = False) -> list[Workload]:
    """Every workload; when quick, each kind's first model for a few steps."""
    if quick:
        return [
            Workload(kind, kind.models[0], seed, max(kind.first_steps // 3, SETTLING_STEPS + 3))
            for kind in KINDS
        ]
    return [Workload(kind, model, seed, kind.steps) for kind in KINDS for model in kind.models]
