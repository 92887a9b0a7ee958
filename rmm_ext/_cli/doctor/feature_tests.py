"""The self-test of regions, pause, resume and overflow."""

import warnings

import torch

import rmm_ext
from rmm_ext._base.sizes import format_bytes
from rmm_ext._cli.doctor.block import MIB, Block
from rmm_ext._native import _cuda


class Unavailable(Exception):
    """This machine lacks a feature that a job can do without. Has the cause and the cure."""


def _require_our_pool() -> None:
    if not _cuda.supports_virtual_memory(torch.cuda.current_device()):
        raise Unavailable("it needs virtual memory management", "See `virtual memory` above.")


def regions() -> str:
    _require_our_pool()
    blocks: list[Block] = []
    pages: dict[int, str] = {}
    for seed, name in enumerate(["first", "second"] * 3):
        with rmm_ext.region(name):
            blocks.append(Block(4096, seed))
        if pages.setdefault(blocks[-1].tensor.data_ptr() // (2 * MIB), name) != name:
            raise RuntimeError("two regions share a page")
    with rmm_ext.region("legacy", legacy_ipc=True):
        blocks.append(Block(4 * MIB, seed=6))
    for block in blocks:
        block.check("a block in a region")
    return "data intact, and no page is shared"


def pause() -> str:
    _require_our_pool()
    outside = Block(MIB, seed=1)
    with rmm_ext.region("paused"):
        small, large = Block(1000, seed=2), Block(6 * MIB, seed=3)
        result = torch.empty_like(outside.tensor)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result.copy_(outside.tensor.clone())
    returned = rmm_ext.pause("paused")
    try:
        if returned < 8 * MIB:
            raise RuntimeError(f"a pause gave back {format_bytes(returned)} of over 8 MiB")
        newcomer = Block(32 * MIB, seed=4)  # likely on the very memory that was given back
    finally:
        rmm_ext.resume("paused")
    graph.replay()
    outside.check("the result of a graph that was paused", result)
    for block in (small, large, newcomer):
        block.check("a block after a resume")
    return f"data and a graph intact after giving back {format_bytes(returned)}"


def overflow() -> str:
    _require_our_pool()
    device = torch.cuda.current_device()
    try:
        rmm_ext.reinitialize(devices=device, maximum_pool_size=32 * MIB, overflow=96 * MIB)
    except rmm_ext.CudaError as error:
        raise Unavailable(str(error), "None is needed unless you use overflow.") from None
    try:
        with warnings.catch_warnings(action="ignore"):
            spike = Block(64 * MIB, seed=1)
            on_host = rmm_ext.stats().overflow_bytes or 0
            spike.check("a block that lies partly on the host")
        del spike
        torch.cuda.synchronize()
        if left := rmm_ext.stats().overflow_bytes:
            raise RuntimeError(f"{format_bytes(left)} of the host's memory was not given back")
    finally:
        rmm_ext.reinitialize(devices=device)
    return f"data intact with {format_bytes(on_host)} on the host, which went back"


TESTS = (regions, pause, overflow)
