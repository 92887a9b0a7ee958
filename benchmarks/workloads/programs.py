"""Generates programs from a seed: sizes, lifetimes, streams, drift, survivors and a cap."""

import math
import random
from dataclasses import dataclass

from benchmarks.workloads.catalogue import SETTLING_STEPS
from benchmarks.workloads.sequence import Sequence
from benchmarks.workloads.writing import Writer

STEPS = SETTLING_STEPS + 4
_SIZE_RANGES = ((9, 22), (12, 26), (16, 28), (20, 27), (21, 24), (24, 29))  # powers of two
_MOST_LIVE = 6 << 30


@dataclass(frozen=True)
class Program:
    seed: int
    size_range: tuple[int, int]
    distinct_sizes: int
    blocks: int  # a step
    lifetimes: str
    streams: int
    joined: bool  # whether a stream waits for the one before it
    change: str  # from step to step
    survivors: str
    room: float | None  # the card's bytes over peak live bytes; None for plenty

    @classmethod
    def draw(cls, seed: int) -> "Program":
        choose = random.Random(seed).choice
        return cls(
            seed,
            size_range=choose(_SIZE_RANGES),
            distinct_sizes=choose((4, 12, 40, 1000)),
            blocks=choose((40, 120, 400)),
            lifetimes=choose(("random", "stack", "queue")),
            streams=choose((1, 1, 1, 2, 3, 4)),
            joined=choose((False, True)),
            change=choose(("repeating", "repeating", "repeating", "growing", "varying")),
            survivors=choose(("", "", "carried", "leaked")),
            room=choose((None, None, None, 1.15, 1.5)),
        )

    @classmethod
    def churn(cls, seed: int) -> "Program":
        """Large blocks of all sizes that are freed in random order, the same in every step."""
        return cls(seed, (24, 29), 1000, 400, "random", 1, False, "repeating", "", None)

    def __str__(self) -> str:
        low, high = self.size_range
        words = [
            f"{self.blocks} blocks of 2^{low} to 2^{high} bytes",
            f"{self.lifetimes} lifetimes",
        ]
        words.append(self.change)
        if self.streams > 1:
            words.append(f"{self.streams} {'joined' if self.joined else 'independent'} streams")
        if self.survivors:
            words.append(f"some {self.survivors}")
        if self.room:
            words.append(f"a card of {self.room} times live")
        return ", ".join(words)

    def sequence(self, steps: int = STEPS) -> Sequence:
        writer, draw = Writer(), random.Random(f"scales {self.seed}")
        for step in range(steps):
            scales = {"repeating": 1, "growing": 0.6 + 0.03 * step, "varying": draw.uniform(0.3, 1)}
            self._write_step(writer, step, scales[self.change])
        return writer.sequence()

    def _dying(self, count: int, draw: random.Random) -> int:
        """Which of the live blocks is freed next, counting from the oldest."""
        near_end = min(count - 1, int(draw.expovariate(0.7)))
        places = {"random": draw.randrange(count), "stack": -1 - near_end, "queue": near_end}
        return places[self.lifetimes]

    def _write_step(self, writer: Writer, step: int, scale: float) -> None:
        draw = random.Random(f"step {self.seed}")
        sizes = [2 ** draw.uniform(*self.size_range) for _ in range(self.distinct_sizes)]
        budget = min(max(sizes) * draw.choice((4, 10, 40)), _MOST_LIVE)
        aside, previous = draw.choice((0.05, 0.4)), 0
        live: list[tuple[int, float]] = []
        for block in range(self.blocks):
            size = draw.choice(sizes)
            freeing = 0.25 if block < self.blocks / 2 else 0.55
            while live and (sum(s for _, s in live) + size > budget or draw.random() < freeing):
                writer.free(live.pop(self._dying(len(live), draw))[0])
            stream = draw.randrange(self.streams) if draw.random() < aside else 0
            if self.joined and stream != previous:
                writer.wait(stream, previous)
            previous = stream
            survives = bool(self.survivors) and draw.random() < 0.05
            if survives and self.survivors == "leaked":
                writer.allocate((step, block), math.ceil(size / 64), stream)
            else:
                writer.allocate(block, math.ceil(size * scale), stream)
            if not survives:
                live.append((block, size))
        for block, _ in live:
            writer.free(block)
        writer.end_step()
