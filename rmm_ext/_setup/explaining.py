"""`explain()`."""

import importlib.util
import operator
import sys
import warnings
from typing import Any

from rmm_ext._base.explanation import KINDS, Explanation
from rmm_ext._base.sites import Block
from rmm_ext._native import _stacks
from rmm_ext._placement.devices import DeviceLike, parse_device


def explain(
    device: "DeviceLike | None" = None, *, top: int = 10, holders: bool = False
) -> Explanation:
    """Which lines, kinds and modules hold the GPU's memory now, and where the rest is.

    Print the result. It covers every library in the pool, and waits for nothing on the GPU.

    Args:
        device: By default this process's own.
        top: How many lines and modules to name, largest first.
        holders: Also search for the variables that keep each line's tensors alive. This needs
            PyTorch, and gives up after 10 seconds.
    """
    if isinstance(top, bool) or not hasattr(top, "__index__"):
        raise TypeError(f"top must be a whole number of lines, not {top!r}.")
    if (count := operator.index(top)) < 0:
        raise ValueError(f"top={count} is negative. Give the number of lines to name.")
    if not isinstance(holders, bool):
        raise TypeError(f"holders must be True or False, not {holders!r}.")
    if holders:
        if "torch" not in sys.modules and not importlib.util.find_spec("torch"):
            raise ImportError("holders=True needs PyTorch. Install it, or leave holders out.")
        from rmm_ext._kinds.holders import with_holders

    index = parse_device(device)
    fields, blocks, samples = _stacks.explain(index, min(count, sys.maxsize))
    fields |= _kinds_of(sum(fields["live_bytes"].values()), blocks, count)
    if holders:
        fields["sites"], table = with_holders(fields["sites"], samples)
        fields["_tables"] += (table,)
    return Explanation(device=index, **fields)


def _kinds_of(live_bytes: int, blocks: list[Block], top: int) -> dict[str, Any]:
    if blocks and "torch" in sys.modules:
        try:
            from rmm_ext._kinds import advice, survey

            found = survey(live_bytes, blocks)
            tables = advice.tables_of(found, top)
            return {"kinds": found.kinds, "modules": found.modules, "_tables": tables}
        except Exception as error:  # it reads torch's internals, and the lines are of use without
            warnings.warn(
                f'rmm_ext counts all live memory as "other", since telling its kinds failed with '
                f"{error!r}. Please report this, with the output of `rmm-ext doctor`.",
                RuntimeWarning,
                stacklevel=3,
            )
    return {"kinds": dict.fromkeys(KINDS, 0) | {"other": live_bytes}, "modules": {}, "_tables": ()}
