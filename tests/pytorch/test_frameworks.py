"""Training frameworks run unchanged, and ask for the same bytes under either allocator."""

import math

import pytest
import torch
import torch.distributed as dist

from pytorch.helpers import MIB, leaving_cuda_alone, same_under_both, under_both

with leaving_cuda_alone():
    import lightning
    from accelerate.utils import find_executable_batch_size
    from lightning.pytorch.callbacks import DeviceStatsMonitor
    from lightning.pytorch.plugins.environments import LightningEnvironment
    from lightning.pytorch.tuner import Tuner
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments


def bytes_requested():
    stats = torch.cuda.memory_stats()
    assert stats["requested_bytes.all.peak"] > 0
    return stats["requested_bytes.all.allocated"], stats["allocation.all.allocated"]


def one_gpu(monkeypatch):
    """Trainer would spread over every GPU that it sees."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)


@pytest.mark.gpu(compute=True)
def test_hugging_face_trainer(tmp_path, monkeypatch):
    one_gpu(monkeypatch)

    def scenario():
        torch.manual_seed(0)
        model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_embd=32, n_layer=1, n_head=2))
        samples = [{"input_ids": torch.arange(16), "labels": torch.arange(16)}] * 8
        arguments = TrainingArguments(
            tmp_path,
            max_steps=3,
            per_device_train_batch_size=4,
            skip_memory_metrics=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        result = Trainer(model, arguments, train_dataset=samples).train()
        assert result.metrics["train_mem_gpu_peaked_delta"] > 0
        return result.global_step, bytes_requested(), round(result.training_loss, 4)

    steps, _, loss = same_under_both(scenario)
    assert (steps, loss) == (3, pytest.approx(math.log(64), rel=0.1))  # it has hardly learnt yet


@pytest.mark.simulated(devices=1, gib=1)
def test_accelerate_finds_a_batch_size():
    def scenario():
        model = torch.nn.Linear(1024, 1024).cuda()

        @find_executable_batch_size(starting_batch_size=12)
        def train(batch_size):
            model(torch.empty(batch_size, 16 * 1024, 1024, device="cuda")).sum().backward()
            return batch_size

        return train(), torch.cuda.memory_stats()["num_ooms"]

    (theirs, _), (ours, failures) = under_both(scenario)
    assert theirs <= ours == 7  # two tensors of 64 MiB a sample
    assert failures == 4


class Regression(lightning.LightningModule):
    def __init__(self, scratch_bytes_per_sample=0):
        super().__init__()
        self.layer, self.batch_size = torch.nn.Linear(32, 32), 2
        self.scratch_bytes_per_sample = scratch_bytes_per_sample

    def training_step(self, batch):
        size = len(batch) * self.scratch_bytes_per_sample
        _scratch = torch.empty(size, dtype=torch.uint8, device=self.device)
        return self.layer(batch).sum()

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.ones(256, 32), self.batch_size)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def lightning_trainer(folder, **options):
    return lightning.Trainer(
        accelerator="cuda",
        devices=1,
        max_steps=3,
        default_root_dir=folder,
        logger=lightning.pytorch.loggers.CSVLogger(folder),
        enable_progress_bar=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        # Otherwise it looks for MPI, and fails where mpi4py is installed without an MPI library.
        plugins=[LightningEnvironment()],
        **options,
    )


@pytest.mark.gpu
def test_lightning_trainer_with_its_device_monitor(tmp_path):
    def scenario():
        trainer = lightning_trainer(tmp_path, callbacks=[DeviceStatsMonitor()], log_every_n_steps=1)
        trainer.fit(Regression())
        return trainer.global_step, bytes_requested()

    assert same_under_both(scenario)[0] == 3


@pytest.mark.simulated(devices=1, gib=1)
def test_lightning_finds_a_batch_size(tmp_path):
    def scenario():
        return Tuner(lightning_trainer(tmp_path)).scale_batch_size(Regression(50 * MIB))

    assert same_under_both(scenario) == 16


@pytest.mark.gpu
def test_fsdp2():
    def scenario():
        dist.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
        mesh = dist.init_device_mesh("cuda", (4,))
        model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(3)))
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(3):
            model(torch.ones(8, 1024, device="cuda")).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return bytes_requested(), model[0].weight.to_local().shape

    assert same_under_both(scenario)[1] == (256, 1024)
