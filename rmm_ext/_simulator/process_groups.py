"""With SIMCUDA_COMPUTE, a script that asks for NCCL, which cannot run here, gets gloo."""

import functools
import re
from typing import Any

from .environment import is_on


def patch(c10d: Any) -> None:
    new_group = c10d._new_process_group_helper

    @functools.wraps(new_group)
    def new_gloo_group(
        size: int, rank: int, ranks: Any, backend: str, *args: Any, **kwargs: Any
    ) -> Any:
        if is_on("compute") and re.search("nccl|undefined", backend):
            backend = c10d.Backend.GLOO
            kwargs = {k: v for k, v in kwargs.items() if not k.endswith("_options")}
        return new_group(size, rank, ranks, backend, *args, **kwargs)

    c10d._new_process_group_helper = new_gloo_group
