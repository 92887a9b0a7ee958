"""Peaks and failures that others saw on real GPUs. Each was listed here before it was run.

A case is never dropped or changed because it misses. `{offline}` and the like stand for the scripts
beside this file, and a folder is a checkout of the repository of that name.
"""

from typing import NamedTuple

MIB, GIB, GB = 2**20, 2**30, 1e9


class Peak(NamedTuple):
    name: str
    source: str
    torch: str
    """The release that the source ran, or its year."""
    figure: str
    bytes: float
    options: str
    command: str
    folder: str = ""


class Account(NamedTuple):
    """A public report of whether a job ran out of memory."""

    name: str
    issue: str
    ran_out: bool
    options: str
    command: str
    folder: str = ""


def _scratch(name: str, script: str, gib: float, launcher: str = "python") -> Peak:
    command = f"{launcher} {{offline}} {script}"
    folder = "LLMs-from-scratch/ch05/10_llm-training-speed"
    source = "rasbt/LLMs-from-scratch"
    return Peak(name, source, "2.6", "reserved", gib * GIB, "--gpu a100", command, folder)


def _vit(name: str, script: str, gb: float) -> Peak:
    command, folder = f"python {{offline}} {script}", "pytorch-memory-optim"
    return Peak(name, f"rasbt/{folder}", "2.1", "reserved", gb * GB, "--gpu a100", command, folder)


def _liger(name: str, mib: float, gpu: str = "a100") -> Peak:
    source, command = "linkedin/Liger-Kernel", f"python {{described}} {name}"
    return Peak(f"`{name}`", source, "2024", "allocated", mib * MIB, f"--gpu {gpu}", command)


PEAKS = [
    _scratch("GPT-2, float32", "00_orig.py", 26.2617),
    _scratch("GPT-2, bfloat16, compiled", "01_opt_single_gpu.py", 22.5078),
    _scratch("The same, DDP", "02_opt_multi_gpu_ddp.py", 22.7969, "torchrun --nproc-per-node 4"),
    _vit("ViT-L, float32", "01_pytorch-vit.py", 26.79),
    _vit("ViT-L, Fabric", "01-2_pytorch-fabric.py", 26.84),
    _vit("ViT-L, mixed precision", "02_mixed-precision.py", 18.21),
    _vit("ViT-L, bfloat16", "03_bfloat16.py", 13.82),
    _vit("ViT-L, batch 16", "04_lower-batchsize.py", 5.69),
    _vit("ViT-L, accumulation", "05_gradient-accum.py", 3.91),
    _vit("ViT-L, SGD", "06_sgd-with-scheduler.py", 2.02),
    _liger("swiglu", 6372.25),
    _liger("geglu", 12212.25),
    _liger("rms_norm", 2560.3828125),
    _liger("layer_norm", 1280.53125),
    _liger("cross_entropy", 40960.125),
    _liger("fused_linear_cross_entropy", 27582.5),
    _liger("kl_div", 57344.0, "h100"),
    Peak(
        "ResNet-50, DDP",
        "open-mmlab/mmpretrain/issues/408",
        "2021",
        "allocated",
        3086 * MIB,
        "--gpu a100",
        "torchrun --nproc-per-node 8 {described} resnet50",
    ),
]

_NANOGPT = "python {offline} && %s train.py --compile=False --eval_iters=1 "
_MODDED = "python {offline} && %s torchrun --standalone --nproc_per_node=8 train_gpt2.py"

ACCOUNTS = [
    Account(
        "nanoGPT, GPT-2 XL, batch 1",
        "karpathy/nanoGPT/issues/208",
        True,
        "--gpu 23.68GiB",
        # The same shapes as its download has.
        _NANOGPT % "python" + "config/finetune_shakespeare.py --init_from=scratch --bias=True "
        "--n_layer=48 --n_head=25 --n_embd=1600 --gradient_accumulation_steps=2",
        "nanoGPT",
    ),
    Account(
        "nanoGPT, batch 32",
        "karpathy/nanoGPT/issues/88",
        True,
        "--gpu 15.78GiB",
        _NANOGPT % "python" + "--batch_size=32 --gradient_accumulation_steps=2",
        "nanoGPT",
    ),
    Account(
        "nanoGPT, batch 2, two nodes",
        "karpathy/nanoGPT/issues/88",
        True,
        "--gpu 15.78GiB",
        _NANOGPT % "torchrun --nproc_per_node=2 --nnodes=2"
        + "--dataset=shakespeare --dtype=float16 --batch_size=2",
        "nanoGPT",
    ),
    Account(
        "modded-nanogpt, batch 64",
        "KellerJordan/modded-nanogpt/issues/12",
        True,
        "--gpu l40s",
        _MODDED % "",
        "modded-nanogpt",
    ),
    Account(
        "modded-nanogpt, batch 32",
        "KellerJordan/modded-nanogpt/issues/12",
        False,
        "--gpu l40s",
        _MODDED % "sed -i '/device_batch_size :/s/64/32/' train_gpt2.py &&",
        "modded-nanogpt",
    ),
    Account(
        "Transformers, GPT-2, batch 4",
        "huggingface/transformers/issues/3360",
        True,
        "--gpu 14.73GiB",
        "python {described} gpt2-4",
    ),
    Account(
        "Transformers, GPT-2, batch 1",
        "huggingface/transformers/issues/1819",
        True,
        "--gpu 5.93GiB",
        "python {described} gpt2-1",
    ),
]
