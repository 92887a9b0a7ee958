"""Jobs whose memory rises for a good reason, as programs: `python healthy.py NAME [STEPS]`."""

import functools
import random
import sys

import torch
from torch import nn

import rmm_ext

WIDTH, STEPS = 256, 60


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.widen, self.narrow = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        weights = (x @ x.transpose(1, 2)).softmax(-1)
        return x + self.narrow(self.widen(self.norm(weights @ x)).relu())


class Job:
    def __init__(self, layers=2):
        self.model = nn.Sequential(*(Block() for _ in range(layers))).cuda()
        self.optimizer = torch.optim.AdamW(self.model.parameters())

    def accumulate(self, length=128):
        loss = self.model(batch(length)).square().mean()
        loss.backward()
        return loss.detach()

    def train(self, length=128):
        loss = self.accumulate(length)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss


def batch(length=128):
    return torch.randn(8, length, WIDTH, device="cuda")


def warm_up(steps):
    job = Job()
    for step in range(steps):
        job.train(min(32 + 16 * step, 256))


def late_optimizer_state(steps):
    job = Job(layers=8)
    for _ in range(steps // 4):
        job.accumulate()
    job.train()
    job.accumulate()


def varying_lengths(steps):
    job, lengths = Job(), random.Random(steps)
    for _ in range(steps):
        job.train(lengths.randint(32, 256))


def sorted_lengths(steps):
    job = Job()
    for step in range(steps):
        job.train(64 + 192 * step // steps)


def bounded_cache(steps):
    job = Job()
    features = functools.lru_cache(maxsize=steps // 2)(lambda key: batch(256))
    for step in range(steps):
        features(step)
        job.train()


def cache_of_few_keys(steps):
    job, keys = Job(), random.Random(steps)
    features = functools.cache(lambda key: batch(256))
    for _ in range(steps):
        features(keys.randrange(steps // 4))
        job.train()


def periodic_evaluation(steps):
    job = Job()
    for step in range(steps):
        job.train()
        if step % 20 == 19:
            with torch.no_grad():
                torch.cat([job.model(batch()) for _ in range(20)]).mean()


def ever_longer_answers(_):
    model = Job().model.requires_grad_(False)
    for tokens in (22, 14, 11, 17, 29):
        cache = [batch(16) for _ in range(4)]
        for _ in range(tokens):
            for layer, keys in enumerate(cache):
                cache[layer] = torch.cat([keys, model(batch(8))], dim=1)


def kept_scalars(steps):
    job = Job()
    torch.stack([job.train() for _ in range(steps)])


def pause_and_resume(steps):
    job = Job()
    with rmm_ext.region("kv_cache"):
        cache = torch.empty(256 << 20, dtype=torch.uint8, device="cuda")
    for step in range(steps):
        if step % 10 == 0:
            cache.zero_()
            rmm_ext.pause("kv_cache", keep=False)
        job.train()
        if step % 10 == 9:
            rmm_ext.resume("kv_cache")


JOBS = {
    job.__name__: job
    for job in (
        warm_up,
        late_optimizer_state,
        varying_lengths,
        sorted_lengths,
        bounded_cache,
        cache_of_few_keys,
        periodic_evaluation,
        ever_longer_answers,
        kept_scalars,
        pause_and_resume,
    )
}

if __name__ == "__main__":
    JOBS[sys.argv[1]](int(sys.argv[2]) if sys.argv[2:] else STEPS)
