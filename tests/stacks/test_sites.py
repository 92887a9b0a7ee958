"""Choosing the user's line, for `explain()` and for traces."""

import _thread
import functools
import operator
import queue
import random

import pytest
import rmm

import rmm_ext
from rmm_ext._base.sites import (
    Frame,
    Holding,
    gather_sites,
    library_of,
    model_frame,
    package_of,
    site_frame,
)

PACKAGES = {
    "/home/ann/train.py": None,
    "/home/ann/torch/train.py": None,
    "/home/ann/bin/train.py": None,
    "/tmp/ipykernel_7/123.py": None,
    "<string>": None,
    "/opt/env/lib/python3.12/site-packages/torch/nn/modules/linear.py": "torch",
    "/opt/env/lib/python3.12/site-packages/transformers/trainer.py": "transformers",
    "/opt/env/lib/python3.12/site-packages/six.py": "six",
    "/opt/env/lib/python3.12/site-packages/ray/x/site-packages/cudf/frame.py": "cudf",
    "/usr/lib/python3/dist-packages/cupy/_creation/basic.py": "cupy",
    "/opt/env/lib/python3.12/site-packages/rmm/allocators/cupy.py": "cupy",
    "/opt/env/lib/python3.12/site-packages/rmm/statistics.py": "rmm",
    "/opt/env/lib/python3.12/site-packages/numba_cuda/numba/cuda/api.py": "numba",
    "/usr/lib64/python3.11/threading.py": "python",
    "<frozen runpy>": "python",
    "/opt/env/bin/torchrun": "python",
    "/tmp/torchinductor_ann/ab/code.py": "torch",
    f"/cache/ab/c{'a' * 51}.py": "torch",
    "<eval_with_key>.3": "torch",
    "/src/pytorch/torch/nn/functional.py": "torch",
    "/src/pytorch/torch/_tensor.py": "torch",
    "/src/rmm_ext/_setup/stats.py": "rmm_ext",
}
USER, TORCH, TRAINER, CUDF, OURS = (
    Frame(next(file for file in PACKAGES if PACKAGES[file] == package), 1, "f")
    for package in (None, "torch", "transformers", "cudf", "rmm_ext")
)
DISPATCH = USER._replace(line=2, function="__torch_dispatch__")


@pytest.mark.parametrize(("file", "package"), [*PACKAGES.items(), (r"C:\site-packages\a.py", "a")])
def test_a_path_tells_the_package(file, package):
    assert package_of(file) == package


@pytest.mark.parametrize(
    ("frames", "site"),
    [
        ([TORCH, TRAINER, USER, USER._replace(line=9)], USER),
        ([TORCH, TRAINER, TORCH], TRAINER),
        ([TORCH, CUDF], TORCH),
        ([USER._replace(line=9), DISPATCH, TORCH, USER], USER),
        ([TORCH, DISPATCH], None),
        ([OURS, TORCH], TORCH),
        ([OURS], None),
        ([], None),
    ],
)
def test_the_site_is_the_innermost_frame_nearest_to_the_user(frames, site):
    assert site_frame(frames) == site


def test_the_library_is_the_one_that_called_rmm():
    plumbing = Frame("/x/site-packages/rmm/a.py", 1, "f")
    assert library_of([plumbing, CUDF, USER], is_torch=False) == "cudf"
    assert library_of([plumbing, USER, CUDF], is_torch=False) == "rmm"
    assert library_of([CUDF], is_torch=True) == "torch"


def test_stacks_of_one_line_and_library_add_up():
    sites = gather_sites(
        [
            Holding((TORCH, USER), "A", "torch", 10, 0.4),
            Holding((USER,), "B", "torch", 30, 1.4),
            Holding((CUDF, USER), "", "cudf", 50, 1),
            Holding((), "C", "torch", 5, 1),
        ]
    )
    assert [(s.function, s.library, s.bytes, s.blocks, s.nodes, s.frames) for s in sites] == [
        ("f", "cudf", 50, 1, (), (CUDF, USER)),
        ("f", "torch", 40, 2, ("B", "A"), (USER,)),
        ("C", "torch", 5, 1, ("C",), ()),
    ]


@pytest.mark.gpu
def test_the_core_chooses_the_same_line_and_library():
    rmm_ext.reinitialize(stacks="all")
    chance, kept, done = random.Random(0), [], queue.SimpleQueue()
    for _ in range(300):
        call = functools.partial(rmm.DeviceBuffer, size=1)
        for depth in range(chance.randint(1, 5)):
            code = compile("lambda: call()", chance.choice(list(PACKAGES)), "eval")
            call = eval(code, {"call": call})
            name = chance.choice(["f", "f", "f", "__torch_dispatch__"])
            call.__code__ = call.__code__.replace(co_name=name, co_firstlineno=depth + 1)
        # On a thread that has no frame of this file, so that some stacks have none of a user.
        _thread.start_new_thread(list, (map(done.put, map(operator.call, [call])),))
        kept[:] = [done.get()]
        (site,) = rmm_ext.explain().sites
        assert Frame(site.file, site.line, site.function) == (
            site_frame(site.frames) or ("", 0, "")
        )
        assert site.model_frame == model_frame(site.frames)
        assert site.library == library_of(site.frames, is_torch=False)
        kept.clear()
