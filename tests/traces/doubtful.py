"""Jobs that are easily misjudged, each with its right verdict and words that its report has."""

import torch
from torch import nn

from traces.healthy import WIDTH, Job, batch

MIB = 1 << 20
JOBS = {}


def expects(verdict, words=""):
    def register(job):
        JOBS[job.__name__] = job, verdict, words
        return job

    return register


def block(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


class Recurrent(nn.Module):
    def __init__(self, turns):
        super().__init__()
        self.turns, self.cell = turns, nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        for _ in range(self.turns):
            x = self.cell(x)
            x = x.tanh()
        return x


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = Recurrent(3), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.head(self.body(x))


@expects("unknown", "while a model was built or loaded")
def building_a_model():
    return [nn.Linear(768, 768 * (1 + n % 4), device="cuda").half() for n in range(60)]


@expects("unknown")
def copying_weights():
    return [torch.empty(768, 768 * (1 + n % 4)).cuda() for n in range(60)]


@expects("leak", "Load it once")
def loading_for_each_request():
    models = []
    for _ in range(12):
        models.append(nn.Linear(WIDTH, 32 * WIDTH).cuda().requires_grad_(False))
        models[-1](batch())


@expects("unknown", "inside the model")
def one_call_with_a_loop():
    Recurrent(200).cuda()(batch())


@expects("too large", "Use a smaller batch")
def one_call_that_fills_the_card():
    Recurrent(2000).cuda()(batch())


@expects("leak", "Keep .item()")
def calls_with_nothing_between():
    model, inputs = Classifier().cuda().requires_grad_(False), batch()
    return [model(inputs) for _ in range(40)]


@expects("leak")
def calls_of_a_container_with_nothing_between():
    model, inputs = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU()).cuda(), batch()
    return [model(inputs) for _ in range(40)]


def keeping(steps, size):
    job, kept = Job(), []
    for _ in range(steps):
        job.train()
        kept.append(block(size))


@expects("unknown", "rose by 80.00 MiB (40.00 MiB a step) in a recording of 3 optimizer steps")
def three_steps_that_keep():
    keeping(3, 40 * MIB)


@expects("leak", "grows by 40.00 MiB a step")
def four_steps_that_keep():
    keeping(4, 40 * MIB)


@expects("unknown", "rose by 80.00 MiB")
def three_calls_that_keep():
    model, kept = Job().model.requires_grad_(False), []
    for _ in range(3):
        model(batch())
        kept.append(block(40 * MIB))


@expects("unknown", "rose by 80.00 MiB")
def three_blocks_alone():
    return [block(40 * MIB) for _ in range(3)]


@expects("fits", "no lasting growth in 3 optimizer steps")
def three_steps_that_keep_nothing():
    keeping(3, 0)


@expects("unknown", "only 1 optimizer step")
def first_step():
    """Weights, activations, gradients and the optimizer's state all climb layer by layer."""
    Job(layers=24).train()


@expects("leak", "grows by 8.00 MiB a step")
def two_optimizers_and_accumulation():
    first, second, kept = Job(), Job(), []
    for _ in range(8):
        for job in (first, second):
            job.accumulate()
            job.train()
        kept.append(block(8 * MIB))


@expects("leak", "a backward pass")
def a_loop_without_an_optimizer():
    job, kept = Job(), []
    for _ in range(8):
        job.accumulate()
        kept.append(block(8 * MIB))


@expects("leak", "a step")
def once_an_epoch():
    job, kept = Job(layers=1), []
    for step in range(66):
        job.train()
        if step % 12 == 11:
            kept.append(block(24 * MIB))


@expects("leak")
def one_tensor_that_grows():
    job, history = Job(layers=1), block(0)
    for _ in range(20):
        job.train()
        history = torch.cat([history, block(MIB)])


@expects("too large", "Shard the optimizer's state")
def optimizer_state_after_accumulation():
    model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(20))).cuda()
    for _ in range(8):
        model(torch.randn(4, 2048, device="cuda")).sum().backward()
    torch.optim.AdamW(model.parameters()).step()
