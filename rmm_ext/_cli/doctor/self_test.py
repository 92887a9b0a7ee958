"""Writes data through the pool and reads it back. The doctor runs this as a process of its own.

It moves data only by copies, so that wrong data points at the memory and not at a kernel.
"""

import dataclasses
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from importlib.util import find_spec

import rmm
import torch

import rmm_ext
from rmm_ext._base import pointer_needs
from rmm_ext._base.sizes import format_bytes
from rmm_ext._cli.doctor import feature_tests
from rmm_ext._cli.doctor.block import MIB, Block
from rmm_ext._cli.doctor.result import Result
from rmm_ext._setup.libraries import share_pool
from rmm_ext.allocators.torch import rmm_torch_allocator

_DELAY_CYCLES = 200_000_000  # about a tenth of a second
_LIBRARIES = ("cupy", "cudf", "cuml", "cugraph")
_FREE_MEMORY = "Free 1 GiB on this GPU, and run the doctor again."


def growth() -> str:
    sizes = [4, 1000, 300_000, MIB + 4, 5 * MIB, 21 * MIB, 47 * MIB]
    blocks = [Block(size, seed) for seed, size in enumerate(sizes)]
    for block in blocks:
        block.check("a block written as the pool grew")
    del blocks[-3:], block
    returned = rmm_ext.trim()
    for block in blocks:
        block.check("a block that was live during a trim")
    grown = format_bytes(sum(sizes))
    return f"data intact while growing to {grown} and giving back {format_bytes(returned)}"


def page_moves() -> str:
    blocks = [Block(32 * MIB, seed) for seed in range(8)]
    del blocks[::2]
    torch.cuda.synchronize()
    before = rmm_ext.stats().page_moves
    blocks.append(Block(96 * MIB, seed=8))  # fits none of the gaps
    for block in blocks:
        block.check("a block beside or upon moved pages")
    after = rmm_ext.stats().page_moves
    if before is None or after is None:
        return "data intact; this resource does not move pages"
    if after == before:
        raise RuntimeError("the pool grew instead of moving idle pages")
    return f"data intact after {after - before} moves"


def streams() -> str:
    noise = Block(4 * MIB, seed=1).tensor
    side = torch.cuda.Stream()
    for recorded in (False, True):
        # The side stream reads a block late; meanwhile it is freed and others write all they get.
        with torch.cuda.stream(None if recorded else side):
            source = Block(4 * MIB, seed=2)
        copy = torch.empty_like(source.tensor)
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(_DELAY_CYCLES)
            copy.copy_(source.tensor)
        if recorded:
            source.tensor.record_stream(side)
        del source.tensor
        overwritten = [noise.clone() for _ in range(3)]
        torch.cuda.synchronize()
        source.check("a block freed while another stream had yet to read it", copy)
        del overwritten
    return "no block was reused before its last reader had finished"


def graph() -> str:
    first, second = Block(4 * MIB, seed=1), Block(4 * MIB, seed=2)
    result = torch.empty_like(first.tensor)
    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        result.copy_(first.tensor.clone())  # the clone is freed, yet each replay writes to it
    bystanders = [Block(4 * MIB, seed) for seed in range(3, 9)]
    first.tensor.copy_(second.tensor)
    captured.replay()
    second.check("the graph's result", result)
    for block in bystanders:
        block.check("a block allocated after the capture")
    return "a replay gave the right data and overwrote nobody's"


def sharing(device: int, modules: Sequence[str]) -> Result:
    ours = rmm.mr.get_per_device_resource(device)
    names = [*filter(find_spec, _LIBRARIES), *modules]
    for name in names:
        try:
            import_module(name)
        except Exception as error:
            detail = f"{name} cannot be imported: {type(error).__name__}: {error}"
            return Result("one pool", "problem", detail, f"Install or repair {name}.")
        current = rmm.mr.get_per_device_resource(device)
        resource: object = current
        while resource is not None and resource is not ours:
            resource = getattr(resource, "upstream_mr", None)  # an adaptor over ours is fine
        if resource is None:
            detail = f"Importing {name} replaces the pool with a {type(current).__name__}."
            cure = f"Import {name} before rmm_ext.setup(), or turn off its own set-up of RMM."
            return Result("one pool", "problem", detail, cure)
    after = f"after importing {', '.join(names)}" if names else "and no other library is installed"
    return Result("one pool", "ok", f"in place {after}")


def attempt(name: str, test: Callable[[], str]) -> Result:
    try:
        rmm_ext.trim()
        return Result(name, "ok", test())
    except feature_tests.Unavailable as error:
        return Result(name, "warning", *error.args)
    except (MemoryError, torch.OutOfMemoryError) as error:
        return Result(name, "problem", str(error), _FREE_MEMORY)
    except RuntimeError as error:
        cure = 'Use RMM\'s classic pool here (--pool rmm, or pool="rmm"), and report this as a bug.'
        return Result(name, "problem", str(error), cure)


def run(device: int, modules: Sequence[str]) -> Iterator[Result]:
    rmm_ext.reinitialize(devices=device)
    torch.cuda.memory.change_current_allocator(rmm_torch_allocator)
    torch.cuda.set_device(device)
    share_pool()
    tests = (growth, page_moves, streams, graph, *feature_tests.TESTS)
    for test in tests:
        yield attempt(f"test {test.__name__.replace('_', ' ')}", test)
    yield sharing(device, modules)
    if rows := [row.library for row in pointer_needs.TABLE if row.applies()]:
        yield Result("libraries in use", "ok", f"after those imports: {'; '.join(rows)}")


if __name__ == "__main__":
    sys.path.append("")  # for --import
    with open(sys.argv[1], "w") as results:
        for found in run(int(sys.argv[2]), sys.argv[3:]):
            print(json.dumps(dataclasses.asdict(found)), file=results, flush=True)
