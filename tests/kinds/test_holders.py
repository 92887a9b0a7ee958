"""`explain(holders=True)` names the variable that keeps a line's tensors."""

import collections
import gc
import sys
import threading
import types
import weakref

import pytest
import rmm
import torch

import rmm_ext
from core.helpers import MiB, tensor
from rmm_ext._kinds import holders as search

pytestmark = pytest.mark.simulated(devices=1, gib=1)


@pytest.fixture(autouse=True)
def _pool(_simulated_gpus, monkeypatch):
    monkeypatch.setattr(search, "SECONDS", 120)  # however busy the machine is
    rmm_ext.setup()


def holders():
    return rmm_ext.explain(holders=True).sites[0].holders


class Meter:
    def __init__(self):
        self.by_step = {}


class Slotted:
    __slots__ = ("recent",)


def test_a_list():
    history = [tensor(MiB) for _ in range(5)]
    found = rmm_ext.explain(holders=True)
    assert found.sites[0].holders == ("history",)
    assert "5.00 MiB    0%  history (in test_a_list()) keeps memory from" in str(found)
    assert "history (in test_a_list())" in found._repr_html_()
    assert rmm_ext.explain().sites[0].holders == ()
    del history


def test_attributes_and_slots_come_largest_first():
    meter, slotted = Meter(), Slotted()
    meter.by_step.update({step: tensor(MiB)[:5] for step in range(5)})
    slotted.recent = collections.deque([tensor(MiB) for _ in range(7)])
    assert holders() == ("slotted.recent", "meter.by_step[...]")


def test_a_global_and_a_class_attribute(monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "cache", [tensor(2 * MiB)], raising=False)
    monkeypatch.setattr(Meter, "best", tensor(MiB), raising=False)
    assert {"cache", f"{__name__}.Meter.best"} <= set(holders())


def test_a_library_that_keeps_it():
    torch.nn.functional.cache = {"last": tensor(MiB)}
    assert holders() == ("torch.nn.functional.cache[...]",)


def test_the_graph_of_a_loss():
    model = torch.nn.Sequential(torch.nn.Linear(64, 1024), torch.nn.Tanh()).cuda()
    inputs = torch.ones(1024, 64, device="cuda")
    losses = [model(inputs).mean() for _ in range(4)]
    found = rmm_ext.explain(holders=True)
    assert found.sites[0].holders == ("losses",)
    assert "through its autograd graph" in str(found)
    assert {site.holders for site in found.sites[1:]} == {("model[...].weight",), ("inputs",)}
    del losses


def test_the_closure_of_a_hook():
    def watch(module):
        outputs = []
        module.register_forward_hook(lambda _, inputs, output: outputs.append(output))

    model = torch.nn.ModuleDict({"head": torch.nn.Tanh()})
    watch(model.head)
    model.head(torch.ones(MiB, device="cuda"))
    assert holders() == ("model.head._forward_hooks[...].<closure of <lambda>>.outputs",)


def test_a_stored_exception():
    def step():
        batch = tensor(MiB)
        raise ValueError(len(batch))

    errors = []
    try:
        step()
    except ValueError as error:
        errors.append(error)
    assert holders() == ("errors[...].__traceback__.<frame of step>.batch",)
    errors[0].__traceback__.tb_next.tb_frame.clear()
    assert torch.cuda.memory_allocated() == 0


def test_a_suspended_generator():
    def batches():
        data = tensor(MiB)
        yield len(data)

    next(loader := batches())
    assert holders() == ("loader.<frame of batches>.data",)
    del loader


def test_a_reference_cycle():
    gc.disable()
    meter = Meter()
    meter.by_step[0], meter.callbacks = tensor(MiB), (meter.__init__,)
    del meter
    assert holders() == ("<Meter in a reference cycle>.by_step[...]",)
    gc.collect()
    assert torch.cuda.memory_allocated() == 0


def test_a_model_is_one_holder_and_has_its_gradients():
    model = torch.nn.TransformerEncoderLayer(512, 2, device="cuda")
    sum(parameter.sin().sum() for parameter in model.parameters()).backward()
    assert {site.holders for site in rmm_ext.explain(holders=True).sites} >= {("model",)}
    (gradients,) = [
        site for site in rmm_ext.explain(holders=True).sites if site.bytes > MiB and site.nodes
    ]
    assert gradients.holders == ("model",)


def test_a_buffer_of_rmm():
    table = types.SimpleNamespace(column=rmm.DeviceBuffer(size=MiB))
    assert holders() == ("table.column",)
    del table


def test_another_threads_variable():
    ready, done = threading.Event(), threading.Event()

    def prefetch():
        _queued = tensor(MiB)
        ready.set()
        done.wait()

    threading.Thread(target=prefetch).start()
    ready.wait()
    found = holders()
    done.set()
    assert found == ("_queued",)


def test_nothing_is_kept_alive():
    gc.disable()
    weight = torch.ones(MiB, device="cuda", requires_grad=True)
    loss = weight.sin().sin().sum()
    alive = weakref.ref(weight)
    found = rmm_ext.explain(holders=True)
    del weight, loss
    assert (alive(), torch.cuda.memory_allocated()) == (None, 0)
    assert found.sites[0].holders


def test_a_debugger_loses_no_variable():
    def debugged():
        kept = tensor(MiB)
        return len(kept)

    def trace(frame, event, argument):
        if event == "line" and frame.f_lineno == debugged.__code__.co_firstlineno + 2:
            seen.append(holders())
        return trace

    seen = []
    sys.settrace(trace)
    size = debugged()
    sys.settrace(None)
    assert (size, seen) == (MiB, [("kept",)])


def test_none_of_the_users_code_is_called():
    calls = []

    def noting(name):
        def method(self, *arguments, **keywords):
            calls.append(name)
            raise RuntimeError(name)

        return method

    names = ["getattribute", "getattr", "iter", "len", "bool", "repr", "str", "eq", "getitem"]
    methods = {f"__{name}__": noting(name) for name in names}
    methods |= {name: noting(name) for name in ("items", "values", "keys")}
    methods |= {
        name: property(noting(name)) for name in ("__class__", "__dict__", "grad", "grad_fn")
    }
    box, table, row = (type("Spy", (base,), methods)() for base in (object, dict, list))
    function = {"__torch_function__": classmethod(noting("function"))}
    kept = tensor(MiB).as_subclass(type("Spy", (torch.Tensor,), methods | function))
    list.append(row, kept)
    dict.__setitem__(table, 0, row)
    object.__setattr__(box, "table", table)
    del kept, row, table
    calls.clear()
    assert (holders(), calls) == (("box.table[...]",), [])


def test_the_search_gives_up(monkeypatch):
    monkeypatch.setattr(search, "SECONDS", 0)
    _kept = tensor(MiB)
    found = rmm_ext.explain(holders=True)
    assert found.sites[0].holders == ()
    assert "gave up" in str(found)


def test_a_variables_name_stays_text():
    meter = Meter()
    setattr(meter, "<b>\x1b[2J\n", tensor(MiB))
    found = rmm_ext.explain(holders=True)
    assert "meter.<b>?[2J? " in str(found)
    assert "<b>" not in found._repr_html_()
