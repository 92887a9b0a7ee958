"""Replays on the pool's dry run, which only counts, and so needs no process for each try."""

from pathlib import Path

from benchmarks.allocators import Allocator
from benchmarks.measure import caps
from benchmarks.workloads.sequence import Action, Sequence
from rmm_ext._native._dry_run import DryRun

_ALLOCATIONS = {int(Action.ALLOCATE), int(Action.ALLOCATE_BUFFER)}
_FREES = {int(Action.FREE), int(Action.FREE_BUFFER)}
_EMPTY_CACHE = int(Action.EMPTY_CACHE)

Events = list[tuple[int, int, int, int]]


def replay(events: Events, card: int, rule_off: str = "") -> dict[str, int] | None:
    """The pool's counters at the end; None if it ran out of memory."""
    pool = DryRun(card, rule_off=rule_off)
    try:
        for action, stream, block, size in events:
            if action in _ALLOCATIONS:
                pool.allocate(block, size, stream)
            elif action in _FREES:
                pool.deallocate(block)
            elif action == _EMPTY_CACHE:
                pool.trim()
    except MemoryError:
        return None
    return pool.stats()


def smallest_card(
    events: Events, ladder: list[int], rule_off: str = "", guess: int | None = None
) -> int | None:
    return caps.smallest(
        ladder, lambda card: card if replay(events, card, rule_off) else None, guess
    )


def smallest_cap(_: Allocator, path: Path, ladder: list[int]) -> int | None:
    return smallest_card(Sequence.load(path).events.tolist(), ladder)
