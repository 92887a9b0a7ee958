"""Hands tensors to workers that start in the way that the argument names.

No worker imports rmm_ext by itself, and the first ones start before this program does.
"""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

kept = []


def values(*tensors):
    return [tensor.tolist() for tensor in (*kept, *tensors)]


def keep(tensor):
    kept.append(tensor)


def report(index, tensor, queue):
    queue.put(values(tensor))


def has_imported():
    return {"torch", "rmm_ext"} & sys.modules.keys()


def make_on_own_pool():
    import torch

    import rmm_ext

    rmm_ext.setup()
    keep(torch.arange(3).cuda())
    return kept[0]


def on_host(rows):
    return values(*rows)


def main(method):
    context = multiprocessing.get_context(method)
    early, executor = context.Pool(1), ProcessPoolExecutor(1, context)
    assert not executor.submit(has_imported).result()
    import torch

    import rmm_ext

    rmm_ext.setup()
    os.environ["CXX"] = "no-such-compiler"
    tensor, expected = torch.arange(3).cuda(), [[0, 1, 2]]
    with early, executor:
        assert not early.apply(has_imported)
        assert early.apply(values, [tensor]) == expected
        assert executor.submit(values, tensor).result() == expected
    if method == "fork":  # later forks cannot use CUDA
        return
    with context.Pool(1, keep, [7]) as late:
        assert not late.apply(has_imported)
    with context.Pool(1, keep, [tensor]) as late:
        assert late.apply(values) == expected
    queue = context.SimpleQueue()
    torch.multiprocessing.start_processes(report, (tensor, queue), start_method=method)
    assert queue.get() == expected
    options = {"num_workers": 1, "multiprocessing_context": context, "collate_fn": on_host}
    assert list(torch.utils.data.DataLoader(tensor[None], **options)) == [expected]


def send_back():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert values(pool.apply(make_on_own_pool)) == [[0, 1, 2]]


if __name__ == "__main__":
    if sys.argv[1] == "back":
        send_back()
    else:
        main(sys.argv[1])
