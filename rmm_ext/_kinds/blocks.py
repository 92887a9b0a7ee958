"""The allocator's live blocks, and what a sample of them stands for."""

from collections.abc import Collection
from typing import Any

import torch

from rmm_ext._base.sites import Block, Frame


def blocks_of_torch(device: int) -> list[Block]:
    """The live blocks in PyTorch's memory snapshot, with their stacks if it records those."""
    live = [
        (block["address"], block["requested_size"], _frames_of(block))
        for segment in torch.cuda.memory_snapshot()
        if segment["device"] == device
        for block in segment["blocks"]
        if block["state"] == "active_allocated"
    ]
    if not any(frames for *_, frames in live):
        return [Block(address, size) for address, size, _ in live]
    # Autograd's threads are the ones without Python frames.
    return [Block(address, size, size, frames, not frames) for address, size, frames in live]


def _frames_of(block: dict[str, Any]) -> tuple[Frame, ...]:
    return tuple(Frame(f["filename"], f["line"], f["name"]) for f in block.get("frames", ()))


def estimates(blocks: Collection[Block]) -> list[tuple[Block, int]]:
    """One block for each sampled stack, with the bytes that the stack has among these blocks."""
    small = [block for block in blocks if not _is_exact(block)]
    sampled = sum(block.weight for block in small)
    scale = sum(block.bytes for block in small) / sampled if sampled else 0
    by_stack: dict[tuple[int, bool], tuple[Block, float]] = {}
    for block in blocks:
        if block.weight:
            # The blocks of one stack share its tuple, whose id is far quicker to get than its hash.
            key = id(block.frames), block.made_in_backward
            _, total = by_stack.get(key, (block, 0))
            by_stack[key] = (
                block,
                total + (block.bytes if _is_exact(block) else scale * block.weight),
            )
    return [(block, int(total)) for block, total in by_stack.values()]


def _is_exact(block: Block) -> bool:
    return 0 < block.weight < block.bytes + 512  # blocks are rounded up to that
