"""What a signal's handler raises reaches the program, whatever Python the allocator is running."""

import ctypes
import functools
import operator
import os
import signal
import socket
import sys
import warnings

import pytest
import rmm
import torch

import rmm_ext
from overflow.helpers import small_card
from pytorch.helpers import MIB, block, use_ours
from rmm_ext._setup.libraries import share_pool

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:GPU 0 is full")]

# Python 3.14 looks for signals after `id(...)`, but not after a call with keywords.
LIBRARIES = {
    "torch": lambda size: id(block(size)),
    "rmm": lambda size: id(rmm.DeviceBuffer(size=size)),
}
each_library = pytest.mark.parametrize("allocate", LIBRARIES.values(), ids=LIBRARIES)


class Expired(Exception):
    pass


def expire(number, frame):
    raise Expired(number)


@pytest.fixture(autouse=True)
def _handler():
    signal.signal(signal.SIGUSR1, expire)


def interrupt():
    signal.raise_signal(signal.SIGUSR1)


def over_the_pool(callback):
    pool = rmm.mr.get_current_device_resource()
    rmm.mr.set_current_device_resource(rmm.mr.FailureCallbackResourceAdaptor(pool, callback))


def test_a_signal_that_is_pending_when_the_overflow_warning_begins():
    small_card()
    block(1)
    # Neither runs a bytecode, at which the signal would be handled before the allocator.
    send = functools.partial(ctypes.CDLL(None)["raise"], signal.SIGUSR1)
    allocate = functools.partial(torch.empty, 25 * MIB, device="cuda")
    with pytest.warns(RuntimeWarning, match="is full"), pytest.raises(Expired):
        list(map(operator.call, (send, allocate)))


@each_library
def test_during_the_overflow_warning(allocate):
    small_card()
    warnings.simplefilter("always")
    warnings.showwarning = lambda *_: interrupt()
    with pytest.raises(Expired):
        allocate(100 * MIB)


@each_library
@pytest.mark.parametrize("overflow", [None, "96MiB"])
def test_during_a_spill_which_still_finishes(allocate, overflow):
    small_card(overflow=overflow)
    columns = [rmm.DeviceBuffer(size=60 * MIB)]

    def spill(size):
        interrupt()
        columns.clear()
        return True

    over_the_pool(spill)
    with pytest.raises(Expired):
        allocate(32 * MIB)
    assert not columns


@each_library
def test_a_spill_that_exits_by_itself(allocate):
    small_card()
    over_the_pool(lambda size: sys.exit(7))
    with pytest.raises(SystemExit, match="7"):
        allocate(80 * MIB)


@pytest.mark.gpu(devices=2)
@each_library
def test_while_a_deferred_pool_is_built(allocate):
    def build():
        if torch.cuda.is_initialized():
            interrupt()
        return rmm_ext.mr.VirtualPoolMemoryResource()

    rmm_ext.setup(resource_factory=build)
    torch.cuda.set_device(1)
    torch.cuda.synchronize()
    with pytest.raises(Expired):
        allocate(MIB)
    assert rmm_ext.stats(1).peak_live_bytes == MIB


@each_library
@pytest.mark.parametrize("step", ["take", "give"])
def test_in_a_resource_written_in_python(allocate, step):
    use_ours()
    pool = rmm.mr.get_current_device_resource()
    steps = {"take": pool.allocate, "give": pool.deallocate}

    def call(name, *arguments):
        if name == step:
            interrupt()
        return steps[name](*arguments)

    take, give = (functools.partial(call, name) for name in steps)
    rmm.mr.set_current_device_resource(rmm.mr.CallbackMemoryResource(take, give))
    with pytest.raises(Expired):
        allocate(MIB)
    assert pool.stats().peak_live_bytes == MIB
    assert pool.stats().live_bytes == 0


def test_while_the_last_tensor_takes_a_replaced_resource_with_it():
    class Spiller:
        def __call__(self, size):
            return False

        def __del__(self):
            interrupt()

    use_ours()
    over_the_pool(Spiller())
    tensors = [block(MIB)]
    rmm_ext.reinitialize()
    with pytest.raises(Expired):
        tensors.clear()


def test_while_a_library_is_pointed_at_the_pool(tmp_path, monkeypatch):
    source = "import signal\nclass cuda:\n  set_allocator = lambda _: signal.raise_signal(10)"
    (tmp_path / "cupy.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    share_pool()
    with warnings.catch_warnings(action="error"), pytest.raises(Expired):
        import cupy  # noqa: F401


def test_each_signal_is_heard_once_and_its_handling_stays_as_it_was():
    def action():
        found = ctypes.create_string_buffer(256)
        assert ctypes.CDLL(None).sigaction(signal.SIGUSR2, None, found) == 0
        return found[:8], found[136:140]  # the C handler and its flags

    def spill(size):
        os.kill(os.getpid(), signal.SIGUSR2)
        interrupt()
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        heard.append("spilled")

    small_card()
    over_the_pool(spill)
    heard, (loop, waker) = [], socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    signal.set_wakeup_fd(waker.fileno())
    signal.signal(signal.SIGHUP, expire)
    signal.signal(signal.SIGUSR2, lambda number, frame: heard.append(number))
    signal.siginterrupt(signal.SIGUSR2, False)
    before = action()
    with pytest.raises(Expired):
        LIBRARIES["rmm"](80 * MIB)
    assert heard == ["spilled", signal.SIGUSR2]
    assert sorted(loop.recv(8)) == [signal.SIGUSR1, signal.SIGUSR2]
    assert action() == before
    assert signal.getsignal(signal.SIGUSR1) is expire
    assert signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
