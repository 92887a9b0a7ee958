"""Jobs on Transformers, Lightning and torchvision, each with the verdict that it was written for.

Tuning a rule on one of these takes it out of the score: move it to tests/traces, and write another.
"""

import copy
import random
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import lightning
import torch
import transformers
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from torch import nn

from benchmarks.workloads.models import cache_keyword, language_model, vision_model

Run = Callable[[], object]


class Job(NamedTuple):
    run: Run
    verdict: str


JOBS: dict[str, Job] = {}


def expects(verdict: str) -> Callable[[Run], Run]:
    def register(run: Run) -> Run:
        JOBS[run.__name__] = Job(run, verdict)
        return run

    return register


def _llama(layers: int = 4, width: int = 512) -> Any:
    sizes: Any = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": 8}
    configuration = transformers.LlamaConfig(num_hidden_layers=layers, vocab_size=8000, **sizes)
    with torch.device("cuda"):
        return transformers.LlamaForCausalLM(configuration)


def _tokens(length: int, batch: int = 4) -> torch.Tensor:
    return torch.ones(batch, length, dtype=torch.long, device="cuda")


def _lengths(count: int) -> list[int]:
    return random.Random(count).choices(range(96, 256), k=count)


def _trainer(model: Any, lengths: Iterable[int], **options: Any) -> None:
    def collate(group: list[int]) -> dict[str, torch.Tensor]:
        return dict.fromkeys(("input_ids", "labels"), _tokens(group[0]).cpu())

    settings: Any = {"num_train_epochs": 1, "per_device_train_batch_size": 1, "disable_tqdm": True}
    arguments = transformers.TrainingArguments(
        "out", report_to="none", save_strategy="no", **settings, **options
    )
    data: Any = list(lengths)
    transformers.Trainer(model, arguments, collate, data).train()


def _perceptron(width: int = 1024) -> nn.Module:
    layers = [part for _ in range(3) for part in (nn.Linear(width, width), nn.GELU())]
    return nn.Sequential(*layers).cuda()


def _rows(count: int = 1024) -> torch.Tensor:
    return torch.ones(count, 1024, device="cuda")


def _update(optimizer: torch.optim.Optimizer, output: Any) -> None:
    optimizer.zero_grad()
    output.square().mean().backward()
    optimizer.step()


class _Autoencoder(lightning.LightningModule):
    def __init__(self, *, clears: bool) -> None:
        super().__init__()
        self.layers, self.clears, self.outputs = _perceptron(), clears, list[torch.Tensor]()

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return nn.functional.mse_loss(self.layers(batch), batch)

    def validation_step(self, batch: torch.Tensor) -> None:
        self.outputs.append(self.layers(batch))

    def on_validation_epoch_end(self) -> None:
        if self.clears:
            self.outputs.clear()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())

    def fit(self) -> None:
        quiet: Any = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
        trainer = lightning.Trainer(
            devices=1, max_epochs=8, plugins=[LightningEnvironment()], **quiet
        )
        data: Any = [torch.ones(1024, 1024)]
        training, validation = (torch.utils.data.DataLoader(data * n, None) for n in (6, 2))
        trainer.fit(self, training, validation)


def _resnet(sides: Iterable[int], hook: Callable[..., None] | None = None) -> None:
    model = vision_model("resnet18")
    average = copy.deepcopy(model).requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    if hook:
        model.layer1.register_forward_hook(hook)
    for side in sides:
        _update(optimizer, model(torch.ones(8, 3, side, side, device="cuda")))
        for mean, weight in zip(average.parameters(), model.parameters(), strict=True):
            mean.lerp_(weight.detach(), 0.01)


def _folds(kept: deque[nn.Module]) -> None:
    for _ in range(6):
        kept.append(model := _perceptron())
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(8):
            _update(optimizer, model(_rows()))


def _recurrent(*, detaches: bool) -> None:
    cell, state = nn.GRUCell(1024, 1024).cuda(), _rows(64)
    optimizer = torch.optim.RMSprop(cell.parameters())
    for _ in range(16):
        for _ in range(8):
            state = cell(_rows(64), state)
        optimizer.zero_grad()
        state.sum().backward(retain_graph=not detaches)
        if detaches:
            optimizer.step()
            state = state.detach()


def _serve(answers: deque[torch.Tensor], lengths: Iterable[int]) -> None:
    model = _llama().eval()
    for length in lengths:
        with torch.inference_mode():
            answers.append(model.model(_tokens(length)).last_hidden_state)


