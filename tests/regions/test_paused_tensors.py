"""What can be done with a paused tensor, and what says that it cannot."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import rmm_ext
from pytorch.helpers import use_ours
from rmm_ext import pause, region, resume

pytestmark = pytest.mark.gpu
REFUSAL = r'region "a" is paused. Call rmm_ext.resume\("a"\)'

USES = {
    "operand": lambda t: torch.ones(4, 4, device="cuda") + t,
    "in place": lambda t: t.zero_(),
    "out": lambda t: torch.neg(torch.ones(4, 4, device="cuda"), out=t),
    "product": lambda t: t @ t,
    "view": lambda t: t[1:].t().sum(),
    "list": lambda t: torch.cat([torch.ones(4, 4, device="cuda"), t]),
    "foreach": lambda t: torch._foreach_add_([t], 1),
    "index": lambda t: torch.ones(4, device="cuda")[t.view(torch.int32)],
    "fill from the host": lambda t: t.copy_(torch.ones(4, 4)),
    "item": lambda t: t[0, 0].item(),
    "tolist": lambda t: t.tolist(),
    "print": repr,
    "save": lambda t: torch.save(t, io.BytesIO()),
    "pickle": pickle.dumps,
    "deepcopy": copy.deepcopy,
    "inference": torch.inference_mode()(lambda t: t * 2),
    "thread": lambda t: ThreadPoolExecutor(1).submit(t.cpu).result(),
}


def test_each_use_names_the_region_and_the_cure_and_harms_nothing():
    use_ours()
    with region("a"):
        tensor = torch.full((4, 4), 7.0).cuda()
    pause("a")
    for use in USES.values():
        with pytest.raises(RuntimeError, match=REFUSAL):
            use(tensor)
    assert torch.ones(2).cuda().tolist() == [1, 1]
    resume("a")
    assert tensor.tolist() == [[7] * 4] * 4


def test_so_does_a_backward_pass_and_a_pause_of_the_whole_pool():
    use_ours()
    weight = torch.ones(4, device="cuda", requires_grad=True)
    loss = (weight * region("a")(torch.ones)(4, device="cuda")).sum()
    pause("a")
    with pytest.raises(RuntimeError, match=REFUSAL):
        loss.backward()
    pause()
    resume("a")
    with pytest.raises(RuntimeError, match=r"the pool is paused. Call rmm_ext.resume\(\)"):
        weight.cpu()


def test_what_reads_no_element_goes_on_working():
    use_ours()
    with region("a"):
        model = torch.nn.Linear(4, 4).cuda()
    tensor, address = model.weight, model.weight.data_ptr()
    pause("a")
    views = [tensor.detach(), tensor.view(-1), tensor.t(), tensor[0], tensor.cuda(), tensor.data]
    views += [model.state_dict()["weight"], tensor.contiguous(), tensor.split(2)[0]]
    views += [torch.empty(0, device="cuda").set_(tensor.untyped_storage())]
    assert {view.data_ptr() for view in views} == {address}
    assert torch.zeros_like(tensor).shape == tensor.to("meta").shape == (4, 4)
    assert not tensor.is_pinned()
    assert tensor.is_set_to(tensor)
    tensor.record_stream(torch.cuda.current_stream())
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        tensor.detach().zero_()
    tensor.untyped_storage().resize_(0)
    del model, tensor, views
    assert rmm_ext.stats().paused_bytes == 0


def test_a_function_may_resume_its_own_input():
    class Waking(torch.autograd.Function):
        @staticmethod
        def forward(_, tensor):
            resume("a")
            return tensor.cpu()

    use_ours()
    tensor = region("a")(torch.ones(2).cuda)()
    pause("a")
    assert Waking.apply(tensor).tolist() == [1, 1]
