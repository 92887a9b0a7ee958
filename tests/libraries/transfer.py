"""Sends a tensor between two processes with real NIXL or UCXX, over shared memory and loopback.

python transfer.py {nixl,ucxx} {early,late}     whether the library is imported before the tensor
"""

import importlib
import multiprocessing
import sys

import torch

import rmm_ext

WORDS = 16 << 20


def with_ucxx(sends, tensor, pipe):
    from ucxx._lib import libucxx as ucx
    from ucxx._lib.arr import Array

    worker = ucx.UCXWorker(ucx.UCXContext(feature_flags=(ucx.Feature.TAG,)))
    pipe.send(bytes(worker.address))
    address = ucx.UCXAddress.create_from_buffer(pipe.recv())
    endpoint = ucx.UCXEndpoint.create_from_worker_address(worker, address, False)
    request = (endpoint.tag_send if sends else endpoint.tag_recv)(Array(tensor), tag=ucx.UCXXTag(7))
    while not request.completed:
        worker.progress()
    request.check_error()
    pipe.send("done")
    while not pipe.poll():
        worker.progress()


def with_nixl(sends, tensor, pipe):
    from nixl._api import nixl_agent, nixl_agent_config

    agent = nixl_agent("sender" if sends else "receiver", nixl_agent_config(True, False))
    registered, own = agent.register_memory(tensor), agent.get_xfer_descs([tensor])
    pipe.send((agent.get_agent_metadata(), agent.get_serialized_descs(own)))
    metadata, theirs = pipe.recv()
    peer = agent.add_remote_agent(metadata)
    if sends:
        transfer = agent.initialize_xfer("WRITE", own, agent.deserialize_descs(theirs), peer)
        state = agent.transfer(transfer)
        while state == "PROC":
            state = agent.check_xfer_state(transfer)
        assert state == "DONE", state
        agent.release_xfer_handle(transfer)
    pipe.send("done")
    pipe.recv()
    agent.remove_remote_agent(peer)
    agent.deregister_memory(registered)


def side(library, when, sends, pipe):
    rmm_ext.setup(local_rank=int(sends))
    if when == "early":
        importlib.import_module(library)
    expected = torch.arange(WORDS, dtype=torch.int32)
    tensor = (expected * sends).cuda()
    torch.cuda.synchronize()
    {"nixl": with_nixl, "ucxx": with_ucxx}[library](sends, tensor, pipe)
    assert torch.equal(tensor.cpu(), expected)


if __name__ == "__main__":
    context = multiprocessing.get_context("spawn")
    sides = [
        context.Process(target=side, args=(*sys.argv[1:], sends, pipe), daemon=True)
        for sends, pipe in zip((True, False), context.Pipe(), strict=True)
    ]
    for process in sides:
        process.start()
    for process in sides:
        process.join(100)
    sys.exit(any(process.exitcode != 0 for process in sides))