def _decode(model: Any, tokens: int) -> None:
    cache = {cache_keyword(model): transformers.DynamicCache()}
    with torch.no_grad():
        for length in [16] + [1] * tokens:
            model(_tokens(length, batch=32), **cache)


@expects("fits")
def trainer_with_changing_lengths() -> None:
    _trainer(_llama(), _lengths(30))


@expects("fits")
def trainer_that_accumulates() -> None:
    _trainer(_llama(), _lengths(32), gradient_accumulation_steps=4, bf16=True)


@expects("fits")
def lightning_with_validation() -> None:
    _Autoencoder(clears=True).fit()


@expects("fits")
def resnet_with_an_average() -> None:
    _resnet([160] * 12)


@expects("fits")
def adversarial_pair() -> None:
    maker, critic = _perceptron(), _perceptron()
    first, second = (torch.optim.Adam(model.parameters()) for model in (critic, maker))
    for _ in range(12):
        for _ in range(3):
            _update(first, critic(maker(_rows()).detach()))
        _update(second, critic(maker(_rows())))


@expects("fits")
def folds_one_after_another() -> None:
    _folds(deque(maxlen=1))


@expects("fits")
def truncated_recurrence() -> None:
    _recurrent(detaches=True)


@expects("fits")
def server_with_a_bounded_cache() -> None:
    _serve(deque(maxlen=12), _lengths(60))


@expects("fits")
def several_generations() -> None:
    model = _llama(2)
    for tokens in 20, 35, 12, 30, 25, 33:
        _decode(model, tokens)


@expects("fits")
def unfreezing_half_way() -> None:
    body, head = _perceptron().requires_grad_(False), _perceptron()
    optimizer = torch.optim.AdamW([*body.parameters(), *head.parameters()])
    for step in range(30):
        body.requires_grad_(step >= 15)
        _update(optimizer, head(body(_rows())))


@expects("leak")
def trainer_that_keeps_logits() -> None:
    model, kept = _llama(), []
    model.lm_head.register_forward_hook(lambda *seen: kept.append(seen[-1].detach()))
    _trainer(model, _lengths(20))


@expects("leak")
def trainer_with_a_slow_leak() -> None:
    model, kept = _llama(), []
    model.register_forward_hook(lambda *_: kept.append(_rows(128)))
    _trainer(model, _lengths(60))


@expects("leak")
def lightning_that_never_clears() -> None:
    _Autoencoder(clears=False).fit()


@expects("leak")
def resnet_with_a_storing_hook() -> None:
    features = []
    _resnet([160] * 12, lambda *seen: features.append(seen[-1].detach()))


@expects("leak")
def evaluation_that_sums_losses() -> None:
    model, total = _llama().eval(), 0
    for length in _lengths(60):
        total += model(_tokens(length), labels=_tokens(length)).loss


@expects("leak")
def folds_that_keep_their_models() -> None:
    _folds(deque())


@expects("leak")
def recurrence_never_detached() -> None:
    _recurrent(detaches=False)


@expects("leak")
def server_that_keeps_answers() -> None:
    _serve(deque(), _lengths(60))


@expects("spike")
def trainer_with_one_long_batch() -> None:
    _trainer(_llama(), [*_lengths(29), 1500])


@expects("spike")
def resnet_with_one_large_image() -> None:
    _resnet([160] * 9 + [1600])


@expects("spike")
def server_with_one_long_request() -> None:
    _serve(deque(maxlen=1), [*_lengths(20), 2000, *_lengths(10)])


@expects("too large")
def trainer_with_too_much_state() -> None:
    _trainer(_llama(24, 1024), [8] * 4)


@expects("too large")
def trainer_with_too_long_batches() -> None:
    _trainer(_llama(24), [2000] * 4)


@expects("too large")
def model_larger_than_the_card() -> None:
    language_model("7b")


@expects("unknown")
def only_building_a_model() -> None:
    language_model("gpt2")


@expects("unknown")
def one_generation() -> None:
    _decode(_llama(2), 60)


@expects("unknown")
def one_step_of_trainer() -> None:
    _trainer(_llama(12), [256])


@expects("unknown")
def three_steps_with_a_storing_hook() -> None:
    features = []
    _resnet([160] * 3, lambda *seen: features.append(seen[-1].detach()))
