"""The GPUs that fit knows by name."""

import re
from typing import NamedTuple

from rmm_ext._base.sizes import parse_size
from rmm_ext._fit.errors import FitError

_GIB = 1 << 30
_LEAST, _MOST = 64 << 20, 1 << 40


class Card(NamedTuple):
    name: str
    capacity: int
    capability: int = 80
    """86 is compute capability 8.6."""
    multiprocessors: int = 108


def _card(name: str, gib: float, capability: int, multiprocessors: int) -> Card:
    return Card(name, int(gib * 1024) << 20, capability, multiprocessors)


# The capacities are those that PyTorch's out-of-memory errors give on these cards. They vary a
# little with the driver.
CARDS = (
    _card("A100", 79.15, 80, 108),
    _card("A100-40GB", 39.38, 80, 108),
    _card("H100", 79.18, 90, 132),
    _card("H200", 139.72, 90, 132),
    _card("B200", 178.35, 100, 148),
    _card("L4", 21.95, 89, 58),
    _card("L40S", 44.39, 89, 142),
    _card("RTX 3090", 23.56, 86, 82),
    _card("RTX 4090", 23.52, 89, 128),
    _card("T4", 14.56, 75, 40),
)


def _key(name: str) -> str:
    return re.sub(r"nvidia|geforce|rtx|[\s_-]", "", name.lower())


def find(text: str) -> Card:
    """A card by its name, or an A100 of the given size."""
    for card in CARDS:
        nominal = f"{-(-card.capacity // (8 * _GIB)) * 8}gb"
        if _key(text) in (_key(card.name), _key(card.name) + nominal):
            return card
    try:
        size = parse_size("--gpu", text)
    except ValueError:
        size = None
    if size and not size.is_share and _LEAST <= size.amount <= _MOST:
        return Card(text.strip(), int(size.amount) >> 20 << 20)
    raise FitError(
        f"--gpu {text!r:.64} is not a known card or a size. Give one of "
        f"{', '.join(card.name for card in CARDS)}, or a size from 64MiB to 1TiB, such as 24GiB."
    )
