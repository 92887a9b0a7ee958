"""Regions, pauses and the tensors that other processes have."""

import os
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch

import rmm_ext
import simcuda
from pytorch.helpers import FORK, MIB, block, started, use_ours
from regions.helpers import is_mapped, mark_of, marked
from rmm_ext import pause, region, resume

WAIT = 60


def heard(pipe):
    assert pipe.poll(WAIT)
    return pipe.recv()


def receiver(pipe, is_ours=True):
    """Opens what it is sent, closes it when sent None, and answers with its mark or the error."""
    if is_ours:
        use_ours()
    while (message := heard(pipe)) != "end":
        if message == "die":
            os._exit(0)
        try:
            tensor = message and pickle.loads(message)
            pipe.send(None if tensor is None else mark_of(tensor))
        except RuntimeError as error:
            pipe.send(str(error))


@pytest.fixture
def other(request):
    ours, theirs = FORK.Pipe()

    def ask(message):
        ours.send(bytes(ForkingPickler.dumps(message)) if torch.is_tensor(message) else message)
        return heard(ours)

    with started(receiver, theirs, getattr(request, "param", True)) as ask.result:
        ask.tell = ours.send
        yield ask


@pytest.mark.gpu
def test_pages_cannot_be_paused_while_another_process_has_them_open(other):
    use_ours()
    shared, private = region("shared")(marked)(3 * MIB, 1), region("private")(marked)(MIB, 2)
    assert other(shared) == 1
    before = rmm_ext.stats()
    for name in ("shared", None):
        with pytest.raises(RuntimeError, match=r"another process \(\d+\) has opened"):
            pause(name)
    assert rmm_ext.stats() == before
    assert pause("private") == 2 * MIB

    other(None)
    assert pause("shared") == 4 * MIB
    resume()
    assert (other(shared), mark_of(private)) == (1, 2)


@pytest.mark.gpu
def test_a_receiver_that_has_died_holds_nothing_up(other):
    use_ours()
    tensor = marked(MIB, 1)
    assert other(tensor) == 1
    other.tell("die")
    with pytest.raises(AssertionError, match="died"):
        other.result()
    assert pause() == 2 * MIB
    del tensor


@pytest.mark.gpu
def test_a_paused_tensor_can_be_neither_opened_nor_sent(other):
    use_ours()
    sent = bytes(ForkingPickler.dumps(tensor := marked(MIB, 1)))
    pause()
    assert "is paused" in other(sent)
    with pytest.warns(RuntimeWarning, match="is paused"):
        assert "is paused" in other(tensor)
    resume()
    assert pause() == 2 * MIB


@pytest.mark.gpu
@pytest.mark.parametrize("other", [False], indirect=True)
def test_pytorch_s_own_allocator_opens_a_legacy_ipc_region(other):
    use_ours()
    assert other(region("shared", legacy_ipc=True)(marked)(MIB, 5)) == 5


@pytest.mark.simulated(devices=1, gib=1)
@pytest.mark.parametrize("names", [["staging"] * 3, ["a", "b", "c"]])
def test_a_paused_trainer_sends_from_another_region_whose_pages_do_not_pile_up(other, names):
    use_ours()
    trainer = marked(4 * MIB, 9)
    for turn, name in enumerate(names):
        pause()
        assert simcuda.used(0) == 0
        assert other(region(name)(marked)(200 * MIB, turn)) == turn
        other(None)
        resume()
    assert mark_of(trainer) == 9


@pytest.mark.simulated(devices=1, gib=1)
def test_a_resume_takes_back_what_was_sent_once_its_receiver_has_dropped_it(other):
    use_ours()
    trainer = block(600 * MIB)
    pause()
    assert other(region("staging")(marked)(600 * MIB, 1)) == 1
    with pytest.raises(MemoryError, match="still paused"):
        resume()
    other(None)
    resume()
    assert is_mapped(trainer)


def test_a_refused_pause_of_torch_memory_saver_discards_no_other_tag(other):
    rmm_ext.setup()
    from torch_memory_saver import torch_memory_saver as saver

    with saver.region(tag="cache"):
        cache = marked(MIB, 1)
    with saver.region(tag="weights"):
        weights = marked(MIB, 2)
    assert other(weights) == 2
    with pytest.raises(RuntimeError, match="has opened"):
        saver.pause()
    assert mark_of(cache) == 1
