"""Reading frames: right, without the GIL, and harmless where it cannot be done."""

import ctypes
import sys
import threading
import warnings
from pathlib import Path

import pytest
import rmm
import torch

import rmm_ext
from core.helpers import MiB, tensor
from rmm_ext._adaptor import core, toolchain
from rmm_ext._native import _stacks
from support import run, run_python

pytestmark = pytest.mark.gpu


def test_samples_have_the_frames_that_python_sees():
    run_python(Path(__file__).with_name("walking.py"))


def test_threads_that_allocate_fail_and_explain_at_once_are_all_named():
    rmm_ext.setup(stacks="all", maximum_pool_size=256 * MiB)
    sys.setswitchinterval(1e-5)
    kept = []

    def work():
        weight = torch.ones(8, device="cuda", requires_grad=True)
        for step in range(150):
            exec(f"tensor({step + 1})")  # its code dies while others are reading theirs
            (weight * 2).sum().backward()
            kept.append(rmm.DeviceBuffer(size=512))
            if step % 10 == 0:  # each of these looks at every live object
                with pytest.raises(torch.OutOfMemoryError):
                    tensor(512 * MiB)
                rmm_ext.explain()

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    site = rmm_ext.explain().sites[0]
    assert (site.function, site.library, site.blocks) == ("work", "rmm", 600)


HOLDING_THE_GIL = """
#include <atomic>
#include <chrono>
#include <new>
#include <thread>
static std::atomic<int> stage;
// Called without the GIL. It allocates once another thread has it.
extern "C" void allocate(void* (*hook)(size_t, int, void*)) {
  for (stage = 1; stage != 2;) std::this_thread::yield();
  hook(4096, 0, nullptr);
  try { hook(size_t{1} << 45, 0, nullptr); } catch (const std::bad_alloc&) { stage = 3; }
}
extern "C" void wait_for_allocator() { while (stage != 1) std::this_thread::yield(); }
// Called with the GIL, which it keeps.
extern "C" bool hold() {
  stage = 2;
  const auto end = std::chrono::steady_clock::now() + std::chrono::seconds(20);
  while (stage != 3 && std::chrono::steady_clock::now() < end) std::this_thread::yield();
  return stage == 3;
}
"""


def test_a_sample_and_an_error_are_made_while_another_thread_keeps_the_gil(tmp_path):
    source, library = tmp_path / "gil.cpp", tmp_path / "gil.so"
    source.write_text(HOLDING_THE_GIL)
    run([*toolchain.compiler(), "-shared", "-fPIC", source, "-o", library])
    rmm_ext.setup(stacks="all")
    releasing, keeping = ctypes.CDLL(library), ctypes.PyDLL(library)
    keeping.hold.restype = ctypes.c_bool

    class Greedy(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x.clone()

        @staticmethod
        def backward(context, gradient):
            releasing.allocate(ctypes.c_void_p(core.address("allocate")))
            return gradient

    loss = Greedy.apply(torch.ones(1, device="cuda", requires_grad=True))
    thread = threading.Thread(target=loss.backward)
    thread.start()
    releasing.wait_for_allocator()
    assert keeping.hold()
    thread.join()
    (site,) = [site for site in rmm_ext.explain().sites if site.bytes == 4096]
    assert (site.function, site.nodes) == ("backward", ("GreedyBackward",))


def test_daemon_threads_may_go_on_allocating_at_exit():
    code = """if True:
        import rmm, rmm_ext, threading, time
        rmm_ext.reinitialize(stacks="all")
        def churn(depth):
            while not depth:
                rmm.DeviceBuffer(size=512)
            churn(depth - 1)
        for _ in range(4):
            threading.Thread(target=churn, args=[200], daemon=True).start()
        time.sleep(0.2)
    """
    assert run_python("-c", code).stderr == ""


def test_where_frames_cannot_be_read_it_says_so_once_and_all_else_works():
    _stacks.stop()  # as on a Python whose layout is unknown
    with warnings.catch_warnings(record=True, action="always") as said:
        rmm_ext.reinitialize(stacks="off")
        assert said == []
        rmm_ext.reinitialize()
        rmm_ext.setup(stacks="all")
    assert ["cannot read the frames" in str(warning.message) for warning in said] == [True]
    _kept = tensor(MiB)
    (site,) = rmm_ext.explain().sites
    assert (site.place, site.bytes, site.library) == ("(no Python frame)", MiB, "torch")
