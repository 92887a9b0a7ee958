"""The kinds under the frameworks that people train with. One rank stands for a job of four."""

import copy
import sys

import pytest
import torch
from torch import distributed, nn

import rmm_ext
from core.helpers import MiB
from kinds.truth import bytes_of, check, check_a_step, state_of
from support.installs import pip

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900), pytest.mark.simulated(devices=1, gib=8)]
RANKS = 4
# Accelerate imports DeepSpeed wherever it is installed, so these stay out of the environment.
RELEASES = "peft==0.22.0", "deepspeed==0.20.4", "einops", "hjson", "py-cpuinfo"


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frameworks")
    pip(sys.executable, "install", "--no-deps", "--target", folder, *RELEASES)
    return folder


@pytest.fixture(autouse=True)
def _pool(_simulated_gpus, _no_launcher, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    rmm_ext.setup()


@pytest.fixture
def ranks():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    distributed.init_process_group("fake", rank=0, world_size=RANKS, store=FakeStore())


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_layer=2, n_embd=512, n_head=8, vocab_size=8192, use_cache=False)
    return GPT2LMHeadModel(config)


def perceptrons():
    block = nn.Sequential(nn.Linear(512, 2048), nn.GELU(), nn.Linear(2048, 512))
    return nn.Sequential(*(copy.deepcopy(block) for _ in range(4))).cuda()


def inputs():
    return torch.ones(4096, 512, device="cuda")


class Watch:
    """Checks the kinds from a framework's callbacks."""

    def __init__(self, model):
        self.steps, self.found = 0, None
        model.register_forward_pre_hook(self._before_forward)
        model.register_forward_hook(self._after_forward)

    def _before_forward(self, *_):
        self._before = torch.cuda.memory_allocated()

    def _after_forward(self, *_):
        if self.steps:  # the first makes workspaces
            self.found = rmm_ext.explain()
            check({"activations": torch.cuda.memory_allocated() - self._before}, self.found)

    def before_step(self, model, optimizer):
        check(state_of(model, optimizer))
        self.steps += 1


@pytest.mark.parametrize("bf16", [False, True])
def test_trainer(bf16):
    import transformers

    class Callback(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, optimizer, **others):
            watch.before_step(model, optimizer)

    watch, tokens = Watch(model := gpt2()), torch.ones(256, dtype=torch.long)
    arguments = transformers.TrainingArguments(
        "out", max_steps=2, report_to="none", save_strategy="no", bf16=bf16
    )
    data = [{"input_ids": tokens, "labels": tokens}] * 16
    transformers.Trainer(model, arguments, train_dataset=data, callbacks=[Callback()]).train()
    assert watch.steps == 2
    assert "NewGELUActivation" in list(watch.found.modules)[:2]
    assert watch.found.sites[0].file == __file__
    assert "/transformers/" in watch.found.sites[0].model_frame.file


def test_lightning():
    import lightning
    from lightning.pytorch.plugins.environments import LightningEnvironment

    class Regression(lightning.LightningModule):
        def training_step(self, batch):
            return self.layers(batch).sum()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

        def on_before_optimizer_step(self, optimizer):
            watch.before_step(self, optimizer)

    model = Regression()
    model.layers = perceptrons()
    watch = Watch(model.layers)
    trainer = lightning.Trainer(
        max_steps=2, logger=False, enable_checkpointing=False, plugins=[LightningEnvironment()]
    )
    trainer.fit(model, torch.utils.data.DataLoader(torch.ones(8192, 512), batch_size=4096))
    assert (watch.steps, list(watch.found.modules)) == (2, ["Linear", "GELU"])


def test_lora(packages, monkeypatch):
    monkeypatch.syspath_prepend(packages)
    import peft

    config = peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True)
    model = peft.get_peft_model(gpt2(), config).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    tokens = torch.ones(8, 256, dtype=torch.long, device="cuda")
    found = check_a_step(model, optimizer, lambda: model(tokens, labels=tokens).loss)
    assert 0 < found.kinds["optimizer"] < found.kinds["parameters"] / 50


@pytest.mark.parametrize("as_views", [False, True])
def test_ddp(ranks, as_views):
    def keep_own(_, bucket):
        (future := torch.futures.Future()).set_result(bucket.buffer())
        return future

    model = nn.parallel.DistributedDataParallel(
        perceptrons(), gradient_as_bucket_view=as_views, init_sync=False
    )
    model.register_comm_hook(None, keep_own)
    model._has_rebuilt_buckets = True
    batch = inputs()
    found = check_a_step(model, torch.optim.AdamW(model.parameters()), lambda: model(batch).sum())
    has_a_copy = found.kinds["other"] > found.kinds["gradients"]
    assert has_a_copy != as_views


def test_fsdp2(ranks):
    from torch.distributed.fsdp import fully_shard

    model, batch = perceptrons(), inputs()
    whole = bytes_of(model.parameters())
    for module in (*model, model):
        fully_shard(module)
    found = check_a_step(model, torch.optim.AdamW(model.parameters()), lambda: model(batch).sum())
    assert found.kinds["gradients"] == whole // RANKS
    assert list(found.modules) == ["Linear", "GELU"]


@pytest.mark.simulated(devices=1, gib=1, compute=True, races=False)  # it reads values
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_deepspeed(ranks, packages, monkeypatch, stage):
    monkeypatch.syspath_prepend(packages)
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setenv("DS_ACCELERATOR", "cuda")
    import deepspeed

    model, batch = perceptrons(), torch.ones(256, 512, device="cuda", dtype=torch.bfloat16)
    count = sum(parameter.numel() for parameter in model.parameters())
    zero = {"stage": stage, "reduce_bucket_size": MiB, "stage3_param_persistence_threshold": 0}
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.AdamW(model.parameters()),
        config={"train_batch_size": RANKS, "bf16": {"enabled": True}, "zero_optimization": zero},
    )
    engine.backward(engine(batch).sum())
    engine.step()
    before = torch.cuda.memory_allocated()
    loss = engine(batch).sum()
    if stage < 3:  # which keeps some gathered parameters for the backward pass
        check({"activations": torch.cuda.memory_allocated() - before})
    else:
        check({"activations": 4 * 256 * (2 * 2048 + 512) * 2})
    engine.backward(loss)
    # A parameter takes 2 bytes, its gradient 2, and its float32 copy and Adam's state 12.
    check(
        {
            "optimizer": 12 * count // (RANKS if stage >= 1 else 1),
            "gradients": 2 * count // (RANKS if stage >= 1 else 1),
            "parameters": 2 * count // (RANKS if stage >= 3 else 1),
            "activations": 0,
        }
    )


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compile(backend):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = perceptrons()

        def forward(self, x):
            return self.layers(x).sum()

    model, batch = torch.compile(Model(), backend=backend, dynamic=False), inputs()
    optimizer = torch.optim.AdamW(model.parameters())
    found = check_a_step(model, optimizer, lambda: model(batch))
    assert found.modules["Model"] == pytest.approx(found.kinds["activations"], rel=0.01)

    compiled = torch._dynamo.utils.counters["frames"]["total"]
    with pytest.raises(torch.OutOfMemoryError, match="The activations need at least"):
        _losses = [model(batch) for _ in range(99)]
    assert torch._dynamo.utils.counters["frames"]["total"] == compiled
