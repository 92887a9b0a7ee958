"""Random numbers that follow the state of a CUDA generator: its seed and its offset.

Whatever saves, restores or seeds that state works as on a GPU. The numbers are not a GPU's.
"""

import hashlib
import threading

import torch

_SMALLEST_STEP = 4  # of an offset
_lock = threading.Lock()


def source(generator: torch.Generator | None, device: int) -> torch.Generator:
    """The generator whose state an op draws on, also if it is given another state later."""
    if generator is None:
        generator = torch.cuda.default_generators[device]
    if generator.device.type != "cuda":
        raise RuntimeError(
            f"Expected a 'cuda' device type for generator but found '{generator.device.type}'"
        )
    return generator.graphsafe_get_state()


def draw(generator: torch.Generator) -> torch.Generator:
    """Advances the CUDA generator, and gives a CPU generator for one op."""
    with _lock:
        seed, offset = generator.initial_seed(), generator.get_offset()
        generator.set_offset(offset + _SMALLEST_STEP)
    mixed = hashlib.blake2b(f"{seed} {offset}".encode(), digest_size=7).digest()
    return torch.Generator().manual_seed(int.from_bytes(mixed))
