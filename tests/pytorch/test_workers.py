"""Workers open our tensors with no call of their own, and where they cannot, nothing hangs."""

import multiprocessing
import operator
from pathlib import Path

import pytest
import torch

from pytorch.helpers import FORK, MIB, block, use_ours
from support import run_python

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:A CUDA tensor could not be sent")]
WAIT = 60


@pytest.mark.parametrize(
    "way",
    [
        "fork",
        pytest.param("spawn", marks=pytest.mark.slow),
        pytest.param("forkserver", marks=pytest.mark.slow),
        pytest.param("back", marks=pytest.mark.slow),
    ],
)
def test_workers_that_never_import_rmm_ext(way):
    assert "rmm_ext" not in run_python(Path(__file__).with_name("workers.py"), way).stderr.replace(
        "rmm_ext: compiling", ""
    )


def test_a_pool_that_was_forked_too_late_fails_the_task_and_goes_on():
    use_ours()
    tensor = block(MIB)
    with FORK.Pool(1) as pool:
        with pytest.raises(RuntimeError, match="in forked subprocess"):
            pool.map_async(operator.truth, [*range(300), tensor], chunksize=1).get(WAIT)
        assert pool.apply_async(abs, [-1]).get(WAIT) == 1


def managed_block():
    use_ours(managed_memory=True)
    return block(MIB)


def test_a_result_that_cannot_be_opened_is_the_tasks_error():
    with FORK.Pool(1) as pool:
        with pytest.raises(RuntimeError, match="managed"):
            pool.apply_async(managed_block).get(WAIT)
        assert pool.apply_async(abs, [-1]).get(WAIT) == 1


def test_an_initializers_tensor_that_cannot_be_opened_fails_each_task():
    with multiprocessing.get_context("spawn").Pool(1, torch.numel, [managed_block()]) as pool:
        for _ in range(2):
            with pytest.raises(RuntimeError, match="managed"):
                pool.apply_async(abs, [-1]).get(WAIT)
