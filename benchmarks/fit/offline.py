"""Lets outside programs run with no network: random data of the right shapes, and no downloads.

python offline.py                     writes the data files that the programs look for
python offline.py SCRIPT [ARGUMENT]   also runs a script whose libraries would download something
python offline.py --like-2.1 SCRIPT   also imitates that release of torch; or --like-2.4

The imitations only explain the benchmark's misses. Its tables are made without them.
This runs inside fit's sandbox, so the files do not stay in the checkout.
"""

import runpy
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy

_TOKENS = 2_000_000
_FINEWEB_HEADER = [20240520, 1, _TOKENS, *[0] * 253]


def _write(name: str, content: bytes) -> None:
    if not (path := Path(name)).exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def _write_data() -> None:
    random = numpy.random.default_rng(0)
    tokens = random.integers(50257, size=_TOKENS, dtype=numpy.uint16).tobytes()
    header = numpy.array(_FINEWEB_HEADER, dtype=numpy.int32).tobytes()
    _write("middlemarch.txt", b"word " * 100_000)
    for part in ("train", "val"):
        _write(f"data/openwebtext/{part}.bin", tokens)
        _write(f"data/shakespeare/{part}.bin", tokens)
        _write(f"data/fineweb10B/fineweb_{part}_0.bin", header + tokens)
        for number in range(512):
            pixels = random.bytes(3 * 32 * 32)
            _write(f"images/{part}/{number % 2}/{number}.png", b"P6 32 32 255\n" + pixels)


def _replace_downloads() -> None:
    import torchvision

    def cifar(*, train: bool, transform: Any, **_: Any) -> Any:
        images = torchvision.datasets.FakeData((10_000, 50_000)[train], (3, 32, 32), 10, transform)
        return _ByNumber(images)

    vit = torchvision.models.vit_l_16
    torchvision.datasets.CIFAR10 = cifar
    torchvision.models.vit_l_16 = lambda weights: vit()
    letters = SimpleNamespace(encode=lambda text, **_: list(text.encode()), decode=str)
    modules: Any = sys.modules
    modules["tiktoken"] = SimpleNamespace(get_encoding=lambda _: letters)
    modules["watermark"] = SimpleNamespace(watermark=lambda **_: "")


def _imitate_adam_and_attention() -> None:
    torch: Any = import_module("torch")
    divide = torch._foreach_addcdiv_

    def with_a_second_copy(weights: Any, averages: Any, roots: Any, *rest: Any) -> Any:
        return divide(weights, averages, torch._foreach_add(roots, 1e-8), *rest)

    torch._foreach_addcdiv_ = with_a_second_copy
    # MultiheadAttention has to copy the output of the kernel that is left.
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)


def _imitate_autotuner() -> None:
    """It copied a kernel's arguments on the GPU, even if that raised the peak."""
    heuristics: Any = import_module("torch._inductor.runtime.triton_heuristics")
    heuristics.CachingAutotuner.copy_args_to_cpu_if_needed = lambda *_, **__: {}


_IMITATIONS = {"--like-2.1": _imitate_adam_and_attention, "--like-2.4": _imitate_autotuner}


class _ByNumber:
    """FakeData takes no tensor as an index."""

    def __init__(self, images: Any) -> None:
        self._images = images

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, index: Any) -> Any:
        return self._images[int(index)]


if __name__ == "__main__":
    _write_data()
    if script := sys.argv[1:]:
        _replace_downloads()
        if script[0] in _IMITATIONS:
            _IMITATIONS[script.pop(0)]()
        sys.argv, sys.path[0] = script, str(Path(script[0]).resolve().parent)
        runpy.run_path(script[0], run_name="__main__")
